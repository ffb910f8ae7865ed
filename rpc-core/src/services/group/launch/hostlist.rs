//! SLURM's short way of listing hosts.

/// The first host of a list such as `node[001,007-015],b` or `rack[1-2]gpu[03-04]`.
pub(super) fn first(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find([',', '[', ']']).unwrap_or(rest.len()));
        host.push_str(plain);
        let Some(bracketed) = after.strip_prefix('[') else {
            return (!host.is_empty() && !after.starts_with(']')).then_some(host);
        };
        let (ranges, after) = bracketed.split_once(']')?;
        let is_number =
            |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        host.push_str(ranges.split([',', '-']).next().filter(is_number)?);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_suffixes() {
        let lists = [
            ("a", "a"),
            ("gpu-a,gpu-b[1-2]", "gpu-a"),
            ("node[001,007-015],b", "node001"),
            ("rack[1-2]gpu[03-04].ib,c", "rack1gpu03.ib"),
        ];
        for (list, host) in lists {
            assert_eq!(first(list).as_deref(), Some(host));
        }
        for list in ["", ",a", "a[", "a[]", "a[x]", "a]", "a[[1]]"] {
            assert_eq!(first(list), None, "{list}");
        }
    }
}

//! What this process takes from the operating system, as Linux reports it.

use std::fs;

use super::Outcome;

pub(crate) fn threads() -> Outcome<usize> {
    status("Threads:")
}

pub(crate) fn descriptors() -> Outcome<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

/// The most bytes that have been resident at once.
pub(crate) fn peak_memory() -> Outcome<usize> {
    Ok(status("VmHWM:")? << 10)
}

/// How many bytes are mapped, used or not.
pub(crate) fn address_space() -> Outcome<usize> {
    Ok(status("VmSize:")? << 10)
}

fn status(field: &str) -> Outcome<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("the process's status has no `{field}`"))?.parse()?)
}

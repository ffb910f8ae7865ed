//! Telling for certain, from `/proc`, that another process of this machine has ended.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;

/// The kernel's flag of a process that has begun to exit. It is set before any socket closes.
const PF_EXITING: u64 = 4;

/// Names this process among all that ever run anywhere. `None` without Linux's `/proc`.
pub(crate) fn own() -> Option<String> {
    let stat = Stat::parse(&fs::read("/proc/self/stat").ok()?)?;
    Some(format!("{} {} {}", scope()?, stat.pid, stat.started))
}

/// Says `false` of a process that this one cannot see.
pub(crate) fn has_ended(process: &str) -> bool {
    let look = || {
        let (pid, started) = process.strip_prefix(&scope()?)?.strip_prefix(' ')?.split_once(' ')?;
        let (pid, started): (u64, u64) = (pid.parse().ok()?, started.parse().ok()?);
        match fs::read(format!("/proc/{pid}/stat")) {
            Ok(text) => Stat::parse(&text).map(|it| it.started != started || it.is_exiting),
            Err(error) => {
                Some(error.kind() == NotFound || error.raw_os_error() == Some(libc::ESRCH))
            }
        }
    };
    look().unwrap_or(false)
}

/// What two processes must share to see each other. `/proc` may hide another user's.
fn scope() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let (namespace, own) =
        (fs::metadata("/proc/self/ns/pid").ok()?, fs::metadata("/proc/self").ok()?);
    Some(format!("{}/{}/{}", boot.trim(), namespace.ino(), own.uid()))
}

struct Stat {
    pid: u64,
    is_exiting: bool,
    /// In clock ticks since the boot, which tells it from a later process with the same id.
    started: u64,
}

impl Stat {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(bytes);
        // The second field is the program's name, which may have anything in it.
        let (pid, after_name) = (text.split_once(' ')?.0, text.rsplit_once(") ")?.1);
        let field = |number: usize| after_name.split(' ').nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            is_exiting: field(9)? & PF_EXITING != 0,
            started: field(22)?,
        })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_a_process_that_is_seen_to_be_gone_has_ended() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let stat = Stat::parse(&fs::read(format!("/proc/{}/stat", child.id())).unwrap()).unwrap();
        let named = |scope: &str, started| format!("{scope} {} {started}", stat.pid);
        let here = scope().unwrap();
        assert!(!has_ended(&own().unwrap()) && !has_ended(&named(&here, stat.started)));
        assert!(has_ended(&named(&here, stat.started - 1)), "its id has gone to another");
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(has_ended(&named(&here, stat.started)));
        assert!(!has_ended(&named("elsewhere", stat.started)) && !has_ended(""));
    }
}

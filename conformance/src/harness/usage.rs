//! What this process takes from the operating system.

use std::fs;

pub(crate) use self::system::{address_space, peak_memory, threads};
use super::Outcome;

pub(crate) fn descriptors() -> Outcome<usize> {
    Ok(fs::read_dir("/dev/fd")?.count())
}

#[cfg(target_os = "linux")]
mod system {
    use super::{Outcome, fs};

    pub(crate) fn threads() -> Outcome<usize> {
        status("Threads:")
    }

    /// The most bytes that have been resident at once. `getrusage` would count the parent's too.
    pub(crate) fn peak_memory() -> Outcome<usize> {
        Ok(status("VmHWM:")? << 10)
    }

    /// How many bytes are mapped, used or not.
    pub(crate) fn address_space() -> Outcome<usize> {
        Ok(status("VmSize:")? << 10)
    }

    fn status(field: &str) -> Outcome<usize> {
        let status = fs::read_to_string("/proc/self/status")?;
        let value =
            status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(value.ok_or_else(|| format!("the process's status has no `{field}`"))?.parse()?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use nix::sys::resource::{UsageWho, getrusage};

    use super::Outcome;

    pub(crate) fn threads() -> Outcome<usize> {
        Ok(num_threads::num_threads().ok_or("this system does not count threads")?.get())
    }

    pub(crate) fn peak_memory() -> Outcome<usize> {
        let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
        Ok(usize::try_from(getrusage(UsageWho::RUSAGE_SELF)?.max_rss())? * unit)
    }

    pub(crate) fn address_space() -> Outcome<usize> {
        Ok(memory_stats::memory_stats().ok_or("this system does not report memory")?.virtual_mem)
    }
}

//! Tells when this process lacks what a connection needs, which says nothing about the peer.

use std::io;

/// More than a connection or a worker's spare descriptors take.
const PIPES_OF_HEADROOM: usize = 4;

/// Whether `error` says that descriptors, memory, ports or the kernel's watches have run out.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    use libc::{EADDRNOTAVAIL, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    error.kind() == io::ErrorKind::OutOfMemory
        || matches!(
            error.raw_os_error(),
            Some(EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOSPC | EADDRNOTAVAIL)
        )
}

/// Says what `error` is, and what to do about it if that is known.
pub(crate) fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => format!("{error}; raise its limit with `ulimit -n`"),
        _ => error.to_string(),
    }
}

/// Fails if hardly any descriptors are left. It takes them for a moment, so it is for after a failure.
pub(crate) fn check_descriptors() -> io::Result<()> {
    (0..PIPES_OF_HEADROOM).map(|_| io::pipe()).collect::<io::Result<Vec<_>>>().map(drop)
}

//! The path of a listening Unix socket, for backends to build on.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

/// Removes a Unix socket's file when it is dropped.
#[derive(Debug)]
#[must_use = "dropping it removes the file"]
pub struct SocketFile(PathBuf);

impl SocketFile {
    /// Listens at `path`. A socket that a dead process left there is replaced, and nothing else is.
    ///
    /// The socket blocks until it is told not to.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<(Self, Socket)> {
        let path = std::path::absolute(path)?;
        let listener = match UnixListener::bind(&path) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_stale(&path)? => {
                fs::remove_file(&path)?;
                UnixListener::bind(&path)
            }
            bound => bound,
        }?;
        Ok((Self(path), listener.into()))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn is_stale(path: &Path) -> io::Result<bool> {
    let probe = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    probe.set_nonblocking(true)?;
    let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    Ok(fs::symlink_metadata(path)?.file_type().is_socket()
        && probe.connect(&SockAddr::unix(path)?).is_err_and(refused))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let path = std::env::temp_dir().join(format!("gradwire-file-{}", std::process::id()));
        let in_use = || SocketFile::bind(&path).unwrap_err().kind() == ErrorKind::AddrInUse;

        fs::write(&path, "precious").unwrap();
        assert!(in_use());
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        fs::remove_file(&path).unwrap();

        let alive = UnixListener::bind(&path).unwrap();
        assert!(in_use());
        drop(alive);
        drop(SocketFile::bind(&path).unwrap());
        assert!(!path.exists());
    }
}

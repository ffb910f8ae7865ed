//! The shared-memory backend of gradwire, for workers of one user on one Linux machine.
//!
//! A connection is two rings of bytes in a sealed anonymous file, and a Unix socket with an abstract
//! name. Over the socket the two ends meet, check each other's user, pass the file, wake each other,
//! and learn of each other's death. Neither has a name in the file system, so a killed worker leaves
//! nothing behind. While both ends are awake, bytes move without a system call.
//!
//! Each direction holds up to 1 MiB. Small messages stay within the first 16 KiB of it, and the rest
//! goes back to the system about a second after it was last needed.

#[cfg(target_os = "linux")]
mod linux;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use gradwire_core::link::{Connection, LinkAgent, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};

/// The agent that carries messages through shared memory alone.
pub type ShmAgent = LinkAgent<Shm>;

/// Carries frames through shared memory, at addresses such as `shm://job`.
///
/// A name is visible within one network namespace. On systems other than Linux, listening and
/// connecting fail with [`Unsupported`](io::ErrorKind::Unsupported).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Shm {}

impl Shm {
    /// Shared memory with the other processes of this process's effective user.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Transport for Shm {
    fn scheme(&self) -> &str {
        "shm"
    }

    fn default_endpoint(&self, _: IpAddr, unique: u64) -> Endpoint {
        Endpoint::Local(format!("{unique:016x}"))
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        cfg_select! {
            target_os = "linux" => { linux::listen(runtime, at, linux::this_user()) }
            _ => { unsupported(runtime, at) }
        }
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        cfg_select! {
            target_os = "linux" => { linux::connect(runtime, to, linux::this_user()).await }
            _ => { unsupported(runtime, to) }
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn unsupported<T>(_: &Arc<dyn Runtime>, _: &Endpoint) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "the shared-memory backend needs Linux"))
}

//! The NNG backend of gradwire.
//!
//! A listener is a raw REP socket, and each connection to it is a raw REQ. Raw sockets neither
//! resend nor insist on turns. Flow control and closing come from [`gradwire_core::link::packets`].

mod ffi;
mod socket;

use std::io;
use std::os::unix::net::SocketAddr as UnixAddr;
use std::sync::Arc;

use gradwire_core::link::packets::{PacketConnection, PacketListener};
use gradwire_core::link::{Connection, LinkAgent, Listener, SocketFile, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};

use crate::socket::Socket;

/// The agent that runs on [`Nng`].
pub type NngAgent = LinkAgent<Nng>;

/// Carries frames over NNG, at addresses such as `nng://127.0.0.1:29500` (TCP) and
/// `nng:///run/job.sock` (IPC).
///
/// NNG starts a fixed number of threads when a process first uses it, and keeps them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Nng {}

impl Nng {
    /// The backend. It starts nothing until it is used.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Transport for Nng {
    fn scheme(&self) -> &str {
        "nng"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let url = url(at)?;
        // NNG deletes whatever is at the path and refuses connections, so the path is claimed first.
        if let Endpoint::Local(path) = at {
            drop(SocketFile::bind(path)?);
        }
        let (socket, listener) = Socket::listen(&**runtime, &url)?;
        let mut bound = at.clone();
        if let Endpoint::Ip(address) = &mut bound {
            address.set_port(socket::bound_port(listener)?);
        }
        Ok(Box::new(PacketListener::new(&**runtime, socket, bound)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let socket = Socket::dial(&**runtime, url(to)?)?;
        Ok(Box::new(PacketConnection::new(&**runtime, socket).await?))
    }
}

fn url(endpoint: &Endpoint) -> io::Result<String> {
    let Ok(path) = endpoint.local() else {
        return Ok(format!("tcp://{}", endpoint.socket_addr()?));
    };
    let path = std::path::absolute(path)?;
    UnixAddr::from_pathname(&path)?;
    Ok(format!("ipc://{}", path.display()))
}

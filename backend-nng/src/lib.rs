//! The NNG backend of gradwire.
//!
//! A listener is a raw REP socket, and each connection to it is a raw REQ. Raw sockets neither
//! resend nor insist on turns. Flow control and closing come from [`gradwire_core::link::packets`].

mod ffi;
mod ipc;
mod socket;

use std::io;
use std::sync::Arc;

use gradwire_core::link::packets::{PacketConnection, PacketListener};
use gradwire_core::link::{Connection, LinkAgent, Listener, Transport};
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
        match at {
            Endpoint::Ip(address) => {
                let (socket, listener) = Socket::listen(&**runtime, &format!("tcp://{address}"))?;
                let mut bound = *address;
                bound.set_port(socket::bound_port(listener)?);
                Ok(Box::new(PacketListener::new(&**runtime, socket, Endpoint::Ip(bound))))
            }
            Endpoint::Local(path) => Ok(Box::new(ipc::Door::open(runtime, path)?)),
            _ => Err(unsupported()),
        }
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        match to {
            Endpoint::Ip(address) => dial(&**runtime, format!("tcp://{address}")).await,
            Endpoint::Local(path) => ipc::connect(runtime, path).await,
            _ => Err(unsupported()),
        }
    }
}

async fn dial(runtime: &dyn Runtime, url: String) -> io::Result<Box<dyn Connection>> {
    Ok(Box::new(PacketConnection::new(runtime, Socket::dial(runtime, url)?).await?))
}

fn unsupported() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "NNG needs a port or a path")
}

//! The ZeroMQ backend of gradwire.
//!
//! A listener is one ROUTER socket, and each connection to it is a DEALER. Flow control and closing
//! come from [`gradwire_core::link::packets`].

mod dealer;
mod monitored;
mod router;
mod watched;

use std::io;
use std::os::unix::net::SocketAddr as UnixAddr;
use std::sync::{Arc, Weak};

use gradwire_core::link::packets::{PacketConnection, PacketListener};
use gradwire_core::link::{
    Connection, LinkAgent, Listener, SocketConnection, SocketFile, Transport,
};
use gradwire_core::{Endpoint, Runtime, async_trait};
use parking_lot::Mutex;
use socket2::SockAddr;

use crate::dealer::Dealer;
use crate::router::Router;

/// A context has 1,023 sockets. A DEALER takes three with its monitor, and a fourth to close.
const DEALERS_IN_A_CONTEXT: usize = 200;

/// The agent that runs on [`Zmq`].
pub type ZmqAgent = LinkAgent<Zmq>;

/// Carries frames over ZeroMQ, at addresses such as `zmq://127.0.0.1:29500` (TCP) and
/// `zmq:///run/job.sock` (IPC).
///
/// libzmq runs two threads for a listener, and two for every 200 outgoing connections.
#[derive(Clone, Default)]
pub struct Zmq {
    /// The latest context. Its threads end with its last connection.
    dialling: Arc<Mutex<Weak<zmq::Context>>>,
}

impl Zmq {
    /// The backend. It starts nothing until it is used.
    pub fn new() -> Self {
        Self::default()
    }

    fn dialling_context(&self) -> Arc<zmq::Context> {
        let mut shared = self.dialling.lock();
        let has_room = shared.strong_count() < DEALERS_IN_A_CONTEXT;
        let context = shared.upgrade().filter(|_| has_room).unwrap_or_default();
        *shared = Arc::downgrade(&context);
        context
    }
}

impl std::fmt::Debug for Zmq {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Zmq")
    }
}

#[async_trait]
impl Transport for Zmq {
    fn scheme(&self) -> &str {
        "zmq"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let url = Url::new(at)?;
        // libzmq deletes whatever is at the path, so the path is claimed first.
        let (file, _claim) = match at {
            Endpoint::Local(path) => Some(SocketFile::bind(path)?),
            _ => None,
        }
        .unzip();
        let router = Router::bind(&**runtime, &url, file)?;
        let mut bound = at.clone();
        if let Endpoint::Ip(address) = &mut bound {
            address.set_port(router.port()?);
        }
        Ok(Box::new(PacketListener::new(&**runtime, router, bound)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let url = Url::new(to)?;
        let dealer = Dealer::connect(&**runtime, self.dialling_context(), &url)?;
        match PacketConnection::new(&**runtime, dealer).await {
            Ok(connection) => Ok(Box::new(connection)),
            Err(error) => {
                // libzmq does not say why, and only a refusal may be taken for the peer's death.
                SocketConnection::connect(runtime, &url.address, |_| Ok(())).await?;
                Err(error)
            }
        }
    }
}

/// An endpoint as libzmq writes it, and as the kernel knows it.
struct Url {
    text: String,
    address: SockAddr,
}

impl Url {
    fn new(endpoint: &Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Ip(ip) => Ok(Self { text: format!("tcp://{ip}"), address: (*ip).into() }),
            Endpoint::Local(path) => {
                // libzmq gives a leading `*` or `@` a meaning, and its binding panics on a NUL.
                let path = std::path::absolute(path)?;
                UnixAddr::from_pathname(&path)?;
                let text = format!("ipc://{}", path.display());
                Ok(Self { text, address: SockAddr::unix(path)? })
            }
            _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "ZeroMQ needs a port or a path")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dealers_share_a_context_until_it_is_full() {
        let zmq = Zmq::new();
        let held: Vec<_> = (0..=DEALERS_IN_A_CONTEXT).map(|_| zmq.dialling_context()).collect();
        assert_eq!(Arc::strong_count(&held[0]), DEALERS_IN_A_CONTEXT);
        assert_eq!(Arc::strong_count(&held[DEALERS_IN_A_CONTEXT]), 1);
    }
}

//! The TCP backend of gradwire.

#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod tls_connection;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use gradwire_core::link::{
    Connection, LinkAgent, Listener, SocketConnection, SocketListener, Transport,
};
use gradwire_core::{Endpoint, Runtime, async_trait};
use socket2::{Domain, Socket, Type};

#[cfg(feature = "tls")]
pub use self::tls::Tls;

/// The agent over [`Tcp`] alone.
pub type TcpAgent = LinkAgent<Tcp>;

/// Carries frames over TCP, at addresses such as `tcp://127.0.0.1:29500`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tcp {}

impl Tcp {
    /// Plain TCP.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Transport for Tcp {
    fn scheme(&self) -> &str {
        "tcp"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let address = ip_address(at)?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // A new group may take the port while its predecessor's connections linger in the kernel.
        socket.set_reuse_address(true)?;
        tune(&socket, address)?;
        socket.bind(&address.into())?;
        let bound = Endpoint::Ip(socket.local_addr()?.as_socket().unwrap_or(address));
        let listener = SocketListener::new(runtime, socket, bound, |accepted| {
            accepted.socket().set_tcp_nodelay(true)?;
            Ok(Box::new(accepted))
        });
        Ok(Box::new(listener?))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let address = ip_address(to)?;
        let prepare = |socket: &Socket| {
            // Without it, the port that this socket is given could not be listened on meanwhile.
            socket.set_reuse_address(true)?;
            tune(socket, address)
        };
        Ok(Box::new(SocketConnection::connect(runtime, &address.into(), prepare).await?))
    }
}

fn ip_address(endpoint: &Endpoint) -> io::Result<SocketAddr> {
    match endpoint {
        Endpoint::Ip(address) => Ok(*address),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "TCP needs a host and a port")),
    }
}

fn tune(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    // Loopback has no congestion, and pacing for it, as BBR does, only slows large messages down.
    if address.ip().is_loopback() {
        #[cfg(target_os = "linux")]
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}

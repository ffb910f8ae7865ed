//! Makes a gradwire backend of any stream that is `AsyncRead` and `AsyncWrite`.
//!
//! Implement [`StreamBackend`], and wrap it for the traits that its streams have: in [`FuturesTransport`],
//! or with the feature `tokio` in `TokioTransport`. Either works on every runtime.

mod adapter;
mod futures;
#[cfg(feature = "tokio")]
mod reactor;
#[cfg(feature = "tokio")]
mod tokio;

use std::io;
use std::net::{IpAddr, SocketAddr};

use gradwire_core::Endpoint;

pub use self::futures::FuturesTransport;
#[cfg(feature = "tokio")]
pub use self::tokio::TokioTransport;

/// Listens for streams and makes them. Write its methods as `async fn`.
///
/// The rules of [`Transport`](gradwire_core::link::Transport) apply, and the adapters keep T9. For T6,
/// closing a stream for writing must end only once all that was written is sure to arrive, and the
/// peer must then read the end of the stream.
pub trait StreamBackend: Send + Sync + 'static {
    /// One end of a connection. Dropping it ends the connection.
    type Stream: Send + 'static;

    /// Listens until it is dropped.
    type Listener: Send + 'static;

    /// The scheme of its addresses, such as `quic`.
    fn scheme(&self) -> &str;

    /// As [`Transport::default_endpoint`](gradwire_core::link::Transport::default_endpoint). A backend with
    /// ports leaves it out.
    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        let _ = unique;
        Endpoint::Ip(SocketAddr::new(interface, 0))
    }

    /// Starts to listen, and says where, with the port that it was given.
    fn listen(
        &self,
        at: &Endpoint,
    ) -> impl Future<Output = io::Result<(Self::Listener, Endpoint)>> + Send;

    /// Takes the next connection. After an error it is called again.
    ///
    /// Nobody else gets in meanwhile, so it must not wait for any one peer, as for a handshake.
    fn accept(
        &self,
        listener: &mut Self::Listener,
    ) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    /// Makes one attempt to connect. [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) and
    /// [`NotFound`](io::ErrorKind::NotFound) say that the peer is dead. After any other error it is tried again.
    fn connect(&self, to: &Endpoint) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

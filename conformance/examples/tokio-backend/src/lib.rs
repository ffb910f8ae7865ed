//! A backend on a plain tokio stream.

use std::io;

use gradwire_core::Endpoint;
use gradwire_io::StreamBackend;
use tokio::net::{TcpListener, TcpStream};

/// Carries frames over tokio's TCP streams, at addresses such as `plain://127.0.0.1:29500`.
pub struct Plain;

impl StreamBackend for Plain {
    type Stream = TcpStream;
    type Listener = TcpListener;

    fn scheme(&self) -> &str {
        "plain"
    }

    async fn listen(&self, at: &Endpoint) -> io::Result<(TcpListener, Endpoint)> {
        let listener = TcpListener::bind(at.socket_addr()?).await?;
        listener.local_addr().map(|bound| (listener, Endpoint::Ip(bound)))
    }

    async fn accept(&self, listener: &mut TcpListener) -> io::Result<TcpStream> {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true).map(|()| stream)
    }

    async fn connect(&self, to: &Endpoint) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(to.socket_addr()?).await?;
        stream.set_nodelay(true).map(|()| stream)
    }
}

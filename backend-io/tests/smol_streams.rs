//! smol's streams keep a transport's rules through the adapter, under a worker that runs on tokio.

use std::io;

use gradwire::Endpoint;
use gradwire::runtime::Tokio;
use gradwire_conformance::{Subject, verdicts};
use gradwire_io::{FuturesTransport, StreamBackend};
use smol::net::{TcpListener, TcpStream};

struct Plain;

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

fn main() {
    let subject = Subject::transport("plain", || FuturesTransport::new(Plain));
    let is_chosen = |name: &str| name.contains("::transport::") || name.contains("::deaths::");
    let verdicts = verdicts([subject.on("tokio", Tokio::start)], is_chosen);
    let failures = Vec::from_iter(verdicts.iter().filter(|verdict| verdict.failure.is_some()));
    assert!(!verdicts.is_empty() && failures.is_empty(), "{failures:#?}");
}

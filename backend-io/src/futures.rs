//! The adapter for futures-io's traits.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncWrite};
use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};

use crate::StreamBackend;
use crate::adapter::{self, Enter, Family};

/// The transport of a backend whose streams have futures-io's traits, as smol's do.
///
/// They must make progress while every thread of the worker's runtime is busy. Those on async-io do,
/// since its reactor has a thread to fall back on. Closing must send the end of the stream, which
/// async-std's `TcpStream` and a bare `Async<T>` leave out.
#[derive(Debug)]
pub struct FuturesTransport<B>(Arc<B>);

impl<B: StreamBackend<Stream: AsyncRead + AsyncWrite>> FuturesTransport<B> {
    /// Carries frames over `backend`'s streams.
    pub fn new(backend: B) -> Self {
        Self(Arc::new(backend))
    }
}

#[async_trait]
impl<B: StreamBackend<Stream: AsyncRead + AsyncWrite>> Transport for FuturesTransport<B> {
    fn scheme(&self) -> &str {
        self.0.scheme()
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.0.default_endpoint(interface, unique)
    }

    async fn listen(&self, _: &Arc<dyn Runtime>, at: &Endpoint) -> io::Result<Box<dyn Listener>> {
        adapter::listen(&self.0, Anywhere, at).await
    }

    async fn connect(
        &self,
        _: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        adapter::connect(&*self.0, Anywhere, to).await
    }
}

/// These streams need no context.
#[derive(Clone)]
struct Anywhere;

impl Enter for Anywhere {
    fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

impl<S: AsyncRead + AsyncWrite + Send + 'static> Family<S> for Anywhere {
    fn adopt(&self, stream: S) -> Box<dyn Connection> {
        Box::new(StreamConnection(Box::pin(stream)))
    }
}

struct StreamConnection<S>(Pin<Box<S>>);

impl<S: AsyncRead + AsyncWrite + Send + 'static> Connection for StreamConnection<S> {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_write_vectored(cx, bytes)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_flush(cx)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_read(cx, into)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_close(cx)
    }
}

//! The adapter for tokio's traits.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::StreamBackend;
use crate::adapter::{self, Family, Inside};
use crate::reactor::Reactor;

/// The transport of a backend whose streams have tokio's traits.
///
/// A tokio stream moves only while its runtime does, and heartbeats must go on while the worker's is
/// busy. So this has a runtime of its own, on one thread, from its first use until it and its connections
/// have been dropped. The backend's methods and streams always run in that runtime's context, and may spawn
/// tasks and set timers. A socket or a task that the backend made before does not belong to it.
#[derive(Debug)]
pub struct TokioTransport<B> {
    backend: Arc<B>,
    reactor: Mutex<Option<Reactor>>,
}

impl<B: StreamBackend<Stream: AsyncRead + AsyncWrite>> TokioTransport<B> {
    /// Carries frames over `backend`'s streams.
    pub fn new(backend: B) -> Self {
        Self { backend: Arc::new(backend), reactor: Mutex::default() }
    }

    fn reactor(&self) -> io::Result<Reactor> {
        match &mut *self.reactor.lock() {
            Some(reactor) => Ok(reactor.clone()),
            none => Ok(none.insert(Reactor::start()?).clone()),
        }
    }
}

#[async_trait]
impl<B: StreamBackend<Stream: AsyncRead + AsyncWrite>> Transport for TokioTransport<B> {
    fn scheme(&self) -> &str {
        self.backend.scheme()
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.backend.default_endpoint(interface, unique)
    }

    async fn listen(&self, _: &Arc<dyn Runtime>, at: &Endpoint) -> io::Result<Box<dyn Listener>> {
        adapter::listen(&self.backend, self.reactor()?, at).await
    }

    async fn connect(
        &self,
        _: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        adapter::connect(&*self.backend, self.reactor()?, to).await
    }
}

impl<S: AsyncRead + AsyncWrite + Send + 'static> Family<S> for Reactor {
    fn adopt(&self, stream: S) -> Box<dyn Connection> {
        Box::new(StreamConnection(Inside::new(self, Box::pin(stream))))
    }
}

struct StreamConnection<S>(Inside<Reactor, Pin<Box<S>>>);

impl<S: AsyncRead + AsyncWrite + Send + 'static> Connection for StreamConnection<S> {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.poll(|stream| stream.as_mut().poll_write_vectored(cx, bytes))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll(|stream| stream.as_mut().poll_flush(cx))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut into = ReadBuf::new(into);
        let polled = self.0.poll(|stream| stream.as_mut().poll_read(cx, &mut into));
        polled.map_ok(|()| into.filled().len())
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll(|stream| stream.as_mut().poll_shutdown(cx))
    }
}

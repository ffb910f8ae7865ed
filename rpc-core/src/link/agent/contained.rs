//! Turns a transport's panics into errors, so that each ends no more than its own connection.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures_util::FutureExt;

use crate::kernel::address::Endpoint;
use crate::kernel::error::Error;
use crate::kernel::runtime::Runtime;
use crate::kernel::scope::guarded;
use crate::link::{Connection, Listener, Transport};

pub(super) fn contain(transport: Arc<dyn Transport>) -> Arc<dyn Transport> {
    Arc::new(ContainedTransport(transport))
}

fn to_io(panic: &Error) -> io::Error {
    io::Error::other(format!("the transport {}", panic.message()))
}

async fn finish<T>(operation: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let outcome = AssertUnwindSafe(operation).catch_unwind().await;
    outcome.map_err(|panic| to_io(&Error::from_panic(&*panic)))?
}

fn discard(value: impl Sized) {
    if let Err(error) = guarded(|| drop(value)) {
        tracing::warn!(error = %to_io(&error), "cannot close a connection or a listener");
    }
}

struct ContainedTransport(Arc<dyn Transport>);

#[async_trait]
impl Transport for ContainedTransport {
    fn scheme(&self) -> &str {
        self.0.scheme()
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.0.default_endpoint(interface, unique)
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        finish(async {
            let inner = self.0.listen(runtime, at).await?;
            Ok(Box::new(ContainedListener { endpoint: inner.endpoint(), inner: Some(inner) }) as _)
        })
        .await
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        finish(async { self.0.connect(runtime, to).await.map(ContainedConnection::boxed) }).await
    }
}

struct ContainedListener {
    endpoint: Endpoint,
    /// Taken only to be dropped.
    inner: Option<Box<dyn Listener>>,
}

impl Listener for ContainedListener {
    fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let Some(inner) = &mut self.inner else { return Poll::Pending };
        let accepted = guarded(|| inner.poll_accept(cx)).map_err(|panic| to_io(&panic))?;
        accepted.map_ok(ContainedConnection::boxed)
    }
}

impl Drop for ContainedListener {
    fn drop(&mut self) {
        discard(self.inner.take());
    }
}

struct ContainedConnection {
    /// Taken only to be dropped.
    inner: Option<Box<dyn Connection>>,
    /// Every later call fails with it, since not all callers act on an error.
    panic: Option<Error>,
}

impl ContainedConnection {
    fn boxed(inner: Box<dyn Connection>) -> Box<dyn Connection> {
        Box::new(Self { inner: Some(inner), panic: None })
    }

    #[inline]
    fn poll<T>(
        &mut self,
        poll: impl FnOnce(&mut dyn Connection) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let panic = match (&self.panic, &mut self.inner) {
            (Some(panic), _) => panic,
            (None, Some(inner)) => match guarded(|| poll(&mut **inner)) {
                Ok(polled) => return polled,
                Err(panic) => self.panic.insert(panic),
            },
            (None, None) => return Poll::Pending,
        };
        Poll::Ready(Err(to_io(panic)))
    }
}

impl Connection for ContainedConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(|inner| inner.poll_send(cx, bytes))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|inner| inner.poll_flush(cx))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll(|inner| inner.poll_recv(cx, into))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll(|inner| inner.try_recv(into))
    }

    fn try_recv_uninit<'a>(
        &mut self,
        into: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a mut [u8]>> {
        self.poll(|inner| inner.try_recv_uninit(into))
    }

    fn stop_watching(&mut self) {
        _ = self.poll(|inner| {
            inner.stop_watching();
            Poll::Ready(Ok(()))
        });
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|inner| inner.poll_close(cx))
    }
}

impl Drop for ContainedConnection {
    fn drop(&mut self) {
        discard(self.inner.take());
    }
}

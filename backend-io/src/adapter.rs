//! What the two adapters share: listening and connecting inside whatever context the streams need.

use std::any::Any;
use std::future::poll_fn;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use gradwire_core::Endpoint;
use gradwire_core::link::{Connection, Listener};

use crate::StreamBackend;

/// A family of I/O traits, for streams of type `S`.
pub(crate) trait Family<S>: Enter {
    fn adopt(&self, stream: S) -> Box<dyn Connection>;
}

/// The context in which a backend's code has to run.
pub(crate) trait Enter: Clone + Send + Sync + 'static {
    fn enter<T>(&self, work: impl FnOnce() -> T) -> T;
}

/// A value that is used and dropped only inside a context.
pub(crate) struct Inside<C: Enter, T> {
    /// Taken only to be dropped.
    value: Option<T>,
    context: C,
}

impl<C: Enter, T> Inside<C, T> {
    pub(crate) fn new(context: &C, value: T) -> Self {
        Self { value: Some(value), context: context.clone() }
    }

    pub(crate) fn poll<R>(&mut self, poll: impl FnOnce(&mut T) -> Poll<R>) -> Poll<R> {
        self.value.as_mut().map_or(Poll::Pending, |value| self.context.enter(|| poll(value)))
    }
}

impl<C: Enter, T> Drop for Inside<C, T> {
    fn drop(&mut self) {
        self.context.enter(|| self.value = None);
    }
}

async fn run<T>(context: &impl Enter, future: impl Future<Output = T>) -> T {
    let mut future = Inside::new(context, Box::pin(future));
    poll_fn(|cx| future.poll(|future| future.as_mut().poll(cx))).await
}

pub(crate) async fn listen<B: StreamBackend>(
    backend: &Arc<B>,
    family: impl Family<B::Stream>,
    at: &Endpoint,
) -> io::Result<Box<dyn Listener>> {
    let (listener, endpoint) = run(&family, async { backend.listen(at).await }).await?;
    let state = (listener, backend.clone(), family.clone());
    let accepted = stream::unfold(state, |(mut listener, backend, family)| async move {
        // The listener lives in this future, and must outlive a panic.
        let accepting = AssertUnwindSafe(async { backend.accept(&mut listener).await });
        let stream = accepting.catch_unwind().await.unwrap_or_else(|panic| Err(describe(&*panic)));
        Some((stream.map(|stream| family.adopt(stream)), (listener, backend, family)))
    });
    Ok(Box::new(Accepting { accepted: Inside::new(&family, accepted.boxed()), endpoint }))
}

fn describe(panic: &(dyn Any + Send)) -> io::Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    io::Error::other(format!("the transport panicked: {text}"))
}

pub(crate) async fn connect<B: StreamBackend>(
    backend: &B,
    family: impl Family<B::Stream>,
    to: &Endpoint,
) -> io::Result<Box<dyn Connection>> {
    run(&family, async { backend.connect(to).await.map(|stream| family.adopt(stream)) }).await
}

struct Accepting<C: Enter> {
    accepted: Inside<C, BoxStream<'static, io::Result<Box<dyn Connection>>>>,
    endpoint: Endpoint,
}

impl<C: Enter> Listener for Accepting<C> {
    fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let next = self.accepted.poll(|accepted| accepted.poll_next_unpin(cx));
        next.map(|next| next.unwrap_or_else(|| Err(io::ErrorKind::NotConnected.into())))
    }
}

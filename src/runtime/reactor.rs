//! Timers and readiness from async-io, the reactor under both smol and async-std.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use async_io::{Async, Timer};
use gradwire_core::{BoxFuture, Readiness};

pub(super) fn sleep_until(deadline: Instant) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        Timer::at(deadline).await;
    })
}

pub(super) fn watch(source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
    Ok(Box::new(Watched(Async::new_nonblocking(source)?)))
}

struct Watched(Async<Arc<dyn AsFd + Send + Sync>>);

impl Readiness for Watched {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_readable(cx)
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_writable(cx)
    }
}

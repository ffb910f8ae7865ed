//! A runtime that knows how much is still running on it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use gradwire_core::{BoxFuture, Readiness, Runtime};

pub(super) struct Counted {
    inner: Arc<dyn Runtime>,
    /// Each task, blocking job and ticker holds a clone.
    token: Arc<()>,
}

impl Counted {
    pub(super) fn new(inner: Arc<dyn Runtime>) -> Self {
        Self { inner, token: Arc::new(()) }
    }

    pub(super) fn running(&self) -> usize {
        Arc::strong_count(&self.token) - 1
    }
}

impl Runtime for Counted {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let token = self.token.clone();
        self.inner.spawn(Box::pin(async move {
            task.await;
            drop(token);
        }));
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        let token = self.token.clone();
        self.inner.spawn_blocking(Box::new(move || {
            job();
            drop(token);
        }))
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        self.inner.sleep_until(deadline)
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        self.inner.watch(source)
    }

    fn now(&self) -> Instant {
        self.inner.now()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.inner.fill_random(bytes)
    }

    fn wake_when_idle(&self, waker: &Waker) {
        self.inner.wake_when_idle(waker);
    }

    fn every(
        &self,
        period: Duration,
        tick: Box<dyn FnMut() + Send>,
    ) -> io::Result<Box<dyn Send + Sync>> {
        Ok(Box::new((self.inner.every(period, tick)?, self.token.clone())))
    }
}

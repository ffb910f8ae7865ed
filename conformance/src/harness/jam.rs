//! A runtime that can be made to behave as if every one of its threads were computing.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use gradwire_core::{BoxFuture, Readiness, Runtime};
use parking_lot::Mutex;

use super::{Counter, DropGuard};

/// Really blocks every thread of `runtime` until the guard is dropped, which stops whatever reaches
/// that runtime behind a [`Jam`]'s back.
pub(crate) fn occupy_all_threads(runtime: &dyn Runtime) -> DropGuard {
    let (started, released) = (Counter::new(), Counter::new());
    for _ in 0..64.max(4 * thread::available_parallelism().map_or(1, usize::from)) {
        let (started, released) = (started.clone(), released.clone());
        runtime.spawn(Box::pin(async move {
            started.add();
            while released.get() == 0 {
                thread::sleep(Duration::from_millis(5));
            }
        }));
    }
    // Nothing says how many threads there are. One that comes late only makes the case more lenient.
    let mut seen = 0;
    while seen == 0 || seen < started.get() {
        seen = started.get();
        thread::sleep(Duration::from_millis(50));
    }
    released.on_drop()
}

/// While it is `Some`, no task runs and no event is delivered. It keeps the wakers for afterwards.
#[derive(Clone, Default)]
pub(crate) struct Jam {
    held: Arc<Mutex<Option<Vec<Waker>>>>,
    /// Each task that is being polled holds a clone.
    polling: Arc<Mutex<Arc<()>>>,
}

impl Jam {
    pub(crate) fn wrap(&self, inner: Arc<dyn Runtime>) -> Arc<dyn Runtime> {
        Arc::new(Jammable { inner, jam: self.clone() })
    }

    /// Returns once the polls that were under way have ended.
    pub(crate) fn begin(&self) {
        *self.held.lock() = Some(Vec::new());
        let earlier = std::mem::take(&mut *self.polling.lock());
        while Arc::strong_count(&earlier) > 1 {
            thread::yield_now();
        }
    }

    pub(crate) fn end(&self) {
        let held = self.held.lock().take();
        held.into_iter().flatten().for_each(Waker::wake);
    }

    fn unless_jammed<T>(
        &self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if let Some(held) = &mut *self.held.lock() {
            if !held.iter().any(|waker| waker.will_wake(cx.waker())) {
                held.push(cx.waker().clone());
            }
            return Poll::Pending;
        }
        poll(cx)
    }
}

struct Jammable<T> {
    inner: T,
    jam: Jam,
}

impl Runtime for Jammable<Arc<dyn Runtime>> {
    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        let jam = self.jam.clone();
        let task = poll_fn(move |cx| {
            let _polling = jam.polling.lock().clone();
            jam.unless_jammed(cx, |cx| task.as_mut().poll(cx))
        });
        self.inner.spawn(Box::pin(task));
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.inner.spawn_blocking(job)
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        self.inner.sleep_until(deadline)
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        Ok(Box::new(Jammable { inner: self.inner.watch(source)?, jam: self.jam.clone() }))
    }
}

impl Readiness for Jammable<Box<dyn Readiness>> {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.jam.unless_jammed(cx, |cx| self.inner.poll_readable(cx))
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.jam.unless_jammed(cx, |cx| self.inner.poll_writable(cx))
    }
}

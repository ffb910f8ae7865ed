//! The adapter for tokio.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;
use std::{fmt, io};

use gradwire_core::{BoxFuture, Error, ErrorKind, Readiness, Result, Runtime};
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};

use super::threads::Threads;

/// Runs workers on tokio.
pub struct Tokio {
    handle: Handle,
    owned: Option<tokio::runtime::Runtime>,
    threads: Threads,
}

impl Tokio {
    /// Uses the runtime that this code is running in, or else starts one.
    pub fn new() -> Result<Self> {
        Handle::try_current().map_or_else(|_| Self::start(), |handle| Ok(Self::on(handle)))
    }

    /// Uses a host program's runtime, which must have I/O and time enabled and be kept running.
    pub fn on(handle: Handle) -> Self {
        Self { handle, owned: None, threads: Threads::default() }
    }

    /// Starts a runtime with a thread for each core, which ends when this value is dropped.
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread().enable_all().thread_name("gradwire").build();
        let runtime = runtime
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot start tokio: {error}")))?;
        Ok(Self {
            handle: runtime.handle().clone(),
            owned: Some(runtime),
            threads: Threads::default(),
        })
    }

    /// Has `spawn` make the threads for blocking work. It is to run what it is given on a new thread.
    ///
    /// So it chooses their stacks, and can set up and tear down state of their own around the work.
    #[must_use]
    pub fn with_threads(
        mut self,
        spawn: impl Fn(Box<dyn FnOnce() + Send>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.threads = Threads::spawned_by(spawn);
        self
    }
}

impl Drop for Tokio {
    // The last reference is often dropped by one of the runtime's own tasks, which must not wait for it.
    fn drop(&mut self) {
        if let Some(runtime) = self.owned.take() {
            runtime.shutdown_background();
        }
    }
}

impl fmt::Debug for Tokio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokio").finish_non_exhaustive()
    }
}

impl Runtime for Tokio {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.handle.spawn(task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        let handle = self.handle.clone();
        self.threads.run(Box::new(move || {
            let _entered = handle.enter();
            job();
        }))
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        let _entered = self.handle.enter();
        Box::pin(tokio::time::sleep_until(deadline.into()))
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        let _entered = self.handle.enter();
        let source = Source { descriptor: source.as_fd().as_raw_fd(), _owner: source };
        #[allow(
            deprecated,
            reason = "`Source` keeps one descriptor open, which is all that it asks"
        )]
        Ok(Box::new(Watched(AsyncFd::new(source)?)))
    }

    fn wake_when_idle(&self, waker: &Waker) {
        // Its first poll hands the waker to the scheduler, to be woken once the queue is empty.
        if pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }
}

struct Source {
    descriptor: RawFd,
    _owner: Arc<dyn AsFd + Send + Sync>,
}

impl AsRawFd for Source {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor
    }
}

struct Watched(AsyncFd<Source>);

impl Readiness for Watched {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_read_ready(cx).map_ok(|mut event| event.clear_ready())
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_write_ready(cx).map_ok(|mut event| event.clear_ready())
    }
}

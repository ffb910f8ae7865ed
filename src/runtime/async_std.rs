//! The adapter for async-std.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use gradwire_core::{BoxFuture, Readiness, Runtime};

use super::reactor;
use super::threads::Threads;

/// Runs workers on async-std. Its authors have discontinued it, so prefer smol for new programs.
#[derive(Default)]
pub struct AsyncStd {
    threads: Threads,
}

impl AsyncStd {
    /// Uses async-std's global executor.
    pub fn new() -> Self {
        Self::default()
    }
}

impl fmt::Debug for AsyncStd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncStd").finish_non_exhaustive()
    }
}

impl Runtime for AsyncStd {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        async_std::task::spawn(task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.threads.run(job)
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        reactor::sleep_until(deadline)
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        reactor::watch(source)
    }
}

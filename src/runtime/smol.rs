//! The adapter for smol.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use gradwire_core::{BoxFuture, Readiness, Runtime};

use super::reactor;
use super::threads::Threads;

/// Runs workers on smol.
#[derive(Default)]
pub struct Smol {
    executor: Option<Arc<smol::Executor<'static>>>,
    threads: Threads,
}

impl Smol {
    /// Uses smol's global executor, which has one thread unless `SMOL_THREADS` says otherwise.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses a host program's executor, which must be kept running.
    pub fn on(executor: Arc<smol::Executor<'static>>) -> Self {
        Self { executor: Some(executor), threads: Threads::default() }
    }
}

impl fmt::Debug for Smol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Smol").finish_non_exhaustive()
    }
}

impl Runtime for Smol {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        match &self.executor {
            Some(executor) => executor.spawn(task).detach(),
            None => smol::spawn(task).detach(),
        }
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

//! The runtime of a Python worker: tokio, and a pool that grows slowly while handlers are quick.
//!
//! Quick handlers on many threads only pass the GIL around, which costs more than they do. So while one
//! has just begun, a further thread starts after a pause, by which time the first has often done its job.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, thread};

use gradwire::runtime::Tokio;
use gradwire::{BoxFuture, Error, ErrorKind, Readiness, Result, Runtime};
use parking_lot::Mutex;

use crate::process::Process;

const PAUSE: Duration = Duration::from_micros(200);

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Paced {
    pool: Arc<Pool>,
    owned: Option<tokio::runtime::Runtime>,
}

struct Pool {
    tokio: Tokio,
    /// One for each thread that the core has asked for, so its limits bound them. While there are any,
    /// a thread is on its way to take the first.
    delayed: Mutex<VecDeque<Job>>,
}

impl Paced {
    /// tokio's threads only move bytes, and while they poll they take cores from torch, so there are few.
    pub(crate) fn start() -> Result<Self> {
        let threads =
            thread::available_parallelism().map_or(1, |cores| cores.get() / 8).clamp(1, 4);
        let owned = (tokio::runtime::Builder::new_multi_thread().worker_threads(threads))
            .enable_all()
            .thread_name("gradwire")
            .build()
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot start tokio: {error}")))?;
        let tokio = Tokio::on(owned.handle().clone())
            .with_threads(|work| Process::spawn("gradwire-pool", work));
        Ok(Self { pool: Arc::new(Pool { tokio, delayed: Mutex::default() }), owned: Some(owned) })
    }
}

impl Drop for Paced {
    // One of its own tasks may be the last to hold it, and must not wait for it.
    fn drop(&mut self) {
        self.owned.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

fn is_busy() -> bool {
    Process::current().handler_began.lock().is_some_and(|began| began.elapsed() < PAUSE)
}

impl Pool {
    fn start_next(self: &Arc<Self>) -> io::Result<()> {
        let pool = self.clone();
        self.tokio.spawn_blocking(Box::new(move || pool.take_next()))
    }

    fn take_next(self: Arc<Self>) {
        if is_busy() {
            thread::sleep(PAUSE);
        }
        loop {
            let mut delayed = self.delayed.lock();
            let (job, is_last) = (delayed.pop_front(), delayed.is_empty());
            drop(delayed);
            // If the system gives no further thread, this one takes the rest in turn.
            let is_relieved = is_last || self.start_next().is_ok();
            job.into_iter().for_each(|job| job());
            if is_relieved {
                return;
            }
        }
    }
}

impl Runtime for Paced {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.pool.tokio.spawn(task);
    }

    fn spawn_blocking(&self, job: Job) -> io::Result<()> {
        if !is_busy() {
            return self.pool.tokio.spawn_blocking(job);
        }
        let mut delayed = self.pool.delayed.lock();
        if delayed.is_empty() {
            self.pool.start_next()?;
        }
        delayed.push_back(job);
        Ok(())
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        self.pool.tokio.sleep_until(deadline)
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        self.pool.tokio.watch(source)
    }

    fn wake_when_idle(&self, waker: &Waker) {
        self.pool.tokio.wake_when_idle(waker);
    }
}

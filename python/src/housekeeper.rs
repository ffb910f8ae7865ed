//! One thread for what needs the GIL soon but not at once, so that it is taken seldom.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

/// How long chores gather. In a busy worker, others have done most of them by then.
const PAUSE: Duration = Duration::from_millis(5);

pub(crate) trait Chore: Send + Sync {
    fn is_due(&self) -> bool;
    fn run(&self, py: Python<'_>);
}

/// What waits here existed already, so it needs no bound of its own.
#[derive(Default)]
pub(crate) struct Housekeeper {
    waiting: Mutex<Waiting>,
    added: Condvar,
    is_started: AtomicBool,
}

#[derive(Default)]
struct Waiting {
    garbage: Vec<Py<PyAny>>,
    chores: Vec<Arc<dyn Chore>>,
}

impl Housekeeper {
    /// Calls `spawn` until that has once succeeded.
    pub(crate) fn start(&self, spawn: impl FnOnce() -> io::Result<()>) {
        if !self.is_started.load(Relaxed) && !self.is_started.swap(true, Relaxed) {
            self.is_started.store(spawn().is_ok(), Relaxed);
        }
    }

    pub(crate) fn discard(&self, object: Py<PyAny>) {
        self.waiting.lock().garbage.push(object);
        self.added.notify_one();
    }

    pub(crate) fn add(&self, chore: Arc<dyn Chore>) {
        self.waiting.lock().chores.push(chore);
        self.added.notify_one();
    }

    /// Drops the garbage on this thread, which has the GIL anyway.
    pub(crate) fn collect(&self, py: Python<'_>) {
        // An object may hold references, whose values then become garbage in turn.
        let take = || Some(mem::take(&mut self.waiting.lock().garbage)).filter(|it| !it.is_empty());
        std::iter::from_fn(take).flatten().for_each(|object| object.drop_ref(py));
    }

    /// The thread's life. `attach` runs what it is given with the GIL.
    pub(crate) fn run(&self, attach: impl Fn(&dyn Fn(Python<'_>))) {
        loop {
            let is_idle = |it: &mut Waiting| it.garbage.is_empty() && it.chores.is_empty();
            self.added.wait_while(&mut self.waiting.lock(), is_idle);
            thread::sleep(PAUSE);
            let mut chores = mem::take(&mut self.waiting.lock().chores);
            chores.retain(|chore| chore.is_due());
            if !chores.is_empty() || !self.waiting.lock().garbage.is_empty() {
                attach(&|py| {
                    self.collect(py);
                    chores.iter().for_each(|chore| chore.run(py));
                });
            }
        }
    }
}

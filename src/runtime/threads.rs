//! Threads for blocking jobs.
//!
//! The runtimes' own pools queue jobs past a few hundred threads, which would deadlock blocking
//! handlers that wait for each other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How long a thread waits for another job before it ends.
const LINGER: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

type Spawn = Box<dyn Fn(Job) -> io::Result<()> + Send + Sync>;

/// Gives each job an idle thread, or else a new one.
pub(super) struct Threads(Arc<Shared>, Spawn);

impl Default for Threads {
    fn default() -> Self {
        Self::spawned_by(|work| {
            thread::Builder::new().name("gradwire-pool".into()).spawn(work).map(drop)
        })
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Never more than there are idle threads.
    jobs: VecDeque<Job>,
    idle: usize,
    closed: bool,
}

impl Threads {
    pub(super) fn spawned_by(
        spawn: impl Fn(Job) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::default(), Box::new(spawn))
    }

    pub(super) fn run(&self, job: Job) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if state.jobs.len() < state.idle {
            state.jobs.push_back(job);
            drop(state);
            self.0.changed.notify_one();
            return Ok(());
        }
        drop(state);
        let shared = self.0.clone();
        let work = move || {
            job();
            shared.take_more_jobs();
        };
        self.1(Box::new(work))
    }
}

impl Shared {
    fn take_more_jobs(&self) {
        let mut state = self.state.lock();
        loop {
            state.idle += 1;
            self.changed.wait_while_for(&mut state, |s| s.jobs.is_empty() && !s.closed, LINGER);
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else { return };
            MutexGuard::unlocked(&mut state, job);
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.changed.notify_all();
    }
}

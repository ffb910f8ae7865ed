//! Limits how many blocking jobs compute at once. A job that waits for a call does not count.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::{Error, ErrorKind, Result};
use super::runtime::Runtime;

/// Gets `Ok` on a thread of the pool, or else the reason why it will not get one.
pub(crate) type Job = Box<dyn FnOnce(Result<()>) + Send>;

thread_local! {
    static MEMBER_OF: RefCell<Option<Arc<Pool>>> = const { RefCell::new(None) };
}

pub(crate) struct Pool {
    runtime: Arc<dyn Runtime>,
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    computing: usize,
    /// Each is an admitted request or a task of the program's own, which bounds their number.
    queue: VecDeque<Job>,
}

impl Pool {
    pub(crate) fn new(runtime: Arc<dyn Runtime>, limit: usize) -> Arc<Self> {
        Arc::new(Self { runtime, limit, state: Mutex::default() })
    }

    pub(crate) fn submit(self: &Arc<Self>, job: Job) {
        self.state.lock().queue.push_back(job);
        self.start_thread_if_needed();
    }

    fn start_thread_if_needed(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.computing >= self.limit || state.queue.is_empty() {
            return;
        }
        state.computing += 1;
        drop(state);
        let pool = self.clone();
        if let Err(cause) = self.runtime.spawn_blocking(Box::new(move || pool.work())) {
            let mut state = self.state.lock();
            state.computing -= 1;
            // With no thread left to take them, the jobs would wait for ever.
            let stranded = (state.computing == 0).then(|| std::mem::take(&mut state.queue));
            drop(state);
            let error =
                Error::new(ErrorKind::Overloaded, format!("cannot start a thread: {cause}"));
            stranded.into_iter().flatten().for_each(|job| job(Err(error.clone())));
        }
    }

    fn work(self: Arc<Self>) {
        let outer = MEMBER_OF.replace(Some(self.clone()));
        while let Some(job) = self.next_or_retire() {
            job(Ok(()));
        }
        MEMBER_OF.set(outer);
    }

    fn next_or_retire(&self) -> Option<Job> {
        let mut state = self.state.lock();
        let job = if state.computing > self.limit { None } else { state.queue.pop_front() };
        state.computing -= usize::from(job.is_none());
        job
    }

    /// Lets another job have this thread's place, if it has one, until the result is dropped.
    pub(crate) fn step_aside() -> Option<Aside> {
        let pool = MEMBER_OF.take()?;
        pool.state.lock().computing -= 1;
        pool.start_thread_if_needed();
        Some(Aside(pool))
    }
}

pub(crate) struct Aside(Arc<Pool>);

impl Drop for Aside {
    // It resumes at once even if the pool is full: those that fill it may be waiting for its locks.
    fn drop(&mut self) {
        self.0.state.lock().computing += 1;
        MEMBER_OF.set(Some(self.0.clone()));
    }
}

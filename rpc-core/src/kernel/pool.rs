//! Limits how many blocking jobs compute at once, and how many threads they have in all.
//!
//! A job that waits for a call keeps its thread, but gives its place to another. Nested jobs have
//! more threads than top-level ones, since those that wait may be waiting for them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::agent::Priority;
use super::error::{Error, ErrorKind, Result};
use super::runtime::Runtime;
use super::scope::guarded;

/// Gets `Ok` on a thread of the pool, or else the reason why it will not get one.
pub(crate) type Job = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId(u64);

thread_local! {
    static MEMBER_OF: RefCell<Option<Arc<Pool>>> = const { RefCell::new(None) };
}

/// How many threads a pool may have in each state.
#[derive(Clone, Copy, Default)]
pub(crate) struct Threads {
    pub(crate) computing: usize,
    pub(crate) waiting: usize,
}

pub(crate) struct Pool {
    runtime: Arc<dyn Runtime>,
    limit: Threads,
    state: Mutex<State>,
}

/// Each job is an admitted request or a task of the program's own, which bounds their number.
#[derive(Default)]
struct State {
    threads: Threads,
    last_id: JobId,
    top_level: BTreeMap<JobId, Job>,
    nested: BTreeMap<JobId, Job>,
}

impl Pool {
    pub(crate) fn new(runtime: Arc<dyn Runtime>, limit: Threads) -> Arc<Self> {
        Arc::new(Self { runtime, limit, state: Mutex::default() })
    }

    /// A pool for the library's own errands. It has threads only while there are some.
    pub(crate) fn of_helpers(runtime: Arc<dyn Runtime>, threads: usize) -> Arc<Self> {
        Self::new(runtime, Threads { computing: threads, waiting: 2 * threads })
    }

    /// Runs `work` on the pool, or as a last resort here, if the system will not give it any thread.
    pub(crate) fn run(self: &Arc<Self>, work: impl FnOnce() + Send + 'static) {
        self.submit(Priority::TopLevel, Box::new(|_| drop(guarded(work))));
    }

    pub(crate) fn submit(self: &Arc<Self>, priority: Priority, job: Job) -> JobId {
        let mut state = self.state.lock();
        state.last_id.0 += 1;
        let id = state.last_id;
        match priority {
            Priority::TopLevel => state.top_level.insert(id, job),
            Priority::Nested | Priority::Control => state.nested.insert(id, job),
        };
        drop(state);
        self.start_thread_if_needed();
        id
    }

    /// Takes a job back, unless it has started.
    pub(crate) fn withdraw(&self, id: JobId) -> Option<Job> {
        let mut state = self.state.lock();
        state.top_level.remove(&id).or_else(|| state.nested.remove(&id))
    }

    /// The queue with the oldest job that may start.
    fn next_queue<'a>(&self, state: &'a mut State) -> Option<&'a mut BTreeMap<JobId, Job>> {
        let top_level =
            (state.threads.waiting < self.limit.waiting / 2).then_some(&mut state.top_level);
        let queues = top_level.into_iter().chain([&mut state.nested]);
        queues.filter(|queue| !queue.is_empty()).min_by_key(|queue| queue.keys().next().copied())
    }

    fn start_thread_if_needed(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let Threads { computing, waiting } = state.threads;
        if computing >= self.limit.computing || self.next_queue(&mut state).is_none() {
            return;
        }
        let cause =
            if computing + waiting >= self.limit.computing.saturating_add(self.limit.waiting) {
                format!("`Limits::waiting_threads` ({}) are waiting for calls", self.limit.waiting)
            } else {
                state.threads.computing += 1;
                drop(state);
                let pool = self.clone();
                let Err(cause) = self.runtime.spawn_blocking(Box::new(move || pool.work())) else {
                    return;
                };
                state = self.state.lock();
                state.threads.computing -= 1;
                cause.to_string()
            };
        if state.threads.computing > 0 {
            return;
        }
        // No thread will take these. Those that are waiting will take the top-level ones in the end.
        let mut stranded = std::mem::take(&mut state.nested);
        if state.threads.waiting == 0 {
            stranded.append(&mut state.top_level);
        }
        drop(state);
        let error = Error::new(ErrorKind::Overloaded, format!("cannot start a thread: {cause}"));
        stranded.into_values().for_each(|job| job(Err(error.clone())));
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
        let has_place = state.threads.computing <= self.limit.computing;
        let job = self.next_queue(&mut state).filter(|_| has_place).and_then(BTreeMap::pop_first);
        state.threads.computing -= usize::from(job.is_none());
        job.map(|(_, job)| job)
    }

    /// Lets another job have this thread's place, if it has one, until the result is dropped.
    pub(crate) fn step_aside() -> Option<Aside> {
        let pool = MEMBER_OF.take()?;
        let mut state = pool.state.lock();
        state.threads.computing -= 1;
        state.threads.waiting += 1;
        drop(state);
        pool.start_thread_if_needed();
        Some(Aside(pool))
    }
}

pub(crate) struct Aside(Arc<Pool>);

impl Drop for Aside {
    // It resumes at once even if the pool is full: those that fill it may be waiting for its locks.
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.threads.computing += 1;
        state.threads.waiting -= 1;
        drop(state);
        self.0.start_thread_if_needed();
        MEMBER_OF.set(Some(self.0.clone()));
    }
}

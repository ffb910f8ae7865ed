//! Runs a worker's background work, and counts all its work so that `sync` can tell when it has ended.

use std::cell::RefCell;
use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use event_listener::Event;
use futures_util::future::{AbortHandle, Abortable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::agent::Canceller;
use super::error::{Error, Result};
use super::future::{Promise, RpcFuture, oneshot};
use super::identity::WorkerInfo;
use super::latch::Latch;
use super::pool::Pool;
use super::runtime::Runtime;
use super::scope::{Ambients, RequestState, Scope, guarded};

type Capture = Box<dyn Fn() -> Ambients + Send + Sync>;

thread_local! {
    /// Set when the blocking job that this thread runs, or last ran, is given up.
    static JOB_CANCELLED: RefCell<Option<Arc<Latch<()>>>> = const { RefCell::new(None) };
}

/// Ends when nobody waits any more for this thread's blocking job, or at once if it has none.
pub(super) async fn job_cancelled() {
    if let Some(cancelled) = JOB_CANCELLED.with_borrow(Clone::clone) {
        cancelled.wait().await;
    }
}

pub(crate) struct Tasks {
    pub(crate) runtime: Arc<dyn Runtime>,
    worker: WorkerInfo,
    pool: Arc<Pool>,
    capture: Capture,
    begun: AtomicU64,
    ended: AtomicU64,
    idle: Event,
    idle_watchers: AtomicUsize,
    stopped: AtomicBool,
    running: Mutex<FxHashMap<ActivityId, AbortHandle>>,
}

/// One piece of work that keeps its worker from being idle: a call, a handler or a task.
pub(crate) struct Activity {
    tasks: Arc<Tasks>,
    pub(crate) id: ActivityId,
}

/// How many activities its worker had begun before this one. A call is known by it on both ends.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ActivityId(pub(crate) u64);

impl Drop for Activity {
    fn drop(&mut self) {
        let tasks = &self.tasks;
        let ended = tasks.ended.fetch_add(1, SeqCst) + 1;
        if tasks.idle_watchers.load(SeqCst) > 0 && ended == tasks.begun.load(SeqCst) {
            tasks.idle.notify(usize::MAX);
        }
    }
}

/// A task's work and what must outlast it. Fields drop in this order, however the task ends.
struct Task<W, T> {
    work: W,
    promise: Promise<T>,
    _listed: Option<Listed>,
    activity: Activity,
}

struct Listed(Arc<Tasks>, ActivityId);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

impl Tasks {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        worker: WorkerInfo,
        blocking_threads: usize,
        capture: Capture,
    ) -> Arc<Self> {
        Arc::new(Self {
            pool: Pool::new(runtime.clone(), blocking_threads),
            runtime,
            worker,
            capture,
            begun: AtomicU64::new(0),
            ended: AtomicU64::new(0),
            idle: Event::new(),
            idle_watchers: AtomicUsize::new(0),
            stopped: AtomicBool::new(false),
            running: Mutex::default(),
        })
    }

    pub(crate) fn begin(self: &Arc<Self>) -> Activity {
        Activity { id: ActivityId(self.begun.fetch_add(1, SeqCst)), tasks: self.clone() }
    }

    /// Waits until no activity is left, and gives the id that the next will have.
    pub(crate) async fn idle(&self) -> Result<ActivityId> {
        struct Watching<'a>(&'a AtomicUsize);
        impl Drop for Watching<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.idle_watchers.fetch_add(1, SeqCst);
        let _watching = Watching(&self.idle_watchers);
        loop {
            let changed = self.idle.listen();
            self.check_running()?;
            // `ended` is read first, so the two are equal only if they were so at one moment.
            let ended = self.ended.load(SeqCst);
            if ended == self.begun.load(SeqCst) {
                return Ok(ActivityId(ended));
            }
            changed.await;
        }
    }

    /// How many activities have not ended.
    pub(crate) fn active(&self) -> u64 {
        let ended = self.ended.load(SeqCst);
        self.begun.load(SeqCst) - ended
    }

    /// How many async tasks have not ended.
    pub(crate) fn running(&self) -> usize {
        self.running.lock().len()
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        if self.stopped.load(SeqCst) { Err(Error::not_running(&self.worker)) } else { Ok(()) }
    }

    /// The scope of work that the running code starts: its context and trace, but not its deadline.
    pub(crate) fn inherited_scope(&self) -> Scope {
        let request =
            RequestState { nested: RequestState::current().nested, ..self.request_state() };
        Scope { request, ambients: (self.capture)() }
    }

    pub(crate) fn request_state(&self) -> RequestState {
        RequestState {
            worker: Some(self.worker.incarnation()),
            on_executor: true,
            ..RequestState::default()
        }
    }

    /// Runs one of the library's own tasks to its end, outside any request's scope.
    pub(crate) fn spawn_internal(
        self: &Arc<Self>,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let scope = Scope { request: self.request_state(), ambients: Ambients::new() };
        let task = async {
            task.await;
            Ok(())
        };
        self.spawn(scope, task).detach();
    }

    pub(crate) fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        scope: Scope,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> RpcFuture<T> {
        let activity = self.begin();
        let (abort, aborted) = AbortHandle::new_pair();
        self.running.lock().insert(activity.id, abort.clone());
        let listed = Listed(self.clone(), activity.id);
        if let Err(error) = self.check_running() {
            return RpcFuture::finished(self, Err(error));
        }
        let (promise, receiver) = oneshot();
        let work = Abortable::new(work, aborted);
        let task = Task { work, promise, _listed: Some(listed), activity };
        self.runtime.spawn(Box::pin(async move {
            let task = task;
            let tasks = &task.activity.tasks;
            let work = async {
                let stopped =
                    |_| Err(tasks.check_running().err().unwrap_or_else(Promise::<T>::lost));
                task.work.await.unwrap_or_else(stopped)
            };
            let outcome = scope.surround(pin!(work)).await;
            drop(scope);
            task.promise.complete(outcome);
        }));
        RpcFuture::new(self, receiver, Canceller::new(move || abort.abort()))
    }

    /// Runs `work` on the pool, unless the returned future is dropped before its turn.
    pub(crate) fn spawn_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        mut scope: Scope,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> RpcFuture<T> {
        scope.request.on_executor = false;
        let cancelled = Arc::new(Latch::default());
        let (promise, receiver) = oneshot();
        let task = Task { work, promise, _listed: None, activity: self.begin() };
        let skip = cancelled.clone();
        self.pool.submit(Box::new(move |turn| {
            // Only a user's destructor can panic out here, and it must not take the thread along.
            let _ = guarded(move || {
                let task = task;
                if skip.get().is_some() {
                    return;
                }
                JOB_CANCELLED.set(Some(skip));
                let turn = turn.and_then(|()| task.activity.tasks.check_running());
                let outcome = turn.and_then(|()| scope.enter(task.work)?);
                drop(scope);
                task.promise.complete(outcome);
            });
        }));
        RpcFuture::new(self, receiver, Canceller::new(move || _ = cancelled.set(())))
    }

    /// Drops every async task, and refuses new work. Says whether this was the first call.
    pub(crate) fn stop(&self) -> bool {
        let first = !self.stopped.swap(true, SeqCst);
        let running: Vec<_> = self.running.lock().values().cloned().collect();
        running.iter().for_each(AbortHandle::abort);
        self.idle.notify(usize::MAX);
        first
    }
}

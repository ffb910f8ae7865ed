//! Runs a worker's background work, and drops what it leaves behind.

use std::cell::RefCell;
use std::future::Future;
use std::mem::needs_drop;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, ready};

use futures_util::future::{AbortHandle, Abortable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::activity::{Activities, Activity, ActivityId};
use super::agent::{Canceller, Priority};
use super::buffer::Buffer;
use super::deferral::Deferral;
use super::disposal::LargeStacks;
use super::error::{Error, Result};
use super::future::{Promise, RpcFuture, oneshot};
use super::identity::WorkerInfo;
use super::latch::Latch;
use super::message::Message;
use super::pool::{Pool, Threads};
use super::resumable;
use super::runtime::Runtime;
use super::scope::{Ambients, RequestState, Scope};

/// How many threads run the destructors that could not run where their values were dropped.
const CLEANERS: usize = 2;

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
    pub(crate) activities: Arc<Activities>,
    large_stacks: LargeStacks,
    cleaners: Arc<Pool>,
    stopped: AtomicBool,
    running: Mutex<FxHashMap<ActivityId, AbortHandle>>,
}

/// Where the task that waits for a blocking job is polled once that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiter {
    StaysOnExecutor,
    /// Only for a task whose rest does not need its executor's thread.
    GoesOnInPool,
}

/// A task's work and what must outlast it. Fields drop in this order, however the task ends.
struct Task<W, T> {
    work: W,
    promise: Promise<T>,
    _listed: Option<Listed>,
    _activity: Activity,
}

struct Listed(Arc<Tasks>, ActivityId);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

/// A user's future, which is [disposed of](Tasks::dispose_here) if it is dropped before it has ended.
pub(crate) struct Disposing<O: Deref<Target = Tasks>, F: ?Sized> {
    tasks: O,
    future: Option<Pin<Box<F>>>,
}

impl<O: Deref<Target = Tasks>, F: ?Sized> Disposing<O, F> {
    pub(crate) fn new(tasks: O, future: Pin<Box<F>>) -> Self {
        Self { tasks, future: Some(future) }
    }
}

impl<O: Deref<Target = Tasks> + Unpin, F: Future + ?Sized> Future for Disposing<O, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let output =
            ready!(self.future.as_mut().map_or(Poll::Pending, |future| future.as_mut().poll(cx)));
        self.future = None;
        Poll::Ready(output)
    }
}

impl<O: Deref<Target = Tasks>, F: ?Sized> Drop for Disposing<O, F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.tasks.dispose_here(future);
        }
    }
}

impl Tasks {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        worker: WorkerInfo,
        threads: Threads,
        capture: Capture,
    ) -> Arc<Self> {
        Arc::new(Self {
            pool: Pool::new(runtime.clone(), threads),
            cleaners: Pool::of_helpers(runtime.clone(), CLEANERS),
            runtime,
            worker,
            capture,
            activities: Arc::default(),
            large_stacks: LargeStacks::default(),
            stopped: AtomicBool::new(false),
            running: Mutex::default(),
        })
    }

    /// Begins an activity on behalf of the running code.
    pub(crate) fn begin(&self) -> Activity {
        self.activities.begin(|| RequestState::current().is_late)
    }

    /// Waits until no activity is left, and gives the id that the next will have.
    pub(crate) async fn idle(&self) -> Result<ActivityId> {
        self.activities.idle(|| self.check_running()).await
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
        let RequestState { nested, holds_thread, is_late, .. } = RequestState::current();
        let request = RequestState { nested, holds_thread, is_late, ..self.request_state() };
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
        let request = RequestState { is_late: true, ..self.request_state() };
        let scope = Scope { request, ambients: Ambients::new() };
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
        let activity = self.activities.begin(|| scope.request.is_late);
        let (abort, aborted) = AbortHandle::new_pair();
        self.running.lock().insert(activity.id, abort.clone());
        let listed = Listed(self.clone(), activity.id);
        if let Err(error) = self.check_running() {
            self.dispose(work);
            return RpcFuture::finished(self, Err(error));
        }
        let (promise, receiver) = oneshot();
        let work = Abortable::new(Disposing::new(self.clone(), Box::pin(work)), aborted);
        let (task, tasks) =
            (Task { work, promise, _listed: Some(listed), _activity: activity }, self.clone());
        self.runtime.spawn(Box::pin(async move {
            let task = task;
            let work = async {
                let stopped =
                    |_| Err(tasks.check_running().err().unwrap_or_else(Promise::<T>::lost));
                task.work.await.unwrap_or_else(stopped)
            };
            let outcome = scope.surround(pin!(work)).await;
            drop(scope);
            tasks.complete(task.promise, outcome);
        }));
        RpcFuture::new(self, receiver, Canceller::new(move || abort.abort()))
    }

    /// Runs `work` on the pool. Dropping the returned future before its turn drops it at once.
    pub(crate) fn spawn_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        scope: Scope,
        priority: Priority,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> RpcFuture<T> {
        self.submit(scope, priority, Waiter::StaysOnExecutor, work)
    }

    pub(crate) fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        mut scope: Scope,
        priority: Priority,
        waiter: Waiter,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> RpcFuture<T> {
        (scope.request.on_executor, scope.request.holds_thread) = (false, true);
        let cancelled = Arc::new(Latch::default());
        let (promise, receiver) = oneshot();
        let activity = self.activities.begin(|| scope.request.is_late);
        let task = Task { work, promise, _listed: None, _activity: activity };
        let (tasks, skip) = (self.clone(), cancelled.clone());
        let job = move |turn: Result<()>| {
            let task = task;
            let may_resume = waiter == Waiter::GoesOnInPool && turn.is_ok();
            let turn = turn.and_then(|()| tasks.check_running());
            let outcome = if turn.is_ok() && skip.get().is_none() {
                JOB_CANCELLED.set(Some(skip));
                scope.enter(task.work).and_then(|outcome| outcome)
            } else {
                tasks.dispose(task.work);
                turn.and_then(|()| Err(Promise::<T>::lost()))
            };
            tasks.dispose(scope);
            if !may_resume {
                return tasks.complete(task.promise, outcome);
            }
            let (unheard, waiter) = resumable::claim(|| task.promise.complete(outcome));
            unheard.into_iter().for_each(|value| tasks.dispose(value));
            drop((task._activity, waiter));
        };
        let (tasks, id) = (self.clone(), self.pool.submit(priority, Box::new(job)));
        let cancel = move || {
            cancelled.set(());
            tasks.pool.withdraw(id).into_iter().for_each(|job| tasks.dispose(job));
        };
        RpcFuture::new(self, receiver, Canceller::new(cancel))
    }

    /// Gives `job` a thread for as long as it likes, or else the reason why it gets none. It is no
    /// activity, and counts among the pool's waiting threads, so it keeps no handler from computing.
    pub(crate) fn spawn_thread(&self, job: impl FnOnce(Result<()>) + Send + 'static) {
        let job = |turn: Result<()>| {
            // A job that is refused runs on its submitter's thread.
            let _aside = turn.is_ok().then(|| {
                JOB_CANCELLED.set(None);
                Pool::step_aside()
            });
            job(turn);
        };
        self.pool.submit(Priority::Nested, Box::new(job));
    }

    /// Hands `outcome` to whoever waits for it, or else disposes of it while its work still counts.
    pub(crate) fn complete<T: Send + 'static>(
        self: &Arc<Self>,
        promise: Promise<T>,
        outcome: Result<T>,
    ) {
        if let Some(unheard) = promise.complete(outcome) {
            self.dispose(unheard);
        }
    }

    /// Drops a value whose destructor may be foreign: on a large stack, and with a panic contained.
    /// Under a [`Deferral`] a helper thread does that, and `sync` waits for it.
    pub(crate) fn dispose<T: Send + 'static>(self: &Arc<Self>, value: T) {
        if needs_drop::<T>() && Deferral::is_active() {
            let (tasks, activity) = (self.clone(), self.activities.begin(|| true));
            self.cleaners.run(move || {
                tasks.dispose_here(value);
                drop(activity);
            });
        } else {
            self.dispose_here(value);
        }
    }

    /// As [`dispose`](Self::dispose), for a value that cannot leave this thread.
    #[inline]
    pub(crate) fn dispose_here<T>(&self, value: T) {
        // The panic hook has reported it, and there is no call to fail.
        drop(self.try_dispose_here(value));
    }

    #[inline]
    pub(crate) fn try_dispose_here<T>(&self, value: T) -> Result<()> {
        if needs_drop::<T>() { self.large_stacks.drop_value(value) } else { Ok(()) }
    }

    /// Takes the notes off a message's buffers. Each may be the last handle on a tensor.
    pub(crate) fn dispose_of_tags(self: &Arc<Self>, message: &mut Message) {
        message.buffers.iter_mut().filter_map(Buffer::take_tag).for_each(|tag| self.dispose(tag));
    }

    pub(crate) fn free_stacks(&self) {
        self.large_stacks.clear();
    }

    /// Drops every async task, and refuses new work. Says whether this was the first call.
    pub(crate) fn stop(&self) -> bool {
        let first = !self.stopped.swap(true, SeqCst);
        let running: Vec<_> = self.running.lock().values().cloned().collect();
        running.iter().for_each(AbortHandle::abort);
        self.activities.wake();
        first
    }
}

//! The future of a call or a task, and ways of waiting for it.

use std::future::Future;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use futures_util::future::{Either, FutureExt, Shared, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;

use super::agent::Canceller;
use super::error::{Error, ErrorKind, Failure, Result};
use super::pool::Pool;
use super::scope::RequestState;
use super::tasks::{self, Tasks};

/// How long a blocked thread keeps checking before it sleeps: about what waking it would cost.
const SPIN_BEFORE_PARKING: Duration = Duration::from_micros(40);

/// The outcome of a call or a task that is already running.
///
/// Await it, [`wait`](Self::wait) for it, chain it with [`continue_with`](Self::continue_with), or
/// [`detach`](Self::detach) it. **Dropping it cancels the work**: a request that is still queued
/// never starts, and an async handler is dropped, with the calls that it is awaiting. A blocking
/// handler that has started runs to its end, and nothing that has been done is undone.
///
/// ```
/// # use gradwire_core::{RemoteFn, Result, Worker};
/// const SQUARE: RemoteFn<u64, u64> = RemoteFn::new("square");
///
/// async fn sum_of_squares(worker: &Worker) -> Result<u64> {
///     // Both calls are on their way before either is awaited.
///     let (a, b) = (worker.call("left", SQUARE, 3), worker.call("right", SQUARE, 4));
///     Ok(a.await? + b.await?)
/// }
/// ```
#[must_use = "dropping the future cancels the call; use `detach` to let it run"]
pub struct RpcFuture<T> {
    receiver: Receiver<T>,
    canceller: Option<Canceller>,
    tasks: Arc<Tasks>,
}

impl<T> RpcFuture<T> {
    pub(crate) fn new(tasks: &Arc<Tasks>, receiver: Receiver<T>, canceller: Canceller) -> Self {
        Self { receiver, canceller: Some(canceller), tasks: tasks.clone() }
    }

    pub(crate) fn finished(tasks: &Arc<Tasks>, outcome: Result<T>) -> Self {
        let receiver = Receiver(Arc::new(Mutex::new(Slot::Finished(outcome))));
        Self { receiver, canceller: None, tasks: tasks.clone() }
    }

    /// Whether the work has ended, in success or in failure.
    pub fn is_finished(&self) -> bool {
        !matches!(*self.receiver.0.lock(), Slot::Waiting(_))
    }

    /// Lets the work run with nobody waiting for it. `sync` and shutdown still wait for it.
    ///
    /// A call keeps its own timeout, but no longer ends with the request that made it.
    pub fn detach(self) {
        self.in_background().canceller = None;
    }

    /// Has the worker's own tasks receive the reply, so that polling this future does no work, and its
    /// waker is woken only when the call has ended.
    ///
    /// Otherwise a caller that makes one call after another reads and decodes each reply itself, as it
    /// polls. That is quicker, but wrong under a lock that others need, such as a host language's.
    pub fn in_background(mut self) -> Self {
        self.canceller.iter_mut().for_each(Canceller::leave_to_driver);
        self
    }

    /// Blocks this thread until the work has ended.
    ///
    /// A blocking handler gives up its place in the pool meanwhile, and waits no longer than its own
    /// caller does. Async code must await instead: in an async handler or task this is an error.
    pub fn wait(self) -> Result<T> {
        wait_within_request(self)?
    }
}

/// Blocks this thread on `future`, but no longer than the request that it serves is waited for.
pub(crate) fn wait_within_request<T>(mut future: impl Future<Output = T> + Unpin) -> Result<T> {
    let request = RequestState::current();
    if request.on_executor {
        return Err(Error::would_stall_executor());
    }
    if let Some(output) = block_until(request.deadline, &mut future) {
        return Ok(output);
    }
    // The deadline may be that of a parent from which the request has been detached.
    if let Either::Left((output, _)) = block_on(select(future, pin!(tasks::job_cancelled()))) {
        return Ok(output);
    }
    let message = "timed out: the request that was waiting for this reached its deadline";
    Err(Error::new(ErrorKind::Timeout, message).with_may_have_run(true))
}

impl<T: Send + 'static> RpcFuture<T> {
    /// Runs `continuation` with the outcome, as a task in the gradient context and trace of this code.
    ///
    /// Dropping the returned future cancels both the continuation and the work before it.
    pub fn continue_with<U, F>(
        self,
        continuation: impl FnOnce(Result<T>) -> F + Send + 'static,
    ) -> RpcFuture<U>
    where
        U: Send + 'static,
        F: Future<Output = Result<U, Failure>> + Send,
    {
        let tasks = self.tasks.clone();
        tasks.spawn(tasks.inherited_scope(), async move { Ok(continuation(self.await).await?) })
    }

    /// Shares the outcome among several readers.
    pub fn shared(self) -> SharedFuture<T>
    where
        T: Clone,
    {
        SharedFuture { tasks: self.tasks.clone(), outcome: FutureExt::shared(self) }
    }
}

impl<T> Future for RpcFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { receiver, canceller, .. } = &mut *self;
        if let Some(call) = canceller.as_mut().filter(|call| call.reads_reply())
            && receiver.stop_listening()
        {
            RequestState::default().enter(|| call.read_reply(cx.waker()));
        }
        let outcome = std::task::ready!(self.receiver.poll_unpin(cx));
        self.canceller = None;
        Poll::Ready(outcome)
    }
}

impl<T> Drop for RpcFuture<T> {
    fn drop(&mut self) {
        if let Some(canceller) = self.canceller.take().filter(|_| !self.is_finished()) {
            canceller.cancel();
        }
    }
}

impl<T> fmt::Debug for RpcFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RpcFuture").field("finished", &self.is_finished()).finish()
    }
}

/// An [`RpcFuture`] with many readers, each of which gets the same value or the same error.
///
/// Dropping the last clone cancels the work.
#[derive(Clone)]
#[must_use = "dropping the last clone cancels the call"]
pub struct SharedFuture<T> {
    outcome: Shared<RpcFuture<T>>,
    tasks: Arc<Tasks>,
}

impl<T: Clone + Send + Sync + 'static> SharedFuture<T> {
    /// Runs `continuation` with a copy of the outcome, as [`RpcFuture::continue_with`] does.
    pub fn continue_with<U, F>(
        &self,
        continuation: impl FnOnce(Result<T>) -> F + Send + 'static,
    ) -> RpcFuture<U>
    where
        U: Send + 'static,
        F: Future<Output = Result<U, Failure>> + Send,
    {
        let (tasks, outcome) = (&self.tasks, self.outcome.clone());
        tasks.spawn(tasks.inherited_scope(), async move { Ok(continuation(outcome.await).await?) })
    }
}

impl<T: Clone> Future for SharedFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.outcome.poll_unpin(cx)
    }
}

impl<T> fmt::Debug for SharedFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedFuture").finish_non_exhaustive()
    }
}

/// Waits for a batch of calls, and gives their results in the batch's order.
///
/// The first failure ends the wait. That, or dropping the future, cancels the calls that are left.
pub async fn join_all<T>(
    batch: impl IntoIterator<Item = impl Future<Output = Result<T>>>,
) -> Result<Vec<T>> {
    let numbered = batch.into_iter().enumerate();
    let mut running: FuturesUnordered<_> =
        numbered.map(|(index, call)| call.map(move |outcome| (index, outcome))).collect();
    let mut results: Vec<_> = std::iter::repeat_with(|| None).take(running.len()).collect();
    while let Some((index, outcome)) = running.next().await {
        results[index] = Some(outcome?);
    }
    Ok(results.into_iter().flatten().collect())
}

/// Blocks this thread on any of gradwire's futures, for code that has no async runtime of its own.
///
/// A blocking handler gives up its place in the pool meanwhile. Do not call it from async code.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Some(output) = block_until(None, future.as_mut()) {
            return output;
        }
    }
}

/// [`block_on`] for at most `limit`, after which it gives `None`.
///
/// Give it `&mut future` to go on waiting later, as a thread must that also looks for signals.
pub fn block_within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    block_until(Instant::now().checked_add(limit), future)
}

/// [`block_on`] for work that can fail. In an async handler or task it is an error, and nothing runs.
pub fn try_block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    if RequestState::current().on_executor {
        Err(Error::would_stall_executor())
    } else {
        block_on(future)
    }
}

fn block_until<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Option<T> {
    struct Sleeper {
        thread: Thread,
        woken: AtomicBool,
    }
    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            self.woken.store(true, Ordering::Release);
            self.thread.unpark();
        }
    }
    let sleeper = Arc::new(Sleeper { thread: thread::current(), woken: AtomicBool::new(false) });
    let waker = Waker::from(sleeper.clone());
    // A future that keeps waking itself gets one more poll after the deadline.
    let (mut future, mut aside, mut is_late) = (pin!(future), None, false);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        aside = aside.or_else(Pool::step_aside);
        let now = Instant::now();
        if deadline.is_some_and(|deadline| deadline <= now) && std::mem::replace(&mut is_late, true)
        {
            return None;
        }
        let spin_until = now + SPIN_BEFORE_PARKING;
        while !sleeper.woken.swap(false, Ordering::Acquire) {
            let now = Instant::now();
            match deadline {
                Some(deadline) if deadline <= now => return None,
                _ if now < spin_until => thread::yield_now(),
                Some(deadline) => thread::park_timeout(deadline - now),
                None => thread::park(),
            }
        }
    }
}

/// Lets other tasks run.
pub(crate) async fn yield_once() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

enum Slot<T> {
    Waiting(Option<Waker>),
    Finished(Result<T>),
    Taken,
}

/// The sending half of a [`oneshot`]. Dropping it reports a cancellation.
pub(crate) struct Promise<T>(Option<Arc<Mutex<Slot<T>>>>);

pub(crate) struct Receiver<T>(Arc<Mutex<Slot<T>>>);

pub(crate) fn oneshot<T>() -> (Promise<T>, Receiver<T>) {
    let slot = Arc::new(Mutex::new(Slot::Waiting(None)));
    (Promise(Some(slot.clone())), Receiver(slot))
}

impl<T> Promise<T> {
    /// Gives the outcome back if nobody is listening any more.
    pub(crate) fn complete(mut self, outcome: Result<T>) -> Option<T> {
        match self.settle(|| outcome)? {
            Slot::Finished(unheard) => unheard.ok(),
            _ => None,
        }
    }

    pub(crate) fn lost() -> Error {
        Error::new(ErrorKind::Cancelled, "the work was dropped before it ended")
            .with_may_have_run(true)
    }

    fn settle(&mut self, outcome: impl FnOnce() -> Result<T>) -> Option<Slot<T>> {
        let slot = self.0.take()?;
        let before = mem::replace(&mut *slot.lock(), Slot::Finished(outcome()));
        let unheard = Arc::into_inner(slot).map(Mutex::into_inner);
        if let Slot::Waiting(Some(waker)) = before {
            waker.wake();
        }
        unheard
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.settle(|| Err(Self::lost()));
    }
}

impl<T> Receiver<T> {
    /// Forgets the waker until the next poll, and says whether the outcome is yet to come.
    fn stop_listening(&self) -> bool {
        let mut slot = self.0.lock();
        let Slot::Waiting(waker) = &mut *slot else { return false };
        let stale = waker.take();
        drop((slot, stale));
        true
    }
}

impl<T> Future for Receiver<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let mut slot = self.0.lock();
        if let Slot::Waiting(waker) = &mut *slot {
            if !waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
                *waker = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        Poll::Ready(match mem::replace(&mut *slot, Slot::Taken) {
            Slot::Finished(outcome) => outcome,
            _ => Err(Error::invalid("the outcome of this call has been taken already")),
        })
    }
}

//! Request state that follows a future from thread to thread.

use std::cell::Cell;
use std::future::{Future, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use smallvec::SmallVec;

use super::agent::Priority;
use super::error::{Error, Result};
use super::identity::{Incarnation, WorkerInfo};
use super::message::Message;

/// An [`Extension`](crate::Extension)'s state for one request or task, such as a gradient context.
pub trait Ambient: Send + Sync + 'static {
    /// Makes the state current on this thread, calls `work` once, and restores what was there.
    ///
    /// It surrounds each poll of an async handler or task, and the whole of a blocking one.
    /// `work` does not unwind.
    fn enter(&self, work: &mut dyn FnMut());

    /// Sees the reply that a handler has produced for `caller`. An error replaces the reply.
    fn on_reply(&self, caller: &WorkerInfo, reply: &mut Message) -> Result<()> {
        let _ = (caller, reply);
        Ok(())
    }
}

pub(crate) type Ambients = SmallVec<[Arc<dyn Ambient>; 2]>;

/// The core's own part of a scope.
#[derive(Clone, Copy, Default)]
pub(crate) struct RequestState {
    /// The worker whose `sync` would wait for this work.
    pub(crate) worker: Option<Incarnation>,
    /// When the request's caller stops waiting.
    pub(crate) deadline: Option<Instant>,
    /// Whether a handler may be waiting for this work.
    pub(crate) nested: bool,
    /// Whether a thread of the pool may be waiting for it.
    pub(crate) holds_thread: bool,
    /// Whether blocking here would stall an executor.
    pub(crate) on_executor: bool,
    /// Whether a worker that is leaving may close its door on others while this work goes on.
    pub(crate) is_late: bool,
}

thread_local! {
    static CURRENT: Cell<RequestState> =
        const { Cell::new(RequestState { worker: None, deadline: None, nested: false, holds_thread: false, on_executor: false, is_late: false }) };
}

impl RequestState {
    pub(crate) fn current() -> Self {
        CURRENT.get()
    }

    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(RequestState);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _outer = Restore(CURRENT.replace(self));
        work()
    }

    /// How the blocking work that this leads to is to compete for threads.
    pub(crate) fn thread_priority(self) -> Priority {
        if self.nested || self.holds_thread { Priority::Nested } else { Priority::TopLevel }
    }
}

/// All the state of one request or task.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    pub(crate) request: RequestState,
    pub(crate) ambients: Ambients,
}

impl Scope {
    /// Runs `work` inside the scope. A panic becomes an error.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let outer = CURRENT.replace(self.request);
        let (mut work, mut outcome) = (Some(work), None);
        let entered = guarded(|| {
            nest(&self.ambients, &mut || outcome = work.take().map(guarded).or(outcome.take()));
        });
        CURRENT.set(outer);
        entered?;
        outcome.unwrap_or_else(|| Err(Error::invalid("an `Ambient::enter` did not call its work")))
    }

    /// Runs `future` with the scope around each poll.
    pub(crate) fn surround<T>(
        &self,
        mut future: Pin<&mut (impl Future<Output = Result<T>> + ?Sized)>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |cx| {
            self.enter(|| future.as_mut().poll(cx)).unwrap_or_else(|error| Poll::Ready(Err(error)))
        })
    }
}

fn nest(ambients: &[Arc<dyn Ambient>], work: &mut dyn FnMut()) {
    match ambients {
        [] => work(),
        [outer, inner @ ..] => outer.enter(&mut || nest(inner, work)),
    }
}

/// Runs a user's code, and turns its panic into an error.
pub(crate) fn guarded<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| Error::from_panic(&*payload))
}

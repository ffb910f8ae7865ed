//! The outcome of a call that Python did not wait for, and who turns it into its future's value.
//!
//! A thread that waits does that itself, which costs no change of thread. If callbacks wait, the pool
//! does it at once. Otherwise the housekeeper does, for code that sees only torch's side of the future.

use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};

use futures_util::FutureExt;
use gradwire::{BoxFuture, Result};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::housekeeper::Chore;
use crate::process::{Object, Process, Unforked, call_in};
use crate::waiting::Flag;

/// An outcome that has yet to be made a Python object.
type Unread = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Reply(Unforked<Arc<Slot>>);

/// The call's waker holds this, and this the call, so the call goes on if Python drops its future.
struct Slot {
    worker: gradwire::Worker,
    has_ended: Flag,
    state: Mutex<State>,
}

struct State {
    call: Option<BoxFuture<'static, Unread>>,
    /// Makes the future's value. Whoever takes this must call it.
    settle: Option<Object>,
    has_callbacks: bool,
}

impl Reply {
    /// `call` must wake only once, when it ends, as an `RpcFuture` does in the background.
    pub(crate) fn new<T>(
        worker: &gradwire::Worker,
        call: impl Future<Output = Result<T>> + Send + 'static,
        settle: &Bound<'_, PyAny>,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let unread =
            |outcome: Result<T>| -> Unread { Box::new(|py| outcome.or_raise(py)?.into_py_any(py)) };
        let state = State { call: None, settle: Some(Object::new(settle)), has_callbacks: false };
        let (worker, has_ended) = (worker.non_owning(), Flag::default());
        let slot = Arc::new(Slot { worker, has_ended, state: Mutex::new(state) });
        let (mut call, waker) = (call.map(unread).boxed(), Waker::from(slot.clone()));
        // A wake waits for this lock, and then finds the call in place.
        let mut state = slot.state.lock();
        let polled = call.poll_unpin(&mut task::Context::from_waker(&waker));
        let has_ended = polled.is_ready();
        state.call = Some(match polled {
            Poll::Ready(unread) => std::future::ready(unread).boxed(),
            Poll::Pending => call,
        });
        drop(state);
        if has_ended {
            waker.wake();
        }
        Self(Unforked::new(slot))
    }
}

impl Wake for Slot {
    fn wake(self: Arc<Self>) {
        let state = self.state.lock();
        self.has_ended.set();
        let has_callbacks = state.has_callbacks;
        drop(state);
        if has_callbacks {
            self.settle_on_pool()
        } else {
            Process::current().housekeeper().add(self)
        }
    }
}

impl Slot {
    /// The call still counts as work when it wakes, so a shutdown waits for the callbacks too.
    fn settle_on_pool(self: Arc<Self>) {
        /// The pool refuses the job if the worker has stopped.
        struct OrHousekeeper(Option<Arc<Slot>>);
        impl Drop for OrHousekeeper {
            fn drop(&mut self) {
                self.0
                    .take()
                    .into_iter()
                    .for_each(|slot| Process::current().housekeeper().add(slot));
            }
        }
        let (worker, mut job) = (self.worker.clone(), OrHousekeeper(Some(self)));
        let job = move || {
            Ok(Process::attach(|py| job.0.take().into_iter().for_each(|slot| slot.run(py)))?)
        };
        worker.spawn_blocking_nested(job).detach();
    }

    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        let mut state = self.state.lock();
        let taken = state.settle.take().zip(state.call.take());
        drop(state);
        let Some((settle, call)) = taken else { return Ok(()) };
        let outcome = call.now_or_never().expect("a call wakes only when it has ended")(py);
        let (value, error) = match outcome {
            Ok(value) => (Some(value), None),
            Err(error) => (None, Some(error.into_value(py))),
        };
        call_in(&settle.into_bound(py), (value, error)).map(drop)
    }
}

impl Chore for Slot {
    fn is_due(&self) -> bool {
        self.state.lock().settle.is_some()
    }

    fn run(&self, py: Python<'_>) {
        self.settle(py).unwrap_or_else(|error| error.write_unraisable(py, None));
    }
}

#[pymethods]
impl Reply {
    /// Waits until the call has ended, and settles its future unless another thread is to.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get()?.has_ended.wait(py)?;
        self.poll(py)
    }

    /// The same without waiting.
    fn poll(&self, py: Python<'_>) -> PyResult<()> {
        let slot = self.0.get()?;
        if slot.has_ended.is_set() && !slot.state.lock().has_callbacks {
            slot.settle(py)
        } else {
            Ok(())
        }
    }

    /// Has the future settled as soon as the call ends, which may be here and now.
    fn hurry(&self, py: Python<'_>) -> PyResult<()> {
        let mut state = self.0.get()?.state.lock();
        state.has_callbacks |= !self.0.get()?.has_ended.is_set();
        drop(state);
        self.poll(py)
    }
}

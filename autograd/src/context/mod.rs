//! Gradient contexts: what a program holds, and how they spread and end.

mod closed;
pub(crate) mod current;
pub(crate) mod headers;
pub(crate) mod release;
pub(crate) mod table;
pub(crate) mod tape;

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use gradwire_core::{
    Error, ErrorKind, Failure, Incarnation, RRef, Result, Worker, WorkerInfo, try_block_on,
};
use serde::{Deserialize, Serialize};

use self::tape::Tape;
use crate::engine::Engine;
use crate::extension::Autograd;
use crate::pass::{self, Graph};

/// Names a context. It is unique in its group, and valid until the context closes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(Incarnation, u64)", into = "(Incarnation, u64)")]
pub struct ContextId {
    pub(crate) opener: Incarnation,
    pub(crate) serial: u64,
}

impl ContextId {
    pub(crate) fn stale(self) -> Error {
        Error::new(ErrorKind::Stale, format!("the gradient context {self} is unknown or closed"))
    }
}

#[doc(hidden)]
impl From<(Incarnation, u64)> for ContextId {
    fn from((opener, serial): (Incarnation, u64)) -> Self {
        Self { opener, serial }
    }
}

#[doc(hidden)]
impl From<ContextId> for (Incarnation, u64) {
    fn from(id: ContextId) -> Self {
        (id.opener, id.serial)
    }
}

impl fmt::Display for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.opener, self.serial)
    }
}

impl fmt::Debug for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One worker's handle to a gradient context: the edges of a forward pass, and its gradients.
///
/// Calls made inside a context carry it along, to any depth. It closes, on every worker that it
/// reached, when the body given to [`open`](Self::open) ends; clones of this handle do not keep it open.
pub struct Context<E: Engine> {
    worker: Worker,
    pub(crate) autograd: Arc<Autograd<E>>,
    pub(crate) tape: Arc<Tape<E>>,
}

/// What a context has recorded on one worker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How many edges begin here: tensors that were sent and need gradients.
    pub edges_out: u64,
    /// How many edges end here.
    pub edges_in: u64,
    /// How many gradients have come back along the edges that begin here, over all passes.
    pub gradients_in: u64,
    /// How many parameters have a gradient here.
    pub parameters: u64,
    /// The workers to which this one has carried the context, by rank.
    pub callees: Vec<WorkerInfo>,
}

/// Closes a context, however its body ends.
struct Opened<E: Engine>(Context<E>);

impl<E: Engine> Opened<E> {
    fn new(worker: &Worker) -> Result<Self> {
        let autograd = Autograd::<E>::of(worker)?;
        if let Some(outer) = autograd.current().filter(|outer| outer.is_open()) {
            let message = format!(
                "this task is already in the gradient context {}, and contexts do not nest",
                outer.id
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let tape = autograd.table.lock().open(worker.info(), &autograd.ledger)?;
        Ok(Self(Context { worker: worker.non_owning(), autograd, tape }))
    }
}

impl<E: Engine> Drop for Opened<E> {
    fn drop(&mut self) {
        let Context { worker, autograd, tape } = &self.0;
        autograd.release(worker, &tape.opener, tape.id.serial, None);
    }
}

impl<E: Engine> Context<E> {
    /// Runs `body` in a new context, and then closes it. A task that is in one already is refused.
    ///
    /// Dropping the future drops `body`, and closes the context too.
    pub async fn open<T, F>(worker: &Worker, body: impl FnOnce(Self) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let opened = Opened::new(worker)?;
        let context = opened.0.clone();
        Ok(opened.0.scope(async move { body(context).await }).await?)
    }

    /// [`open`](Self::open) for a thread that may block.
    pub fn open_blocking<T>(
        worker: &Worker,
        body: impl FnOnce(Self) -> Result<T, Failure>,
    ) -> Result<T> {
        let opened = Opened::new(worker)?;
        Ok(opened.0.enter(|| body(opened.0.clone()))?)
    }

    /// The context that the running code is in on `worker`, as a handler is in its caller's.
    pub fn current(worker: &Worker) -> Option<Self> {
        let autograd = worker.extension::<Autograd<E>>()?;
        let tape = autograd.current()?;
        Some(Self { worker: worker.non_owning(), autograd, tape })
    }

    /// The context `id`, if it has reached `worker` and is still open.
    pub fn find(worker: &Worker, id: ContextId) -> Result<Self> {
        let autograd = Autograd::<E>::of(worker)?;
        let tape = autograd.table.lock().get(id).ok_or_else(|| id.stale())?;
        Ok(Self { worker: worker.non_owning(), autograd, tape })
    }

    /// Its id, which is the same on every worker.
    pub fn id(&self) -> ContextId {
        self.tape.id
    }

    /// The worker whose part of the context this is. This handle does not keep it running.
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// Fails with [`ErrorKind::Stale`] if the context has closed.
    pub fn check_open(&self) -> Result<()> {
        self.tape.with(|_| ())
    }

    /// Runs `work` in this context, from code that does not inherit it.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        current::enter(&self.autograd.ledger, Some(&self.tape), work)
    }

    /// Runs `future` in this context, such as in a task that the worker did not spawn.
    ///
    /// Dropping the returned future drops `future`.
    pub async fn scope<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| self.enter(|| future.as_mut().poll(cx))).await
    }

    /// Adds the gradients of the scalar `loss` to the context, on every worker that it depends on.
    ///
    /// When this returns they have all arrived. The edges that the pass used are freed, so a second
    /// pass through them needs [`backward_with`](Self::backward_with) and [`Graph::Keep`].
    ///
    /// Dropping the future cancels the pass everywhere. A pass that fails or is cancelled may leave
    /// some of its gradients in the context.
    pub async fn backward(&self, loss: &E::Tensor) -> Result<()> {
        self.backward_with(std::slice::from_ref(loss), Graph::Free).await
    }

    /// [`backward`](Self::backward) for a thread that may block.
    pub fn backward_blocking(&self, loss: &E::Tensor) -> Result<()> {
        try_block_on(self.backward(loss))
    }

    /// [`backward`](Self::backward) from the sum of `losses`. Dropping the future cancels the pass.
    pub async fn backward_with(&self, losses: &[E::Tensor], graph: Graph) -> Result<()> {
        pass::run(self, losses, graph).await
    }

    /// [`backward`](Self::backward) from a loss that stays on its owner. Dropping the future cancels
    /// the pass.
    pub async fn backward_from(&self, loss: &RRef<E::Tensor>, graph: Graph) -> Result<()> {
        self.check_open()?;
        self.enter(|| pass::protocol::start_on_owner(self, loss, graph)).await
    }

    /// The gradient that this worker has for `parameter`, if any. It must not be changed in place.
    pub fn gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        self.tape.with(|recorded| recorded.gradients.get(&E::id(parameter)).cloned())
    }

    /// Removes the gradient of `parameter`, so that the next pass starts it afresh.
    pub fn take_gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        self.tape.with(|recorded| recorded.gradients.remove(&E::id(parameter)))
    }

    /// What the context has recorded on this worker.
    pub fn report(&self) -> Result<Report> {
        self.tape.with(|recorded| recorded.report())
    }
}

impl<E: Engine> Clone for Context<E> {
    fn clone(&self) -> Self {
        let Self { worker, autograd, tape } = self;
        Self { worker: worker.clone(), autograd: autograd.clone(), tape: tape.clone() }
    }
}

impl<E: Engine> fmt::Debug for Context<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} on {})", self.id(), self.worker.info())
    }
}

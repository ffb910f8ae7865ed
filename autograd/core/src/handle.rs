//! A gradient context as a program holds it.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::pin;

use gradwire_core::{Error, ErrorKind, Failure, RRef, Result, Worker, try_block_on};

use crate::context::current;
use crate::context::record::Report;
use crate::context::state::LocalContext;
use crate::engine::{Engine, Graph, Guarded, Role, TensorId, contain};
use crate::ids::ContextId;
use crate::pass;

/// One worker's handle to a gradient context: the edges of a forward pass, and its gradients.
///
/// Calls made inside a context carry it along, to any depth. It closes, on every worker that it
/// reached, when the body given to [`open`](Self::open) ends; clones of this handle do not keep it open.
///
/// ```
/// use gradwire_autograd_core::engine::Wired;
/// use gradwire_autograd_core::{Context, Engine};
/// use gradwire_core::{RemoteFn, Result, Worker};
///
/// /// The gradient of a loss that the worker "server" computes from `parameter`.
/// async fn gradient<E: Engine>(
///     worker: &Worker,
///     parameter: &E::Tensor,
/// ) -> Result<Option<E::Gradient>> {
///     let loss_of = RemoteFn::<Wired<E>, Wired<E>>::new("loss");
///     Context::<E>::open(worker, async |context| {
///         let loss = worker.call("server", loss_of, Wired(parameter.clone())).await?;
///         context.backward(&loss).await?;
///         Ok(context.gradient(parameter)?)
///     })
///     .await
/// }
/// ```
pub struct Context<E: Engine>(LocalContext<E>);

/// Keeps a context open. Dropping it closes the context, on every worker that it reached.
#[must_use = "dropping it closes the context"]
pub struct ContextGuard<E: Engine>(Context<E>);

impl<E: Engine> Deref for ContextGuard<E> {
    type Target = Context<E>;

    fn deref(&self) -> &Context<E> {
        &self.0
    }
}

impl<E: Engine> fmt::Debug for ContextGuard<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: Engine> Drop for ContextGuard<E> {
    fn drop(&mut self) {
        let Context(LocalContext { worker, state, tape }) = &self.0;
        state.release(worker, &tape.opener, tape.id.serial, None);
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
        let opened = Self::begin(worker)?;
        let context = opened.0.clone();
        Ok(opened.0.scope(async move { body(context).await }).await?)
    }

    /// [`open`](Self::open) for a thread that may block.
    pub fn open_blocking<T>(
        worker: &Worker,
        body: impl FnOnce(Self) -> Result<T, Failure>,
    ) -> Result<T> {
        let opened = Self::begin(worker)?;
        Ok(opened.0.enter(|| body(opened.0.clone()))?)
    }

    /// Opens a context that lasts as long as the guard, for a host language's own blocks.
    ///
    /// No code is in it until it [enters](Self::enter). A task that is in one already is refused.
    pub fn begin(worker: &Worker) -> Result<ContextGuard<E>> {
        LocalContext::open(worker).map(Self).map(ContextGuard)
    }

    /// The context that the running code is in on `worker`, as a handler is in its caller's.
    pub fn current(worker: &Worker) -> Option<Self> {
        LocalContext::current(worker).map(Self)
    }

    /// The context `id`, if it has reached `worker` and is still open.
    pub fn find(worker: &Worker, id: ContextId) -> Result<Self> {
        LocalContext::find(worker, id).map(Self)
    }

    /// Its id, which is the same on every worker.
    pub fn id(&self) -> ContextId {
        self.0.tape.id
    }

    /// The worker whose part of the context this is. This handle does not keep it running.
    pub fn worker(&self) -> &Worker {
        &self.0.worker
    }

    /// Fails with [`ErrorKind::Stale`](gradwire_core::ErrorKind::Stale) if the context has closed.
    pub fn check_open(&self) -> Result<()> {
        self.0.tape.check_open()
    }

    /// Runs `work` in this context, from code that does not inherit it.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        current::enter(&self.0.state.update_log, Some(&self.0.tape), work)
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
    /// Dropping the future cancels the pass everywhere, and closing the context fails it. A pass that
    /// fails or is cancelled may leave some of its gradients in the context.
    pub async fn backward(&self, loss: &E::Tensor) -> Result<()> {
        self.backward_with(std::slice::from_ref(loss), Graph::Free).await
    }

    /// [`backward`](Self::backward) for a thread that may block.
    pub fn backward_blocking(&self, loss: &E::Tensor) -> Result<()> {
        try_block_on(self.backward(loss))
    }

    /// [`backward`](Self::backward) from the sum of `losses`. Dropping the future cancels the pass.
    pub async fn backward_with(&self, losses: &[E::Tensor], graph: Graph) -> Result<()> {
        pass::run(&self.0, losses, graph).await
    }

    /// [`backward`](Self::backward) from a loss that stays on its owner. Dropping the future cancels
    /// the pass.
    pub async fn backward_from(&self, loss: &RRef<E::Tensor>, graph: Graph) -> Result<()> {
        self.check_open()?;
        self.0.tape.while_open(self.enter(|| pass::start_on_owner(&self.0, loss, graph))).await
    }

    /// The gradient that this worker has for `parameter`, if any. It must not be changed in place.
    pub fn gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        self.0.tape.gradient(parameter)
    }

    /// All the gradients that this worker has, in no order, each with its parameter's id.
    pub fn gradients(&self) -> Result<Vec<(TensorId, E::Gradient)>> {
        self.0.tape.gradients()
    }

    /// Removes the gradient of `parameter`, so that the next pass starts it afresh.
    pub fn take_gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        self.0.tape.take_gradient(parameter)
    }

    /// Puts `gradient` in the place of any that this worker has for `parameter`.
    pub fn set_gradient(&self, parameter: &E::Tensor, gradient: E::Gradient) -> Result<()> {
        contain(|| self.0.tape.set_gradient(E::id(parameter), adopt::<E>(parameter, gradient)?))?
    }

    /// Adds to the gradient of `parameter`, as a backward pass does.
    pub fn add_gradient(&self, parameter: &E::Tensor, more: E::Gradient) -> Result<()> {
        contain(|| self.0.tape.accumulate(E::id(parameter), adopt::<E>(parameter, more)?))?
    }

    /// What the context has recorded on this worker.
    pub fn report(&self) -> Result<Report> {
        self.0.tape.with(|recorded| recorded.report())
    }
}

fn adopt<E: Engine>(parameter: &E::Tensor, gradient: E::Gradient) -> Result<Guarded<E::Gradient>> {
    if E::role(parameter) != Role::Parameter {
        let message = "only a parameter has a gradient, not a constant or a computed tensor";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    E::adopt_gradient(parameter, gradient).map(Guarded::new)
}

impl<E: Engine> Clone for Context<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Engine> fmt::Debug for Context<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} on {})", self.id(), self.0.worker.info())
    }
}

//! The two sides of the contract: what an engine does, and the sweep that it is given to do it in.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use event_listener::EventListener;
use gradwire_core::wire::Foreign;
use gradwire_core::{Result, Worker};
use serde::{Deserialize, Serialize};

use super::receipt::Receipt;
use super::state::EngineState;
use crate::ids::ContextId;

/// A tensor library with reverse-mode differentiation.
///
/// The implementing type is only a name. It is also the marker under which the library's tensors
/// travel: their [`Foreign`] impl puts the elements in a [`Buffer`](gradwire_core::Buffer), which it
/// hands to [`mark_outgoing`](super::mark_outgoing) on the way out and to
/// [`adopt_incoming`](super::adopt_incoming) on the way in. The module [`tensor`](crate::tensor) has
/// a form on the wire that engines can share.
///
/// Contexts and passes hold no lock while they call these methods, or clone or drop a tensor or a
/// gradient. So those may be slow, take locks of their own, or use the context. A panic in one fails
/// the call or the pass that it served.
///
/// The manual's page `docs/embedding.md` has a whole engine. Code that is generic over this trait
/// serves them all:
///
/// ```
/// use gradwire_autograd_core::engine::{Engine, Wired};
/// use gradwire_core::{Builder, RemoteFn};
///
/// /// A worker that returns what it is sent. In a context, the gradient comes back the same way.
/// fn echoing<E: Engine>(name: &str) -> Builder {
///     let echo = RemoteFn::<Wired<E>, Wired<E>>::new("echo");
///     let builder = gradwire_autograd_core::install::<E>(Builder::new(name));
///     builder.serve(echo, |_, tensor| async move { Ok(tensor) })
/// }
/// ```
pub trait Engine: Sized + Send + Sync + 'static {
    /// A cheap handle to a tensor and to the graph that computed it.
    type Tensor: Foreign<Self> + Clone + Send + Sync + 'static;

    /// A parameter's gradient as a context stores it, such as dense or row-sparse. Cheap to clone.
    type Gradient: Clone + Send + Sync + 'static;

    /// Tells `tensor` and its clones from every other tensor that this process has had.
    fn id(tensor: &Self::Tensor) -> TensorId;

    /// What `tensor` is to a backward pass.
    fn role(tensor: &Self::Tensor) -> Role;

    /// The gradient of `loss` with respect to itself, or `None` if it is not a scalar.
    fn unit(loss: &Self::Tensor) -> Result<Option<Self::Tensor>>;

    /// Visits each [`Role::Computed`] tensor that a gradient of `roots` would reach, roots included.
    ///
    /// Each is visited once, with the index of the first root that reaches it.
    fn trace(roots: &[Self::Tensor], visit: impl FnMut(usize, TensorId)) -> Result<()>;

    /// Differentiates the graph under [`Sweep::roots`], each operation once, and keeps the graph
    /// unless [`Sweep::graph`] allows otherwise.
    ///
    /// Take the roots **from last to first**. Await a root's [seed](Sweep::seed), then differentiate
    /// the operations that no earlier root reaches, before going on to the next: its seed may depend
    /// on what this one gives to [`Sweep::send_back`]. Every received tensor that
    /// [`trace`](Self::trace) visits must be given its gradient there.
    ///
    /// The future is dropped if the pass fails elsewhere.
    fn backward(sweep: Sweep<Self>) -> impl Future<Output = Result<()>> + Send;

    /// The sum of two gradients of one parameter. Neither may be changed.
    fn accumulate(total: &Self::Gradient, more: &Self::Gradient) -> Result<Self::Gradient>;

    /// Makes a gradient that a program gives fit to be stored for `parameter`, or says why it is not.
    fn adopt_gradient(
        parameter: &Self::Tensor,
        gradient: Self::Gradient,
    ) -> Result<Self::Gradient> {
        let _ = parameter;
        Ok(gradient)
    }

    /// How many elements `gradient` stores. An engine with sparse gradients says so here, and a context
    /// then sums small ones with each other before it adds them to a large one.
    fn gradient_size(gradient: &Self::Gradient) -> usize {
        let _ = gradient;
        0
    }

    /// A constant with the present values of `tensor`, which no later update of it changes.
    fn copy(tensor: &Self::Tensor) -> Result<Self::Tensor>;

    /// Drops `tensor`, which may be the last handle to a very deep graph. It is called
    /// [on a large stack](super::on_large_stack).
    fn discard(tensor: Self::Tensor) {
        drop(tensor);
    }

    /// Sees a received tensor, on the thread where [`adopt_incoming`](super::adopt_incoming) has just
    /// made it.
    ///
    /// An engine may take the `receipt`, and keep it for as long as any graph can reach the tensor.
    /// Otherwise the sender holds the graph of a result that is never used until the context closes.
    fn on_received(tensor: &Self::Tensor, receipt: impl FnOnce() -> Receipt) {
        let _ = (tensor, receipt);
    }

    /// Where the elements of `parameter` lie. Only an engine whose buffers lock the storage that
    /// they borrow needs this.
    fn storage(parameter: &Self::Tensor) -> Option<StorageId> {
        let _ = parameter;
        None
    }

    /// Whether such a buffer may be locking the storage of `parameter` now.
    fn is_lent(parameter: &Self::Tensor) -> bool {
        let _ = parameter;
        false
    }

    /// Has every message copy the storage of `parameter` from now on, if the engine can arrange that,
    /// and says whether none borrows it any more. It must not wait: it is asked again.
    ///
    /// Without it, only the calls and replies of the worker that updates `parameter` copy it.
    fn stop_lending(parameter: &Self::Tensor) -> bool {
        !Self::is_lent(parameter)
    }
}

/// Identifies a tensor within its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorId(pub u64);

/// Identifies memory that several tensors may share, for as long as it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageId(pub usize);

/// What a tensor is to a backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It needs no gradient.
    Constant,
    /// A leaf whose gradient a context stores.
    Parameter,
    /// It came from tensors that need gradients, on this worker or on another.
    Computed,
}

/// What a backward pass does with the edges that it has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Graph {
    /// Frees them and the activations behind them. Another pass through them fails.
    Free,
    /// Keeps them, on every worker, until the context closes.
    Keep,
}

/// The part of a backward pass that [`Engine::backward`] is to do: where it starts, where its seeds
/// come from, and where its gradients go. Clones share it, and may be used from any thread.
pub struct Sweep<E: Engine>(pub(crate) Arc<dyn SweepHost<E>>);

/// What a pass provides behind a [`Sweep`], whose methods say what these do.
pub(crate) trait SweepHost<E: Engine>: Send + Sync {
    fn roots(&self) -> &[E::Tensor];
    fn context(&self) -> ContextId;
    fn graph(&self) -> Graph;
    fn flush(&self);
    fn is_ready(&self) -> bool;
    /// The seed, or what to await before trying again.
    fn try_seed(&self, index: usize) -> Result<ControlFlow<E::Tensor, EventListener>>;
    fn send_back(&self, tensor: TensorId, gradient: E::Tensor) -> Result<()>;
    fn deposit(&self, parameter: TensorId, gradient: E::Gradient);
    fn check_unchanged(&self, parameter: TensorId) -> Result<()>;
    fn keep_roots(&self);
    fn worker(&self) -> &Worker;
    fn engine_state(&self) -> &EngineState;
}

impl<E: Engine> Sweep<E> {
    /// The tensors to differentiate from, in the order in which they were sent, losses last.
    pub fn roots(&self) -> &[E::Tensor] {
        self.0.roots()
    }

    /// The context that the pass is in.
    pub fn context(&self) -> ContextId {
        self.0.context()
    }

    /// What the pass does with the graph. Under [`Graph::Free`] the engine may free as it goes.
    pub fn graph(&self) -> Graph {
        self.0.graph()
    }

    /// Whether every seed has come, so that [`seed`](Self::seed) will not wait.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Takes the gradient of the root at `index`, once. It comes from a peer, so check its shape.
    ///
    /// It fails if the pass has. Dropping the future loses nothing.
    pub async fn seed(&self, index: usize) -> Result<E::Tensor> {
        loop {
            match self.0.try_seed(index)? {
                ControlFlow::Break(seed) => return Ok(seed),
                ControlFlow::Continue(supplied) => supplied.await,
            }
        }
    }

    /// Sends the whole gradient of a received tensor back to where the tensor came from.
    ///
    /// One that came in another context is a constant, and its gradient is dropped.
    pub fn send_back(&self, tensor: TensorId, gradient: E::Tensor) -> Result<()> {
        self.0.send_back(tensor, gradient)
    }

    /// Lets what has been [sent back](Self::send_back) leave now, and not at the next wait or the end.
    ///
    /// That takes a message of its own, so it pays only when the sweep has much left to do.
    pub fn flush(&self) {
        self.0.flush();
    }

    /// Adds to the gradient of a parameter. The context gets it if the sweep succeeds.
    pub fn deposit(&self, parameter: TensorId, gradient: E::Gradient) {
        self.0.deposit(parameter, gradient);
    }

    /// Fails if `parameter` may have been updated since the forward pass read it.
    ///
    /// An engine whose parameters change in place asks this after it has read one's values.
    pub fn check_unchanged(&self, parameter: TensorId) -> Result<()> {
        self.0.check_unchanged(parameter)
    }

    /// Keeps the roots until the context closes, so that they end in [`Engine::discard`] even if the
    /// program drops its own handles last.
    pub fn keep_roots(&self) {
        self.0.keep_roots();
    }

    /// The worker, whose [`spawn_blocking`](Worker::spawn_blocking) serves an engine that can only
    /// wait by blocking. [`block_on`](gradwire_core::block_on) there gives up its place in the pool,
    /// and counts among the worker's waiting threads.
    pub fn worker(&self) -> &Worker {
        self.0.worker()
    }

    /// The worker's one value of the type `T`, such as the engine's own threads. The first call makes it.
    pub fn worker_local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.engine_state().get()
    }
}

impl<E: Engine> Clone for Sweep<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Engine> fmt::Debug for Sweep<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sweep").field("roots", &self.roots().len()).finish_non_exhaustive()
    }
}

//! What a tensor library implements to take part in distributed backward passes.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use gradwire_core::wire::Foreign;
use gradwire_core::{Buffer, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::context::tape::{Edge, Tape};
pub use crate::pass::sweep::Sweep;

/// A tensor library with reverse-mode differentiation.
///
/// The implementing type is only a name. It is also the marker under which the library's tensors
/// travel: their [`Foreign`] impl puts the elements in a [`Buffer`], which it hands to
/// [`mark_outgoing`] on the way out and to [`adopt_incoming`] on the way in.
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

    /// Differentiates the graph under [`Sweep::roots`], each operation once, and keeps the graph.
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

    /// A constant with the present values of `tensor`, which no later update of it changes.
    fn copy(tensor: &Self::Tensor) -> Result<Self::Tensor>;

    /// Drops `tensor`, which may be the last handle to a very deep graph.
    fn discard(tensor: Self::Tensor) {
        drop(tensor);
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

/// Notes that `buffer` holds the elements of `tensor`, so that a context can make an edge of it.
///
/// `lent` names the storage that the buffer keeps locked, if any. Should that belong to a
/// [`Parameter`](crate::Parameter), the buffer is replaced by a copy before it is queued.
pub fn mark_outgoing<E: Engine>(buffer: &mut Buffer, tensor: &E::Tensor, lent: Option<StorageId>) {
    let source = (E::role(tensor) != Role::Constant).then(|| Held::one(tensor.clone()));
    if source.is_some() || lent.is_some() {
        buffer.set_tag(Arc::new(Outgoing::<E> { source, lent }));
    }
}

/// Turns a buffer that has arrived into a tensor, by calling `make`.
///
/// `make` is told which role to give it: [`Role::Constant`], or [`Role::Computed`] if it ends an
/// edge. It is then a *received* tensor: a leaf whose gradient goes to [`Sweep::send_back`].
pub fn adopt_incoming<E: Engine>(
    buffer: Buffer,
    make: impl FnOnce(Buffer, Role) -> Result<E::Tensor>,
) -> Result<E::Tensor> {
    let Some(Incoming::<E> { tape, edge }) = buffer.tag() else {
        return make(buffer, Role::Constant);
    };
    let (tape, edge) = (tape.clone(), edge.clone());
    make(buffer, Role::Computed).inspect(|tensor| tape.record_received(E::id(tensor), edge))
}

/// The tag of a buffer on its way out.
pub(crate) struct Outgoing<E: Engine> {
    pub(crate) source: Option<Held<E>>,
    pub(crate) lent: Option<StorageId>,
}

/// The tag of a buffer that ends an edge.
pub(crate) struct Incoming<E: Engine> {
    pub(crate) tape: Arc<Tape<E>>,
    pub(crate) edge: Edge,
}

/// Tensors that are let go through [`Engine::discard`], since each may own a deep graph.
pub(crate) struct Held<E: Engine>(SmallVec<[E::Tensor; 1]>);

impl<E: Engine> Held<E> {
    pub(crate) fn one(tensor: E::Tensor) -> Self {
        Self(SmallVec::from_buf([tensor]))
    }

    pub(crate) fn extend(&mut self, tensors: &[E::Tensor]) {
        self.0.extend(tensors.iter().cloned());
    }

    pub(crate) fn reverse(&mut self) {
        self.0.reverse();
    }
}

impl<E: Engine> Default for Held<E> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<E: Engine> From<&[E::Tensor]> for Held<E> {
    fn from(tensors: &[E::Tensor]) -> Self {
        Self(tensors.iter().cloned().collect())
    }
}

impl<E: Engine> Deref for Held<E> {
    type Target = [E::Tensor];

    fn deref(&self) -> &[E::Tensor] {
        &self.0
    }
}

impl<E: Engine> Drop for Held<E> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(E::discard);
    }
}

/// A tensor as a serde type, for code that is written for any engine.
pub struct Wired<E: Engine>(pub E::Tensor);

impl<E: Engine> Clone for Wired<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Engine<Tensor: fmt::Debug>> fmt::Debug for Wired<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: Engine> Deref for Wired<E> {
    type Target = E::Tensor;

    fn deref(&self) -> &E::Tensor {
        &self.0
    }
}

impl<E: Engine> Serialize for Wired<E> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        <E::Tensor as Foreign<E>>::serialize(&self.0, serializer)
    }
}

impl<'de, E: Engine> Deserialize<'de> for Wired<E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <E::Tensor as Foreign<E>>::deserialize(deserializer).map(Self)
    }
}

impl<E: Engine> fmt::Debug for Sweep<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sweep").field("roots", &self.roots().len()).finish_non_exhaustive()
    }
}

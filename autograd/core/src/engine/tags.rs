//! The notes on a message's buffers, through which an engine and the contexts tell each other of edges.

use std::sync::Arc;

use gradwire_core::{Buffer, Result};

use super::held::Held;
use super::interface::{Engine, Role, StorageId};
use crate::ids::Edge;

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
/// edge. It is then a *received* tensor: a leaf whose gradient goes to
/// [`Sweep::send_back`](super::Sweep::send_back).
pub fn adopt_incoming<E: Engine>(
    buffer: Buffer,
    make: impl FnOnce(Buffer, Role) -> Result<E::Tensor>,
) -> Result<E::Tensor> {
    let Some(Incoming::<E> { recorder, edge }) = buffer.tag() else {
        return make(buffer, Role::Constant);
    };
    let (recorder, edge) = (recorder.clone(), edge.clone());
    make(buffer, Role::Computed).inspect(|tensor| recorder.record_received(tensor, edge))
}

/// The tag of a buffer on its way out.
pub(crate) struct Outgoing<E: Engine> {
    pub(crate) source: Option<Held<E>>,
    pub(crate) lent: Option<StorageId>,
}

/// The tag of a buffer that ends an edge.
pub(crate) struct Incoming<E: Engine> {
    pub(crate) recorder: Arc<dyn EdgeRecorder<E>>,
    pub(crate) edge: Edge,
}

/// Where the edges that end on this worker are recorded.
pub(crate) trait EdgeRecorder<E: Engine>: Send + Sync {
    fn record_received(&self, tensor: &E::Tensor, edge: Edge);
}

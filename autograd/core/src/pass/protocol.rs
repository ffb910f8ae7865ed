//! The messages of a backward pass.

use std::marker::PhantomData;

use gradwire_core::{RRef, RemoteFn, WorkerInfo};
use serde::{Deserialize, Serialize};

pub(super) use crate::engine::Graph;
use crate::engine::{Engine, Guarded, Wired};
use crate::ids::{ContextId, EdgeSerial, PassSerial};

/// The gradient of a tensor that has crossed.
pub(super) type EdgeGradient<E> = Guarded<Wired<E>>;

/// Gradients for edges that begin on one worker.
pub(super) type Gradients<E> = Vec<(EdgeSerial, EdgeGradient<E>)>;

/// Edges, by the worker where they begin.
pub(super) type Frontier = Vec<(WorkerInfo, Vec<EdgeSerial>)>;

/// Where some edges lead, and which of them may lead further than that says.
pub(super) type Followed = (Frontier, Vec<EdgeSerial>);

/// How much of where some edges lead is asked for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Answer {
    MayBePartial,
    Whole,
}

/// The pass's context, the worker with its losses, its serial there, and what to do with the graph.
type Heading = (ContextId, WorkerInfo, PassSerial, Graph);

/// "To which edges do these of yours lead?"
pub(super) const FOLLOW: RemoteFn<(ContextId, Vec<EdgeSerial>, Answer), Followed> =
    RemoteFn::new("gradwire.grad.follow").control();

/// To the worker with the losses: "which of my edges, from this to that, does that pass reach?"
pub(super) const LIVE: RemoteFn<(ContextId, PassSerial, EdgeSerial, EdgeSerial), Vec<EdgeSerial>> =
    RemoteFn::new("gradwire.grad.live").control();

/// The functions whose types depend on the engine.
pub(super) struct Functions<E>(PhantomData<E>);

impl<E: Engine> Functions<E> {
    /// Gradients for the callee's edges. The reply may bring gradients for the caller's.
    pub(super) const BACKWARD: RemoteFn<(Heading, Gradients<E>), Gradients<E>> =
        RemoteFn::new("gradwire.grad.backward").control();

    /// An ordinary call, so that it brings the context to an owner that has not seen it.
    pub(super) const START: RemoteFn<(ContextId, RRef<E::Tensor>, Graph), ()> =
        RemoteFn::new("gradwire.grad.start");
}

//! The messages of a backward pass.

use std::marker::PhantomData;
use std::sync::Arc;

use gradwire_core::{Builder, Error, ErrorKind, RRef, RemoteFn, Result, RpcFuture, WorkerInfo};

use super::discovery::{self, Frontier};
use super::{Gradients, Graph, Pass};
use crate::context::tape::Serial;
use crate::context::{Context, ContextId};
use crate::engine::Engine;

/// The pass's context, the worker with its losses, its serial there, and what to do with the graph.
type Heading = (ContextId, WorkerInfo, u64, Graph);

/// "To which edges do these of yours lead?"
pub(super) const FOLLOW: RemoteFn<(ContextId, Vec<Serial>), Frontier> =
    RemoteFn::new("gradwire.grad.follow").control();

/// To the worker with the losses: "which of these edges of mine does that pass reach?"
pub(super) const LIVE: RemoteFn<(ContextId, u64, Vec<Serial>), Vec<Serial>> =
    RemoteFn::new("gradwire.grad.live").control();

/// The functions whose types depend on the engine.
struct Functions<E>(PhantomData<E>);

impl<E: Engine> Functions<E> {
    /// Gradients for the callee's edges. The reply may bring gradients for the caller's.
    const BACKWARD: RemoteFn<(Heading, Gradients<E>), Gradients<E>> =
        RemoteFn::new("gradwire.grad.backward").control();

    /// An ordinary call, so that it brings the context to an owner that has not seen it.
    const START: RemoteFn<(ContextId, RRef<E::Tensor>, Graph), ()> =
        RemoteFn::new("gradwire.grad.start");
}

pub(crate) fn serve<E: Engine>(builder: Builder) -> Builder {
    builder
        .serve(
            Functions::<E>::BACKWARD,
            |cx, ((id, origin, serial, graph), gradients)| async move {
                let context = Context::<E>::find(cx.worker(), id)?;
                let pass = if origin == *cx.worker().info() {
                    own_pass(&context, serial)?
                } else {
                    Pass::join(&context, origin, serial, graph, &[])?
                };
                Ok(pass.drive(gradients, Some(cx.caller())).await?)
            },
        )
        .serve(FOLLOW, |cx, (id, serials)| async move {
            Ok(discovery::follow(&Context::<E>::find(cx.worker(), id)?.tape, &serials)?)
        })
        .serve(LIVE, |cx, (id, serial, serials)| async move {
            let pass = own_pass(&Context::<E>::find(cx.worker(), id)?, serial)?;
            Ok(pass.live(cx.caller().incarnation(), serials).await?)
        })
        .serve(Functions::<E>::START, |cx, (id, loss, graph)| async move {
            let context = Context::<E>::find(cx.worker(), id)?;
            let loss = loss.local().await?;
            Ok(context.backward_with(std::slice::from_ref(&*loss), graph).await?)
        })
}

/// A pass that began on this worker.
fn own_pass<E: Engine>(context: &Context<E>, serial: u64) -> Result<Arc<Pass<E>>> {
    let key = (context.worker().info().incarnation(), serial);
    let pass = context.tape.with(|recorded| recorded.passes.get(&key)?.upgrade())?;
    pass.ok_or_else(|| Error::new(ErrorKind::Stale, "the backward pass has ended"))
}

pub(super) fn send_gradients<E: Engine>(
    pass: &Pass<E>,
    to: &WorkerInfo,
    gradients: Gradients<E>,
) -> RpcFuture<Gradients<E>> {
    let heading = (pass.context.id(), pass.origin.clone(), pass.serial, pass.graph);
    pass.context.worker().call(to, Functions::<E>::BACKWARD, (heading, gradients))
}

pub(crate) fn start_on_owner<E: Engine>(
    context: &Context<E>,
    loss: &RRef<E::Tensor>,
    graph: Graph,
) -> RpcFuture<()> {
    context.worker().call(loss, Functions::<E>::START, (context.id(), loss.clone(), graph))
}

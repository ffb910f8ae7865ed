//! The ways into a pass: a program's call, and other workers' messages.

use std::sync::atomic::Ordering;

use gradwire_core::{Builder, Error, ErrorKind, RRef, Result, RpcFuture};
use tracing::{Instrument, debug_span};

use super::discovery;
use super::protocol::{FOLLOW, Functions, Gradients, Graph, LIVE};
use super::state::Pass;
use crate::context::state::LocalContext;
use crate::engine::{Engine, Role, Wired};
use crate::ids::{EdgeSerial, PassSerial};

/// Runs a whole pass from `losses`, which are on this worker.
pub(crate) async fn run<E: Engine>(
    context: &LocalContext<E>,
    losses: &[E::Tensor],
    graph: Graph,
) -> Result<()> {
    context.tape.check_open()?;
    let seeds = seeds::<E>(losses)?;
    let serial = PassSerial(context.state.passes_begun.fetch_add(1, Ordering::Relaxed));
    let pass = Pass::join(context, context.worker.info().clone(), serial, graph, losses)?;
    let span = debug_span!(
        target: "gradwire_autograd::pass", "backward",
        worker = pass.origin.name(), context = %context.tape.id
    );
    pass.drive(seeds, None).instrument(span).await?;
    pass.succeeded.store(true, Ordering::Relaxed);
    Ok(())
}

fn seeds<E: Engine>(losses: &[E::Tensor]) -> Result<Gradients<E>> {
    let refuse = |message: String| Err(Error::new(ErrorKind::Invalid, message));
    if losses.is_empty() {
        return refuse("a backward pass needs at least one loss".into());
    }
    let mut seeds = Vec::with_capacity(losses.len());
    for (index, loss) in losses.iter().enumerate() {
        let fault = match (E::role(loss), E::unit(loss)?) {
            (_, None) => "is not a scalar: sum or average it first",
            (Role::Constant, _) => "needs no gradient: no parameter went into it",
            (Role::Parameter, _) => "was not computed from anything: it is itself a parameter",
            (Role::Computed, Some(unit)) => {
                seeds.push((EdgeSerial::of_loss(index), Wired(unit)));
                continue;
            }
        };
        return refuse(format!("loss {index} {fault}"));
    }
    Ok(seeds)
}

/// Has the owner of `loss` run a pass from it. It must be called inside the context.
pub(crate) fn start_on_owner<E: Engine>(
    context: &LocalContext<E>,
    loss: &RRef<E::Tensor>,
    graph: Graph,
) -> RpcFuture<()> {
    context.worker.call(loss, Functions::<E>::START, (context.tape.id, loss.clone(), graph))
}

pub(crate) fn serve<E: Engine>(builder: Builder) -> Builder {
    builder
        .serve(
            Functions::<E>::BACKWARD,
            |cx, ((id, origin, serial, graph), gradients)| async move {
                let context = LocalContext::<E>::find(cx.worker(), id)?;
                let pass = if origin == *cx.worker().info() {
                    Pass::own(&context, serial)?
                } else {
                    Pass::join(&context, origin, serial, graph, &[])?
                };
                Ok(pass.drive(gradients, Some(cx.caller())).await?)
            },
        )
        .serve(FOLLOW, |cx, (id, serials)| async move {
            Ok(discovery::follow(&LocalContext::<E>::find(cx.worker(), id)?.tape, &serials)?)
        })
        .serve(LIVE, |cx, (id, serial, serials)| async move {
            let pass = Pass::own(&LocalContext::<E>::find(cx.worker(), id)?, serial)?;
            Ok(pass.live(cx.caller().incarnation(), serials).await?)
        })
        .serve(Functions::<E>::START, |cx, (id, loss, graph)| async move {
            let context = LocalContext::<E>::find(cx.worker(), id)?;
            let loss = loss.local().await?;
            Ok(run(&context, std::slice::from_ref(&*loss), graph).await?)
        })
}

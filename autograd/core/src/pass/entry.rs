//! The ways into a pass: a program's call, and other workers' messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gradwire_core::{Builder, Error, ErrorKind, RRef, Result, RpcFuture};
use tracing::{Instrument, debug_span};

use super::discovery;
use super::protocol::{FOLLOW, Functions, Gradients, Graph, LIVE};
use super::state::Pass;
use crate::context::state::LocalContext;
use crate::engine::{Engine, Guarded, Held, Role, Wired, contain_step};
use crate::ids::{EdgeSerial, PassSerial};

/// Runs a whole pass from `losses`, which are on this worker.
pub(crate) async fn run<E: Engine>(
    context: &LocalContext<E>,
    losses: &[E::Tensor],
    graph: Graph,
) -> Result<()> {
    contain_step(async {
        context.tape.check_open()?;
        context.state.stacks.make_current();
        let serial = PassSerial(context.state.passes_begun.fetch_add(1, Ordering::Relaxed));
        let (seeds, losses) = (seeds::<E>(losses)?, Arc::new(Held::from(losses)));
        let pass =
            Pass::join(context, context.worker.info().clone(), serial, graph, Some(&losses))?;
        let span = debug_span!(
            target: "gradwire_autograd::pass", "backward",
            worker = pass.origin.name(), context = %context.tape.id
        );
        span.in_scope(|| pass.group_losses())?;
        context.tape.while_open(pass.drive(seeds, None)).instrument(span).await?;
        pass.succeeded.store(true, Ordering::Relaxed);
        Ok(())
    })
    .await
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
                seeds.push((EdgeSerial::of_loss(index), Guarded::new(Wired(unit))));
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
                    Pass::join(&context, origin, serial, graph, None)?
                };
                let work = contain_step(pass.drive(gradients, Some(cx.caller())));
                Ok(context.tape.while_open(work).await?)
            },
        )
        .serve(FOLLOW, |cx, (id, serials, answer)| async move {
            Ok(discovery::follow(
                &LocalContext::<E>::find(cx.worker(), id)?.tape,
                &serials,
                answer,
            )?)
        })
        .serve(LIVE, |cx, (id, serial, first, last)| async move {
            let context = LocalContext::<E>::find(cx.worker(), id)?;
            let pass = Pass::own(&context, serial)?;
            Ok(context.tape.while_open(pass.live(cx.caller().incarnation(), first..=last)).await?)
        })
        .serve(Functions::<E>::START, |cx, (id, loss, graph)| async move {
            let context = LocalContext::<E>::find(cx.worker(), id)?;
            let loss = loss.local().await?;
            Ok(run(&context, std::slice::from_ref(&*loss), graph).await?)
        })
}

//! What an owner of weights does for a distributed optimizer.

use std::sync::Arc;

use gradwire_autograd_core::{ContextId, Updates};
use gradwire_core::{Builder, Call, Failure, RRef, RemoteFn, Result};

use super::gradients::Terms;
use super::rule::Rule;
use super::schedule::Schedule;
use super::share::Share;
use super::tied::Reading;
use crate::calls::{Method, blocking};
use crate::engine::{Candle, Context};
use crate::nn::tying::Description;
use crate::nn::{Access, Weight};

/// Up to this many elements, about a millisecond's work, are not worth a change of thread.
const MOST_ELEMENTS_ON_EXECUTOR: usize = 1 << 20;

/// The context, the schedule, and the factor on the gradients.
pub(super) const STEP: Method<Share, (Option<ContextId>, Schedule, f64), ()> =
    RemoteFn::new("gradwire.optim.step");
pub(super) const SQUARED_NORM: Method<Share, Option<ContextId>, f64> =
    RemoteFn::new("gradwire.optim.norm");
pub(super) const ACCUMULATE: Method<Share, (ContextId, f64), ()> =
    RemoteFn::new("gradwire.optim.accumulate");
pub(super) const DISCARD: Method<Share, (), ()> = RemoteFn::new("gradwire.optim.discard");
pub(super) const STEPS: Method<Share, (), u64> = RemoteFn::new("gradwire.optim.steps");
pub(super) const DESCRIBE: Method<Share, (), Vec<Description>> =
    RemoteFn::new("gradwire.optim.describe");

/// A weight, and the copies that follow it.
pub(super) type Member = (RRef<Weight>, Vec<RRef<Weight>>);

pub(super) fn builder_of<R: Rule>() -> RemoteFn<(Vec<Member>, R, u64), Share> {
    RemoteFn::opaque(R::NAME)
}

/// Lets the worker that `builder` makes own weights that are updated by a rule of your own.
pub fn serve<R: Rule>(builder: Builder) -> Builder {
    builder.serve(builder_of::<R>(), |call, (references, rule, steps)| async move {
        let mut members = Vec::new();
        for (reference, followers) in references {
            members.push((Weight::clone(&*reference.local().await?), followers));
        }
        let updates = Updates::<Candle>::lock(call.worker()).await?;
        for (weight, _) in &members {
            updates.prepare(weight.parameter()).await?;
        }
        drop(updates);
        Ok(blocking(call.worker(), move || Share::new(members, rule, steps)).await?)
    })
}

pub(super) fn serve_steps(builder: Builder) -> Builder {
    builder
        .serve(STEP, |call, (share, (context, schedule, scale))| async move {
            let share = share.local().await?;
            let from_followers = followers_terms(&share, context, Reading::Copy).await?;
            let updates = Updates::lock(call.worker()).await?;
            let terms =
                [own_terms(&call, &share, context, Reading::Copy)?, from_followers].concat();
            compute(&call, share, terms, move |share, terms| {
                let gradients = share.total(share.take_accumulated(), terms)?;
                let step = |access: Access<'_>| share.step(gradients, schedule, scale, access);
                share.change_all_copies(updates, context, step)
            })
            .await
        })
        .serve(SQUARED_NORM, |call, (share, context)| async move {
            let share = share.local().await?;
            let terms = all_terms(&call, &share, context, Reading::Copy).await?;
            compute(&call, share, terms, Share::squared_norm).await
        })
        .serve(ACCUMULATE, |call, (share, (context, factor))| async move {
            let share = share.local().await?;
            let terms = all_terms(&call, &share, Some(context), Reading::Take).await?;
            compute(&call, share, terms, move |it, terms| it.accumulated.lock().add(terms, factor))
                .await
        })
        .serve(DISCARD, |call, (share, ())| async move {
            let discard = |share: &Share, _| {
                share.discard_accumulated();
                Ok(())
            };
            compute(&call, share.local().await?, Terms::new(), discard).await
        })
        .serve(STEPS, |call, (share, ())| async move {
            let share = share.local().await?;
            // A step that is under way holds the lock.
            Ok(blocking(call.worker(), move || Ok(share.progress.lock().steps)).await?)
        })
        .serve(DESCRIBE, |call, (share, ())| async move {
            let describe = |weight| Description::of(weight, call.worker().info().incarnation());
            Ok(share.local().await?.weights.iter().map(describe).collect())
        })
}

/// All gradients are taken first, so that a context that closes changes all weights or none.
fn own_terms(
    call: &Call,
    share: &Share,
    context: Option<ContextId>,
    reading: Reading,
) -> Result<Terms> {
    let context = context.map(|id| Context::find(call.worker(), id)).transpose()?;
    share.gather(|weight| context.as_ref().map_or(Ok(None), |it| reading.read(it, weight)))
}

async fn followers_terms(
    share: &Share,
    context: Option<ContextId>,
    reading: Reading,
) -> Result<Terms> {
    match context.filter(|_| share.has_followers()) {
        Some(context) => share.followers_terms(context, reading).await,
        None => Ok(Terms::new()),
    }
}

pub(super) async fn all_terms(
    call: &Call,
    share: &Share,
    context: Option<ContextId>,
    reading: Reading,
) -> Result<Terms> {
    let from_followers = followers_terms(share, context, reading).await?;
    Ok([own_terms(call, share, context, reading)?, from_followers].concat())
}

async fn compute<T: Send + 'static>(
    call: &Call,
    share: Arc<Share>,
    terms: Terms,
    work: impl FnOnce(&Share, Terms) -> Result<T> + Send + 'static,
) -> Result<T, Failure> {
    if !share.has_followers() && share.work(&terms) <= MOST_ELEMENTS_ON_EXECUTOR {
        return Ok(work(&share, terms)?);
    }
    Ok(blocking(call.worker(), move || work(&share, terms)).await?)
}

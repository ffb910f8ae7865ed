//! An optimizer with a share on each worker that owns weights.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use gradwire_autograd_core::{ContextId, Updates};
use gradwire_core::{
    Builder, Call, Failure, RRef, RemoteFn, Result, RpcFuture, Worker, join_all, try_block_on,
};
use serde::{Deserialize, Serialize};
use tracing::{Instrument, debug_span};

use super::rule::Rule;
use super::schedule::Schedule;
use super::share::{self, Access, Gradients, Share};
use crate::engine::{Candle, Context};
use crate::nn::Weight;

/// Up to this many elements, about a millisecond's work, are not worth a change of thread.
const MOST_ELEMENTS_ON_EXECUTOR: usize = 1 << 20;

pub(crate) type Method<A, R> = RemoteFn<(RRef<Share>, A), R>;

/// The context, the schedule, and the factor on the gradients.
const STEP: Method<(ContextId, Schedule, f64), ()> = RemoteFn::new("gradwire.optim.step");
const SQUARED_NORM: Method<ContextId, f64> = RemoteFn::new("gradwire.optim.norm");

fn builder_of<R: Rule>() -> RemoteFn<(Vec<RRef<Weight>>, R), Share> {
    RemoteFn::opaque(R::NAME)
}

/// Updates weights on the workers that own them, from the gradients of a context.
///
/// Neither weights nor gradients move. Clone it or pass it in a call, and several trainers share one
/// state, such as Adam's moments, and one count of steps. Steps on one owner never overlap.
///
/// ```
/// use gradwire::WorkerExt;
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::nn::Weight;
/// use gradwire::optim::{DistributedOptimizer, Sgd};
///
/// # gradwire::block_on(async {
/// # let worker = gradwire::worker("solo")
/// #     .join(gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1)).await?;
/// let weight = Weight::new("w", &Tensor::new(4f32, &Device::Cpu)?)?;
/// // For the weights of other workers, see `RemoteModule::parameters`.
/// let weights = [worker.keep(weight.clone())];
/// let optimizer = DistributedOptimizer::new(&worker, weights, Sgd::new(0.25)).await?;
/// let step = worker.autograd(async |context| {
///     context.backward(&weight.tensor().sqr()?).await?;
///     Ok(optimizer.step(context).await?)
/// });
/// step.await?;
/// assert_eq!(weight.tensor().to_scalar::<f32>()?, 2.0);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DistributedOptimizer {
    pub(crate) shares: Vec<RRef<Share>>,
    schedule: Schedule,
    norm_limit: Option<f64>,
}

impl DistributedOptimizer {
    /// Gives each owner of `weights` an optimizer for its share, by `rule`.
    ///
    /// It fails if any owner does. That, or dropping the future, frees what the others have built.
    pub async fn new<R: Rule>(
        worker: &Worker,
        weights: impl IntoIterator<Item = RRef<Weight>>,
        rule: R,
    ) -> Result<Self> {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for weight in weights {
            let owner = (weight.owner().rank(), weight.owner().incarnation());
            by_owner.entry(owner).or_default().push(weight);
        }
        if by_owner.is_empty() {
            return Err(share::no_weights());
        }
        let build = |weights: Vec<RRef<Weight>>| {
            worker.remote(weights[0].owner().clone(), builder_of::<R>(), (weights, rule.clone()))
        };
        let shares = by_owner.into_values().map(build).collect::<Result<Vec<_>>>()?;
        join_all(shares.iter().map(RRef::created)).await?;
        Ok(Self { shares, schedule: Schedule::default(), norm_limit: None })
    }

    /// Scales the learning rate by `schedule`, in the steps that this handle makes.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Scales gradients down when their norm, over all owners together, passes `limit`.
    ///
    /// That costs a second round trip. A norm that is not finite fails the step before any weight changes.
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { norm_limit: Some(limit), ..self }
    }

    /// Updates each weight that has a gradient in `context` and is not frozen.
    ///
    /// It is one round trip, to all owners at once. If one fails, the error comes when all have
    /// answered, and the others' updates stay. If the future is dropped, an owner that has begun
    /// updates all of its weights and any other none.
    pub async fn step(&self, context: impl Borrow<Context>) -> Result<()> {
        let context = context.borrow();
        self.schedule.check()?;
        let step = async {
            let scale = match self.norm_limit {
                Some(limit) => share::clipping(self.gradient_norm(context).await?, limit)?,
                None => 1.0,
            };
            self.ask_all(context, STEP, (context.id(), self.schedule, scale)).await.map(drop)
        };
        let span = debug_span!(
            target: "gradwire_autograd::optim::distributed", "optimizer step",
            worker = context.worker().info().name()
        );
        step.instrument(span).await
    }

    /// [`step`](Self::step) for a thread that may block.
    pub fn step_blocking(&self, context: impl Borrow<Context>) -> Result<()> {
        try_block_on(self.step(context))
    }

    /// The Euclidean norm of all the gradients that a step would use, before clipping.
    ///
    /// Dropping the future cancels its calls.
    pub async fn gradient_norm(&self, context: impl Borrow<Context>) -> Result<f64> {
        let context = context.borrow();
        Ok(self.ask_all(context, SQUARED_NORM, context.id()).await?.iter().sum::<f64>().sqrt())
    }

    /// Calls in `context`, so that it reaches even an owner that took no part in the forward pass.
    async fn ask_all<A: Copy, T: Send + 'static>(
        &self,
        context: &Context,
        method: Method<A, T>,
        argument: A,
    ) -> Result<Vec<T>> {
        context.check_open()?;
        let ask = |share: &RRef<Share>| share.call(method, argument);
        all_answers(context.enter(|| self.shares.iter().map(ask).collect())).await
    }
}

/// Waits for every call, even after one has failed.
pub(crate) async fn all_answers<T: Send + 'static>(calls: Vec<RpcFuture<T>>) -> Result<Vec<T>> {
    let mut answers = Vec::with_capacity(calls.len());
    for call in calls {
        answers.push(call.await);
    }
    answers.into_iter().collect()
}

/// Lets the worker that `builder` makes own weights that are updated by a rule of your own.
pub fn serve<R: Rule>(builder: Builder) -> Builder {
    builder.serve(builder_of::<R>(), |call, (references, rule)| async move {
        let mut weights = Vec::new();
        for reference in references {
            weights.push(Weight::clone(&*reference.local().await?));
        }
        let updates = Updates::<Candle>::lock(call.worker()).await?;
        for weight in &weights {
            updates.prepare(weight.parameter()).await?;
        }
        drop(updates);
        Ok(call.worker().spawn_blocking(|| Ok(Share::new(weights, rule)?)).await?)
    })
}

pub(super) fn serve_steps(builder: Builder) -> Builder {
    builder
        .serve(STEP, |call, (share, (context, schedule, scale))| async move {
            let share = share.local().await?;
            let updates = Updates::lock(call.worker()).await?;
            let gradients = gather(&call, &share, context)?;
            compute(&call, share.work(&gradients), move || {
                share.step(gradients, schedule, scale, Access::Owner(&updates, Some(context)))
            })
            .await
        })
        .serve(SQUARED_NORM, |call, (share, context)| async move {
            let share = share.local().await?;
            let gradients = gather(&call, &share, context)?;
            compute(&call, share.work(&gradients), move || share::squared_norm(&gradients)).await
        })
}

/// Takes all of the gradients first, so that a context that closes changes all weights or none.
fn gather(call: &Call, share: &Share, context: ContextId) -> Result<Gradients> {
    let context = Context::find(call.worker(), context)?;
    share.gather(|weight| context.gradient(weight))
}

async fn compute<T: Send + 'static>(
    call: &Call,
    elements: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, Failure> {
    if elements <= MOST_ELEMENTS_ON_EXECUTOR {
        return Ok(work()?);
    }
    Ok(call.worker().spawn_blocking(|| Ok(work()?)).await?)
}

//! An optimizer with a share on each worker that owns weights.

use std::borrow::Borrow;

use gradwire_core::{ErrorKind, RRef, Result, Worker, join_all, try_block_on};
use serde::{Deserialize, Serialize};
use tracing::{Instrument, debug_span};

use super::gradients::clipping;
use super::groups;
use super::owner::{ACCUMULATE, DESCRIBE, DISCARD, Member, SQUARED_NORM, STEP, STEPS, builder_of};
use super::rule::{Rule, within};
use super::schedule::Schedule;
use super::share::Share;
use crate::calls::{Method, all_answers};
use crate::engine::Context;
use crate::nn::{Weight, tying};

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
        let empty = Self { shares: Vec::new(), schedule: Schedule::default(), norm_limit: None };
        empty.add_group(worker, weights, rule).await
    }

    /// Adds `weights` with a `rule` of their own, such as one with another rate or no decay.
    ///
    /// All groups have one schedule and one norm. No weight can be in two, and the copies of a
    /// [tied](crate::nn::tie) one must be in the same. Dropping the future frees what has been built.
    pub async fn add_group<R: Rule>(
        mut self,
        worker: &Worker,
        weights: impl IntoIterator<Item = RRef<Weight>>,
        rule: R,
    ) -> Result<Self> {
        let weights = tying::describe(weights.into_iter().collect()).await?;
        let earlier = self.ask_all(None, DESCRIBE, ()).await?.concat();
        let steps = self.ask_all(None, STEPS, ()).await?.into_iter().max().unwrap_or(0);
        let build = |members: Vec<Member>| {
            worker.remote(
                members[0].0.owner().clone(),
                builder_of::<R>(),
                (members, rule.clone(), steps),
            )
        };
        let shares = groups::deal(&weights, &earlier)?.into_iter().map(build);
        let shares = shares.collect::<Result<Vec<_>>>()?;
        join_all(shares.iter().map(RRef::created)).await?;
        self.shares.extend(shares);
        Ok(self)
    }

    /// Scales the learning rate by `schedule`, in the steps that this handle makes.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Scales gradients down when their norm, over all owners together, passes `limit`.
    ///
    /// That costs a second round trip. A norm that is not finite fails the step before any weight changes,
    /// and discards what has been [accumulated](Self::accumulate).
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { norm_limit: Some(limit), ..self }
    }

    /// Updates each weight that has a gradient in `context`, or an accumulated one, and is not frozen.
    ///
    /// It is one round trip, to all owners at once. If one fails, the error comes when all have
    /// answered, and the others' updates stay. If the future is dropped, an owner that has begun
    /// updates all of its weights in that group, and any other none.
    pub async fn step(&self, context: impl Borrow<Context>) -> Result<()> {
        let context = context.borrow();
        let span = debug_span!(
            target: "gradwire_autograd::optim::distributed", "optimizer step",
            worker = context.worker().info().name()
        );
        self.update(Some(context)).instrument(span).await
    }

    /// Moves the gradients out of `context`, and adds `factor` times them to those of the next step.
    ///
    /// So a step can follow several contexts. For their mean, the factor is each one's share of the
    /// targets. The sums stay on the owners, where every handle shares them, and no checkpoint has them.
    /// An error, or dropping the future, may leave some moved.
    pub async fn accumulate(&self, context: impl Borrow<Context>, factor: f64) -> Result<()> {
        let context = context.borrow();
        within(&[("the factor", factor)], "finite", f64::is_finite)?;
        self.ask_all(Some(context), ACCUMULATE, (context.id(), factor)).await.map(drop)
    }

    /// A [`step`](Self::step) from what has been [accumulated](Self::accumulate) alone.
    ///
    /// Dropping the future does what it does there.
    pub async fn step_accumulated(&self) -> Result<()> {
        self.update(None).await
    }

    /// Forgets what has been [accumulated](Self::accumulate). Dropping the future cancels its calls.
    pub async fn discard_accumulated(&self) -> Result<()> {
        self.ask_all(None, DISCARD, ()).await.map(drop)
    }

    async fn update(&self, context: Option<&Context>) -> Result<()> {
        self.schedule.check()?;
        let scale = match self.norm_limit {
            Some(limit) => clipping(self.norm(context).await?, limit),
            None => Ok(1.0),
        };
        // One NaN among them would fail every later step too.
        if scale.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Failed) {
            self.discard_accumulated().await?;
        }
        self.ask_all(context, STEP, (context.map(Context::id), self.schedule, scale?))
            .await
            .map(drop)
    }

    /// [`step`](Self::step) for a thread that may block.
    pub fn step_blocking(&self, context: impl Borrow<Context>) -> Result<()> {
        try_block_on(self.step(context))
    }

    /// The Euclidean norm of all the gradients that a step would use, before clipping.
    ///
    /// Dropping the future cancels its calls.
    pub async fn gradient_norm(&self, context: impl Borrow<Context>) -> Result<f64> {
        self.norm(Some(context.borrow())).await
    }

    async fn norm(&self, context: Option<&Context>) -> Result<f64> {
        let squares = self.ask_all(context, SQUARED_NORM, context.map(Context::id)).await?;
        Ok(squares.iter().sum::<f64>().sqrt())
    }

    /// Calls in `context`, so that it reaches even an owner that took no part in the forward pass.
    async fn ask_all<A: Copy, T: Send + 'static>(
        &self,
        context: Option<&Context>,
        method: Method<Share, A, T>,
        argument: A,
    ) -> Result<Vec<T>> {
        let ask = || self.shares.iter().map(|share| share.call(method, argument)).collect();
        let calls = match context {
            Some(context) => context.check_open().map(|()| context.enter(ask))?,
            None => ask(),
        };
        all_answers(calls).await
    }
}

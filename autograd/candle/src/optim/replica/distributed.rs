//! A replica that spans workers.

use gradwire_collectives::replica::{Options, Shard};
use gradwire_core::{Failure, RRef, Result, Worker};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handle::{Replica, ShardLoss};
use super::owner::{SWAP_STATISTICS, TAKE};
use super::state::sealed::Optimizer;
use crate::calls::all_answers;
use crate::engine::Context;
use crate::optim::distributed::DistributedOptimizer;
use crate::optim::owner::STEPS;
use crate::optim::share::Share;

/// A replica whose weights are on several workers, such as a [`Pipeline`](crate::nn::Pipeline).
///
/// Its gradients are summed and reduced on the worker that drives it, which needs room for them twice.
impl<P: Serialize + DeserializeOwned> Replica<DistributedOptimizer, P> {
    /// As [`join`](Self::join), for an `optimizer` that was made on `driver`.
    ///
    /// `worker` is in the group of the replicas, and `driver` in one with this replica's stages. They may be
    /// one worker, if [`Options::among`] tells replicas from stages. All replicas need the same stages.
    pub async fn join_distributed(
        worker: &Worker,
        driver: &Worker,
        optimizer: DistributedOptimizer,
        progress: P,
        options: Options,
    ) -> Result<Self> {
        Self::of([worker, driver], optimizer, progress, options).await
    }

    /// As the step of a local replica, but `pass` runs a shard forward and backward in the context that it gets.
    ///
    /// If a stage is lost, this replica leaves the group and the others do its shards. If the future is dropped,
    /// it takes no more steps, and the others wait until the worker stops.
    pub async fn step<L: Into<ShardLoss<f64>>, F: Future<Output = Result<L, Failure>>>(
        &mut self,
        shards: usize,
        pass: impl Fn(usize, Context) -> F,
    ) -> Result<f64> {
        let (state, worker, driver) = (self.inner.state_mut(), &self.worker, &self.driver);
        let before = match state.statistics().await {
            Ok(before) => before,
            Err(cause) => {
                worker.abandon(&cause).await;
                return Err(cause);
            }
        };
        let (optimizer, parts) = (&state.optimizer.clone(), &*state.parts.clone());
        let (before, pass) = (&before, &pass);
        let compute = |shard: Shard| async move {
            let index = shard.index();
            let passed = Context::open(driver, |context| async move {
                let loss: ShardLoss<f64> = pass(index, context.clone()).await?.into();
                let take = |share: &RRef<Share>| share.call(TAKE, context.id());
                let calls = context.enter(|| optimizer.shares.iter().map(take).collect());
                Ok((loss, all_answers(calls).await?))
            });
            let passed = passed.await;
            let mut after = optimizer.shares().ask(SWAP_STATISTICS, before.clone()).await;
            if passed.is_err() {
                let probes = optimizer.shares.iter().map(|share| share.call(STEPS, ()));
                after = all_answers(probes.collect()).await.and(after);
            }
            if let Err(cause) = &after {
                worker.abandon(&cause.clone().context("its replica has lost a stage")).await;
            }
            let (after, (ShardLoss { mean, count }, gradients)) = (after?, passed?);
            shard.set_weight(count as f64)?;
            for (share, terms) in gradients.into_iter().enumerate() {
                for (place, term) in terms {
                    parts.add_gradient(&shard, (share, place), &term)?;
                }
            }
            parts.add_changes(&shard, before, &after)?;
            Ok(mean)
        };
        self.inner.step(shards, compute).await
    }
}

//! What the kinds of replica have in common.

use std::fmt;
use std::iter::repeat;
use std::sync::Arc;

use gradwire_collectives::replica::{self, Options};
use gradwire_core::{Result, Worker, WorkerInfo};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::owner::DESCRIBE;
use super::parts::Parts;
use super::state::{self, Replicable, Replicated};

/// One of several copies of a model that train together, and go on whoever dies.
///
/// Each step works through all shards of one global batch, however many replicas there are, and leaves them
/// all with the same bits. A newcomer copies the weights, the optimizer's state and `P`, which is your own:
/// keep in it whatever else the run depends on, such as a sum of losses.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::collectives::replica::Options;
/// use gradwire::nn::Weight;
/// use gradwire::optim::{LocalOptimizer, Replica, Sgd};
///
/// # gradwire::block_on(async {
/// # let group = gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1);
/// let weight = Weight::new("w", &Tensor::new(0f64, &Device::Cpu)?)?;
/// let optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(0.25))?;
/// let worker = gradwire::worker("replica0").join(group.into_elastic()).await?;
/// let mut replica = Replica::join(&worker, optimizer, (), Options::new()).await?;
/// let samples = [1.0, 2.0, 6.0];
/// while replica.steps() < 100 {
///     replica.step(samples.len(), |shard| Ok((weight.tensor() - samples[shard])?.sqr()?)).await?;
/// }
/// replica.finish().await?;
/// assert!((weight.tensor().to_scalar::<f64>()? - 3.0).abs() < 1e-9);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
pub struct Replica<O, P = ()> {
    pub(super) inner: replica::Replica<Replicated<O, P>>,
    pub(super) worker: Worker,
    /// The one that reaches the optimizer's weights.
    pub(super) driver: Worker,
}

/// The mean loss of a shard, and what the shard counts for in the batch.
///
/// Make one from the loss alone if all shards count alike, or else from it and a number of rows or tokens.
/// A shard that has none of those is ignored.
#[derive(Clone, Debug)]
pub struct ShardLoss<L> {
    pub(super) mean: L,
    pub(super) count: usize,
}

impl<L> From<L> for ShardLoss<L> {
    fn from(mean: L) -> Self {
        Self { mean, count: 1 }
    }
}

impl<L> From<(L, usize)> for ShardLoss<L> {
    fn from((mean, count): (L, usize)) -> Self {
        Self { mean, count }
    }
}

impl<O: Replicable, P: Serialize + DeserializeOwned> Replica<O, P> {
    pub(super) async fn of(
        [worker, driver]: [&Worker; 2],
        optimizer: O,
        progress: P,
        options: Options,
    ) -> Result<Self> {
        let parts = Arc::new(Parts::new(optimizer.shares().ask(DESCRIBE, repeat(())).await?));
        let state = Replicated { optimizer, progress, parts: parts.clone() };
        let inner = replica::Replica::join(worker, state, &parts.list, options).await?;
        Ok(Self { inner, worker: worker.clone(), driver: driver.clone() })
    }

    /// Waits until all replicas have made their last step, so that none leaves while another needs it.
    ///
    /// It fails if their weights differ. Keep this value until the worker stops: it tells latecomers that
    /// training has ended. If the future is dropped, the others wait until the worker stops.
    pub async fn finish(&mut self) -> Result<()> {
        self.inner.finish().await
    }

    /// A hash of the weights' names and values. Dropping the future cancels any calls.
    pub async fn digest(&self) -> Result<u64> {
        state::digest(self.optimizer()).await
    }
}

impl<O, P> Replica<O, P> {
    /// How many steps the replicas have made, failed ones included. It is the number of the next.
    pub fn steps(&self) -> u64 {
        self.inner.steps()
    }

    /// The replicas by rank, as this one last knew them. Have the first do what only one should.
    pub fn members(&self) -> &[WorkerInfo] {
        self.inner.members()
    }

    /// The optimizer, as for a checkpoint.
    pub fn optimizer(&self) -> &O {
        &self.inner.state().optimizer
    }

    /// Your own part of the state.
    pub fn progress(&self) -> &P {
        &self.inner.state().progress
    }

    /// The same. Change it as every other replica does, between the same two steps.
    pub fn progress_mut(&mut self) -> &mut P {
        &mut self.inner.state_mut().progress
    }
}

impl<O, P> fmt::Debug for Replica<O, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

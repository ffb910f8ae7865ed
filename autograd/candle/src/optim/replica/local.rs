//! A replica in one process.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use gradwire_autograd_core::Engine;
use gradwire_autograd_core::engine::TensorId;
use gradwire_collectives::replica::{Options, Shard};
use gradwire_core::{Failure, Result, Worker};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handle::{Replica, ShardLoss};
use super::owner;
use super::parts::{Parts, Position};
use crate::engine::{Candle, local_backward_into};
use crate::error::{error, invalid};
use crate::nn::Weight;
use crate::optim::local::LocalOptimizer;
use crate::optim::share::Share;

impl<P: Serialize + DeserializeOwned> Replica<LocalOptimizer, P> {
    /// Meets the other replicas in the group of `worker`, as a [replica on buffers](gradwire_collectives::replica::Replica::join) does.
    ///
    /// The weights of `optimizer`, its state and `progress` may then be another replica's. If the future is
    /// dropped, the others wait until the worker stops.
    pub async fn join(
        worker: &Worker,
        optimizer: LocalOptimizer,
        progress: P,
        options: Options,
    ) -> Result<Self> {
        Self::of([worker, worker], optimizer, progress, options).await
    }

    /// Updates the weights from a batch of so many `shards`, and gives its mean loss.
    ///
    /// `forward` gives the loss of the shard with that index. Any replica may be asked for any shard, so that
    /// must depend only on [`steps`](Self::steps) and the index. It and the backward pass run on this thread.
    ///
    /// If it fails anywhere, or a loss is not finite, the step fails on every replica. It changes no
    /// weight but is counted, and the next may follow. After any other error this replica has left the group.
    /// If the future is dropped, it takes no more steps, and the others wait until the worker stops.
    pub async fn step<L: Into<ShardLoss<Tensor>>>(
        &mut self,
        shards: usize,
        mut forward: impl FnMut(usize) -> Result<L, Failure>,
    ) -> Result<f64> {
        let state = self.inner.state_mut();
        let (before, parts) = (state.statistics().await?, state.parts.clone());
        let own = &state.optimizer.shares;
        let positions = Arc::new(positions(own));
        let weights = Vec::from_iter(own.iter().map(|share| share.weights.clone()));
        let mut compute = |shard: Shard| {
            let loss = forward(shard.index()).map(Into::into);
            let after = (weights.iter().zip(&before))
                .map(|(weights, before)| owner::swap_statistics(weights, before))
                .collect::<Result<Vec<_>>>()?;
            let ShardLoss { mean, count } = loss?;
            let loss = backward(&shard, (&mean, count), &parts, &positions);
            Candle::discard(mean);
            parts.add_changes(&shard, &before, &after)?;
            Ok(loss?)
        };
        self.inner.step(shards, |shard| std::future::ready(compute(shard))).await
    }
}

/// Those of the weights that are not frozen.
fn positions(shares: &[Share]) -> FxHashMap<TensorId, Position> {
    let all = shares.iter().enumerate().flat_map(|(index, share)| {
        share.weights.iter().enumerate().map(move |(place, weight)| (weight, (index, place)))
    });
    let id = |weight: &Weight| weight.parameter().id();
    all.filter(|(weight, _)| !weight.is_frozen()).map(|(weight, at)| (id(weight), at)).collect()
}

/// Adds the gradients of a shard's `loss` as the backward pass finds them, and gives its value.
fn backward(
    shard: &Shard,
    (loss, count): (&Tensor, usize),
    parts: &Arc<Parts>,
    positions: &Arc<FxHashMap<TensorId, Position>>,
) -> Result<f64> {
    shard.set_weight(count as f64)?;
    if count == 0 {
        return Ok(0.0);
    }
    if loss.elem_count() != 1 {
        return Err(invalid(format!("its loss has the shape {:?}, not one element", loss.shape())));
    }
    let (shard, parts, positions) = (shard.clone(), parts.clone(), positions.clone());
    let add = move |variable, term| match positions.get(&variable) {
        Some(&at) => parts.add_gradient(&shard, at, &term).map_err(candle_core::Error::msg),
        None => Ok(()),
    };
    local_backward_into(loss, add).map_err(error)?;
    loss.detach().to_dtype(DType::F64).and_then(|it| it.reshape(())?.to_scalar()).map_err(error)
}

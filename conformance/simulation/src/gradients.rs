//! Backward passes over random graphs, checked against the same graphs on one worker.

use std::sync::Arc;

use fastrand::Rng;
use gradwire_autograd::Context;
use gradwire_conformance::tiny::{Tensor, Tiny, local_gradients};
use gradwire_core::{Builder, Destination, Extension, RemoteFn, Result, Worker};
use serde::{Deserialize, Serialize};

use crate::workload::Actor;

const STAGE: RemoteFn<(Stage, Tensor), Tensor> = RemoteFn::new("stage");

/// A worker's one parameter.
struct Weights(Tensor);

impl Extension for Weights {}

/// Multiplies by the worker's weights, and then adds what each inner stage makes of the sum so far.
#[derive(Clone, Serialize, Deserialize)]
struct Stage {
    rank: u32,
    /// If not, its result is thrown away, and its call may time out.
    is_used: bool,
    timeout: Option<std::time::Duration>,
    inner: Vec<Stage>,
}

pub(crate) fn serve(builder: Builder, rng: &mut Rng) -> Builder {
    gradwire_autograd::install::<Tiny>(builder)
        .extension(Arc::new(Weights(Tensor::parameter([rng.f64(), -rng.f64()]))))
        .serve(STAGE, |call, (stage, x)| async move { Ok(stage.run(call.worker(), &x).await?) })
}

fn weights(worker: &Worker) -> Tensor {
    worker.extension::<Weights>().expect("every worker has weights").0.clone()
}

impl Stage {
    fn random(actor: &mut Actor, rank: u32, depth: u32) -> Self {
        let is_used = actor.rng.u8(..4) > 0;
        let timeout = actor.timeout().filter(|_| !is_used);
        let inner = (0..actor.rng.u32(depth / 3..=depth)).map(|_| {
            let rank = actor.anyone();
            Self::random(actor, rank, depth - 1)
        });
        Self { rank, is_used, timeout, inner: inner.collect() }
    }

    async fn run(&self, worker: &Worker, x: &Tensor) -> Result<Tensor> {
        let mut sum = x.mul(&weights(worker))?.tanh();
        for stage in &self.inner {
            let to = stage.rank.target().with_timeout(stage.timeout);
            let outcome = worker.call(to, STAGE, (stage.clone(), sum.clone())).await;
            if stage.is_used {
                sum = sum.add(&outcome?)?;
            }
        }
        Ok(sum)
    }

    fn run_locally(&self, workers: &[Worker], x: &Tensor) -> Result<Tensor> {
        let start = x.mul(&weights(&workers[self.rank as usize]))?.tanh();
        let mut used = self.inner.iter().filter(|stage| stage.is_used);
        used.try_fold(start, |sum, stage| sum.add(&stage.run_locally(workers, &sum)?))
    }
}

/// One forward and backward pass. It may fail, but if it does not, its gradients must be right.
pub(crate) async fn train(actor: &mut Actor) {
    let rank = actor.worker.info().rank();
    let (model, x) = (Stage::random(actor, rank, 3), Tensor::constant([0.7, 1.3]));
    let (witness, worker) = (&actor.witness, &actor.worker);
    let pass = Context::<Tiny>::open(worker, |context| async move {
        context.backward(&model.run(worker, &x).await?.sum()).await?;
        let expected = local_gradients(&model.run_locally(&witness.workers(), &x)?.sum())?;
        for owner in &witness.workers() {
            let (weights, part) = (weights(owner), Context::<Tiny>::find(owner, context.id()));
            // A worker that takes another for dead may have let the context go since the pass ended.
            if part.is_err() && witness.is_anyone_dead() {
                continue;
            }
            let found = part.and_then(|part| part.gradient(&weights)).ok().flatten();
            let [found, expected] = [found.as_ref(), expected.get(&weights.id())]
                .map(|gradient| gradient.map(Tensor::values));
            let is_close =
                |(a, b): (&[f64], &[f64])| a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-9);
            let agree = found.zip(expected).map_or(found == expected, is_close);
            witness.require(agree, || {
                format!("{} has the gradient {found:?}, not {expected:?}", owner.info())
            });
        }
        witness.record.lock().summary.passes += 1;
        Ok(())
    });
    drop(pass.await);
}

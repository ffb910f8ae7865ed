//! A perceptron on two replicas, each of which has a shard of 128 rows in every step.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use gradwire::Worker;
use gradwire::collectives::replica::Options;
use gradwire::nn::{Linear, Model, ops};
use gradwire::optim::{Adam, LocalOptimizer, Replica};
use harness::{Meter, Sample};

use crate::group::Pair;

const SHARDS: usize = 2;
const ROWS: usize = 128;
const INPUTS: usize = 784;
const CLASSES: usize = 10;
const DISTINCT_BATCHES: usize = 64;
/// A pass over all batches, which also shows how many steps fit the time.
const WARM_UP: usize = DISTINCT_BATCHES;

struct Trainer {
    worker: Worker,
    model: Model,
    shards: Vec<(Tensor, Tensor)>,
    replica: Replica<LocalOptimizer>,
}

impl Trainer {
    async fn join(worker: &Worker) -> Result<Self> {
        let model = Model::build("mlp", 0, |weights| {
            let hidden = Linear::new(&weights.pp("hidden"), INPUTS, 256)?;
            let output = Linear::new(&weights.pp("output"), 256, CLASSES)?;
            Ok(move |x: &Tensor| output.forward(&hidden.forward(x)?.relu()?))
        })?;
        let mut random = fastrand::Rng::with_seed(0);
        let shard = |_| {
            let images = Tensor::from_iter((0..ROWS * INPUTS).map(|_| random.f32()), &Device::Cpu)?;
            let labels = (0..ROWS).map(|_| random.u32(..CLASSES as u32));
            Ok((images.reshape((ROWS, INPUTS))?, Tensor::from_iter(labels, &Device::Cpu)?))
        };
        let shards = (0..DISTINCT_BATCHES * SHARDS).map(shard).collect::<Result<_>>()?;
        let optimizer = LocalOptimizer::new(model.parameters(), Adam::new(1e-3))?;
        let replica = Replica::join(worker, optimizer, (), Options::new()).await?;
        Ok(Self { worker: worker.clone(), model, shards, replica })
    }

    /// The greatest of the replicas' `wishes`.
    async fn agree(&self, wish: usize) -> Result<usize> {
        Ok(self.worker.all_gather(wish, None).await?.into_values().fold(0, usize::max))
    }

    /// Gives the loss of the first of those `steps`.
    async fn train(&mut self, steps: usize) -> Result<f64> {
        let mut first = None;
        for step in 0..steps {
            let forward = |shard| {
                let (images, labels) = &self.shards[step % DISTINCT_BATCHES * SHARDS + shard];
                Ok(ops::cross_entropy(&self.model.forward(images)?, labels, -1)?)
            };
            first = first.or(Some(self.replica.step(SHARDS, forward).await?));
        }
        Ok(first.unwrap_or(f64::NAN))
    }

    /// Gives the first batch's loss by now. It fails if the replicas' weights differ.
    async fn finish(mut self) -> Result<f64> {
        let loss = self.train(1).await?;
        self.replica.finish().await?;
        Ok(loss)
    }
}

pub async fn steps(pair: &Pair) -> Result<Sample> {
    let mut trainer = Trainer::join(&pair.worker).await?;
    let start = Instant::now();
    let first = trainer.train(WARM_UP).await?;
    let fitting = WARM_UP as f64 * pair.length.div_duration_f64(start.elapsed());
    let steps = trainer.agree(fitting.ceil() as usize).await?;
    let meter = Meter::start(pair.peer)?;
    trainer.train(steps).await?;
    let (sample, again) = (meter.rate(steps)?, trainer.finish().await?);
    ensure!(again < first, "the loss of the first batch went from {first} to {again}");
    Ok(sample)
}

/// What the other replica does.
pub async fn follow(worker: &Worker) -> Result<()> {
    let mut trainer = Trainer::join(worker).await?;
    trainer.train(WARM_UP).await?;
    let steps = trainer.agree(0).await?;
    trainer.train(steps).await?;
    trainer.finish().await.map(drop)
}

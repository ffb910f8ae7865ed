//! A small transformer as a pipeline of two processes. The first is also the driver.

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use gradwire::nn::{
    Attention, Batch, CrossEntropy, Embedding, LayerNorm, Linear, Model, Pipeline, RemoteModule,
    Weights, ops,
};
use gradwire::optim::{Adam, DistributedOptimizer};
use gradwire::{Builder, RemoteFn, WorkerExt};
use harness::Sample;

use crate::group::{PEER, Pair};

const STAGE: RemoteFn<u32, Model> = RemoteFn::opaque("stage");

const BYTES: usize = 256;
const CONTEXT: usize = 32;
const WIDTH: usize = 128;
const HEADS: usize = 4;
const BATCH: usize = 32;
const MICRO_BATCHES: usize = 8;
const DISTINCT_BATCHES: usize = 64;

type Layer = Box<dyn Module + Send + Sync>;

pub fn serve(builder: Builder) -> Builder {
    builder.serve_blocking(STAGE, |_, rank| Ok(stage(rank)?))
}

fn stage(rank: u32) -> candle_core::Result<Model> {
    Model::build(&format!("stage{rank}"), 0, |weights| {
        let mut layers = vec![block(&weights.pp(0))?, block(&weights.pp(1))?];
        if rank == PEER {
            layers.push(Box::new(LayerNorm::new(&weights.pp("norm"), WIDTH, 1e-5)?));
            layers.push(Box::new(Linear::new(&weights.pp("logits"), WIDTH, BYTES)?));
        } else {
            layers.insert(0, Box::new(Embedding::new(&weights.pp("bytes"), BYTES, WIDTH)?));
        }
        Ok(move |x: &Tensor| layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)))
    })
}

fn block(weights: &Weights) -> candle_core::Result<Layer> {
    let norm = |name| LayerNorm::new(&weights.pp(name), WIDTH, 1e-5);
    let linear = |name, inputs, outputs| Linear::new(&weights.pp(name), inputs, outputs);
    let project = Linear::without_bias(&weights.pp("project"), WIDTH, 3 * WIDTH)?;
    let (first, merge, second) = (norm("first")?, linear("merge", WIDTH, WIDTH)?, norm("second")?);
    let (up, down) = (linear("up", WIDTH, 2 * WIDTH)?, linear("down", 2 * WIDTH, WIDTH)?);
    Ok(Box::new(move |x: &Tensor| {
        let mixed = Attention::causal(HEADS).forward_packed(&x.apply(&first)?.apply(&project)?)?;
        let x = (x + mixed.apply(&merge)?)?;
        &x + ops::silu(&x.apply(&second)?.apply(&up)?)?.apply(&down)?
    }))
}

fn batch(random: &mut fastrand::Rng) -> candle_core::Result<Batch> {
    let text = (0..BATCH * (CONTEXT + 1)).map(|_| random.u32(..BYTES as u32));
    let text = Tensor::from_iter(text, &Device::Cpu)?.reshape((BATCH, CONTEXT + 1))?;
    let from = |start| text.narrow(1, start, CONTEXT)?.contiguous();
    Ok(Batch::new().input("input", &from(0)?).target(&from(1)?))
}

pub async fn steps(pair: &Pair) -> Result<Sample> {
    let (worker, mut random) = (&pair.worker, fastrand::Rng::with_seed(0));
    let stage = |rank: u32| RemoteModule::new(worker, rank, STAGE, rank);
    let pipeline = Pipeline::new([stage(0)?, stage(PEER)?]).micro_batches(MICRO_BATCHES);
    let weights = pipeline.parameters().await?;
    let optimizer = DistributedOptimizer::new(worker, weights, Adam::new(1e-3)).await?;
    let batches = (0..DISTINCT_BATCHES).map(|_| batch(&mut random));
    let batches = batches.collect::<candle_core::Result<Vec<_>>>()?;
    let step = |index: usize| {
        let (pipeline, optimizer, batch) = (&pipeline, &optimizer, &batches[index % batches.len()]);
        worker.autograd(async move |context| {
            let loss = pipeline.backward_batch(&context, batch, &CrossEntropy::default()).await?;
            optimizer.step(context).await?;
            Ok(loss)
        })
    };
    let (first, mut steps) = (step(0).await?, 0);
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        steps += 1;
        step(steps).await?;
    }
    let (sample, again) = (stopwatch.rate(1)?, step(0).await?);
    ensure!(again < first, "the loss of the first batch went from {first} to {again}");
    Ok(sample)
}

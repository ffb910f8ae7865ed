//! A transformer language model, trained as a pipeline of three stages.
//!
//! `cargo run --release --example pipeline` runs the driver and the stages as four workers of one
//! process. Under a launcher, with four ranks, each process is one of them.

mod model;

use std::path::PathBuf;

use clap::Parser;
use gradwire::candle_core::{self, Device, Tensor};
use gradwire::candle_nn::loss::cross_entropy;
use gradwire::nn::{Model, Pipeline, RemoteModule};
use gradwire::optim::{Adam, DistributedOptimizer, LocalOptimizer};
use gradwire::{Failure, Group, LocalMeeting, RemoteFn, Worker, WorkerExt, block_on, join_all};
use model::{CONTEXT, STAGES};

const STAGE: RemoteFn<(u32, u64), Model> = RemoteFn::opaque("stage");
const BATCH: usize = 8;
const LEARNING_RATE: f64 = 3e-3;

#[derive(Parser)]
struct Flags {
    /// The file to learn from. The default is the Apache licence.
    #[arg(long)]
    text: Option<PathBuf>,
    #[arg(long, default_value_t = 500)]
    steps: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Train the same model on the same batches, whole, with no workers.
    #[arg(long)]
    local: bool,
}

fn main() -> Result<(), Failure> {
    let flags = Flags::parse();
    if flags.local {
        return train_locally(&flags);
    }
    let groups = Group::try_from_env()?.map(|own| vec![own]).unwrap_or_else(|| {
        let meeting = LocalMeeting::new();
        (0..=STAGES).map(|rank| Group::fixed(meeting.clone(), rank, STAGES + 1)).collect()
    });
    let join = |group: Group| {
        gradwire::worker(format!("worker{}", group.rank()))
            .serve_blocking(STAGE, |_, which| Ok(model::stage(which)?))
            .join(group)
    };
    block_on(async {
        let workers = join_all(groups.into_iter().map(join)).await?;
        if workers[0].info().rank() == 0 {
            train(&workers[0], &flags).await?;
        }
        Ok(join_all(workers.iter().map(Worker::shutdown)).await.map(drop)?)
    })
}

async fn train(driver: &Worker, flags: &Flags) -> Result<(), Failure> {
    let stage = |index| RemoteModule::new(driver, index + 1, STAGE, (index, flags.seed));
    let stages = (0..STAGES).map(stage).collect::<Result<Vec<_>, _>>()?;
    let pipeline = Pipeline::new(stages.clone()).micro_batches(4);
    let weights = pipeline.parameters().await?;
    let optimizer = DistributedOptimizer::new(driver, weights, Adam::new(LEARNING_RATE)).await?;
    let values = || join_all(stages.iter().map(RemoteModule::values));
    let first_values = values().await?;

    for (step, batch) in (1..).zip(batches(flags)?) {
        let (text, next) = batch?;
        let loss = driver.autograd(async |context| {
            let loss = pipeline.backward(&context, &text, &next, mean_loss).await?;
            optimizer.step(context).await?;
            Ok(loss)
        });
        println!("step {step} loss {:.6}", loss.await?);
    }

    // Some of candle's operators drop gradients silently, so make sure that every weight has learned.
    for (first, last) in first_values.iter().flatten().zip(values().await?.iter().flatten()) {
        let change = (first.1 - last.1)?.abs()?.max_all()?.to_scalar::<f32>()?;
        println!("{} moved by up to {change:.6}", first.0);
    }
    Ok(())
}

fn train_locally(flags: &Flags) -> Result<(), Failure> {
    let stage = |index| model::stage((index, flags.seed));
    let stages = (0..STAGES).map(stage).collect::<Result<Vec<_>, _>>()?;
    let weights = stages.iter().flat_map(Model::parameters);
    let mut optimizer = LocalOptimizer::new(weights, Adam::new(LEARNING_RATE))?;
    for (step, batch) in (1..).zip(batches(flags)?) {
        let (text, next) = batch?;
        let loss = mean_loss(&stages.iter().try_fold(text, |x, stage| stage.forward(&x))?, &next)?;
        optimizer.step(&loss.backward()?)?;
        println!("step {step} loss {:.6}", loss.to_scalar::<f32>()?);
    }
    Ok(())
}

fn mean_loss(logits: &Tensor, next: &Tensor) -> candle_core::Result<Tensor> {
    cross_entropy(&logits.flatten_to(1)?, &next.flatten_all()?)
}

/// Passages of the text, and the same passages one byte on.
type Batch = candle_core::Result<(Tensor, Tensor)>;

fn batches(flags: &Flags) -> Result<impl Iterator<Item = Batch>, Failure> {
    let text = match &flags.text {
        Some(path) => {
            std::fs::read(path).map_err(|cause| format!("{}: {cause}", path.display()))?
        }
        None => include_bytes!("../../LICENSE-APACHE").to_vec(),
    };
    if text.len() <= CONTEXT {
        return Err(format!("the text must be longer than {CONTEXT} bytes").into());
    }
    let mut random = fastrand::Rng::with_seed(flags.seed);
    Ok((0..flags.steps).map(move |_| {
        let passages =
            (0..BATCH).flat_map(|_| &text[random.usize(..text.len() - CONTEXT)..][..=CONTEXT]);
        let passages = Tensor::from_iter(passages.map(|&byte| u32::from(byte)), &Device::Cpu)?;
        let passages = passages.reshape((BATCH, CONTEXT + 1))?;
        Ok((passages.narrow(1, 0, CONTEXT)?, passages.narrow(1, 1, CONTEXT)?))
    }))
}

//! Trains a two-layer perceptron on three processes.
//!
//! Rank 0 has the data and the loss, rank 1 the hidden layer, and rank 2 the output layer. One
//! backward pass runs through all three, and each layer is updated where it lives.

mod data;
#[path = "../common/digits.rs"]
mod digits;
mod epochs;
mod flags;
#[path = "../common/launch.rs"]
mod launch;
mod local;
#[path = "../common/threads.rs"]
mod threads;

use std::process::ExitCode;
use std::time::Duration;

use gradwire::candle_core::{self, Tensor};
use gradwire::candle_nn::loss::cross_entropy;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{Linear, Model, Module, RemoteModule};
use gradwire::optim::{Adam, DistributedOptimizer};
use gradwire::trace::Recorder;
use gradwire::{Failure, RemoteFn, Worker, WorkerExt};
use tracing::{Instrument, debug_span};

use crate::data::Dataset;
use crate::epochs::{Learner, Progress};
use crate::flags::Flags;

type Result<T> = std::result::Result<T, Failure>;

// candle allocates for every operation, and the system's allocator gives those pages back each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NAMES: [&str; 3] = ["driver", "hidden", "output"];
const LEARNING_RATE: f64 = 1e-3;

const HIDDEN: RemoteFn<(u64, usize), Model> = RemoteFn::opaque("hidden");
const OUTPUT: RemoteFn<u64, Model> = RemoteFn::opaque("output");

fn hidden_layer((seed, inputs): (u64, usize)) -> candle_core::Result<Model> {
    Model::build("hidden", seed, |weights| {
        let linear = Linear::new(weights, inputs, 256)?;
        Ok(move |x: &Tensor| linear.forward(x)?.relu())
    })
}

fn output_layer(seed: u64) -> candle_core::Result<Model> {
    Model::build("output", seed, |weights| Linear::new(weights, 256, data::CLASSES))
}

/// The model as rank 0 sees it.
struct Distributed {
    worker: Worker,
    hidden: RemoteModule,
    output: RemoteModule,
    optimizer: DistributedOptimizer,
}

impl Distributed {
    async fn new(worker: Worker, seed: u64, inputs: usize) -> Result<Self> {
        let hidden = RemoteModule::new(&worker, "hidden", HIDDEN, (seed, inputs))?;
        let output = RemoteModule::new(&worker, "output", OUTPUT, seed)?;
        let parameters = [hidden.parameters().await?, output.parameters().await?].concat();
        let optimizer =
            DistributedOptimizer::new(&worker, parameters, Adam::new(LEARNING_RATE)).await?;
        Ok(Self { worker, hidden, output, optimizer })
    }
}

impl Learner for Distributed {
    async fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let features = self.hidden.forward(images).await?;
        Ok(self.output.forward(&features).await?)
    }

    async fn step(&mut self, images: &Tensor, labels: &Tensor) -> Result<f32> {
        let step = self.worker.autograd(async |context| {
            let logits = self.forward(images).instrument(debug_span!("forward")).await?;
            let loss = cross_entropy(&logits, labels)?;
            context.backward(&loss).await?;
            self.optimizer.step(context).await?;
            Ok(loss.to_scalar()?)
        });
        Ok(step.instrument(debug_span!("step")).await?)
    }

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()> {
        Ok(to.save(&self.worker, [&self.optimizer], progress).await.map(drop)?)
    }

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>> {
        Ok(from.load(&self.worker, [&self.optimizer]).await?)
    }
}

async fn run(flags: Flags) -> Result<()> {
    if flags.local {
        return local::train(&flags).await;
    }
    let (runtime, transports) = (flags.runtime.start()?, flags.backend.transports()?);
    let (group, children) = launch::group(NAMES.len() as u32)?;
    let dataset = (group.rank() == 0).then(|| Dataset::load(flags.data.as_deref())).transpose()?;
    let recorder = Recorder::new();
    if flags.trace.is_some() {
        recorder.install()?;
    }
    let worker = recorder
        .attach(gradwire::worker(NAMES[group.rank() as usize]))
        // About one step, so that a layer is still awake when its next request comes.
        .polling(Duration::from_millis(2))
        .runtime(runtime)
        .transports(transports)
        .serve_blocking(HIDDEN, |_, arguments| Ok(hidden_layer(arguments)?))
        .serve_blocking(OUTPUT, |_, seed| Ok(output_layer(seed)?))
        .join(group)
        .await?;

    if let Some(dataset) = dataset {
        let (driver, trace) = (worker.clone(), flags.trace.clone());
        let training = worker.spawn(async move {
            let model = Distributed::new(driver, flags.seed, dataset.width()).await?;
            epochs::train(model, &dataset, &flags).await
        });
        let mut outcome = training.await;
        if let Some(file) = trace {
            outcome = outcome.and(recorder.gather(&worker).await.save(file));
        }
        if let Err(error) = outcome {
            worker.abandon(&error).await;
            return children.wait(Err(error));
        }
    }
    // The other ranks come here at once, and serve rank 0's calls until it has come too.
    children.wait(worker.shutdown().await)
}

fn main() -> ExitCode {
    // Each rank does one small thing at a time, so more threads only cost wake-ups.
    threads::use_threads(
        &["RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS", "ASYNC_STD_THREAD_COUNT"],
        1,
    );
    let Err(error) = gradwire::block_on(run(clap::Parser::parse())) else {
        return ExitCode::SUCCESS;
    };
    // One write, so that the lines of several ranks do not mix.
    let line = format!("error: {error}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

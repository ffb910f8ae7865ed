//! The model as a pipeline, as rank 0 sees it.

use gradwire::candle_core::Tensor;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{Batch, CrossEntropy, LoadReport, Model, Pipeline, RemoteModule, Safetensors};
use gradwire::optim::DistributedOptimizer;
use gradwire::{RemoteFn, Worker, WorkerExt};

use crate::Result;
use crate::gpt2::{Part, TOKENS};
use crate::steps::{Job, Learner, NORM_LIMIT, Progress, decays};
use crate::text::Passages;

pub(crate) const BUILD: RemoteFn<Part, Model> = RemoteFn::opaque("build");

pub(crate) struct Staged {
    worker: Worker,
    pipeline: Pipeline,
    optimizer: DistributedOptimizer,
}

impl Staged {
    pub(crate) async fn new(worker: &Worker, job: &Job) -> Result<Self> {
        let pieces = job.flags.micro_batches.map_or(job.parts.len(), usize::from);
        let mut pipeline = Pipeline::default().micro_batches(pieces);
        for (rank, part) in (1..).zip(&job.parts) {
            let module = RemoteModule::new(worker, rank, BUILD, part.clone())?;
            let takes = if rank == 1 { "tokens" } else { "hidden" };
            pipeline = pipeline.stage(module, &[takes, "keys"], &["hidden"]);
        }
        if job.config.tie_word_embeddings {
            pipeline.tie(&[&format!("{TOKENS}.weight")]).await?;
        }

        let (named, rules) = (pipeline.named_parameters().await?, job.rules());
        let group = |decaying: bool| {
            named.iter().filter(move |(name, _)| decays(name) == decaying).map(|(_, it)| it.clone())
        };
        let optimizer = DistributedOptimizer::new(worker, group(true), rules.0).await?;
        let optimizer = optimizer.add_group(worker, group(false), rules.1).await?;
        Ok(Self { worker: worker.clone(), pipeline, optimizer: optimizer.clip_norm(NORM_LIMIT) })
    }
}

fn batch(Passages { tokens, next }: &Passages, keys: &Tensor) -> Batch {
    Batch::new().input("tokens", tokens).input("keys", keys).target(next)
}

impl Learner for Staged {
    async fn load_report(&self) -> Result<LoadReport> {
        Ok(self.pipeline.load_report().await?)
    }

    async fn step(&mut self, passages: &Passages, keys: &Tensor) -> Result<f64> {
        let batch = batch(passages, keys);
        let step = self.worker.autograd(async |context| {
            let loss =
                self.pipeline.backward_batch(&context, &batch, &CrossEntropy::default()).await?;
            self.optimizer.step(context).await?;
            Ok(loss)
        });
        Ok(step.await?)
    }

    async fn evaluate(&self, passages: &Passages, keys: &Tensor) -> Result<f64> {
        self.pipeline.set_training(false).await?;
        let loss = self.pipeline.loss(&batch(passages, keys), &CrossEntropy::default()).await?;
        self.pipeline.set_training(true).await?;
        Ok(loss)
    }

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()> {
        Ok(to.save(&self.worker, [&self.optimizer], progress).await?)
    }

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>> {
        Ok(from.load(&self.worker, [&self.optimizer]).await?)
    }

    async fn export(&self, to: &Safetensors) -> Result<()> {
        Ok(to.export(&self.worker, self.pipeline.stages()).await?)
    }
}

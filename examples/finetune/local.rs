//! `--local`: the same model in one process, to compare with.

use gradwire::autograd::with_grad_enabled;
use gradwire::candle_core::Tensor;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{LoadReport, Model, Safetensors, ops};
use gradwire::optim::LocalOptimizer;

use crate::steps::{Job, Learner, NORM_LIMIT, Progress, decays};
use crate::text::Passages;
use crate::{Result, gpt2};

pub(crate) struct Local {
    model: Model,
    optimizer: LocalOptimizer,
}

impl Local {
    pub(crate) fn new(job: &Job) -> Result<Self> {
        let (model, rules) = (gpt2::build(&job.parts[0])?, job.rules());
        let (decaying, others): (Vec<_>, _) =
            model.parameters().into_iter().partition(|weight| decays(weight.name()));
        let optimizer = LocalOptimizer::new(decaying, rules.0)?.add_group(others, rules.1)?;
        Ok(Self { model, optimizer: optimizer.clip_norm(NORM_LIMIT) })
    }

    fn loss(&self, Passages { tokens, next }: &Passages, keys: &Tensor) -> Result<Tensor> {
        let logits = self.model.forward_multi(&[tokens.clone(), keys.clone()])?.remove(0);
        Ok(ops::cross_entropy(&logits, next, -100)?)
    }
}

impl Learner for Local {
    async fn load_report(&self) -> Result<LoadReport> {
        Ok(self.model.load_report().cloned().unwrap_or_default())
    }

    async fn step(&mut self, passages: &Passages, keys: &Tensor) -> Result<f64> {
        let loss = self.loss(passages, keys)?;
        self.optimizer.backward(&loss)?;
        let value = loss.to_scalar::<f32>()?.into();
        drop(loss);
        self.optimizer.step_accumulated()?;
        Ok(value)
    }

    async fn evaluate(&self, passages: &Passages, keys: &Tensor) -> Result<f64> {
        self.model.set_training(false);
        let loss = with_grad_enabled(false, || self.loss(passages, keys))?;
        self.model.set_training(true);
        Ok(loss.to_scalar::<f32>()?.into())
    }

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()> {
        Ok(to.save_local([&self.optimizer], progress)?)
    }

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>> {
        Ok(from.load_local([&mut self.optimizer])?)
    }

    async fn export(&self, to: &Safetensors) -> Result<()> {
        Ok(to.export_local([&self.model])?)
    }
}

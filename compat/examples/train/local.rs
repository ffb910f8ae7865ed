//! `--local`: the same model in one process, to compare with.

use gradwire::candle_core::Tensor;
use gradwire::candle_nn::loss::cross_entropy;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::Model;
use gradwire::optim::{Adam, LocalOptimizer};

use crate::data::Dataset;
use crate::epochs::{self, Learner, Progress};
use crate::flags::Flags;
use crate::{LEARNING_RATE, Result, hidden_layer, output_layer};

struct Local {
    hidden: Model,
    output: Model,
    optimizer: LocalOptimizer,
}

pub(crate) async fn train(flags: &Flags) -> Result<()> {
    let dataset = Dataset::load(flags.data.as_deref())?;
    let (hidden, output) =
        (hidden_layer((flags.seed, dataset.width()))?, output_layer(flags.seed)?);
    let parameters = [hidden.parameters(), output.parameters()].concat();
    let optimizer = LocalOptimizer::new(parameters, Adam::new(LEARNING_RATE))?;
    epochs::train(Local { hidden, output, optimizer }, &dataset, flags).await
}

impl Learner for Local {
    async fn forward(&self, images: &Tensor) -> Result<Tensor> {
        Ok(self.output.forward(&self.hidden.forward(images)?)?)
    }

    async fn step(&mut self, images: &Tensor, labels: &Tensor) -> Result<f32> {
        let loss = cross_entropy(&self.forward(images).await?, labels)?;
        self.optimizer.step(&loss.backward()?)?;
        Ok(loss.to_scalar()?)
    }

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()> {
        Ok(to.save_local([&self.optimizer], progress).map(drop)?)
    }

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>> {
        Ok(from.load_local([&mut self.optimizer])?)
    }
}

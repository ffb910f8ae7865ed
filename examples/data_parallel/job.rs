//! The model, its data and its reports, which are the same for replicas and for one process.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use gradwire::ErrorKind;
use gradwire::candle_core::{DType, Tensor};
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{Linear, Model, Module, ops};
use gradwire::optim::{Adam, LocalOptimizer};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::data::{CLASSES, Dataset};
use crate::flags::Flags;

/// What a checkpoint holds, and a newcomer copies, besides the weights and the optimizer's state.
#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) seed: u64,
    /// How many have ended.
    pub(crate) epochs: u32,
    /// The mean of the last of them.
    loss: f64,
    /// Of the steps since.
    pub(crate) losses: Vec<f64>,
}

impl Progress {
    pub(crate) fn end_epoch(&mut self) {
        self.loss = self.losses.iter().sum::<f64>() / self.losses.len() as f64;
        self.losses.clear();
        self.epochs += 1;
    }
}

pub(crate) struct Job {
    pub(crate) flags: Flags,
    pub(crate) dataset: Dataset,
    model: Model,
    dtype: DType,
    checkpoints: Option<Checkpoints>,
}

impl Job {
    pub(crate) fn new(flags: Flags) -> Result<Self> {
        let dataset = Dataset::load(flags.data.as_deref())?;
        let dtype = if flags.f64 { DType::F64 } else { DType::F32 };
        let weights = gradwire::nn::Weights::seeded(flags.seed).to_dtype(dtype);
        let hidden = Linear::new(&weights.pp("hidden"), dataset.width(), 256)?;
        let output = Linear::new(&weights.pp("output"), 256, CLASSES)?;
        let model =
            Model::new(&weights, move |x: &Tensor| output.forward(&hidden.forward(x)?.relu()?))?;
        // A replica that froze in a save keeps the directory's lock, and is not worth waiting for.
        let open = |directory| Checkpoints::new(directory).timeout(Duration::ZERO);
        Ok(Self { checkpoints: flags.checkpoint.clone().map(open), flags, dataset, model, dtype })
    }

    /// From the checkpoint, if there is one.
    pub(crate) fn start(&self) -> Result<(LocalOptimizer, Progress)> {
        let mut optimizer = LocalOptimizer::new(self.model.parameters(), Adam::new(1e-3))?;
        let saved = self.checkpoints.as_ref().map(|from| from.load_local([&mut optimizer]));
        let seed = self.flags.seed;
        let progress = match saved.transpose()?.flatten() {
            None => Progress { seed, epochs: 0, loss: f64::NAN, losses: Vec::new() },
            Some(Progress { seed: saved, .. }) if saved != seed => {
                return Err(format!("the checkpoint is of a run with --seed {saved}").into());
            }
            Some(saved) => {
                println!("resuming after epoch {}", saved.epochs);
                saved
            }
        };
        Ok((optimizer, progress))
    }

    pub(crate) fn loss(&self, images: &Tensor, labels: &Tensor) -> Result<Tensor> {
        Ok(ops::cross_entropy(&self.model.forward(&images.to_dtype(self.dtype)?)?, labels, -1)?)
    }

    /// Saves, and reports the epoch that has ended.
    pub(crate) fn record(&self, optimizer: &LocalOptimizer, progress: &Progress) -> Result<()> {
        match self.checkpoints.as_ref().map(|to| to.save_local([optimizer], progress)) {
            Some(Err(busy)) if busy.kind() == ErrorKind::Timeout => eprintln!("not saved: {busy}"),
            saved => saved.unwrap_or(Ok(()))?,
        }
        println!("epoch {}/{}: loss {:.6}", progress.epochs, self.flags.epochs(), progress.loss);
        Ok(())
    }

    /// Reports on a run that made so many `steps` in that `time`.
    pub(crate) fn conclude(&self, progress: &Progress, steps: u64, time: Duration) -> Result<()> {
        let (images, labels) = self.dataset.test_set()?;
        let logits = self.model.forward(&images.to_dtype(self.dtype)?)?;
        let guesses: Vec<u32> = logits.argmax(1)?.to_vec1()?;
        let hits = guesses.iter().zip(labels).filter(|(guess, label)| guess == label).count();
        let (accuracy, final_loss) = (hits as f64 / labels.len() as f64, progress.loss);
        let steps_per_s = if steps == 0 { 0.0 } else { steps as f64 / time.as_secs_f64() };
        let digest = format!("{:016x}", self.digest()?);
        let mut lines = format!(
            "accuracy {accuracy:.4}, final_loss {final_loss:.6}, steps_per_s {steps_per_s:.0}, \
             digest {digest}\n"
        );
        if self.flags.json {
            let summary = serde_json::json!({
                "accuracy": accuracy, "final_loss": final_loss, "steps_per_s": steps_per_s, "digest": digest
            });
            lines += &format!("{summary}\n");
        }
        // One write, so that the lines of several replicas do not mix.
        print!("{lines}");
        Ok(())
    }

    fn digest(&self) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        for values in self.model.values()?.values() {
            let elements = values.flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>()?;
            elements.into_iter().for_each(|element| hasher.write_u64(element.to_bits()));
        }
        Ok(hasher.finish())
    }
}

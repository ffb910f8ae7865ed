//! The loop over epochs, which is the same for one process and for three.

use std::time::{Duration, Instant};

use gradwire::candle_core::Tensor;
use gradwire::checkpoint::Checkpoints;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::data::Dataset;
use crate::flags::Flags;

/// A model with its optimizer.
pub(crate) trait Learner {
    async fn forward(&self, images: &Tensor) -> Result<Tensor>;

    /// Learns from one batch, and gives its loss.
    async fn step(&mut self, images: &Tensor, labels: &Tensor) -> Result<f32>;

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()>;

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>>;
}

/// What a checkpoint holds besides the weights and the optimizer's state.
#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    seed: u64,
    epoch: u32,
    loss: f64,
}

pub(crate) async fn train(
    mut learner: impl Learner,
    dataset: &Dataset,
    flags: &Flags,
) -> Result<()> {
    let checkpoints = flags.checkpoint.as_ref().map(Checkpoints::new);
    let mut progress = Progress { seed: flags.seed, epoch: 0, loss: f64::NAN };
    if let Some(checkpoints) = &checkpoints
        && let Some(saved) = learner.load(checkpoints).await?
    {
        if saved.seed != flags.seed {
            return Err(format!("the checkpoint is of a run with --seed {}", saved.seed).into());
        }
        println!("resuming after epoch {}", saved.epoch);
        progress = saved;
    }

    let (mut steps, mut time) = (0, Duration::ZERO);
    while progress.epoch < flags.epochs() {
        let (start, mut losses) = (Instant::now(), Vec::new());
        for batch in dataset.batches(flags.seed, progress.epoch) {
            let (images, labels) = batch?;
            losses.push(f64::from(learner.step(&images, &labels).await?));
        }
        (steps, time) = (steps + losses.len(), time + start.elapsed());
        progress.epoch += 1;
        progress.loss = losses.iter().sum::<f64>() / losses.len() as f64;
        if let Some(checkpoints) = &checkpoints {
            learner.save(checkpoints, &progress).await?;
        }
        println!("epoch {}/{}: loss {:.6}", progress.epoch, flags.epochs(), progress.loss);
    }

    let (images, labels) = dataset.test_set()?;
    let guesses: Vec<u32> = learner.forward(&images).await?.argmax(1)?.to_vec1()?;
    let accuracy =
        guesses.iter().zip(labels).filter(|(a, b)| a == b).count() as f64 / labels.len() as f64;
    let steps_per_s = if steps == 0 { 0.0 } else { steps as f64 / time.as_secs_f64() };
    println!(
        "test accuracy {accuracy:.4}, final loss {:.6}, {steps_per_s:.0} steps/s",
        progress.loss
    );
    if flags.json {
        let summary = serde_json::json!({"accuracy": accuracy, "final_loss": progress.loss, "steps_per_s": steps_per_s});
        println!("{summary}");
    }
    Ok(())
}

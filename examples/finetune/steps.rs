//! The loop over steps, which is the same for one process and for several.

use std::fs;
use std::time::{Duration, Instant};

use gradwire::candle_core::Tensor;
use gradwire::checkpoint::Checkpoints;
use gradwire::nn::{Dropout, LoadReport, Safetensors};
use gradwire::optim::AdamW;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::flags::Flags;
use crate::folder::{Folder, about};
use crate::gpt2::{self, Config, Part};
use crate::text::{Passages, Text};

pub(crate) const NORM_LIMIT: f64 = 1.0;

/// Biases and the gains of norms are not pulled towards zero.
pub(crate) fn decays(weight: &str) -> bool {
    !weight.ends_with(".bias") && !weight.contains(".ln_")
}

/// A model with its optimizer.
pub(crate) trait Learner {
    async fn load_report(&self) -> Result<LoadReport>;

    /// Learns from one batch, and gives its loss.
    async fn step(&mut self, passages: &Passages, keys: &Tensor) -> Result<f64>;

    /// The loss in evaluation mode, which leaves the keys unused.
    async fn evaluate(&self, passages: &Passages, keys: &Tensor) -> Result<f64>;

    async fn save(&self, to: &Checkpoints, progress: &Progress) -> Result<()>;

    async fn load(&mut self, from: &Checkpoints) -> Result<Option<Progress>>;

    async fn export(&self, to: &Safetensors) -> Result<()>;
}

/// What a checkpoint holds besides the weights and the optimizer's state.
#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    /// What decides the batches and the masks.
    settings: String,
    first_loss: f64,
    /// That of each step's own batch.
    losses: Vec<f64>,
}

/// All that rank 0 has read and checked before any weight is loaded.
pub(crate) struct Job {
    pub(crate) flags: Flags,
    pub(crate) config: Config,
    pub(crate) parts: Vec<Part>,
    folder: Folder,
    text: Text,
    length: usize,
}

impl Job {
    pub(crate) fn prepare(flags: Flags) -> Result<Self> {
        if flags.dropout.is_some_and(|rate| !(0.0..1.0).contains(&rate)) {
            return Err("--dropout must be at least 0 and less than 1".into());
        }
        let folder = Folder::find(&flags.model)?;
        let mut config = folder.config()?;
        if let Some(rate) = flags.dropout {
            (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop) = (rate, rate, rate);
        }
        let length = flags.length.map_or(config.n_positions.min(128), |length| length as usize);
        if length > config.n_positions {
            return Err(format!(
                "--length is {length}, and the model's most is {}",
                config.n_positions
            )
            .into());
        }
        let parts = gpt2::split(&config, &folder.weights(&config)?, flags.stages())?;
        let text = Text::load(flags.text.as_deref(), &folder.tokenizer()?, length)?;
        if let Some(export) = &flags.export {
            fs::create_dir_all(export).map_err(|cause| about(export, cause))?;
        }
        Ok(Self { flags, config, parts, folder, text, length })
    }

    /// For the weights that [decay](decays), and for the others.
    pub(crate) fn rules(&self) -> (AdamW, AdamW) {
        let rule = AdamW::new(self.flags.lr);
        (rule.weight_decay(0.01), rule.weight_decay(0.0))
    }

    pub(crate) async fn train(&self, mut learner: impl Learner) -> Result<()> {
        let Self { flags, text, length, .. } = self;
        let LoadReport { loaded, unused, .. } = learner.load_report().await?;
        println!("loaded {} weights; unused in the files: {unused:?}", loaded.len());
        let checkpoints = flags.checkpoint.as_ref().map(Checkpoints::new);
        let mut progress = self.resume(&mut learner, checkpoints.as_ref()).await?;

        let (rows, steps) = (usize::from(flags.batch), flags.steps as usize);
        let (mut tokens, mut time) = (0, Duration::ZERO);
        for step in progress.losses.len()..steps {
            let (start, keys) = (Instant::now(), Dropout::keys(flags.seed, step as u64, rows)?);
            let loss = learner.step(&text.batch(step, rows)?, &keys).await?;
            progress.losses.push(loss);
            (tokens, time) = (tokens + rows * length, time + start.elapsed());
            let done = step + 1;
            let is_due = done == steps || done.is_multiple_of(flags.save_every as usize);
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| is_due) {
                learner.save(checkpoints, &progress).await?;
            }
            println!("step {done}/{steps}: loss {loss:.6}");
        }

        if let Some(export) = &flags.export {
            learner
                .export(&gpt2::with_layouts(Safetensors::new(export.join("model.safetensors"))))
                .await?;
            self.folder.copy_companions(export)?;
            println!("exported to {}", export.display());
        }
        let Progress { first_loss: first, losses, .. } = progress;
        let last = self.evaluate(&learner).await?;
        let tokens_per_s = tokens as f64 / time.as_secs_f64().max(1e-9);
        println!("a sample of the text had loss {first:.6}, and now has {last:.6}");
        println!("{tokens_per_s:.0} tokens/s");
        if flags.json {
            let summary = serde_json::json!({
                "first_loss": first, "final_loss": last, "losses": losses, "tokens_per_s": tokens_per_s,
            });
            println!("{summary}");
        }
        Ok(())
    }

    /// Batches differ too much for their losses to show progress, so this is always of the same passages.
    async fn evaluate(&self, learner: &impl Learner) -> Result<f64> {
        let rows = self.flags.batch.into();
        learner.evaluate(&self.text.sample(rows)?, &Dropout::keys(0, 0, rows)?).await
    }

    async fn resume(
        &self,
        learner: &mut impl Learner,
        from: Option<&Checkpoints>,
    ) -> Result<Progress> {
        let (Flags { model, seed, batch, dropout, .. }, length) = (&self.flags, self.length);
        let (model, text) = (model.components().as_path().display(), self.text.digest());
        let dropout = dropout.map(|rate| format!(" --dropout {rate}")).unwrap_or_default();
        let settings = format!(
            "--seed {seed} --model {model} --batch {batch} --length {length}{dropout} and the text {text:016x}"
        );
        let saved = match from {
            Some(checkpoints) => learner.load(checkpoints).await?,
            None => None,
        };
        let Some(saved) = saved else {
            let first_loss = self.evaluate(learner).await?;
            return Ok(Progress { settings, first_loss, losses: Vec::new() });
        };
        if saved.settings != settings {
            return Err(format!(
                "the checkpoint is of a run with {}, not {settings}",
                saved.settings
            )
            .into());
        }
        println!("resuming after step {}", saved.losses.len());
        Ok(saved)
    }
}

//! The command line.

use std::path::PathBuf;

use clap::value_parser;
use gradwire::Backend;

/// Fine-tunes a model of the GPT-2 family on a text.
///
/// It starts a process for each stage. Under a launcher it is just one rank, of one more than there are
/// stages, and every rank needs the model's folder at the same path.
#[derive(clap::Parser)]
#[command(name = "finetune")]
pub(crate) struct Flags {
    /// A model's name on the Hugging Face hub, or a folder that transformers has saved.
    #[arg(long, value_name = "NAME", default_value = "distilbert/distilgpt2")]
    pub(crate) model: PathBuf,
    /// A plain text file to learn from [default: the Apache licence].
    #[arg(long, value_name = "FILE")]
    pub(crate) text: Option<PathBuf>,
    /// How many batches to learn from, in all.
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = value_parser!(u32).range(1..))]
    pub(crate) steps: u32,
    /// How many processes the model is spread over.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=256))]
    pub(crate) stages: u32,
    /// AdamW's learning rate.
    #[arg(long, value_name = "RATE", default_value_t = 5e-5)]
    pub(crate) lr: f64,
    /// How many passages a batch has.
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    pub(crate) batch: u16,
    /// How many tokens a passage has [default: 128, or the model's most].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) length: Option<u32>,
    /// Into how many pieces a batch is cut [default: as many as there are stages].
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub(crate) micro_batches: Option<u16>,
    /// The share of activations that is dropped [default: the model's own].
    #[arg(long, value_name = "RATE")]
    pub(crate) dropout: Option<f64>,
    /// Picks the masks of dropout.
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub(crate) seed: u64,
    /// Save there now and then, and resume from what is there.
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// How many steps lie between checkpoints.
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pub(crate) save_every: u32,
    /// Write the result to a folder that transformers opens.
    #[arg(long, value_name = "DIR")]
    pub(crate) export: Option<PathBuf>,
    /// auto, tcp, shm, zmq or nng.
    #[arg(long, value_name = "B", default_value_t)]
    pub(crate) backend: Backend,
    /// The same weights, batches and masks in one process, with no calls.
    #[arg(long)]
    pub(crate) local: bool,
    /// End with a line of JSON: first_loss and final_loss on a sample of the text, each step's in losses,
    /// and tokens_per_s.
    #[arg(long)]
    pub(crate) json: bool,
}

impl Flags {
    pub(crate) fn stages(&self) -> usize {
        if self.local { 1 } else { self.stages as usize }
    }
}

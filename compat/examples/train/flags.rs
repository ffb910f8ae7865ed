//! The command line.

use std::path::PathBuf;

use gradwire::{Backend, RuntimeKind};

/// Trains a two-layer perceptron on three processes.
///
/// Under a launcher, or with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, this process is just
/// that one rank. Otherwise it is rank 0, and starts the other two.
#[derive(clap::Parser)]
#[command(name = "train")]
pub(crate) struct Flags {
    /// A directory of MNIST-format IDX files, gzipped or not, in place of the bundled digits.
    #[arg(long, value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// How many passes over the data [default: 60, or 3 with --data].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    epochs: Option<u32>,
    /// Picks the first weights and the order of the batches.
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub(crate) seed: u64,
    /// auto, tcp, shm, zmq or nng.
    #[arg(long, value_name = "B", default_value_t)]
    pub(crate) backend: Backend,
    /// tokio, async-std or smol.
    #[arg(long, value_name = "R", default_value_t)]
    pub(crate) runtime: RuntimeKind,
    /// The same weights and batches in one process, with no calls.
    #[arg(long)]
    pub(crate) local: bool,
    /// End with a line of JSON: accuracy, final_loss (the last epoch's mean) and steps_per_s.
    #[arg(long)]
    pub(crate) json: bool,
    /// Save there after each epoch, and resume from what is there.
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// Write what all three workers did to FILE, which Perfetto opens.
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    pub(crate) trace: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn epochs(&self) -> u32 {
        self.epochs.unwrap_or(if self.data.is_some() { 3 } else { 60 })
    }
}

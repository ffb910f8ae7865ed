//! The command line.

use std::path::PathBuf;

use gradwire::{Backend, RuntimeKind};

/// Trains a two-layer perceptron on replicas that go on whoever dies.
///
/// Under a launcher, or with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set, this process is that
/// one replica. Otherwise it starts the replicas, and succeeds if training ends on any.
#[derive(clap::Parser)]
#[command(name = "data_parallel")]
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
    /// Save there after each epoch, and resume from what is there.
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// The same weights and batches in one process, with no group and no shards.
    #[arg(long)]
    pub(crate) local: bool,
    /// End with a line of JSON: accuracy, final_loss (the last epoch's mean), steps_per_s and digest.
    #[arg(long)]
    pub(crate) json: bool,
    /// Compute in f64, in which the order of a sum hardly shows.
    #[arg(long)]
    pub(crate) f64: bool,
    /// How many replicas to start, if no launcher does.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=128))]
    pub(crate) replicas: u32,
    /// Into how many shards each batch of 128 images is cut.
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..=128))]
    pub(crate) shards: u32,
    /// After how long a silent replica is taken for dead.
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) silence_limit: u32,
    /// After these epochs each replica waits for a line of input, which leaves time to kill or start one.
    #[arg(long, value_name = "EPOCHS", value_delimiter = ',')]
    pub(crate) pause_after: Vec<u32>,
    /// auto, tcp, shm, zmq or nng.
    #[arg(long, value_name = "B", default_value_t)]
    pub(crate) backend: Backend,
    /// tokio, async-std or smol.
    #[arg(long, value_name = "R", default_value_t)]
    pub(crate) runtime: RuntimeKind,
}

impl Flags {
    pub(crate) fn epochs(&self) -> u32 {
        self.epochs.unwrap_or(if self.data.is_some() { 3 } else { 60 })
    }
}

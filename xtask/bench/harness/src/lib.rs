//! Timing and processes, the same for every system that is measured.
//!
//! A benchmark program is started for one launch of one case. It starts its own peers, checks their
//! replies, and prints one [`Sample`].

mod process;
mod timing;

use serde::Serialize;

pub use process::{Peer, Process, end_with_parent, machine_time};
pub use timing::{Meter, Stopwatch, median};

/// How many calls `inflight-256` keeps in flight.
pub const WINDOW: usize = 256;

/// What one launch measured.
#[derive(Default, Serialize)]
pub struct Sample {
    /// In the case's unit.
    pub value: f64,
    /// The 99th percentile of the time of a call.
    pub p99_us: Option<f64>,
    /// The processor time of all processes together, for each call.
    pub cpu_us: Option<f64>,
}

impl Sample {
    /// A figure that stands alone.
    pub fn of(value: f64) -> Self {
        Self { value, ..Self::default() }
    }

    /// Hands the sample to `cargo xtask bench`.
    pub fn print(&self) -> anyhow::Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

/// The cases that every system can run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Load {
    Latency,
    #[value(name = "inflight-256")]
    Inflight,
    #[value(name = "echo-4k")]
    Echo4k,
    #[value(name = "echo-1m")]
    Echo1m,
    #[value(name = "echo-64m")]
    Echo64m,
}

impl Load {
    /// The bytes that a call carries in each direction.
    pub fn bytes(self) -> usize {
        match self {
            Self::Latency | Self::Inflight => 0,
            Self::Echo4k => 4 << 10,
            Self::Echo1m => 1 << 20,
            Self::Echo64m => 64 << 20,
        }
    }

    /// Turns the times of single calls into this case's unit.
    pub fn sample(self, stopwatch: Stopwatch) -> anyhow::Result<Sample> {
        let mut sample = stopwatch.latency()?;
        if matches!(self, Self::Echo1m | Self::Echo64m) {
            sample.value = 2.0 * self.bytes() as f64 / sample.value / 1e3;
        }
        Ok(sample)
    }
}

/// Bytes in which a piece that is lost, moved or repeated shows.
pub fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes as u32).map(|index| (index.wrapping_mul(0x9E37_79B1) >> 24) as u8).collect()
}

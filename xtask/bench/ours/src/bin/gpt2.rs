//! Watches the example `finetune`, which lies beside this program, from outside.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use harness::{Process, Sample};

const STAGES: u32 = 3;
const WARM_UP_STEPS: usize = 2;
const MEASURED_STEPS: usize = 3;

/// One launch of one case. `cargo xtask bench` runs this.
#[derive(Parser)]
struct Options {
    figure: Figure,
    /// In one process, and not as a pipeline over shared memory.
    #[arg(long)]
    local: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Figure {
    /// The processor time of all processes together, for each step.
    Step,
    /// The largest peak of any process.
    Memory,
}

/// Dropping it kills it.
struct Rank(Child);

impl Rank {
    fn start(rank: u32, is_local: bool) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?.with_file_name("finetune"));
        command.args(["--dropout=0", "--backend=shm"]).args(is_local.then_some("--local"));
        command.env("GRADWIRE_RANK", rank.to_string());
        command.env("GRADWIRE_SIZE", (STAGES + 1).to_string());
        command.env("GRADWIRE_ADDRESS", format!("shm://bench-{}", std::process::id()));
        Ok(Self(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn main() -> Result<()> {
    let Options { figure, local } = Options::parse();
    let ranks = (0..=if local { 0 } else { STAGES }).map(|rank| Rank::start(rank, local));
    let mut ranks = ranks.collect::<Result<Vec<_>>>()?;
    let processes = Vec::from_iter(ranks.iter().map(|rank| Process::of(&rank.0)));
    let mut lines = BufReader::new(ranks[0].0.stdout.take().context("no output")?).lines();
    let mut cpu_time_after = |step: usize| {
        let start = format!("step {step}/");
        let line = lines.by_ref().map_while(Result::ok).find(|line| line.starts_with(&start));
        let line = line.with_context(|| format!("it ended before step {step}"))?;
        let loss: f64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
        ensure!(loss < 5.0, "that is not the loss of a pretrained model: {line}");
        processes.iter().map(|process| process.cpu_time()).sum::<Result<Duration>>()
    };
    let before = cpu_time_after(WARM_UP_STEPS)?;
    let spent = cpu_time_after(WARM_UP_STEPS + MEASURED_STEPS)? - before;
    let value = match figure {
        Figure::Step => spent.as_secs_f64() * 1e3 / MEASURED_STEPS as f64,
        Figure::Memory => {
            processes.iter().try_fold(0.0, |most, it| it.peak_mib().map(|own| own.max(most)))?
        }
    };
    Sample::of(value).print()
}

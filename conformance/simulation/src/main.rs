//! What `cargo xtask sim` runs.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{panic, thread};

use clap::{Parser, ValueEnum};
use gradwire_simulation::{Summary, scale, simulate, simulate_replicas, simulate_views};
use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Simulates a group of workers, once for each seed.
#[derive(Parser)]
#[command(bin_name = "cargo xtask sim")]
struct Options {
    /// How many seeds to run.
    #[arg(long, default_value_t = 300)]
    seeds: u64,
    /// The first of them.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// What to run [default: each].
    #[arg(long)]
    scenario: Option<Scenario>,
    /// Prints the faults and the workers' logs, with the simulated time.
    #[arg(long)]
    log: bool,
    /// Instead, counts the rounds and bytes of groups of these sizes.
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(3..))]
    workers: Vec<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Calls, references, streams and gradients.
    Calls,
    /// Views and barriers, while members die, join and are cut off.
    Views,
    /// The steps of replicas, under the same faults.
    Replicas,
}

impl Scenario {
    fn run(self, seed: u64) -> Result<Summary, String> {
        match self {
            Self::Calls => simulate(seed),
            Self::Views => simulate_views(seed),
            Self::Replicas => simulate_replicas(seed),
        }
    }
}

fn main() -> ExitCode {
    let Options { seeds, first, scenario, log, workers } = Options::parse();
    if log {
        // Traced calls are longer, and so would change the run.
        let targets =
            Targets::new().with_default(Level::DEBUG).with_target("gradwire::call", Level::INFO);
        let printer = tracing_subscriber::fmt::layer().without_time().with_target(false);
        tracing_subscriber::registry().with(printer).with(targets).init();
    }
    let scenarios = scenario.as_ref().map_or(Scenario::value_variants(), std::slice::from_ref);
    let passed = if workers.is_empty() {
        scenarios.iter().filter(|scenario| !run_seeds(**scenario, first, seeds)).count() == 0
    } else {
        workers.into_iter().all(show_costs)
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn show_costs(workers: u32) -> bool {
    let costs = scale::measure(workers).inspect_err(|error| println!("{workers} workers: {error}"));
    for (what, scale::Cost { rounds, bytes }) in costs.iter().flatten() {
        println!("{workers:5} workers  {what:15} {rounds:3} rounds {bytes:9} bytes");
    }
    costs.is_ok()
}

fn run_seeds(scenario: Scenario, first: u64, seeds: u64) -> bool {
    let name = scenario.to_possible_value().unwrap_or_default();
    let name = name.get_name();
    let (next, failed, total) =
        (AtomicU64::new(0), AtomicU64::new(0), Mutex::new(Summary::default()));
    let run_some = || {
        let mut take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|taken| *taken < seeds);
        for seed in std::iter::from_fn(&mut take).map(|taken| first.wrapping_add(taken)) {
            match panic::catch_unwind(|| scenario.run(seed))
                .unwrap_or_else(|_| Err("it panicked".into()))
            {
                Ok(summary) => total.lock().add(&summary),
                Err(violation) => {
                    failed.fetch_add(1, Ordering::Relaxed);
                    let replay = format!("--scenario {name} --first {seed} --seeds 1");
                    println!("seed {seed}: {violation}\n  replay: cargo xtask sim {replay}");
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(run_some))));

    let failed = failed.into_inner();
    println!("{name}: {}\n{} passed, {failed} failed", total.lock(), seeds - failed);
    failed == 0 && seeds > 0
}

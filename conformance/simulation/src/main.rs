//! What `cargo xtask sim` runs.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{panic, thread};

use clap::Parser;
use gradwire_simulation::{Summary, simulate};
use parking_lot::Mutex;

/// Simulates a group of workers, once for each seed.
#[derive(Parser)]
struct Options {
    /// How many seeds to run.
    #[arg(long, default_value_t = 300)]
    seeds: u64,
    /// The first of them.
    #[arg(long, default_value_t = 0)]
    first: u64,
}

fn main() -> ExitCode {
    let Options { seeds, first } = Options::parse();
    let (next, failed, total) =
        (AtomicU64::new(0), AtomicU64::new(0), Mutex::new(Summary::default()));
    let run_seeds = || {
        let mut take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|taken| *taken < seeds);
        for seed in std::iter::from_fn(&mut take).map(|taken| first.wrapping_add(taken)) {
            match panic::catch_unwind(|| simulate(seed))
                .unwrap_or_else(|_| Err("it panicked".into()))
            {
                Ok(summary) => total.lock().add(&summary),
                Err(violation) => {
                    failed.fetch_add(1, Ordering::Relaxed);
                    println!(
                        "seed {seed}: {violation}\n  replay: cargo xtask sim --first {seed} --seeds 1"
                    );
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(run_seeds))));

    let failed = failed.into_inner();
    println!("{}\n{} passed, {failed} failed", total.lock(), seeds - failed);
    if failed == 0 && seeds > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

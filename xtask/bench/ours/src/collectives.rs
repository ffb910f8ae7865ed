//! All-reduce of `f32` in place: its time, and the memory that it takes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gradwire::Worker;
use gradwire::collectives::{Communicator, Reduction};
use harness::{Process, Sample};

const ROUNDS: usize = 5;
/// A prime, so that an element that lands in another place shows.
const PERIOD: usize = 251;

/// The greatest `value` of any member. It is a barrier too.
async fn greatest(everyone: &Communicator, value: f64) -> Result<f64> {
    Ok(everyone.all_reduce([value], Reduction::Max).await?[0])
}

/// Checks one all-reduce, and leaves zeros, which stay finite however often they are summed.
async fn check(everyone: &Communicator, buffer: &mut [f32]) -> Result<()> {
    let term = |index, position| (index % PERIOD + position) as f32;
    for (index, element) in buffer.iter_mut().enumerate() {
        *element = term(index, everyone.position());
    }
    everyone.all_reduce(&mut *buffer, Reduction::Sum).await?;
    let sum = |index| (0..everyone.size()).map(|position| term(index, position)).sum::<f32>();
    ensure!(buffer.iter().copied().eq((0..buffer.len()).map(sum)), "the sums are wrong");
    buffer.fill(0.0);
    Ok(())
}

/// The seconds for each of so many `calls` back to back, on the slowest member.
async fn round(everyone: &Communicator, buffer: &mut [f32], calls: f64) -> Result<f64> {
    greatest(everyone, 0.0).await?;
    let start = Instant::now();
    for _ in 0..calls as usize {
        everyone.all_reduce(&mut *buffer, Reduction::Sum).await?;
    }
    Ok(greatest(everyone, start.elapsed().as_secs_f64()).await? / calls)
}

/// The median round, in microseconds for each call. Every member runs this.
pub async fn time(worker: &Worker, bytes: usize, length: Duration) -> Result<Sample> {
    let everyone = &Communicator::new(worker).await?;
    let buffer = &mut vec![0.0; bytes / size_of::<f32>()];
    check(everyone, buffer).await?;
    // The warm-up finds how many calls fill a round.
    let (seconds, mut calls) = (length.as_secs_f64() / ROUNDS as f64, 1.0);
    let calls = loop {
        let mean = round(everyone, buffer, calls).await?;
        if mean * calls >= seconds {
            break (seconds / mean).ceil();
        }
        calls *= 2.0;
    };
    let mut means = [0.0; ROUNDS];
    for mean in &mut means {
        *mean = round(everyone, buffer, calls).await?;
    }
    check(everyone, buffer).await?;
    means.sort_by(f64::total_cmp);
    Ok(Sample::of(means[ROUNDS / 2] * 1e6))
}

/// By how many MiB a few all-reduces raise the peak resident set of any member, over one with the buffer.
pub async fn extra_memory(worker: &Worker, bytes: usize) -> Result<Sample> {
    let everyone = &Communicator::new(worker).await?;
    // Not zeros, whose pages would not be resident yet.
    let buffer = &mut vec![1.0; bytes / size_of::<f32>()];
    let before = Process::this().resident_mib()?;
    for _ in 0..ROUNDS {
        check(everyone, buffer).await?;
    }
    Ok(Sample::of(greatest(everyone, Process::this().peak_mib()? - before).await?))
}

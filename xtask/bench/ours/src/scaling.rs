//! How many times longer ten times the work takes.

use std::time::Instant;

use anyhow::{Result, ensure};
use gradwire::candle::WorkerExt;
use gradwire::{Worker, join_all};
use harness::{Sample, median};

use crate::functions::{ADD, LIVE_TOKENS, NEW_TOKEN, NOTHING, variable};
use crate::group::PEER;
use crate::training::check_gradient;

/// Starts all the calls, and then waits for them.
pub async fn calls(worker: &Worker) -> Result<Sample> {
    tenfold(5_000, async |count| {
        let calls: Vec<_> = (0..count).map(|_| worker.call(PEER, NOTHING, ())).collect();
        ensure!(join_all(calls).await?.len() == count, "replies are missing");
        Ok(())
    })
    .await
}

/// Makes the values and holds them all, and then drops them and waits until they are freed.
pub async fn references(worker: &Worker) -> Result<Sample> {
    tenfold(5_000, async |count| {
        let held = (0..count).map(|_| worker.remote(PEER, NEW_TOKEN, ()));
        let held = held.collect::<Result<Vec<_>, _>>()?;
        for reference in &held {
            reference.created().await?;
        }
        ensure!(worker.call(PEER, LIVE_TOKENS, ()).await? == count, "values are missing");
        drop(held);
        while worker.call(PEER, LIVE_TOKENS, ()).await? > 0 {}
        Ok(())
    })
    .await
}

/// A chain of calls, each of which takes the result of the last, and its backward pass.
pub async fn edges(worker: &Worker) -> Result<Sample> {
    tenfold(200, async |count| {
        let (first, addend) = (variable()?, variable()?);
        let pass = worker.autograd(async |context| {
            let mut sum = first.clone();
            for _ in 0..count {
                sum = worker.call(PEER, ADD, (sum, addend.clone())).await?;
            }
            context.backward(&sum.sum_all()?).await?;
            check_gradient(&context, &first, 1.0)?;
            Ok(check_gradient(&context, &addend, count as f64)?)
        });
        Ok(pass.await?)
    })
    .await
}

/// Alternates between the two sizes, after a warm-up at the larger, and compares their medians.
async fn tenfold(small: usize, work: impl AsyncFn(usize) -> Result<()>) -> Result<Sample> {
    const ROUNDS: usize = 3;
    work(10 * small).await?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (times, count) in times.iter_mut().zip([small, 10 * small]) {
            let started = Instant::now();
            work(count).await?;
            times.push(started.elapsed());
        }
    }
    let [small, large] = times.map(|mut times| median(&mut times));
    Ok(Sample::of(large.div_duration_f64(small)))
}

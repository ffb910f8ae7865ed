//! Calls and references.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use harness::{Load, Sample, WINDOW};

use crate::functions::{CALL_NEXT, ECHO, NOTHING};
use crate::group::{PEER, Pair};

pub async fn latency(pair: &Pair) -> Result<Sample> {
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        pair.worker.call(PEER, NOTHING, ()).await?;
    }
    stopwatch.latency()
}

pub fn blocking_latency(pair: &Pair) -> Result<Sample> {
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        pair.worker.call_blocking(PEER, NOTHING, ())?;
    }
    stopwatch.latency()
}

pub async fn inflight(pair: &Pair) -> Result<Sample> {
    let send = || pair.worker.call(PEER, NOTHING, ());
    let mut pending: VecDeque<_> = (0..WINDOW).map(|_| send()).collect();
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        for _ in 0..WINDOW {
            pending.pop_front().expect("the window stays full").await?;
            pending.push_back(send());
        }
    }
    let sample = stopwatch.rate(WINDOW)?;
    gradwire::join_all(pending).await?;
    Ok(sample)
}

/// Every worker calls the next, one call after another.
pub async fn crowd(pair: &Pair) -> Result<Sample> {
    const CALLS: usize = 200;
    let (all, mut stopwatch) = (pair.worker.roster(), pair.stopwatch()?);
    while stopwatch.lap()? {
        gradwire::join_all(all.iter().map(|one| pair.worker.call(one, CALL_NEXT, CALLS))).await?;
    }
    Ok(Sample::of(stopwatch.rate(CALLS * all.len())?.value))
}

pub async fn echo(pair: &Pair, load: Load) -> Result<Sample> {
    let tensor = Tensor::rand(0f32, 1.0, load.bytes() / size_of::<f32>(), &Device::Cpu)?;
    let call = || pair.worker.call(PEER, ECHO, tensor.clone());
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        call().await?;
    }
    let sample = load.sample(stopwatch)?;
    let echoed = call().await?.to_vec1::<f32>()?;
    ensure!(echoed == tensor.to_vec1::<f32>()?, "the echo differs from what was sent");
    Ok(sample)
}

pub async fn rref(pair: &Pair) -> Result<Sample> {
    let tensor = Tensor::rand(0f32, 1.0, (3, 3), &Device::Cpu)?;
    let call = async || pair.worker.remote(PEER, ECHO, tensor.clone())?.fetch().await;
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        call().await?;
    }
    let sample = stopwatch.latency()?;
    let fetched = call().await?.to_vec2::<f32>()?;
    ensure!(fetched == tensor.to_vec2::<f32>()?, "the value differs from what was sent");
    Ok(sample)
}

//! Memory, and the processor time of a worker with nothing to do.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use gradwire::{Worker, join_all};
use harness::{Peer, Process, Sample};

use crate::functions::{CALL_ALL, ECHO, RANGE};
use crate::group::{PEER, Pair};

/// Long enough for several heartbeats.
const IDLE: Duration = Duration::from_secs(2);

/// Has the two exchange tensors, and gives a reference that keeps them watching each other.
async fn get_acquainted(worker: &Worker) -> Result<impl Sized> {
    let tensor = Tensor::ones(1024, DType::F32, &Device::Cpu)?;
    let held = worker.remote(PEER, ECHO, tensor)?;
    for _ in 0..1000 {
        ensure!(held.fetch().await?.to_vec1::<f32>()? == [1.0; 1024], "the value is wrong");
    }
    Ok(held)
}

/// The share of a core that the busier of the two uses, in percent.
pub async fn idle_cpu(pair: &Pair) -> Result<Sample> {
    let _held = get_acquainted(&pair.worker).await?;
    let cpu_times = || anyhow::Ok([Process::this().cpu_time()?, pair.peer.cpu_time()?]);
    let (before, started) = (cpu_times()?, Instant::now());
    pair.worker.sleep(IDLE).await;
    let after = cpu_times()?;
    let used = (after[0] - before[0]).max(after[1] - before[1]);
    Ok(Sample::of(100.0 * used.div_duration_f64(started.elapsed())))
}

pub async fn idle_memory(worker: &Worker, peers: &[Peer]) -> Result<Sample> {
    let _held = get_acquainted(worker).await?;
    worker.sleep(IDLE).await;
    largest_resident_set(peers)
}

pub async fn all_to_all(worker: &Worker, peers: &[Peer]) -> Result<Sample> {
    let calls = worker.roster().into_iter().map(|member| worker.call(&member, CALL_ALL, ()));
    let answered = join_all(calls).await?;
    ensure!(answered == vec![peers.len(); peers.len() + 1], "calls are missing: {answered:?}");
    largest_resident_set(peers)
}

fn largest_resident_set(peers: &[Peer]) -> Result<Sample> {
    let mut largest = Process::this().resident_mib()?;
    for peer in peers {
        largest = largest.max(peer.process().resident_mib()?);
    }
    Ok(Sample::of(largest))
}

/// The most memory that `side` has had, in GiB, once a tensor of 1 GiB has gone to the peer.
pub async fn peak(pair: &Pair, side: Process) -> Result<Sample> {
    let values = vec![7f32; (1 << 30) / size_of::<f32>()];
    let length = values.len();
    let tensor = Tensor::from_vec(values, length, &Device::Cpu)?;
    ensure!(pair.worker.call(PEER, RANGE, tensor).await? == (7.0, 7.0), "the tensor has changed");
    Ok(Sample::of(side.peak_mib()? / 1024.0))
}

//! Starts the worker processes, and shuts them down.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use gradwire::{Address, Error, ErrorKind, Group, MeetingPoint, Runtime, Worker, async_trait};
use harness::{Peer, Process, Sample, Stopwatch, machine_time};

use crate::{Case, Options, functions, pipeline, replicas};

/// The callee's rank.
pub const PEER: u32 = 1;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Backend {
    Tcp,
    Shm,
    Zmq,
    Nng,
}

/// The caller, and the process of its callee.
pub struct Pair {
    pub worker: Worker,
    pub peer: Process,
    pub length: Duration,
}

impl Pair {
    pub fn stopwatch(&self) -> Result<Stopwatch> {
        Stopwatch::new(self.length, self.peer)
    }
}

/// Each worker gets one transport, so that no figure can come from a fallback.
async fn join(options: &Options, rank: u32, meeting: impl MeetingPoint) -> Result<Worker> {
    let builder = pipeline::serve(functions::serve(gradwire::worker(format!("w{rank}"))));
    let mut builder = match options.backend {
        Backend::Tcp => builder.transport(gradwire::tcp::Tcp::new()),
        Backend::Shm => builder.transport(gradwire::shm::Shm::new()),
        Backend::Zmq => builder.transport(gradwire::zmq::Zmq::new()),
        Backend::Nng => builder.transport(gradwire::nng::Nng::new()),
    };
    if options.case == Case::LatencyNoPolling {
        builder = builder.polling(Duration::ZERO);
    }
    let size = options.case.workers();
    let worker = builder.join(Group::fixed(meeting, rank, size)).await?;
    ensure!(worker.roster().len() == size as usize, "the group is incomplete");
    Ok(worker)
}

/// Starts the peers and joins them as rank 0. Also gives the time at which joining began.
pub async fn start(options: &Options) -> Result<(Worker, Vec<Peer>, Duration)> {
    let peers = (1..options.case.workers()).map(|rank| Peer::start(rank, Stdio::piped()));
    let mut peers = peers.collect::<Result<Vec<_>>>()?;
    for peer in &mut peers {
        peer.hear()?;
    }
    let at = match options.backend {
        Backend::Shm => format!("shm://bench-{}", std::process::id()).parse()?,
        _ => "127.0.0.1:0".parse()?,
    };
    let (peers, started) = (Arc::new(Mutex::new(peers)), machine_time()?);
    let worker = join(options, 0, TellPeers { at, peers: peers.clone() }).await?;
    let peers = std::mem::take(&mut *peers.lock().unwrap());
    Ok((worker, peers, started))
}

/// What every rank but 0 does.
pub async fn serve(options: &Options, rank: u32) -> Result<()> {
    println!("ready");
    let mut meeting = String::new();
    io::stdin().read_line(&mut meeting)?;
    let worker = join(options, rank, meeting.trim_end().parse::<Address>()?).await?;
    if options.case == Case::DdpMlp {
        replicas::follow(&worker).await?;
    }
    worker.shutdown().await?;
    println!("{}", machine_time()?.as_nanos());
    Ok(())
}

/// Shuts the group down, and gives the time at which the last member had done so.
pub async fn finish(worker: &Worker, peers: Vec<Peer>) -> Result<Duration> {
    worker.shutdown().await?;
    let mut last = machine_time()?;
    for mut peer in peers {
        last = last.max(Duration::from_nanos(peer.hear()?.parse()?));
    }
    Ok(last)
}

pub async fn lifecycle(options: &Options) -> Result<Sample> {
    let (worker, peers, started) = start(options).await?;
    let ended = finish(&worker, peers).await?;
    Ok(Sample::of((ended - started).as_secs_f64() * 1e3))
}

/// Rank 0 takes any free port, and writes its address to each peer's input.
struct TellPeers {
    at: Address,
    peers: Arc<Mutex<Vec<Peer>>>,
}

#[async_trait]
impl MeetingPoint for TellPeers {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> gradwire::Result<Address> {
        Ok(self.at.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> gradwire::Result<()> {
        let line = address.to_string();
        let told = self.peers.lock().unwrap().iter_mut().try_for_each(|peer| peer.tell(&line));
        told.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
    }
}

//! Starts the worker processes, and shuts them down.

use std::io::{self, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use gradwire::{
    Address, Builder, Error, ErrorKind, Group, MeetingPoint, Runtime, Worker, async_trait,
};
use harness::{Peer, Process, Sample, Stopwatch, machine_time};

use crate::{Case, Options, all_reduce, functions, long_link, pipeline, recovery, replicas};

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
fn builder(options: &Options, rank: u32) -> Builder {
    let builder = pipeline::serve(functions::serve(gradwire::worker(format!("w{rank}"))));
    match options.backend {
        Backend::Tcp => builder.transport(gradwire::tcp::Tcp::new()),
        Backend::Shm => builder.transport(gradwire::shm::Shm::new()),
        Backend::Zmq => builder.transport(gradwire::zmq::Zmq::new()),
        Backend::Nng => builder.transport(gradwire::nng::Nng::new()),
    }
}

async fn join(options: &Options, rank: u32, meeting: impl MeetingPoint) -> Result<Worker> {
    let mut builder = builder(options, rank);
    if matches!(options.case, Case::LatencyNoPolling | Case::CrowdNoPolling) {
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
    let (peers, started) = (Arc::new(Mutex::new(peers)), machine_time()?);
    let told = peers.clone();
    let is_far = matches!(options.case, Case::LongLinkRequests | Case::LongLinkReplies);
    let tell = move |line: &str| {
        let line = match line.strip_prefix("tcp://").filter(|_| is_far) {
            Some(address) => &long_link::proxy(address.parse()?)?.to_string(),
            None => line,
        };
        told.lock().unwrap().iter_mut().try_for_each(|it| it.tell(line))
    };
    let worker = join(options, 0, Host { backend: options.backend, tell }).await?;
    let peers = std::mem::take(&mut *peers.lock().unwrap());
    Ok((worker, peers, started))
}

fn ask_for_meeting() -> Result<Address> {
    println!("ready");
    let mut meeting = String::new();
    io::stdin().read_line(&mut meeting)?;
    Ok(meeting.trim_end().parse()?)
}

/// Joins the replicas of a case of recovery. Rank 0 prints its address.
pub async fn elastic(options: &Options, rank: u32) -> Result<Worker> {
    let tell = |line: &str| Ok(writeln!(io::stdout(), "{line}")?);
    let group = match rank {
        0 => Group::elastic(Host { backend: options.backend, tell }, rank, recovery::REPLICAS),
        _ => Group::elastic(ask_for_meeting()?, rank, recovery::REPLICAS),
    };
    Ok(builder(options, rank).silence_limit(recovery::SILENCE_LIMIT).join(group).await?)
}

/// What every rank but 0 does.
pub async fn serve(options: &Options, rank: u32) -> Result<()> {
    let worker = join(options, rank, ask_for_meeting()?).await?;
    all_reduce(options, &worker).await?;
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

/// Rank 0 takes any free port, and tells its address.
struct Host<F> {
    backend: Backend,
    tell: F,
}

#[async_trait]
impl<F: Fn(&str) -> Result<()> + Send + Sync + 'static> MeetingPoint for Host<F> {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> gradwire::Result<Address> {
        match self.backend {
            Backend::Shm => format!("shm://bench-{}", std::process::id()).parse(),
            _ => "127.0.0.1:0".parse(),
        }
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> gradwire::Result<()> {
        let told = (self.tell)(&address.to_string());
        told.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
    }
}

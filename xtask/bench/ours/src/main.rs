//! gradwire's side of the benchmarks: the public API, default settings and candle tensors.

mod calls;
mod collectives;
mod footprint;
mod functions;
mod group;
mod long_link;
mod pipeline;
mod recovery;
mod replicas;
mod scaling;
mod training;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use gradwire::Worker;
use harness::{Load, Sample};
use tokio::runtime::Builder;

use crate::group::{Backend, Pair};
use crate::recovery::Fault;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// One launch of one case. `cargo xtask bench` runs this.
#[derive(Parser)]
struct Options {
    case: Case,
    #[arg(long, default_value = "tcp")]
    backend: Backend,
    /// How long to measure.
    #[arg(long, default_value_t = 300)]
    millis: u64,
    /// Be the worker of this rank, which reads the meeting address from its standard input.
    #[arg(long, hide = true)]
    peer: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Latency,
    #[value(name = "inflight-256")]
    Inflight,
    #[value(name = "echo-4k")]
    Echo4k,
    #[value(name = "echo-1m")]
    Echo1m,
    #[value(name = "echo-64m")]
    Echo64m,
    Rref,
    Autograd,
    Optim,
    #[value(name = "pipeline-1f1b")]
    Pipeline,
    DdpMlp,
    #[value(name = "allreduce-4k-2")]
    AllReduce4k2,
    #[value(name = "allreduce-1m-2")]
    AllReduce1m2,
    #[value(name = "allreduce-64m-2")]
    AllReduce64m2,
    #[value(name = "allreduce-1m-4")]
    AllReduce1m4,
    #[value(name = "allreduce-64m-4")]
    AllReduce64m4,
    #[value(name = "allreduce-memory")]
    AllReduceMemory,
    #[value(name = "recovery-kill-0")]
    Kill0,
    #[value(name = "recovery-kill-2")]
    Kill2,
    #[value(name = "recovery-freeze-0")]
    Freeze0,
    #[value(name = "recovery-freeze-2")]
    Freeze2,
    #[value(name = "lifecycle-8")]
    Lifecycle,
    LatencyNoPolling,
    LatencyMultiThread,
    LatencyBlocking,
    #[value(name = "crowd-8")]
    Crowd,
    #[value(name = "crowd-8-no-polling")]
    CrowdNoPolling,
    LongLinkRequests,
    LongLinkReplies,
    IdleCpu,
    IdleMemory,
    #[value(name = "all-to-all-64")]
    AllToAll,
    #[value(name = "send-1g")]
    Send1g,
    #[value(name = "receive-1g")]
    Receive1g,
    ScaleCalls,
    ScaleReferences,
    ScaleEdges,
}

impl Case {
    fn workers(self) -> u32 {
        match self {
            Self::Lifecycle | Self::Crowd | Self::CrowdNoPolling => 8,
            Self::AllToAll => 64,
            Self::AllReduce1m4 | Self::AllReduce64m4 | Self::AllReduceMemory => 4,
            _ => 2,
        }
    }

    /// What happens to which rank, in a case of recovery.
    fn fault(self) -> Option<(Fault, usize)> {
        match self {
            Self::Kill0 => Some((Fault::Kill, 0)),
            Self::Kill2 => Some((Fault::Kill, 2)),
            Self::Freeze0 => Some((Fault::Freeze, 0)),
            Self::Freeze2 => Some((Fault::Freeze, 2)),
            _ => None,
        }
    }
}

fn main() -> Result<()> {
    harness::end_with_parent()?;
    let options = Options::parse();
    let work = async {
        match (options.peer, options.case.fault()) {
            (Some(rank), None) => group::serve(&options, rank).await,
            (None, None) => measure(&options).await?.print(),
            (Some(rank), Some(_)) => recovery::train(&group::elastic(&options, rank).await?).await,
            (None, Some((fault, victim))) => recovery::longest_gap(fault, victim)?.print(),
        }
    };
    match options.case {
        // With no runtime of the program's own, the worker starts one.
        Case::LatencyBlocking => gradwire::block_on(work),
        // What `#[tokio::main]` does.
        Case::LatencyMultiThread => {
            Builder::new_multi_thread().enable_all().build()?.block_on(work)
        }
        _ => Builder::new_current_thread().enable_all().build()?.block_on(work),
    }
}

async fn measure(options: &Options) -> Result<Sample> {
    if options.case == Case::Lifecycle {
        return group::lifecycle(options).await;
    }
    let (worker, peers, _) = group::start(options).await?;
    let length = Duration::from_millis(options.millis);
    let pair = &Pair { worker, peer: peers[0].process(), length };
    let sample = match options.case {
        Case::Latency | Case::LatencyNoPolling | Case::LatencyMultiThread => {
            calls::latency(pair).await
        }
        Case::LatencyBlocking => calls::blocking_latency(pair),
        Case::Inflight => calls::inflight(pair).await,
        Case::Crowd | Case::CrowdNoPolling => calls::crowd(pair).await,
        Case::LongLinkRequests => long_link::requests(pair).await,
        Case::LongLinkReplies => long_link::replies(pair).await,
        Case::Echo4k => calls::echo(pair, Load::Echo4k).await,
        Case::Echo1m => calls::echo(pair, Load::Echo1m).await,
        Case::Echo64m => calls::echo(pair, Load::Echo64m).await,
        Case::Rref => calls::rref(pair).await,
        Case::Autograd => training::autograd(pair).await,
        Case::Optim => training::optim(pair).await,
        Case::Pipeline => pipeline::steps(pair).await,
        Case::DdpMlp => replicas::steps(pair).await,
        Case::IdleCpu => footprint::idle_cpu(pair).await,
        Case::IdleMemory => footprint::idle_memory(&pair.worker, &peers).await,
        Case::AllToAll => footprint::all_to_all(&pair.worker, &peers).await,
        Case::Send1g => footprint::peak(pair, harness::Process::this()).await,
        Case::Receive1g => footprint::peak(pair, pair.peer).await,
        Case::ScaleCalls => scaling::calls(&pair.worker).await,
        Case::ScaleReferences => scaling::references(&pair.worker).await,
        Case::ScaleEdges => scaling::edges(&pair.worker).await,
        _ => all_reduce(options, &pair.worker).await?.context("it has a group of its own"),
    }?;
    group::finish(&pair.worker, peers).await?;
    Ok(sample)
}

/// Every rank's part in a case of all-reduce. In any other it does nothing.
async fn all_reduce(options: &Options, worker: &Worker) -> Result<Option<Sample>> {
    let time = |bytes| collectives::time(worker, bytes, Duration::from_millis(options.millis));
    Ok(Some(match options.case {
        Case::AllReduce4k2 => time(4 << 10).await?,
        Case::AllReduce1m2 | Case::AllReduce1m4 => time(1 << 20).await?,
        Case::AllReduce64m2 | Case::AllReduce64m4 => time(64 << 20).await?,
        Case::AllReduceMemory => collectives::extra_memory(worker, 64 << 20).await?,
        _ => return Ok(None),
    }))
}

//! gradwire's side of the benchmarks: the public API, default settings and candle tensors.

mod calls;
mod footprint;
mod functions;
mod group;
mod pipeline;
mod replicas;
mod scaling;
mod training;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use harness::{Load, Sample};
use tokio::runtime::Builder;

use crate::group::{Backend, Pair};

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
    #[value(name = "lifecycle-8")]
    Lifecycle,
    LatencyNoPolling,
    LatencyMultiThread,
    LatencyBlocking,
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
            Self::Lifecycle => 8,
            Self::AllToAll => 64,
            _ => 2,
        }
    }
}

fn main() -> Result<()> {
    harness::end_with_parent()?;
    let options = Options::parse();
    let work = async {
        match options.peer {
            Some(rank) => group::serve(&options, rank).await,
            None => measure(&options).await?.print(),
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
        Case::Lifecycle => unreachable!("it has a group of its own"),
    }?;
    group::finish(&pair.worker, peers).await?;
    Ok(sample)
}

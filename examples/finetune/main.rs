//! Fine-tunes a pretrained GPT-2 on a text, as a pipeline of processes.
//!
//! Rank 0 has the text. Each other rank is a stage, which reads only its own weights. The first stage's
//! embedding is tied to the last one's output layer, and the loss is computed on the last.

mod flags;
mod folder;
mod gpt2;
mod hub;
#[path = "../common/launch.rs"]
mod launch;
mod local;
mod staged;
mod steps;
mod text;
#[path = "../common/threads.rs"]
mod threads;

use std::process::ExitCode;
use std::{io, thread};

use gradwire::Failure;
use tracing::Level;

use crate::flags::Flags;
use crate::local::Local;
use crate::staged::{BUILD, Staged};
use crate::steps::Job;

type Result<T> = std::result::Result<T, Failure>;

// candle allocates for every operation, and the system's allocator gives those pages back each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

async fn run(flags: Flags) -> Result<()> {
    if flags.local {
        let job = Job::prepare(flags)?;
        return job.train(Local::new(&job)?).await;
    }
    let (group, children) = launch::group(flags.stages + 1)?;
    let rank = group.rank();
    let name = if rank == 0 { "driver".to_owned() } else { format!("stage{rank}") };
    let worker = gradwire::worker(name)
        .transports(flags.backend.transports()?)
        // A large model's step may take minutes. A stage that dies or freezes still ends every wait.
        .timeout(None)
        .serve_blocking(BUILD, |_, part| gpt2::build(&part));
    if rank > 0 {
        return Ok(worker.join(group).await?.serve_until_stopped().await?);
    }

    let job = Job::prepare(flags)?;
    let worker = worker.join(group).await?;
    let training = async { job.train(Staged::new(&worker, &job).await?).await };
    if let Err(failure) = training.await {
        let error = failure.into_error();
        worker.abandon(&error).await;
        return children.wait(Err(error));
    }
    children.wait(worker.shutdown().await)
}

fn main() -> ExitCode {
    let flags: Flags = clap::Parser::parse();
    let (cores, stages) = (thread::available_parallelism().map_or(1, usize::from), flags.stages());
    threads::use_threads(&["RAYON_NUM_THREADS"], (cores / stages).max(1));
    threads::use_threads(&["TOKIO_WORKER_THREADS"], 1);
    tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(io::stderr).init();
    let Err(error) = gradwire::block_on(run(flags)) else { return ExitCode::SUCCESS };
    // One write, so that the lines of several ranks do not mix.
    let line = format!("error: {error}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

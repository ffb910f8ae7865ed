//! Trains a two-layer perceptron on replicas that outlive one another.
//!
//! Each batch is cut into shards, which the replicas share out. Kill any of them, and the others make
//! the steps that all would have made. Start it again, and it copies the weights and takes its share.

#[path = "../train/data.rs"]
mod data;
#[path = "../common/digits.rs"]
mod digits;
mod flags;
mod job;
mod supervisor;
#[path = "../common/threads.rs"]
mod threads;

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gradwire::candle_core::DType;
use gradwire::collectives::replica::Options;
use gradwire::optim::Replica;
use gradwire::{Failure, Group};

use crate::flags::Flags;
use crate::job::Job;

type Result<T> = std::result::Result<T, Failure>;

// candle allocates for every operation, and the system's allocator gives those pages back each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

async fn train_as_replica(job: &Job, group: Group) -> Result<()> {
    // The others wait for a newcomer from when it joins, so what is slow comes first.
    let (optimizer, progress) = job.start()?;
    let (flags, rank) = (&job.flags, group.rank());
    let worker = gradwire::worker(format!("replica{rank}"))
        .runtime(flags.runtime.start()?)
        .transports(flags.backend.transports()?)
        .silence_limit(Duration::from_secs(flags.silence_limit.into()))
        .join(group.into_elastic())
        .await?;
    println!("rank {rank} has joined, as process {}", std::process::id());
    let steps = u64::from(progress.epochs) * job.dataset.batches(0, 0).len() as u64;
    let options = Options::new().resuming_after(steps);
    let mut replica = Replica::join(&worker, optimizer, progress, options).await?;

    let (first_step, mut time, mut members) = (replica.steps(), Duration::ZERO, Vec::new());
    while replica.progress().epochs < flags.epochs() {
        let (start, progress) = (Instant::now(), replica.progress());
        let batches = job.dataset.batches(progress.seed, progress.epochs);
        // A newcomer may begin in the middle of an epoch.
        for batch in batches.skip(progress.losses.len()) {
            let (images, labels) = batch?;
            let (rows, shards) = (labels.dim(0)?, flags.shards as usize);
            let step = replica.step(shards.min(rows), |shard| {
                let [first, end] = [shard, shard + 1].map(|it| it * rows / shards.min(rows));
                let [images, labels] =
                    [&images, &labels].map(|all| all.narrow(0, first, end - first));
                Ok((job.loss(&images?, &labels?)?, end - first))
            });
            let loss = step.await?;
            replica.progress_mut().losses.push(loss);
            if members != replica.members() {
                members = replica.members().to_vec();
                let ranks = Vec::from_iter(members.iter().map(|member| member.rank()));
                println!("rank {rank} has made step {} with ranks {ranks:?}", replica.steps());
            }
        }
        time += start.elapsed();
        replica.progress_mut().end_epoch();
        if replica.members().first() == Some(worker.info()) {
            job.record(replica.optimizer(), replica.progress())?;
        }
        if flags.pause_after.contains(&replica.progress().epochs) {
            io::stdin().read_line(&mut String::new())?;
        }
    }
    replica.finish().await?;
    job.conclude(replica.progress(), replica.steps() - first_step, time)?;
    Ok(worker.shutdown().await?)
}

fn train_alone(job: &Job) -> Result<()> {
    let (mut optimizer, mut progress) = job.start()?;
    let (mut steps, mut time) = (0, Duration::ZERO);
    while progress.epochs < job.flags.epochs() {
        let start = Instant::now();
        for batch in job.dataset.batches(progress.seed, progress.epochs) {
            let (images, labels) = batch?;
            let loss = job.loss(&images, &labels)?;
            optimizer.backward(&loss)?;
            optimizer.step_accumulated()?;
            progress.losses.push(loss.to_dtype(DType::F64)?.to_scalar()?);
            steps += 1;
        }
        time += start.elapsed();
        progress.end_epoch();
        job.record(&optimizer, &progress)?;
    }
    job.conclude(&progress, steps, time)
}

fn run(flags: Flags) -> Result<()> {
    if flags.local {
        return train_alone(&Job::new(flags)?);
    }
    let Some(group) = Group::try_from_env()? else { return supervisor::run(&flags) };
    let rank = group.rank();
    let outcome = gradwire::block_on(train_as_replica(&Job::new(flags)?, group));
    outcome.map_err(|cause| cause.into_error().context(format_args!("rank {rank}")).into())
}

fn main() -> ExitCode {
    // The replicas may share cores.
    threads::use_threads(
        &["RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS", "ASYNC_STD_THREAD_COUNT"],
        1,
    );
    let Err(error) = run(clap::Parser::parse()) else { return ExitCode::SUCCESS };
    // One write, so that the lines of several ranks do not mix.
    let line = format!("error: {error}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

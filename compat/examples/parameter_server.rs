//! A parameter server in an open group, where trainers come and go.
//!
//! `cargo run --release --example parameter_server` starts the server and three trainers. Kill a
//! trainer, and start it again with the command that the server prints: the others go on meanwhile.

#[path = "common/digits.rs"]
mod digits;

use std::process::Command;
use std::sync::{Arc, OnceLock};

use clap::Parser;
use gradwire::candle_core::{self, D, Device, Tensor};
use gradwire::candle_nn::loss::cross_entropy;
use gradwire::nn::{Linear, Model, RemoteModule};
use gradwire::optim::{Adam, DistributedOptimizer, Schedule};
use gradwire::{Failure, Group, GroupEvent, LocalMeeting, RemoteFn, WorkerExt, block_on};

const BATCH: usize = 32;

/// What a trainer needs. Both are handles, so all trainers share the weights and Adam's moments.
const ENLIST: RemoteFn<(), (RemoteModule, DistributedOptimizer)> = RemoteFn::new("enlist");

#[derive(Parser)]
struct Flags {
    /// The server ends when this many trainers have finished.
    #[arg(long, default_value_t = 3)]
    trainers: u32,
    /// The steps that each trainer makes.
    #[arg(long, default_value_t = 250)]
    steps: u64,
    /// Start no trainers, and wait for them to come.
    #[arg(long)]
    wait: bool,
    /// Be a trainer for the server at this address.
    #[arg(long, value_name = "ADDRESS")]
    join: Option<String>,
    /// That trainer's rank.
    #[arg(long, default_value_t = 1)]
    rank: u32,
}

fn main() -> Result<(), Failure> {
    let flags = Flags::parse();
    match &flags.join {
        Some(server) => block_on(train(server, &flags)),
        None => block_on(serve(&flags)),
    }
}

async fn serve(flags: &Flags) -> Result<(), Failure> {
    let (meeting, job) = (LocalMeeting::new(), Arc::new(OnceLock::new()));
    let offer = job.clone();
    let server = gradwire::worker("server")
        .serve_blocking(ENLIST, move |_, ()| Ok(offer.get().cloned().ok_or("too early")?))
        .join(Group::open(meeting.clone(), 0))
        .await?;
    let model = RemoteModule::from(server.keep(Model::build("mlp", 0, |weights| {
        let hidden = Linear::new(&weights.pp("hidden"), 64, 96)?;
        let output = Linear::new(&weights.pp("output"), 96, 10)?;
        Ok(move |x: &Tensor| x.apply(&hidden)?.relu()?.apply(&output))
    })?));
    let optimizer = DistributedOptimizer::new(&server, model.parameters().await?, Adam::new(0.01));
    let schedule = Schedule::cosine(flags.steps.saturating_mul(flags.trainers.into()), 0.05);
    let optimizer = optimizer.await?.schedule(schedule);
    job.get_or_init(|| (model.clone(), optimizer));

    let (mut events, address) = (server.events(), meeting.address().ok_or("no address")?);
    println!("serving at {address}");
    let program = std::env::current_exe()?;
    let arguments = |rank| format!("--join {address} --rank {rank} --steps {}", flags.steps);
    let start = |rank| Command::new(&program).args(arguments(rank).split(' ')).spawn();
    let ranks = (1..=flags.trainers).filter(|_| !flags.wait);
    let children = ranks.map(start).collect::<Result<Vec<_>, _>>()?;

    let mut finished = 0;
    while finished < flags.trainers {
        match events.next().await.ok_or("the server has stopped")? {
            GroupEvent::Left(_) => finished += 1,
            GroupEvent::Died(trainer) => {
                let (program, arguments) = (program.display(), arguments(trainer.rank()));
                println!("{} died. To start it again: {program} {arguments}", trainer.name());
            }
            _ => {}
        }
    }
    children.into_iter().try_for_each(|mut child| child.wait().map(drop))?;

    let (images, labels) = tensors(digits::load().1)?;
    let right = model.forward(&images).await?.argmax(D::Minus1)?.eq(&labels)?.to_vec1::<u8>()?;
    let accuracy = right.iter().map(|&right| f64::from(right)).sum::<f64>() / right.len() as f64;
    println!("accuracy {accuracy:.4}");
    Ok(server.shutdown().await?)
}

async fn train(server: &str, flags: &Flags) -> Result<(), Failure> {
    let (images, labels) = tensors(digits::load().0)?;
    let name = format!("trainer{}", flags.rank);
    let trainer = gradwire::worker(&name).join(Group::open(server.to_owned(), flags.rank)).await?;
    let (model, optimizer) = trainer.call("server", ENLIST, ()).await?;
    println!("{name} is process {}", std::process::id());

    let (mut random, count) = (fastrand::Rng::with_seed(flags.rank.into()), labels.dim(0)? as u32);
    for step in 1..=flags.steps {
        let rows = Tensor::from_iter((0..BATCH).map(|_| random.u32(..count)), &Device::Cpu)?;
        let loss = trainer.autograd(async |context| {
            let logits = model.forward(&images.index_select(&rows, 0)?).await?;
            let loss = cross_entropy(&logits, &labels.index_select(&rows, 0)?)?;
            context.backward(&loss).await?;
            optimizer.step(context).await?;
            Ok(loss.to_scalar::<f32>()?)
        });
        let loss = loss.await?;
        if step % 50 == 0 {
            println!("{name} step {step} loss {loss:.4}");
        }
    }
    Ok(trainer.shutdown().await?)
}

fn tensors(split: digits::Split) -> candle_core::Result<(Tensor, Tensor)> {
    let images = Tensor::from_vec(split.pixels, (split.labels.len(), split.width), &Device::Cpu)?;
    Ok((images, Tensor::new(split.labels, &Device::Cpu)?))
}

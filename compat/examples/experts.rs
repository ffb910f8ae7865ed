//! A mixture of experts: a router sends each row to two of four experts, which live on other workers.
//!
//! Each expert is linear, and together they learn `|a| + |b|`. One that gets no rows in a step is not
//! called, and the backward pass does not wait for it. Run it alone, or under `gradwire run -n 3`.

use gradwire::candle_core::{DType, Device, Tensor};
use gradwire::candle_nn::loss::mse;
use gradwire::candle_nn::ops::softmax;
use gradwire::nn::{Linear, Model, RemoteModule};
use gradwire::optim::{Adam, DistributedOptimizer};
use gradwire::{Failure, Group, LocalMeeting, RemoteFn, Worker, WorkerExt, block_on, join_all};

const EXPERTS: usize = 4;
const CHOSEN: usize = 2;
const ROWS: usize = 64;

/// Builds a layer from its name and its number of outputs.
const LAYER: RemoteFn<(String, usize), Model> = RemoteFn::opaque("layer");

struct Mixture {
    router: RemoteModule,
    experts: Vec<RemoteModule>,
}

impl Mixture {
    fn new(worker: &Worker) -> gradwire::Result<Self> {
        let owners = worker.roster().into_iter().skip(1).cycle();
        let expert = |(number, owner)| {
            RemoteModule::new(worker, owner, LAYER, (format!("expert{number}"), 1))
        };
        Ok(Self {
            router: RemoteModule::new(worker, worker.info(), LAYER, ("router".into(), EXPERTS))?,
            experts: (0..EXPERTS).zip(owners).map(expert).collect::<Result<_, _>>()?,
        })
    }

    async fn forward(&self, x: &Tensor) -> Result<Tensor, Failure> {
        let scores = self.router.forward(x).await?;
        let chosen = scores.arg_sort_last_dim(false)?.narrow(1, 0, CHOSEN)?.contiguous()?;
        let gates = softmax(&scores.gather(&chosen, 1)?, 1)?.reshape(((), 1))?;
        let chosen: Vec<u32> = chosen.flatten_all()?.to_vec1()?;

        // Every call starts before any is awaited, so the experts work at the same time.
        let mut calls = Vec::new();
        for (number, expert) in (0..).zip(&self.experts) {
            let slots = Vec::from_iter(
                (0..chosen.len() as u32).filter(|&slot| chosen[slot as usize] == number),
            );
            if !slots.is_empty() {
                let rows =
                    Tensor::from_iter(slots.iter().map(|slot| slot / CHOSEN as u32), x.device())?;
                let gates = gates.index_select(&Tensor::new(slots, x.device())?, 0)?;
                calls.push((expert.forward(&x.index_select(&rows, 0)?), rows, gates));
            }
        }
        let mut y = Tensor::zeros((x.dim(0)?, 1), DType::F32, x.device())?;
        for (call, rows, gates) in calls {
            y = y.index_add(&rows, &(call.await? * gates)?, 0)?;
        }
        Ok(y)
    }
}

fn batch(random: &mut fastrand::Rng, rows: usize) -> Result<(Tensor, Tensor), Failure> {
    let numbers = (0..rows * 2).map(|_| random.f32() * 2.0 - 1.0);
    let x = Tensor::from_iter(numbers, &Device::Cpu)?.reshape((rows, 2))?;
    Ok((x.clone(), x.abs()?.sum_keepdim(1)?))
}

async fn train(worker: &Worker) -> Result<(), Failure> {
    let (mixture, mut random) = (Mixture::new(worker)?, fastrand::Rng::with_seed(0));
    if mixture.experts.is_empty() {
        return Err("the experts need a second worker".into());
    }
    let parts = mixture.experts.iter().chain([&mixture.router]);
    let weights = join_all(parts.map(RemoteModule::parameters)).await?.concat();
    let optimizer = DistributedOptimizer::new(worker, weights, Adam::new(0.05)).await?;
    for _ in 0..200 {
        let (x, y) = batch(&mut random, ROWS)?;
        let step = worker.autograd(async |context| {
            context.backward(&mse(&mixture.forward(&x).await?, &y)?).await?;
            Ok(optimizer.step(context).await?)
        });
        step.await?;
    }
    let (x, y) = batch(&mut random, 1000)?;
    let loss: f32 = mse(&mixture.forward(&x).await?, &y)?.to_scalar()?;
    println!("loss {loss:.4}, where the best single expert has 0.1667");
    if loss < 0.08 { Ok(()) } else { Err("the experts have not specialised".into()) }
}

async fn run(group: Group) -> gradwire::Result<()> {
    let worker = gradwire::worker(format!("rank{}", group.rank()))
        .serve_blocking(LAYER, |_, (name, outputs)| {
            Ok(Model::build(&name, 0, |weights| Linear::new(weights, 2, outputs))?)
        })
        .join(group)
        .await?;
    if worker.info().rank() == 0 {
        train(&worker).await?;
    }
    worker.shutdown().await
}

fn main() -> gradwire::Result<()> {
    let meeting = LocalMeeting::new();
    let groups = match Group::try_from_env()? {
        Some(group) => vec![group],
        None => (0..3).map(|rank| Group::fixed(meeting.clone(), rank, 3)).collect(),
    };
    block_on(join_all(groups.into_iter().map(run))).map(drop)
}

#[test]
fn the_mixture_learns_what_no_expert_can() {
    let (done, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(main()));
    outcome.recv_timeout(std::time::Duration::from_secs(300)).unwrap().unwrap();
}

//! A user's program, which `cargo xtask dist` builds outside the checkout. It fits a line on two ranks.

use gradwire::candle_core::{Device, Tensor};
use gradwire::candle_nn::loss::mse;
use gradwire::nn::{Linear, Model, RemoteModule};
use gradwire::optim::{DistributedOptimizer, Sgd};
use gradwire::{Failure, Group, RemoteFn, Worker, WorkerExt};

const LINE: RemoteFn<(), Model> = RemoteFn::opaque("line");

async fn fit(worker: &Worker) -> Result<(), Failure> {
    let x = Tensor::new(&[[-1f32], [0.0], [1.0]], &Device::Cpu)?;
    let y = x.affine(2.0, 1.0)?;
    let line = RemoteModule::new(worker, "rank1", LINE, ())?;
    let optimizer = DistributedOptimizer::new(worker, line.parameters().await?, Sgd::new(0.3)).await?;
    for _ in 0..50 {
        let step = worker.autograd(async |context| {
            context.backward(&mse(&line.forward(&x).await?, &y)?).await?;
            Ok(optimizer.step(context).await?)
        });
        step.await?;
    }
    let loss: f32 = mse(&line.forward(&x).await?, &y)?.to_scalar()?;
    println!("the loss is {loss:e}");
    if loss < 1e-6 { Ok(()) } else { Err("the line does not fit".into()) }
}

fn main() -> Result<(), Failure> {
    gradwire::block_on(async {
        let group = Group::from_env()?;
        let worker = gradwire::worker(format!("rank{}", group.rank()))
            .serve_blocking(LINE, |_, ()| Ok(Model::build("line", 0, |weights| Linear::new(weights, 1, 1))?))
            .join(group)
            .await?;
        if worker.info().rank() == 0 {
            fit(&worker).await?;
        }
        Ok(worker.shutdown().await?)
    })
}

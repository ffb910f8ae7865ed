//! A Rust worker for a group whose rank 0 is in Python. One backward pass runs through both.
//!
//! Start it with `cargo run --example python_peer -- 127.0.0.1:29500`, and beside it:
//!
//! ```python
//! options = rpc.TensorPipeRpcBackendOptions(init_method="gradwire://127.0.0.1:29500")
//! rpc.init_rpc("python", rank=0, world_size=2, rpc_backend_options=options)
//! rpc.rpc_sync("rust", RemoteFn("scale"), args=(torch.ones(3),))
//! ```

use gradwire::candle_core::{Device, Tensor, Var};
use gradwire::{Failure, Group, Key, RemoteFn, WorkerExt, block_on};
use serde::{Deserialize, Serialize};

/// `tanh(weight * x)`, with the weight `[1, 2, 3]` that this worker has.
const SCALE: RemoteFn<Tensor, Tensor> = RemoteFn::new("scale");
/// The weight's gradient in the caller's context.
const GRADIENT: RemoteFn<(), Option<Tensor>> = RemoteFn::new("gradient");
/// The weight's gradient for a loss that Python computes from it, in a pass that begins here.
const TRAIN: RemoteFn<(), Tensor> = RemoteFn::new("train");
const NEXT: RemoteFn<Batch, Batch> = RemoteFn::new("next");
/// Python serves this: the loss of an output, and a factor for it.
const LOSS: RemoteFn<(Tensor, f64), Tensor> = RemoteFn::new("loss");

/// Python sees a dict.
#[derive(Serialize, Deserialize)]
struct Batch {
    number: u32,
    name: Option<String>,
    #[serde(with = "gradwire::wire")]
    tensors: Vec<Tensor>,
}

fn main() -> Result<(), Failure> {
    let address = std::env::args().nth(1).ok_or("give the address at which Python waits")?;
    let weight = Var::new(&[1f32, 2.0, 3.0], &Device::Cpu)?;
    let [scaling, asked, trained] = [(); 3].map(|()| weight.as_tensor().clone());
    let builder = gradwire::worker("rust")
        .key(Key::for_user()?)
        .serve_blocking(SCALE, move |_, x| Ok(x.mul(&scaling)?.tanh()?))
        .serve_blocking(GRADIENT, move |call, ()| {
            let context = gradwire::candle::Context::current(call.worker()).ok_or("no context")?;
            Ok(context.gradient(&asked)?.map(|gradient| gradient.to_dense()).transpose()?)
        })
        .serve(TRAIN, move |call, ()| {
            let weight = trained.clone();
            async move {
                let step = call.worker().autograd(async |context| {
                    let loss =
                        call.worker().call(call.caller(), LOSS, (weight.sqr()?, 0.5)).await?;
                    context.backward(&loss).await?;
                    Ok(context.gradient(&weight)?.ok_or("no gradient")?.to_dense()?)
                });
                Ok(step.await?)
            }
        })
        .serve(NEXT, |_, batch| async move { Ok(Batch { number: batch.number + 1, ..batch }) });
    block_on(async {
        let worker = builder.join(Group::fixed(address, 1, 2)).await?;
        Ok(worker.shutdown().await?)
    })
}

//! Batches of candle's tensors.

use futures_util::TryStreamExt;
use gradwire_autograd::candle::candle_core::{Device, Tensor, Var};
use gradwire_autograd::candle::{self, WorkerExt};
use gradwire_core::{RemoteFn, RemoteStream};

use crate::harness::{Case, Outcome, Rig, case};

pub(super) fn cases() -> Vec<Case> {
    vec![case!(tensors_arrive_as_they_were_made_and_as_constants, "STREAM-3")]
}

async fn tensors_arrive_as_they_were_made_and_as_constants(rig: &Rig) -> Outcome {
    const BATCHES: RemoteFn<u32, RemoteStream<(Tensor, u32)>> = RemoteFn::new("batches");
    const SHAPE: (usize, usize) = (64, 300);
    let serve = |builder| {
        candle::install(builder).serve(BATCHES, |cx, count| async move {
            let reused = Var::from_tensor(&Tensor::full(0f32, SHAPE, &Device::Cpu)?)?;
            Ok(cx.worker().stream_blocking((0..count).map(move |label| {
                reused.set(&Tensor::full(label as f32, SHAPE, &Device::Cpu)?)?;
                Ok((reused.as_tensor().clone(), label))
            })))
        })
    };
    let [a, _b] = rig.workers(serve).await?;
    let read = async |_| Ok(a.call("b", BATCHES, 5).await?.try_collect().await?);
    let batches: Vec<(Tensor, u32)> = a.autograd(read).await?;
    assert_eq!(batches.len(), 5);
    for (expected, (inputs, label)) in (0..).zip(batches) {
        assert_eq!((label, inputs.track_op()), (expected, false));
        assert_eq!(inputs.to_vec2::<f32>()?, [[label as f32; SHAPE.1]; SHAPE.0]);
    }
    Ok(())
}

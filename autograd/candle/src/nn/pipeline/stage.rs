//! What a stage's worker does with one micro-batch.

use std::iter::zip;

use candle_core::{DType, Tensor};
use gradwire_autograd_core::is_grad_enabled;
use gradwire_core::{Builder, Call, Error, ErrorKind, Failure, RRef, RemoteFn, Result, join_all};
use serde::{Deserialize, Serialize};

use super::loss::{BinaryCrossEntropyWithLogits, CrossEntropy, Loss, MeanSquaredError};
use crate::calls::Method;
use crate::engine::Context;
use crate::error::{error, invalid};
use crate::nn::model::Model;

/// Leaves the outputs with the stage, for later ones to fetch.
pub(super) const KEEP: Method<Model, Job, Outputs> = RemoteFn::opaque("gradwire.stage.forward");
pub(super) const RETURN: Method<Model, Job, Vec<Tensor>> = RemoteFn::new("gradwire.stage.outputs");
const FETCH: Method<Outputs, (Vec<usize>, Precision), Vec<Sent>> =
    RemoteFn::new("gradwire.stage.fetch");

/// Goes forward, and backward unless it is called in `no_grad`.
pub(super) fn score<L: Loss>() -> Method<Model, (Job, Objective<L>), Score> {
    RemoteFn::new(L::NAME)
}

/// A micro-batch's part of the loss.
#[derive(Serialize, Deserialize)]
pub(super) struct Score {
    pub(super) loss: f64,
    /// It was to go backward, and could not.
    pub(super) is_constant: bool,
}

/// A tensor, and whether it has been narrowed for the wire.
type Sent = (Tensor, bool);

pub(super) struct Outputs(Vec<Tensor>);

/// How tensors of `f32` travel between stages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Precision {
    Full,
    Bf16,
}

/// Where a stage's inputs are. Each has its place among them.
#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    #[serde(with = "gradwire_core::wire")]
    pub(super) given: Vec<(usize, Tensor)>,
    pub(super) fetched: Vec<Fetched>,
    pub(super) precision: Precision,
    /// How many outputs the pipeline expects.
    pub(super) outputs: usize,
}

/// What is taken from one earlier stage: which of its outputs, and for which places.
#[derive(Serialize, Deserialize)]
pub(super) struct Fetched {
    pub(super) from: RRef<Outputs>,
    pub(super) indices: Vec<usize>,
    pub(super) places: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Objective<L> {
    pub(super) loss: L,
    #[serde(with = "gradwire_core::wire")]
    pub(super) targets: Vec<Tensor>,
    /// That of the whole batch.
    pub(super) count: f64,
}

/// Runs the model on the job's inputs, and then `finish` on its outputs.
async fn forward<T: Send + 'static>(
    call: &Call,
    (model, job): (RRef<Model>, Job),
    finish: impl FnOnce(Vec<Tensor>) -> candle_core::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    let Job { given: mut inputs, fetched, precision, outputs: expected } = job;
    let fetch = |it: &Fetched| it.from.call(FETCH, (it.indices.clone(), precision));
    let arrived = join_all(Vec::from_iter(fetched.iter().map(fetch))).await?;
    let places = fetched.into_iter().flat_map(|it| it.places);
    for (place, (tensor, is_narrowed)) in zip(places, arrived.into_iter().flatten()) {
        inputs.push((place, if is_narrowed { tensor.to_dtype(DType::F32)? } else { tensor }));
    }
    inputs.sort_by_key(|&(place, _)| place);
    let inputs = Vec::from_iter(inputs.into_iter().map(|(_, tensor)| tensor));
    let work = move |model: &Model| match model.forward_multi(&inputs)? {
        outputs if outputs.len() == expected => finish(outputs),
        outputs => candle_core::bail!(
            "a stage gives {} tensors, and its pipeline names {expected}",
            outputs.len()
        ),
    };
    // On the pool, so that the executor is free to hand finished outputs on. One at a time, so that the
    // first is finished early, unless the module may wait for another micro-batch.
    let model = model.local().await?;
    let turn = if model.blocking { None } else { Some(model.turn.lock_arc().await) };
    let job = move || {
        let _turn = turn;
        Ok(work(&model)?)
    };
    Ok(call.worker().spawn_blocking(job).await?)
}

fn value_of(loss: &Tensor) -> Result<f64> {
    loss.detach().to_dtype(DType::F64).and_then(|loss| loss.sum_all()?.to_scalar()).map_err(error)
}

/// Adds the gradients of a micro-batch's part of the `loss` to `context`.
pub(super) async fn backward(context: &Context, loss: &Tensor) -> Result<Score> {
    let value = value_of(loss)?;
    if !value.is_finite() {
        let message = format!(
            "the loss of a micro-batch is {value}, so it did not go backward. Either training has \
             diverged, or a mean was taken over targets that are all padding, which a `Loss` avoids"
        );
        return Err(Error::new(ErrorKind::Failed, message));
    }
    if loss.track_op() {
        context.backward(loss).await?;
    }
    Ok(Score { loss: value, is_constant: !loss.track_op() })
}

/// Lets the worker that `builder` makes be the last stage of a pipeline with a loss of your own.
pub fn serve_loss<L: Loss>(builder: Builder) -> Builder {
    builder.serve(score::<L>(), |call, (model, (job, objective))| async move {
        let Objective { loss, targets, count } = objective;
        let finish = move |outputs: Vec<Tensor>| loss.sum(&outputs, &targets)? / count;
        let loss = forward(&call, (model, job), finish).await?;
        if !is_grad_enabled() {
            return Ok(Score { loss: value_of(&loss)?, is_constant: false });
        }
        let context = Context::current(call.worker())
            .ok_or_else(|| Error::new(ErrorKind::Stale, "the gradient context has closed"))?;
        Ok(backward(&context, &loss).await?)
    })
}

pub(crate) fn serve(builder: Builder) -> Builder {
    let losses = [
        serve_loss::<CrossEntropy>,
        serve_loss::<BinaryCrossEntropyWithLogits>,
        serve_loss::<MeanSquaredError>,
    ];
    (losses.into_iter().fold(builder, |builder, serve| serve(builder)))
        .serve(KEEP, |call, job| async move { forward(&call, job, |all| Ok(Outputs(all))).await })
        .serve(RETURN, |call, job| async move { forward(&call, job, Ok).await })
        .serve(FETCH, |_, (outputs, (indices, precision))| async move {
            let Outputs(outputs) = &*outputs.local().await?;
            let pick = |index: usize| {
                let tensor =
                    outputs.get(index).ok_or_else(|| invalid("there is no such output"))?;
                let narrows = precision == Precision::Bf16
                    && tensor.dtype() == DType::F32
                    && tensor.track_op();
                Ok((if narrows { tensor.to_dtype(DType::BF16)? } else { tensor.clone() }, narrows))
            };
            indices.into_iter().map(pick).collect()
        })
}

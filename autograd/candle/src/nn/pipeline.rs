//! Models in a row, kept busy together by micro-batches.

use std::borrow::Borrow;

use candle_core::{DType, Tensor};
use futures_util::{StreamExt, TryStreamExt, stream};
use gradwire_core::{Error, ErrorKind, RRef, Result, join_all};

use super::remote::RemoteModule;
use super::weight::Weight;
use crate::engine::Context;
use crate::error::error;

/// Stages that a batch passes through in pieces, so that they all work at the same time.
///
/// Activations and their gradients go straight from stage to stage. The caller sends the inputs and
/// receives the last stage's outputs, and nothing between.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::candle_nn::loss::mse;
/// use gradwire::nn::{Linear, Model, Pipeline, RemoteModule};
/// use gradwire::{RemoteFn, WorkerExt};
///
/// /// Builds a layer with that name, from two inputs to two outputs.
/// const STAGE: RemoteFn<String, Model> = RemoteFn::opaque("stage");
///
/// # gradwire::block_on(async {
/// # let worker = gradwire::worker("solo")
/// #     .serve_blocking(STAGE, |_, name| Ok(Model::build(&name, 0, |w| Linear::new(w, 2, 2))?))
/// #     .join(gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1)).await?;
/// let stage = |name: &str| RemoteModule::new(&worker, "solo", STAGE, name.into());
/// let pipeline = Pipeline::new([stage("first")?, stage("second")?]).micro_batches(4);
///
/// let x = Tensor::arange(0f32, 16.0, &Device::Cpu)?.reshape((8, 2))?;
/// let step = worker.autograd(async |context| Ok(pipeline.backward(context, &x, &x, mse).await?));
/// let whole: f32 = mse(&pipeline.forward(&x).await?, &x)?.to_scalar()?;
/// assert!((step.await? / f64::from(whole) - 1.0).abs() < 1e-5);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Pipeline {
    stages: Vec<RemoteModule>,
    micro_batches: usize,
    in_flight: usize,
}

impl Pipeline {
    /// Chains `stages`. Unless told otherwise it cuts a batch into eight micro-batches, and has one
    /// more of them in flight than it has stages.
    pub fn new(stages: impl IntoIterator<Item = RemoteModule>) -> Self {
        let stages: Vec<_> = stages.into_iter().collect();
        Self { micro_batches: 8, in_flight: stages.len() + 1, stages }
    }

    /// Cuts a batch into `count` pieces along its first dimension, or into rows if it has fewer.
    #[must_use]
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }

    /// Starts a micro-batch only while fewer than `count` are unfinished.
    ///
    /// In [`backward`](Self::backward) that bounds the activations that any stage holds.
    #[must_use]
    pub fn in_flight(self, count: usize) -> Self {
        Self { in_flight: count, ..self }
    }

    /// References to the weights of all stages. Dropping the future cancels its calls.
    pub async fn parameters(&self) -> Result<Vec<RRef<Weight>>> {
        Ok(join_all(self.stages.iter().map(RemoteModule::parameters)).await?.concat())
    }

    /// The output for the whole of `inputs`. Dropping the future starts no more micro-batches.
    ///
    /// In a gradient context the stages keep all activations until the backward pass.
    pub async fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        let outputs = stream::iter(self.cut(inputs)?).map(|piece| self.run(piece));
        let outputs: Vec<Tensor> = outputs.buffered(self.in_flight).try_collect().await?;
        Tensor::cat(&outputs, 0).map_err(error)
    }

    /// Adds the gradients of a batch's loss to `context`, and returns that loss.
    ///
    /// `loss` gets a micro-batch's outputs and targets, and gives their **mean** loss. Each is weighted
    /// by its rows, so the result is that of the whole batch. A micro-batch goes backward as soon as it
    /// has gone forward, which frees its activations. `inputs` and `targets` are taken as constants.
    ///
    /// Dropping the future cancels the passes. That, or an error, leaves some gradients in `context`.
    pub async fn backward(
        &self,
        context: impl Borrow<Context>,
        inputs: &Tensor,
        targets: &Tensor,
        loss: impl Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>,
    ) -> Result<f64> {
        let (context, loss) = (context.borrow(), &loss);
        context.check_open()?;
        if inputs.dims().first() != targets.dims().first() {
            let (inputs, targets) = (inputs.shape(), targets.shape());
            return Err(invalid(format!(
                "inputs {inputs:?} and targets {targets:?} differ in rows"
            )));
        }
        let pieces = self.cut(&inputs.detach())?.into_iter().zip(self.cut(&targets.detach())?);
        let rows = inputs.dims()[0] as f64;
        let passes =
            stream::iter(pieces.enumerate()).map(|(index, (inputs, targets))| async move {
                let share = inputs.dims()[0] as f64 / rows;
                let outputs = self.run(inputs).await?;
                let loss = loss(&outputs, &targets).and_then(|mean| mean * share).map_err(error)?;
                context.backward(&loss).await?;
                let value = loss.detach().to_dtype(DType::F64).and_then(|loss| loss.sum_all());
                Ok((index, value.and_then(|value| value.to_scalar()).map_err(error)?))
            });
        let all = passes.buffer_unordered(self.in_flight).try_collect();
        let mut losses: Vec<(usize, f64)> = context.scope::<Result<_>>(all).await?;
        losses.sort_by_key(|&(index, _)| index);
        Ok(losses.iter().map(|(_, loss)| loss).sum())
    }

    async fn run(&self, piece: Tensor) -> Result<Tensor> {
        let (first, later) =
            self.stages.split_first().ok_or_else(|| invalid("a pipeline needs a stage"))?;
        first.chain(later, &piece)?.await
    }

    /// Pieces whose sizes differ by at most one row.
    fn cut(&self, batch: &Tensor) -> Result<Vec<Tensor>> {
        if self.micro_batches == 0 || self.in_flight == 0 {
            return Err(invalid("a pipeline needs at least one micro-batch, and one in flight"));
        }
        let Some(&rows @ 1..) = batch.dims().first() else {
            return Err(invalid(format!("a batch of shape {:?} has no rows", batch.shape())));
        };
        let count = self.micro_batches.min(rows);
        let start = |piece: usize| piece * (rows / count) + piece.min(rows % count);
        let piece = |piece| batch.narrow(0, start(piece), start(piece + 1) - start(piece));
        (0..count).map(piece).collect::<candle_core::Result<_>>().map_err(error)
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

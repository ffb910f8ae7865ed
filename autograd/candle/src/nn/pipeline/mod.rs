//! Models in a row, kept busy together by micro-batches.

mod batch;
mod loss;
mod stage;
mod wiring;

use std::borrow::Borrow;
use std::collections::BTreeMap;

use candle_core::Tensor;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradwire_autograd_core::no_grad;
use gradwire_core::{RRef, Result, join_all};

pub use self::batch::Batch;
pub use self::loss::{BinaryCrossEntropyWithLogits, CrossEntropy, Loss, MeanSquaredError};
pub(super) use self::stage::serve;
pub use self::stage::serve_loss;
use self::stage::{Objective, Precision};
use self::wiring::Stage;
use super::remote::RemoteModule;
use super::stored::LoadReport;
use super::tying;
use super::weight::{Weight, is_statistic};
use crate::engine::Context;
use crate::error::{error, invalid};

/// What each stage of a plain chain takes and gives.
const CHAINED: &str = "input";

/// Stages that a batch passes through in pieces, so that they all work at the same time.
///
/// Activations and their gradients go straight from stage to stage. The caller sends the inputs and
/// receives the last stage's outputs, or only their loss, and nothing between. [`new`](Self::new) makes a
/// chain, and [`stage`](Self::stage) any other shape.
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
    stages: Vec<Stage>,
    micro_batches: usize,
    in_flight: Option<usize>,
    precision: Precision,
}

impl Default for Pipeline {
    /// One with no stages yet.
    fn default() -> Self {
        Self { stages: Vec::new(), micro_batches: 8, in_flight: None, precision: Precision::Full }
    }
}

impl Pipeline {
    /// Chains `stages`, each of which takes and gives one tensor. In a [`Batch`] it is called `input`.
    ///
    /// Unless told otherwise it cuts a batch into eight micro-batches, and has one more of them in
    /// flight than it has stages.
    pub fn new(stages: impl IntoIterator<Item = RemoteModule>) -> Self {
        stages
            .into_iter()
            .fold(Self::default(), |all, next| all.stage(next, &[CHAINED], &[CHAINED]))
    }

    /// Adds a stage, with names for the tensors that its module takes and gives, in their order.
    ///
    /// It takes each from the latest stage before it that gives that name, or else from the [`Batch`].
    /// What the last stage gives is the pipeline's outputs.
    #[must_use]
    pub fn stage(mut self, module: RemoteModule, takes: &[&str], gives: &[&str]) -> Self {
        let [takes, gives] =
            [takes, gives].map(|all| all.iter().map(|&name| name.into()).collect());
        self.stages.push(Stage { module, takes, gives });
        self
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
        Self { in_flight: Some(count), ..self }
    }

    /// Sends tensors of `f32` that need a gradient from stage to stage as `bf16`, and their gradients too.
    ///
    /// That halves the traffic, and keeps two to three digits. The stages still compute in `f32`.
    /// Constants travel as they are, since rounding would spoil masks and positions.
    #[must_use]
    pub fn bf16_on_the_wire(self) -> Self {
        Self { precision: Precision::Bf16, ..self }
    }

    /// Its stages, in order.
    pub fn stages(&self) -> impl Iterator<Item = &RemoteModule> {
        self.stages.iter().map(|stage| &stage.module)
    }

    /// References to the weights of all stages. Dropping the future cancels its calls.
    pub async fn parameters(&self) -> Result<Vec<RRef<Weight>>> {
        Ok(join_all(self.stages().map(RemoteModule::parameters)).await?.concat())
    }

    /// The same with their names, which may repeat. Dropping the future cancels its calls.
    pub async fn named_parameters(&self) -> Result<Vec<(String, RRef<Weight>)>> {
        let named = join_all(self.stages().map(RemoteModule::named_parameters)).await?;
        Ok(named.into_iter().flatten().collect())
    }

    /// [Ties](super::tie) together all weights that have one of `names`, in the order of those.
    ///
    /// Dropping the future may leave only some tied, which optimizers refuse.
    pub async fn tie(&self, names: &[&str]) -> Result<()> {
        let (all, mut copies) = (self.named_parameters().await?, Vec::new());
        for name in names {
            let before = copies.len();
            copies.extend(all.iter().filter(|(own, _)| own == name).map(|(_, it)| it.clone()));
            if copies.len() == before {
                return Err(invalid(format!("no stage has a weight `{name}` to tie")));
            }
        }
        tying::tie(copies).await
    }

    /// The [reports](RemoteModule::load_report) of all stages as one, in which a tensor is unused only if no
    /// stage has read it. Dropping the future cancels its calls.
    pub async fn load_report(&self) -> Result<LoadReport> {
        let reports = join_all(self.stages().map(RemoteModule::load_report)).await?;
        Ok(LoadReport::of_all(&Vec::from_iter(reports.into_iter().flatten())))
    }

    /// Switches all stages between training and evaluation. Dropping the future cancels its calls.
    pub async fn set_training(&self, training: bool) -> Result<()> {
        join_all(self.stages().map(|module| module.set_training(training))).await.map(drop)
    }

    /// The output for the whole of `inputs`. Dropping the future starts no more micro-batches.
    ///
    /// In a gradient context the stages keep all activations until the backward pass.
    pub async fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        only(self.forward_batch(&self.batch_of(inputs)).await?)
    }

    /// As [`forward`](Self::forward), for any number of inputs and outputs. Each output has the batch's rows.
    ///
    /// Dropping the future starts no more micro-batches.
    pub async fn forward_batch(&self, batch: &Batch) -> Result<Vec<Tensor>> {
        let outputs = stream::iter(self.cut(batch)?).map(|piece| self.outputs(piece));
        let pieces: Vec<Vec<Tensor>> = outputs.buffered(self.window()?).try_collect().await?;
        let whole = |index| {
            let parts = Vec::from_iter(pieces.iter().filter_map(|outputs| outputs.get(index)));
            Tensor::cat(&parts, 0).map_err(error)
        };
        (0..pieces[0].len()).map(whole).collect()
    }

    /// Adds the gradients of a batch's loss to `context`, and returns that loss.
    ///
    /// `loss` gets a micro-batch's outputs and targets, and gives their **mean** loss. Each is weighted
    /// by its rows, so the result is that of the whole batch. A micro-batch goes backward as soon as it
    /// has gone forward, which frees its activations. `inputs` and `targets` are taken as constants.
    /// A loss that is not finite is an error. For padded targets, see [`backward_batch`](Self::backward_batch).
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
        let pieces = self.cut(&self.batch_of(&inputs.detach()).target(targets))?;
        let rows = targets.dims()[0] as f64;
        let pass = |piece: Batch| async move {
            let targets = piece.targets[0].clone();
            let share = targets.dims()[0] as f64 / rows;
            let outputs = only(self.outputs(piece).await?)?;
            let loss = loss(&outputs, &targets).and_then(|mean| mean * share).map_err(error)?;
            stage::backward(context, &loss).await
        };
        context.scope(self.sum(pieces, pass)).await
    }

    /// Adds the gradients of a batch's mean loss to `context`, and returns that loss.
    ///
    /// The last stage computes it, so its outputs never travel. The result is that of the whole batch, however
    /// the targets are padded. A batch whose count is zero, or a loss that is not finite, is an error.
    ///
    /// Dropping the future cancels the passes. That, or an error, leaves some gradients in `context`.
    pub async fn backward_batch(
        &self,
        context: impl Borrow<Context>,
        batch: &Batch,
        loss: &impl Loss,
    ) -> Result<f64> {
        self.backward_micro_batches(context, &self.cut(batch)?, loss).await
    }

    /// As [`backward_batch`](Self::backward_batch), for a batch that you have cut. Its pieces may differ in shape.
    ///
    /// Dropping the future cancels the passes. That, or an error, leaves some gradients in `context`.
    pub async fn backward_micro_batches(
        &self,
        context: impl Borrow<Context>,
        micro_batches: &[Batch],
        loss: &impl Loss,
    ) -> Result<f64> {
        let context = context.borrow();
        context.check_open()?;
        context.scope(self.score(micro_batches, loss)).await
    }

    /// A batch's mean loss, computed on the last stage and without gradients, as for validation.
    ///
    /// The stages stay in their [mode](Self::set_training). Dropping the future cancels its calls.
    pub async fn loss(&self, batch: &Batch, loss: &impl Loss) -> Result<f64> {
        let pieces = self.cut(batch)?;
        no_grad(|| self.score(&pieces, loss)).await
    }

    async fn score(&self, micro_batches: &[Batch], loss: &impl Loss) -> Result<f64> {
        let mut count = 0.0;
        for piece in micro_batches {
            wiring::check(&self.stages, piece)?;
            count += loss.count(&piece.targets).map_err(|cause| invalid(cause.to_string()))?;
        }
        if !(count > 0.0 && count.is_finite()) {
            return Err(invalid(format!(
                "the batch has no mean loss: its targets count as {count}"
            )));
        }
        let pass = |piece: Batch| async move {
            let (model, job) = wiring::start(&self.stages, &piece, self.precision)?;
            let objective = Objective { loss: loss.clone(), targets: piece.targets, count };
            model.call(stage::score(), (job, objective)).await
        };
        self.sum(micro_batches.iter().map(Batch::detach).collect(), pass).await
    }

    /// Runs a pass on each piece, and adds their losses up in the pieces' order.
    async fn sum<F: Future<Output = Result<stage::Score>>>(
        &self,
        pieces: Vec<Batch>,
        pass: impl Fn(Batch) -> F,
    ) -> Result<f64> {
        let passes = stream::iter(pieces.into_iter().enumerate()).map(|(index, piece)| {
            let pass = pass(piece);
            async move { Ok((index, pass.await?)) }
        });
        let all = passes.buffer_unordered(self.window()?);
        let scores: Result<BTreeMap<usize, stage::Score>> = all.try_collect().await;
        let scores = scores?;
        if scores.values().any(|score| score.is_constant) && !self.is_frozen().await? {
            return Err(invalid(
                "the loss needs no gradient, though the pipeline has weights to train. Something cuts \
                 the graph, as `detach` and candle_nn's fused layers do: use those of `gradwire::nn`",
            ));
        }
        Ok(scores.values().map(|score| score.loss).sum())
    }

    async fn is_frozen(&self) -> Result<bool> {
        let weights = tying::describe(self.parameters().await?).await?;
        Ok(weights.iter().all(|(_, weight)| weight.is_frozen || is_statistic(&weight.name)))
    }

    async fn outputs(&self, piece: Batch) -> Result<Vec<Tensor>> {
        let (model, job) = wiring::start(&self.stages, &piece, self.precision)?;
        model.call(stage::RETURN, job).await
    }

    /// A batch that has only what the first stage takes first.
    fn batch_of(&self, inputs: &Tensor) -> Batch {
        let name = self.stages.first().and_then(|stage| stage.takes.first());
        Batch::new().input(name.map_or(CHAINED, String::as_str), inputs)
    }

    fn cut(&self, batch: &Batch) -> Result<Vec<Batch>> {
        self.window()?;
        let pieces = batch.cut(self.micro_batches)?;
        wiring::check(&self.stages, batch).map(|()| pieces)
    }

    /// How many micro-batches may be in flight.
    fn window(&self) -> Result<usize> {
        match self.in_flight.unwrap_or(self.stages.len() + 1) {
            count @ 1.. if self.micro_batches > 0 => Ok(count),
            _ => Err(invalid("a pipeline needs at least one micro-batch, and one in flight")),
        }
    }
}

fn only(outputs: Vec<Tensor>) -> Result<Tensor> {
    let several =
        |all: Vec<_>| invalid(format!("the pipeline gives {} tensors, not one", all.len()));
    <[_; 1]>::try_from(outputs).map(|[output]| output).map_err(several)
}

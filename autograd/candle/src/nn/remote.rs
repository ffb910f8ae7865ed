//! The handle to a model on another worker, and the functions behind it.

use std::collections::BTreeMap;

use candle_core::Tensor;
use gradwire_core::{
    Builder, Call, Destination, Failure, RRef, RemoteFn, Result, RpcFuture, Worker,
};
use serde::{Deserialize, Serialize};

use super::model::Model;
use super::weight::Weight;

type Method<A, R> = RemoteFn<(RRef<Model>, A), R>;

const FORWARD: Method<Tensor, Tensor> = RemoteFn::new("gradwire.model.forward");
/// The same, of a tensor that the owner fetches.
const FORWARD_FROM: Method<RRef<Tensor>, Tensor> = RemoteFn::new("gradwire.model.forward_from");
const PARAMETERS: Method<(), Vec<RRef<Weight>>> = RemoteFn::new("gradwire.model.parameters");
const NAMED: Method<(), BTreeMap<String, RRef<Weight>>> = RemoteFn::new("gradwire.model.named");
const VALUES: Method<(), BTreeMap<String, Tensor>> = RemoteFn::new("gradwire.model.values");
const SET_TRAINING: Method<bool, ()> = RemoteFn::new("gradwire.model.set_training");
const SET_FROZEN: Method<bool, ()> = RemoteFn::new("gradwire.model.set_frozen");

/// A handle to a [`Model`] that stays on one worker.
///
/// Clone it or pass it in any call: every copy drives the same model, and no weights move. The model
/// is freed with the last copy. Its methods start calls, which dropping their futures cancels; await
/// one, or [`wait`](RpcFuture::wait) for it on a thread that may block.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::nn::{Linear, Model, RemoteModule};
/// use gradwire::{Group, LocalMeeting, RemoteFn};
///
/// const LINE: RemoteFn<u64, Model> = RemoteFn::opaque("line");
///
/// # gradwire::block_on(async {
/// let worker = gradwire::worker("solo")
///     .serve_blocking(LINE, |_, seed| Ok(Model::build("line", seed, |w| Linear::new(w, 2, 3))?))
///     .join(Group::fixed(LocalMeeting::new(), 0, 1))
///     .await?;
/// let line = RemoteModule::new(&worker, "solo", LINE, 7)?;
/// let y = line.forward(&Tensor::new(&[[1f32, 2.0]], &Device::Cpu)?).await?;
/// assert_eq!(y.dims(), [1, 3]);
/// # worker.shutdown().await?;
/// # Ok::<(), gradwire::Failure>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RemoteModule(RRef<Model>);

impl RemoteModule {
    /// Has the worker `owner` call `build`, which it must serve, and keep the model.
    ///
    /// The handle can be used at once. If building fails, each use gives that error.
    pub fn new<A>(
        worker: &Worker,
        owner: impl Destination,
        build: RemoteFn<A, Model>,
        arguments: A,
    ) -> Result<Self> {
        worker.remote(owner, build, arguments).map(Self)
    }

    /// The reference to the model, which names its owner and can go to functions of your own.
    pub fn reference(&self) -> &RRef<Model> {
        &self.0
    }

    /// Runs the model on `input`. In a gradient context, gradients flow back through it.
    pub fn forward(&self, input: &Tensor) -> RpcFuture<Tensor> {
        self.0.call(FORWARD, input.clone())
    }

    /// References to its weights, in order of name, for an optimizer.
    pub fn parameters(&self) -> RpcFuture<Vec<RRef<Weight>>> {
        self.0.call(PARAMETERS, ())
    }

    /// The same by name, to choose among them.
    pub fn named_parameters(&self) -> RpcFuture<BTreeMap<String, RRef<Weight>>> {
        self.0.call(NAMED, ())
    }

    /// Constant copies of its weights, by name.
    pub fn values(&self) -> RpcFuture<BTreeMap<String, Tensor>> {
        self.0.call(VALUES, ())
    }

    /// Switches between training and evaluation, for every holder of a handle.
    pub fn set_training(&self, training: bool) -> RpcFuture<()> {
        self.0.call(SET_TRAINING, training)
    }

    /// [Freezes](Weight::set_frozen) or thaws all of its weights.
    pub fn set_frozen(&self, frozen: bool) -> RpcFuture<()> {
        self.0.call(SET_FROZEN, frozen)
    }

    /// Runs this and then the `later` stages. Each fetches its input from the owner of the one before.
    pub(super) fn chain(&self, later: &[Self], input: &Tensor) -> Result<RpcFuture<Tensor>> {
        let Some((last, middle)) = later.split_last() else { return Ok(self.forward(input)) };
        let mut activations = self.0.remote(FORWARD, input.clone())?;
        for stage in middle {
            activations = stage.0.remote(FORWARD_FROM, activations)?;
        }
        Ok(last.0.call(FORWARD_FROM, activations))
    }
}

impl From<RRef<Model>> for RemoteModule {
    fn from(model: RRef<Model>) -> Self {
        Self(model)
    }
}

pub(crate) fn serve(builder: Builder) -> Builder {
    builder
        .serve(FORWARD, |call, (model, input)| forward(call, model, input))
        .serve(FORWARD_FROM, |call, (model, input)| async move {
            forward(call, model, input.fetch().await?).await
        })
        .serve(PARAMETERS, |call, (model, ())| async move {
            let weights = model.local().await?.parameters();
            Ok(weights.into_iter().map(|weight| call.worker().keep(weight)).collect())
        })
        .serve(NAMED, |call, (model, ())| async move {
            let named = |weight: Weight| (weight.name().to_owned(), call.worker().keep(weight));
            Ok(model.local().await?.parameters().into_iter().map(named).collect())
        })
        .serve(VALUES, |_, (model, ())| async move { Ok(model.local().await?.values()?) })
        .serve(SET_TRAINING, |_, (model, training)| async move {
            model.local().await?.set_training(training);
            Ok(())
        })
        .serve(SET_FROZEN, |_, (model, frozen)| async move {
            model.local().await?.parameters().iter().for_each(|weight| weight.set_frozen(frozen));
            Ok(())
        })
}

async fn forward(call: Call, model: RRef<Model>, input: Tensor) -> Result<Tensor, Failure> {
    let model = model.local().await?;
    if model.blocking {
        return Ok(call.worker().spawn_blocking(move || Ok(model.forward(&input)?)).await?);
    }
    Ok(model.forward(&input)?)
}

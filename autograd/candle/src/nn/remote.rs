//! The handle to a model on another worker, and the functions behind it.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;
use gradwire_autograd_core::ContextId;
use gradwire_core::{
    Builder, Call, Destination, Failure, RRef, RemoteFn, Result, RpcFuture, Worker,
};
use serde::{Deserialize, Serialize};

use super::model::Model;
use super::stored::LoadReport;
use super::weight::Weight;
use crate::engine::{Context, Gradient};
use crate::error::invalid;

type Method<A, R> = crate::calls::Method<Model, A, R>;
type Gradients = BTreeMap<String, Gradient>;

const FORWARD: Method<Tensor, Tensor> = RemoteFn::new("gradwire.model.forward");
const FORWARD_MULTI: Method<Vec<Tensor>, Vec<Tensor>> =
    RemoteFn::new("gradwire.model.forward_multi");
const PARAMETERS: Method<(), Vec<RRef<Weight>>> = RemoteFn::new("gradwire.model.parameters");
const NAMED: Method<(), BTreeMap<String, RRef<Weight>>> = RemoteFn::new("gradwire.model.named");
const VALUES: Method<(), BTreeMap<String, Tensor>> = RemoteFn::new("gradwire.model.values");
const LOAD_REPORT: Method<(), Option<LoadReport>> = RemoteFn::new("gradwire.model.load_report");
const SET_TRAINING: Method<bool, ()> = RemoteFn::new("gradwire.model.set_training");
const SET_FROZEN: Method<bool, ()> = RemoteFn::new("gradwire.model.set_frozen");
const GRADIENTS: Method<ContextId, Gradients> = RemoteFn::new("gradwire.model.gradients");
const PUT_GRADIENTS: Method<(ContextId, Gradients, Put), ()> =
    RemoteFn::new("gradwire.model.put_gradients");

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Put {
    Set,
    Add,
}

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

    /// The same for a model that takes or gives several tensors.
    pub fn forward_multi(&self, inputs: &[Tensor]) -> RpcFuture<Vec<Tensor>> {
        self.0.call(FORWARD_MULTI, inputs.to_vec())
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

    /// The model's [`load_report`](Model::load_report).
    pub fn load_report(&self) -> RpcFuture<Option<LoadReport>> {
        self.0.call(LOAD_REPORT, ())
    }

    /// The gradients that its weights have in `context`, by name. Each copy of a tied weight has its part.
    pub fn gradients(
        &self,
        context: impl Borrow<Context>,
    ) -> RpcFuture<BTreeMap<String, Gradient>> {
        let context = context.borrow();
        context.enter(|| self.0.call(GRADIENTS, context.id()))
    }

    /// Replaces the gradients in `context` of the weights that are named. If one does not fit, none changes.
    pub fn set_gradients(
        &self,
        context: impl Borrow<Context>,
        gradients: impl IntoIterator<Item = (String, Gradient)>,
    ) -> RpcFuture<()> {
        self.put(context.borrow(), gradients.into_iter().collect(), Put::Set)
    }

    /// As [`set_gradients`](Self::set_gradients), but adds to what is there.
    pub fn add_gradients(
        &self,
        context: impl Borrow<Context>,
        gradients: impl IntoIterator<Item = (String, Gradient)>,
    ) -> RpcFuture<()> {
        self.put(context.borrow(), gradients.into_iter().collect(), Put::Add)
    }

    fn put(&self, context: &Context, mut gradients: Gradients, put: Put) -> RpcFuture<()> {
        gradients.values_mut().for_each(|gradient| *gradient = gradient.clone().detach());
        context.enter(|| self.0.call(PUT_GRADIENTS, (context.id(), gradients, put)))
    }
}

impl From<RRef<Model>> for RemoteModule {
    fn from(model: RRef<Model>) -> Self {
        Self(model)
    }
}

pub(super) fn serve(builder: Builder) -> Builder {
    builder
        .serve(FORWARD, |call, (model, input)| async move {
            run(&call, model.local().await?, move |model| model.forward(&input)).await
        })
        .serve(FORWARD_MULTI, |call, (model, inputs)| async move {
            run(&call, model.local().await?, move |model| model.forward_multi(&inputs)).await
        })
        .serve(LOAD_REPORT, |_, (model, ())| async move {
            Ok(model.local().await?.load_report().cloned())
        })
        .serve(GRADIENTS, |call, (model, context)| async move {
            let (context, mut gradients) =
                (Context::find(call.worker(), context)?, Gradients::new());
            for weight in model.local().await?.parameters() {
                let gradient = context.gradient(weight.tensor())?;
                gradients.extend(gradient.map(|gradient| (weight.name().to_owned(), gradient)));
            }
            Ok(gradients)
        })
        .serve(PUT_GRADIENTS, |call, (model, (context, gradients, put))| async move {
            let weights = model.local().await?.parameters();
            Ok(put_gradients(&Context::find(call.worker(), context)?, &weights, gradients, put)?)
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

fn put_gradients(
    context: &Context,
    weights: &[Weight],
    gradients: Gradients,
    put: Put,
) -> Result<()> {
    let check = |(name, gradient): (String, Gradient)| {
        let place = weights.binary_search_by(|weight| weight.name().cmp(&name));
        let tensor =
            weights[place.map_err(|_| invalid(format!("there is no weight `{name}`")))?].tensor();
        gradient.check_fits(tensor).map_err(|cause| invalid(format!("`{name}`: {cause}")))?;
        Ok((tensor, gradient))
    };
    let checked = gradients.into_iter().map(check).collect::<Result<Vec<_>>>()?;
    checked.into_iter().try_for_each(|(tensor, gradient)| match put {
        Put::Set => context.set_gradient(tensor, gradient),
        Put::Add => context.add_gradient(tensor, gradient),
    })
}

/// Does `work` where the model's forward passes run.
async fn run<T: Send + 'static>(
    call: &Call,
    model: Arc<Model>,
    work: impl FnOnce(&Model) -> candle_core::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    if model.blocking {
        return Ok(call.worker().spawn_blocking(move || Ok(work(&model)?)).await?);
    }
    Ok(work(&model)?)
}

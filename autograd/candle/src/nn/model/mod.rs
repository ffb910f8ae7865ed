//! A module together with its weights.

mod module;
mod recompute;
mod statistics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, slice};

use candle_core::{ModuleT, Result, Tensor, bail};
use gradwire_autograd_core::is_grad_enabled;

use self::module::AnyModule;
pub use self::module::MultiModule;
use self::statistics::Statistics;
use super::stored::LoadReport;
use super::weight::Weight;
use super::weights::Weights;

/// Any candle module, with its weights and its training mode.
///
/// Use it here, or return it from a function that a [`RemoteModule`](super::RemoteModule) calls.
pub struct Model {
    module: AnyModule,
    weights: Arc<[Weight]>,
    statistics: Statistics,
    load_report: Option<LoadReport>,
    training: AtomicBool,
    pub(super) blocking: bool,
    /// Held by the micro-batch that is going forward.
    pub(super) turn: Arc<async_lock::Mutex<()>>,
    recomputes: bool,
    is_lock_free: bool,
}

impl Model {
    /// Joins `module` with all of `weights`, from which it was built.
    ///
    /// If those are [pretrained](Weights::pretrained), it fails when the files lack some, and names them.
    pub fn new(weights: &Weights, module: impl ModuleT + Send + Sync + 'static) -> Result<Self> {
        Self::of(weights, AnyModule::single(module))
    }

    /// The same for a module that takes or gives several tensors.
    pub fn new_multi(weights: &Weights, module: impl MultiModule) -> Result<Self> {
        Self::of(weights, AnyModule::multi(module))
    }

    /// Calls `build` with [`Weights`] that have `seed`, and `name` as their prefix.
    ///
    /// The module may be a closure from `&Tensor` to `Result<Tensor>`. Give the parts of one network
    /// different names: checkpoints find weights by name, and equal names get equal first values.
    pub fn build<M: ModuleT + Send + Sync + 'static>(
        name: &str,
        seed: u64,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<Self> {
        let weights = Weights::seeded(seed).pp(name);
        Self::new(&weights, build(&weights)?)
    }

    /// As [`build`](Self::build), but its weights are copies of `values`, such as another model's
    /// [`values`](Self::values). It fails if `build` asks for a weight that is not among them.
    ///
    /// All of `values` become its weights. To take a part of a file, see [`Weights::pretrained`].
    pub fn build_from<M: ModuleT + Send + Sync + 'static>(
        name: &str,
        values: &BTreeMap<String, Tensor>,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<Self> {
        let weights = Weights::seeded(0);
        values.iter().try_for_each(|(name, values)| weights.insert(name, values).map(drop))?;
        let model = Self::new(&weights, build(&weights.pp(name))?)?;
        if let Some(drawn) = model.weights.iter().find(|weight| !values.contains_key(weight.name()))
        {
            bail!("there are no values for the weight `{}`", drawn.name())
        }
        Ok(model)
    }

    fn of(weights: &Weights, module: AnyModule) -> Result<Self> {
        let load_report =
            weights.load_report().map_err(|cause| candle_core::Error::msg(cause.message()))?;
        let weights = weights.all();
        Ok(Self {
            module,
            statistics: Statistics::among(&weights),
            weights: weights.into(),
            load_report,
            training: AtomicBool::new(true),
            blocking: false,
            turn: Arc::default(),
            recomputes: false,
            is_lock_free: false,
        })
    }

    /// Runs remote forward passes on the pool for blocking work, and not on the executor.
    ///
    /// That costs two changes of thread. Choose it if the module blocks, as on a call of its own, or
    /// if its owner has other requests that should not wait for a long computation.
    #[must_use]
    pub fn blocking(self) -> Self {
        Self { blocking: true, ..self }
    }

    /// Lets backward passes use whatever its weights are by then, as Hogwild does.
    #[must_use]
    pub fn lock_free(self) -> Self {
        self.weights.iter().for_each(|weight| weight.parameter().set_lock_free(true));
        Self { is_lock_free: true, ..self }
    }

    /// Keeps only the inputs and outputs of a forward pass, and runs the module again in backward.
    ///
    /// That saves the activations of all micro-batches but the one at work, for a third more time. The
    /// module must make no calls, and must give the same outputs again, as it does with the shipped
    /// [`Dropout`](super::Dropout). Backward fails if it does not, or if a weight was updated meanwhile.
    #[must_use]
    pub fn recompute(self) -> Self {
        Self { recomputes: true, ..self }
    }

    /// Runs the module in its present mode. It must take one tensor and give one.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        match <[_; 1]>::try_from(self.forward_multi(slice::from_ref(input))?) {
            Ok([output]) => Ok(output),
            Err(outputs) => {
                bail!("the module gives {} tensors: use `forward_multi`", outputs.len())
            }
        }
    }

    /// Runs the module in its present mode, on any number of tensors.
    ///
    /// If that would leave a batch norm's statistics non-finite, it fails and puts them back.
    pub fn forward_multi(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let training = self.is_training();
        let run = || {
            if !is_grad_enabled() {
                let inputs = Vec::from_iter(inputs.iter().map(Tensor::detach));
                return Ok(self
                    .module
                    .forward(&inputs, training)?
                    .iter()
                    .map(Tensor::detach)
                    .collect());
            }
            if training {
                self.weights.iter().filter(|it| !it.is_frozen()).for_each(Weight::note_use);
            }
            if !self.recomputes {
                return self.module.forward(inputs, training);
            }
            let checked = if self.is_lock_free { None } else { Some(self.weights.clone()) };
            recompute::forward(&self.module, &self.statistics, checked, inputs, training)
        };
        let run = || if training { self.statistics.keep_finite(inputs, run) } else { run() };
        if self.recomputes { self.statistics.in_turn(run) } else { run() }
    }

    /// What was read and what was not, if it was built from [pretrained](Weights::pretrained) weights.
    pub fn load_report(&self) -> Option<&LoadReport> {
        self.load_report.as_ref()
    }

    /// Its weights, in order of name.
    pub fn parameters(&self) -> Vec<Weight> {
        self.weights.to_vec()
    }

    /// Constant copies of its weights, by name.
    pub fn values(&self) -> Result<BTreeMap<String, Tensor>> {
        self.weights.iter().map(|weight| Ok((weight.name().to_owned(), weight.values()?))).collect()
    }

    /// Switches between training, in which it starts, and evaluation.
    pub fn set_training(&self, training: bool) {
        self.training.store(training, Ordering::Relaxed);
    }

    /// Whether it is in training mode.
    pub fn is_training(&self) -> bool {
        self.training.load(Ordering::Relaxed)
    }

    /// The module, if it is an `M`, for functions of your own that call its other methods.
    pub fn module<M: 'static>(&self) -> Option<&M> {
        self.module.downcast_ref()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("weights", &self.weights).finish_non_exhaustive()
    }
}

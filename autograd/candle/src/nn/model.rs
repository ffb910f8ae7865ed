//! A module together with its weights.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{ModuleT, Result, Tensor, bail};

use super::weight::Weight;
use super::weights::Weights;

trait AnyModule: ModuleT + Any + Send + Sync {}

impl<M: ModuleT + Any + Send + Sync> AnyModule for M {}

/// Any candle module, with its weights and its training mode.
///
/// Use it here, or return it from a function that a [`RemoteModule`](super::RemoteModule) calls.
pub struct Model {
    module: Box<dyn AnyModule>,
    weights: Vec<Weight>,
    training: AtomicBool,
    pub(super) blocking: bool,
}

impl Model {
    /// Calls `build` with [`Weights`] that have `seed`, and `name` as their prefix.
    ///
    /// The module may be a closure from `&Tensor` to `Result<Tensor>`. Give the parts of one network
    /// different names: checkpoints find weights by name, and equal names get equal first values.
    pub fn build<M: ModuleT + Send + Sync + 'static>(
        name: &str,
        seed: u64,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<Self> {
        Self::of(&Weights::seeded(seed).pp(name), build)
    }

    /// As [`build`](Self::build), but its weights are copies of `values`, such as another model's
    /// [`values`](Self::values). It fails if `build` asks for a weight that is not among them.
    pub fn build_from<M: ModuleT + Send + Sync + 'static>(
        name: &str,
        values: &BTreeMap<String, Tensor>,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<Self> {
        let weights = Weights::seeded(0);
        values.iter().try_for_each(|(name, values)| weights.insert(name, values).map(drop))?;
        let model = Self::of(&weights.pp(name), build)?;
        if let Some(drawn) = model.weights.iter().find(|weight| !values.contains_key(weight.name()))
        {
            bail!("there are no values for the weight `{}`", drawn.name())
        }
        Ok(model)
    }

    fn of<M: AnyModule>(
        weights: &Weights,
        build: impl FnOnce(&Weights) -> Result<M>,
    ) -> Result<Self> {
        let module = Box::new(build(weights)?);
        Ok(Self {
            module,
            weights: weights.all(),
            training: AtomicBool::new(true),
            blocking: false,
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
        self
    }

    /// Runs the module in its present mode.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let training = self.is_training();
        if training {
            self.weights.iter().for_each(Weight::note_use);
        }
        self.module.forward_t(input, training)
    }

    /// Its weights, in order of name.
    pub fn parameters(&self) -> Vec<Weight> {
        self.weights.clone()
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
        (&*self.module as &dyn Any).downcast_ref()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("weights", &self.weights).finish_non_exhaustive()
    }
}

//! An optimizer for one process.

use std::fmt;

use candle_core::backprop::GradStore;
use gradwire_core::Result;

use super::rule::Rule;
use super::schedule::Schedule;
use super::share::{self, Access, Share};
use crate::engine::Gradient;
use crate::nn::Weight;

/// Updates weights of this process from candle's own `backward`, with no worker.
///
/// It gives the values that a [`DistributedOptimizer`](super::DistributedOptimizer) does. It knows
/// nothing of gradient contexts, so do not use it on weights that other workers are training.
///
/// ```
/// use gradwire::candle_core::{Device, Tensor};
/// use gradwire::nn::Weight;
/// use gradwire::optim::{LocalOptimizer, Sgd};
///
/// let weight = Weight::new("w", &Tensor::new(4f32, &Device::Cpu)?)?;
/// let mut optimizer = LocalOptimizer::new([weight.clone()], Sgd::new(0.25))?;
/// optimizer.step(&weight.tensor().sqr()?.backward()?)?;
/// assert_eq!(weight.tensor().to_scalar::<f32>()?, 2.0);
/// # Ok::<(), gradwire::Failure>(())
/// ```
pub struct LocalOptimizer {
    pub(crate) share: Share,
    schedule: Schedule,
    norm_limit: Option<f64>,
}

impl LocalOptimizer {
    /// Updates `weights` by `rule`.
    pub fn new(weights: impl IntoIterator<Item = Weight>, rule: impl Rule) -> Result<Self> {
        let share = Share::new(weights.into_iter().collect(), rule)?;
        if share.weights.is_empty() {
            return Err(share::no_weights());
        }
        Ok(Self { share, schedule: Schedule::default(), norm_limit: None })
    }

    /// Scales the learning rate by `schedule`.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Scales gradients down when their norm, over all weights together, passes `limit`.
    ///
    /// A norm that is not finite fails the step before any weight changes.
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { norm_limit: Some(limit), ..self }
    }

    /// Updates each weight that has a gradient in `gradients` and is not frozen.
    pub fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let find = |weight: &_| Ok(gradients.get(weight).map(|own| Gradient::Dense(own.detach())));
        let gradients = self.share.gather(find)?;
        let scale = match self.norm_limit {
            Some(limit) => share::clipping(share::squared_norm(&gradients)?.sqrt(), limit)?,
            None => 1.0,
        };
        self.share.step(gradients, self.schedule, scale, Access::Local)
    }
}

impl fmt::Debug for LocalOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LocalOptimizer({} of {:?})", self.share.rule_name, self.share.weights)
    }
}

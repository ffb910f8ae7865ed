//! An optimizer for one process.

use std::fmt;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use gradwire_autograd_core::Engine;
use gradwire_core::{ErrorKind, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::gradients::{Terms, clipping};
use super::rule::Rule;
use super::schedule::Schedule;
use super::share::{Share, in_two_groups, no_weights};
use crate::engine::{Candle, Gradient, local_backward};
use crate::error::{error, invalid};
use crate::nn::{Access, Weight};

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
    /// One for each group.
    pub(crate) shares: Vec<Share>,
    schedule: Schedule,
    norm_limit: Option<f64>,
}

impl LocalOptimizer {
    /// Updates `weights` by `rule`.
    pub fn new(weights: impl IntoIterator<Item = Weight>, rule: impl Rule) -> Result<Self> {
        Self { shares: Vec::new(), schedule: Schedule::default(), norm_limit: None }
            .add_group(weights, rule)
    }

    /// Adds `weights` with a `rule` of their own. All groups have one schedule and one norm.
    pub fn add_group(
        mut self,
        weights: impl IntoIterator<Item = Weight>,
        rule: impl Rule,
    ) -> Result<Self> {
        let id = |weight: &Weight| weight.parameter().id();
        let taken = FxHashSet::from_iter(self.shares.iter().flat_map(|it| &it.weights).map(id));
        let (mut seen, mut members) = (FxHashSet::default(), Vec::new());
        for weight in weights.into_iter().filter(|weight| seen.insert(id(weight))) {
            if taken.contains(&id(&weight)) {
                return Err(in_two_groups(weight.name()));
            }
            if weight.tie().is_some() {
                return Err(invalid(format!(
                    "`{}` is tied, and needs a distributed optimizer",
                    weight.name()
                )));
            }
            members.push((weight, Vec::new()));
        }
        let steps = self.shares.iter().map(|share| share.progress.lock().steps).max();
        let share = Share::new(members, rule, steps.unwrap_or(0))?;
        if share.weights.is_empty() {
            return Err(no_weights());
        }
        self.shares.push(share);
        Ok(self)
    }

    /// Scales the learning rate by `schedule`.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Scales gradients down when their norm, over all weights together, passes `limit`.
    ///
    /// A norm that is not finite fails the step before any weight changes, and discards what has been
    /// accumulated.
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { norm_limit: Some(limit), ..self }
    }

    /// Updates each weight that has a gradient in `gradients`, or an accumulated one, and is not frozen.
    pub fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.schedule.check()?;
        let find = |weight: &_| Ok(gradients.get(weight).map(|own| Gradient::Dense(own.detach())));
        let total = |share: &Share| {
            let accumulated = share.accumulated.lock().clone();
            share.total(accumulated, share.gather(find)?)
        };
        let totals = self.shares.iter().map(total).collect::<Result<Vec<_>>>()?;
        let scale = self.norm_limit.map_or(Ok(1.0), |limit| {
            clipping(totals.iter().map(|it| it.squared_norm()).sum::<Result<f64>>()?.sqrt(), limit)
        });
        if !scale.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Invalid) {
            self.discard_accumulated();
        }
        let (scale, mut groups) = (scale?, self.shares.iter().zip(totals));
        groups.try_for_each(|(share, total)| share.step(total, self.schedule, scale, Access::Local))
    }

    /// Adds the gradients of `loss` to those of the next step. Other variables' gradients are dropped.
    ///
    /// It is quicker than candle's own `backward`, and keeps an embedding's gradient sparse.
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        let mut terms = FxHashMap::<_, Vec<_>>::default();
        for (variable, term) in local_backward(loss).map_err(error)? {
            terms.entry(variable).or_default().push(term);
        }
        for share in &mut self.shares {
            let own = share.weights.iter().enumerate().flat_map(|(place, weight)| {
                let terms = terms.remove(&weight.parameter().id()).unwrap_or_default();
                terms.into_iter().map(move |term| (place, term))
            });
            share.accumulated.get_mut().add(Terms::from_iter(own), 1.0)?;
        }
        Ok(())
    }

    /// A [`step`](Self::step) from what has been accumulated alone.
    pub fn step_accumulated(&mut self) -> Result<()> {
        self.step(&GradStore::default())
    }

    /// Forgets what has been accumulated.
    pub fn discard_accumulated(&mut self) {
        self.shares.iter().for_each(Share::discard_accumulated);
    }

    /// What has been accumulated for `weight`.
    pub fn gradient(&self, weight: &Weight) -> Result<Option<Gradient>> {
        let (share, place) = self.find(weight)?;
        let gradient = share.accumulated.lock().0[place].clone();
        let narrow = |all: &Tensor| all.to_dtype(weight.tensor().dtype());
        gradient.map(|gradient| gradient.map(narrow)).transpose().map_err(error)
    }

    /// Replaces what has been accumulated for `weight`.
    pub fn set_gradient(&mut self, weight: &Weight, gradient: Gradient) -> Result<()> {
        let (share, place) = self.find(weight)?;
        let gradient = Candle::adopt_gradient(weight.tensor(), gradient)?;
        let mut accumulated = share.accumulated.lock();
        accumulated.0[place] = None;
        accumulated.add(vec![(place, gradient)], 1.0)
    }

    /// Adds to what has been accumulated for `weight`.
    pub fn add_gradient(&mut self, weight: &Weight, more: Gradient) -> Result<()> {
        let (share, place) = self.find(weight)?;
        share
            .accumulated
            .lock()
            .add(vec![(place, Candle::adopt_gradient(weight.tensor(), more)?)], 1.0)
    }

    fn find(&self, weight: &Weight) -> Result<(&Share, usize)> {
        let is_it = |own: &Weight| own.parameter().id() == weight.parameter().id();
        let found =
            self.shares.iter().find_map(|it| Some((it, it.weights.iter().position(is_it)?)));
        found.ok_or_else(|| invalid(format!("{weight:?} is not in this optimizer")))
    }
}

impl fmt::Debug for LocalOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = self.shares.iter().map(|it| format!("{} of {:?}", it.rule_name, it.weights));
        write!(f, "LocalOptimizer({})", Vec::from_iter(groups).join(", "))
    }
}

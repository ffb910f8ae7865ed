//! The part of an optimizer that lives with its weights. It needs no worker.
//!
//! A step or a checkpoint takes its locks in this order: the worker's `Updates`, if there is a worker;
//! [`Share::progress`]; a weight's `Parameter`; candle's lock on that weight's storage. A layer too
//! takes the parameter's (in `Saved::with`) before the storage's.

use candle_core::{CpuStorage, Tensor, WithDType};
use gradwire_autograd_core::{ContextId, Engine, Updates};
use gradwire_core::{Error, ErrorKind, Failure, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::rule::{Rule, Update, not_negative, within};
use super::schedule::Schedule;
use crate::engine::{Candle, Gradient};
use crate::error::error;
use crate::float::{self, Float, with_float};
use crate::nn::Weight;

/// One owner's weights, and the rule's state for them.
pub(crate) struct Share {
    rule: Box<dyn AnyRule>,
    pub(crate) rule_name: &'static str,
    pub(crate) state_names: Vec<&'static str>,
    pub(crate) weights: Vec<Weight>,
    pub(crate) progress: Mutex<Progress>,
}

pub(crate) struct Progress {
    pub(crate) steps: u64,
    /// One for each weight.
    pub(crate) slots: Vec<Slot>,
}

pub(crate) struct Slot {
    pub(crate) updates: u64,
    /// For each of the rule's names, as many elements as the weight has.
    pub(crate) state: Vec<CpuStorage>,
}

/// On whose authority weights change.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// No worker is involved.
    Local,
    Owner(&'a Updates<Candle>, Option<ContextId>),
}

impl Access<'_> {
    pub(crate) fn change(
        self,
        weight: &Weight,
        change: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Local => {
                change(weight.tensor()).map(|()| _ = Candle::stop_lending(weight.tensor()))
            }
            Self::Owner(updates, by) => updates.update(weight.parameter(), by, change)?,
        }
    }
}

/// A gradient for each weight of a share, but for those that have none or are frozen.
pub(super) type Gradients = Vec<Option<Gradient>>;

impl Share {
    /// A weight that is given twice, as a tied one may be, is updated once.
    pub(super) fn new<R: Rule>(mut weights: Vec<Weight>, rule: R) -> Result<Self> {
        not_negative(&[("the learning rate", rule.learning_rate())])?;
        rule.check()?;
        let mut seen = FxHashSet::default();
        weights.retain(|weight| seen.insert(weight.parameter().id()));
        let (state_names, first_values): (Vec<_>, Vec<_>) = rule.state().into_iter().unzip();
        let mut names = FxHashSet::from_iter([""]);
        if let Some(name) = state_names.iter().find(|name| !names.insert(name)) {
            let message = format!("{name:?} cannot name the state of `{}`, or does twice", R::NAME);
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let slot = |weight: &Weight| {
            let (dtype, length) = (weight.tensor().dtype(), weight.tensor().elem_count());
            let filled = |&value: &f64| with_float!(dtype, F => F::to_cpu_storage_owned(vec![F::from_f64(value); length]));
            Slot { updates: 0, state: first_values.iter().map(filled).collect() }
        };
        let progress = Mutex::new(Progress { steps: 0, slots: weights.iter().map(slot).collect() });
        Ok(Self { rule: Box::new(rule), rule_name: R::NAME, state_names, weights, progress })
    }

    pub(super) fn gather(
        &self,
        find: impl Fn(&Tensor) -> Result<Option<Gradient>>,
    ) -> Result<Gradients> {
        let gradient =
            |weight: &Weight| if weight.is_frozen() { Ok(None) } else { find(weight.tensor()) };
        self.weights.iter().map(gradient).collect()
    }

    /// How many elements a step with `gradients` touches.
    pub(super) fn work(&self, gradients: &Gradients) -> usize {
        let elements = |(weight, gradient): (&Weight, &Option<Gradient>)| match gradient {
            None => 0,
            Some(Gradient::Rows(rows)) if self.rule.ignores_zeros() => rows.values().elem_count(),
            Some(_) => weight.tensor().elem_count(),
        };
        self.weights.iter().zip(gradients).map(elements).sum()
    }

    /// Updates each weight from its gradient times `scale`.
    pub(super) fn step(
        &self,
        gradients: Gradients,
        schedule: Schedule,
        scale: f64,
        access: Access<'_>,
    ) -> Result<()> {
        schedule.check()?;
        self.warn_of_missing(&gradients);
        let progress = &mut *self.progress.lock();
        let factor = schedule.factor(progress.steps);
        progress.steps = progress.steps.saturating_add(1);
        for ((weight, slot), gradient) in
            self.weights.iter().zip(&mut progress.slots).zip(gradients)
        {
            let Some(gradient) = gradient else { continue };
            let (values, rows) = match &gradient {
                Gradient::Rows(rows) if self.rule.ignores_zeros() => {
                    (rows.values().clone(), Some(rows.indices()))
                }
                _ => (gradient.to_dense().map_err(error)?, None),
            };
            let values = if scale == 1.0 { values } else { (values * scale).map_err(error)? };
            access
                .change(weight, |tensor| self.rule.apply(tensor, &values, rows, slot, factor))
                .map_err(|cause| cause.context(format_args!("updating `{}`", weight.name())))?;
        }
        Ok(())
    }

    fn warn_of_missing(&self, gradients: &Gradients) {
        let missing: Vec<&str> = (self.weights.iter().zip(gradients))
            .filter(|(weight, _)| !weight.is_frozen())
            .filter(|(weight, gradient)| weight.misses_first_gradient(gradient.is_some()))
            .map(|(weight, _)| weight.name())
            .collect();
        if !missing.is_empty() {
            tracing::warn!(
                target: "gradwire_autograd::optim::share",
                "no gradient has reached {missing:?}, whose model ran forward. Unless they went \
                 unused, something cuts the graph, as candle_nn's fused LayerNorm, RmsNorm, \
                 softmax_last_dim and rope do: use their slow forms"
            );
        }
    }
}

/// The sum of the squares of all elements.
pub(super) fn squared_norm(gradients: &Gradients) -> Result<f64> {
    fn of<F: Float>(elements: &[F]) -> f64 {
        // Separate sums, because the compiler may not reorder one to vectorise it.
        let mut sums = [0.0; 8];
        for chunk in elements.chunks(sums.len()) {
            sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x.to_f64() * x.to_f64());
        }
        sums.iter().sum()
    }
    let squares = gradients.iter().flatten().map(|gradient| {
        let values = match gradient {
            Gradient::Dense(values) => values,
            Gradient::Rows(rows) => rows.values(),
        };
        with_float!(values.dtype(), F => float::read(values, of::<F>)).map_err(error)
    });
    squares.sum()
}

/// The factor that brings gradients of `norm` down to `limit`, as PyTorch's `clip_grad_norm_` has it.
pub(super) fn clipping(norm: f64, limit: f64) -> Result<f64> {
    within(&[("the limit of the norm", limit)], "more than 0", |limit| limit > 0.0)?;
    if !norm.is_finite() {
        let message = format!("the norm of the gradients is {norm}, so no weight was updated");
        return Err(Error::new(ErrorKind::Failed, message));
    }
    Ok((limit / (norm + 1e-6)).min(1.0))
}

pub(super) fn no_weights() -> Error {
    Error::new(ErrorKind::Invalid, "an optimizer needs at least one weight")
}

/// A [`Rule`] with its type erased.
trait AnyRule: Send + Sync {
    fn ignores_zeros(&self) -> bool;

    /// `gradient` has the shape of `weight`, or holds just its `rows`.
    fn apply(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        rows: Option<&[u32]>,
        slot: &mut Slot,
        factor: f64,
    ) -> Result<()>;
}

impl<R: Rule> AnyRule for R {
    fn ignores_zeros(&self) -> bool {
        Rule::ignores_zeros(self)
    }

    fn apply(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        rows: Option<&[u32]>,
        slot: &mut Slot,
        factor: f64,
    ) -> Result<()> {
        if rows.is_none() && gradient.shape() != weight.shape() {
            let (gradient, weight) = (gradient.shape(), weight.shape());
            let message = format!("a gradient of shape {gradient:?} came for one of {weight:?}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        slot.updates = slot.updates.saturating_add(1);
        let rate = self.learning_rate() * factor;
        let outcome = with_float!(weight.dtype(), F => float::read(gradient, |gradients: &[F]| {
            float::write(weight, |weights| update(self, weights, gradients, rows, slot, rate))
        }));
        Ok(outcome.flatten().map_err(error)??)
    }
}

fn update<F: Float>(
    rule: &impl Rule,
    weights: &mut [F],
    gradients: &[F],
    rows: Option<&[u32]>,
    slot: &mut Slot,
    learning_rate: f64,
) -> Result<(), Failure> {
    let count = slot.updates;
    let mut part = |start: usize, gradients: &[F]| {
        let span = start..start + gradients.len();
        let own = slot.state.iter_mut().map(|all| Ok(&mut F::all_mut(all)?[span.clone()]));
        let mut state = own.collect::<candle_core::Result<SmallVec<[_; 4]>>>()?;
        let (weights, state) = (&mut weights[span], &mut state[..]);
        rule.update(Update { weights, gradients, state, learning_rate, count })
    };
    let Some(rows) = rows else { return part(0, gradients) };
    let width = gradients.len().checked_div(rows.len()).unwrap_or(0);
    let mut rows = rows.iter().zip(gradients.chunks_exact(width.max(1)));
    rows.try_for_each(|(&row, gradients)| part(row as usize * width, gradients))
}

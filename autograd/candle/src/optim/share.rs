//! The part of an optimizer that lives with its weights. It needs no worker.
//!
//! A step or a checkpoint takes its locks in this order: the worker's `Updates`, if there is a worker;
//! [`Share::progress`]; a weight's `Parameter`; candle's lock on that weight's storage. A layer too
//! takes the parameter's (in `Saved::with`) before the storage's. [`Share::accumulated`] is
//! held together with none of the last three.

use candle_core::Tensor;
use gradwire_core::{Error, RRef, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::apply::{AnyRule, Slot, Step};
use super::gradients::{Gradients, Terms, scaled};
use super::rule::{Rule, not_negative};
use super::schedule::Schedule;
use crate::engine::Gradient;
use crate::error::{error, invalid};
use crate::nn::{Access, Weight};

/// One owner's weights in one group, and the rule's state for them.
pub(crate) struct Share {
    pub(super) rule: Box<dyn AnyRule>,
    pub(crate) rule_name: &'static str,
    pub(crate) state_names: Vec<&'static str>,
    pub(crate) weights: Vec<Weight>,
    /// For each weight, the copies that are tied to it and follow it.
    pub(super) followers: Vec<Vec<RRef<Weight>>>,
    /// For each weight, the id of the tie that it had at first.
    ties: Vec<Option<String>>,
    pub(crate) progress: Mutex<Progress>,
    /// What the next step adds to its own gradients.
    pub(super) accumulated: Mutex<Gradients>,
}

pub(crate) struct Progress {
    pub(crate) steps: u64,
    /// One for each weight.
    pub(crate) slots: Vec<Slot>,
}

fn tie_of(weight: &Weight) -> Option<String> {
    weight.tie().map(|tie| tie.id)
}

impl Share {
    /// Each of the `members` is a distinct weight, with its followers. The schedule is at `steps`.
    pub(super) fn new<R: Rule>(
        members: Vec<(Weight, Vec<RRef<Weight>>)>,
        rule: R,
        steps: u64,
    ) -> Result<Self> {
        not_negative(&[("the learning rate", rule.learning_rate())])?;
        rule.check()?;
        let (weights, followers): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let (state_names, first_values): (Vec<_>, Vec<_>) = rule.state().into_iter().unzip();
        let mut names = FxHashSet::from_iter([""]);
        if let Some(name) = state_names.iter().find(|name| !names.insert(name)) {
            return Err(invalid(format!(
                "{name:?} cannot name the state of `{}`, or does twice",
                R::NAME
            )));
        }
        let slots = weights.iter().map(|it| Slot::new(it.tensor(), &first_values)).collect();
        Ok(Self {
            rule: Box::new(rule),
            rule_name: R::NAME,
            state_names,
            followers,
            ties: weights.iter().map(tie_of).collect(),
            progress: Mutex::new(Progress { steps, slots }),
            accumulated: Mutex::new(Gradients::none(weights.len())),
            weights,
        })
    }

    /// What `find` has for the weights that are not frozen.
    pub(super) fn gather(
        &self,
        find: impl Fn(&Tensor) -> Result<Option<Gradient>>,
    ) -> Result<Terms> {
        let mut terms = Terms::new();
        for (place, (weight, tie)) in self.weights.iter().zip(&self.ties).enumerate() {
            if tie_of(weight) != *tie {
                let name = weight.name();
                return Err(invalid(format!(
                    "`{name}` was tied after its optimizer had been built"
                )));
            }
            if !weight.is_frozen() {
                terms.extend(find(weight.tensor())?.map(|gradient| (place, gradient)));
            }
        }
        Ok(terms)
    }

    pub(crate) fn discard_accumulated(&self) {
        self.take_accumulated();
    }

    pub(super) fn take_accumulated(&self) -> Gradients {
        std::mem::replace(&mut self.accumulated.lock(), Gradients::none(self.weights.len()))
    }

    /// What a step would use: `terms` and what has been `accumulated`, for the weights that are not frozen.
    pub(super) fn total(&self, mut accumulated: Gradients, terms: Terms) -> Result<Gradients> {
        for (weight, gradient) in self.weights.iter().zip(&mut accumulated.0) {
            gradient.take_if(|_| weight.is_frozen());
        }
        accumulated.add(terms, 1.0).map(|()| accumulated)
    }

    pub(super) fn squared_norm(&self, terms: Terms) -> Result<f64> {
        let accumulated = self.accumulated.lock().clone();
        self.total(accumulated, terms)?.squared_norm()
    }

    /// About how many elements a step with `terms` touches.
    pub(super) fn work(&self, terms: &Terms) -> usize {
        let elements = |(place, gradient): (usize, &Gradient)| match gradient {
            Gradient::Rows(rows) if self.rule.ignores_zeros() => rows.values().elem_count(),
            _ => self.weights[place].tensor().elem_count(),
        };
        // It is locked only while another request is summing into it.
        let Some(accumulated) = self.accumulated.try_lock() else { return usize::MAX };
        let earlier =
            accumulated.0.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)));
        terms.iter().map(|(place, term)| (*place, term)).chain(earlier).map(elements).sum()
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
            self.weights.iter().zip(&mut progress.slots).zip(gradients.0)
        {
            let Some(gradient) = gradient else { continue };
            let gradient = scaled(gradient, scale)?;
            let (gradient, rows) = match &gradient {
                Gradient::Rows(rows) if self.rule.ignores_zeros() => {
                    (rows.values().clone(), Some(rows.indices()))
                }
                _ => (gradient.to_dense().map_err(error)?, None),
            };
            let step = Step { gradient: &gradient, rows, factor };
            access
                .change(weight, |tensor| self.rule.apply(tensor, step, slot))
                .map_err(|cause| cause.context(format_args!("updating `{}`", weight.name())))?;
        }
        Ok(())
    }

    fn warn_of_missing(&self, gradients: &Gradients) {
        let missing: Vec<&str> = (self.weights.iter().zip(&gradients.0))
            .filter(|(weight, _)| !weight.is_frozen())
            .filter(|(weight, gradient)| weight.misses_first_gradient(gradient.is_some()))
            .map(|(weight, _)| weight.name())
            .collect();
        if !missing.is_empty() {
            tracing::warn!(
                target: "gradwire_autograd::optim::share",
                "no gradient has reached {missing:?}, whose model ran forward. Unless they went \
                 unused, something cuts the graph, as candle_nn's fused LayerNorm, RmsNorm, \
                 softmax_last_dim and rope do: use those of `gradwire::nn`"
            );
        }
    }
}

pub(super) fn no_weights() -> Error {
    invalid("an optimizer needs at least one weight")
}

pub(super) fn in_two_groups(name: &str) -> Error {
    invalid(format!("the weight `{name}` is in another group of this optimizer already"))
}

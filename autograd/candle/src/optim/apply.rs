//! Applies a rule to one weight.
//!
//! A weight of half precision would lose every step that is below its last digit. So the rule works on a
//! *master* copy in `f32`, which is rounded into the weight after each update.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Tensor, WithDType};
use gradwire_core::{Failure, Result};
use half::{bf16, f16};
use smallvec::SmallVec;

use super::rule::{Rule, Update};
use crate::error::{error, invalid};
use crate::float::{self, Float, Stored, with_float};

/// What an optimizer keeps for one weight.
pub(crate) struct Slot {
    pub(crate) updates: u64,
    /// For each of the rule's names, as many elements as the weight has.
    pub(crate) state: Vec<CpuStorage>,
    /// Empty, unless the weight has half precision.
    pub(crate) master: Vec<f32>,
}

impl Slot {
    pub(super) fn new(weight: &Tensor, first_values: &[f64]) -> Self {
        let (dtype, length) = (weight.dtype(), weight.elem_count());
        let filled = |&value: &f64| with_float!(dtype, F => F::to_cpu_storage_owned(vec![F::from_f64(value); length]));
        let master = vec![0.0; if float::is_half(dtype) { length } else { 0 }];
        Self { updates: 0, state: first_values.iter().map(filled).collect(), master }
    }

    /// Brings all of the master up to date with `weight`.
    pub(crate) fn refresh_master(&mut self, weight: &Tensor) -> candle_core::Result<()> {
        match weight.dtype() {
            DType::BF16 => float::read(weight, |all: &[bf16]| refresh(&mut self.master, all)),
            DType::F16 => float::read(weight, |all: &[f16]| refresh(&mut self.master, all)),
            _ => Ok(()),
        }
    }
}

trait Half: Stored + Copy {
    fn round(value: f32) -> Self;
    fn widen(self) -> f32;
}

macro_rules! half {
    ($($half:ty),*) => {$(
        impl Half for $half {
            fn round(value: f32) -> Self {
                Self::from_f32(value)
            }

            fn widen(self) -> f32 {
                self.to_f32()
            }
        }
    )*};
}

half!(bf16, f16);

/// An element that is not its master's rounding has been set from outside, as by a load, and counts.
fn refresh<H: Half>(master: &mut [f32], weights: &[H]) {
    for (master, &weight) in master.iter_mut().zip(weights) {
        if H::round(*master).widen() != weight.widen() {
            *master = weight.widen();
        }
    }
}

/// A gradient in the weight's wide type. It has the weight's shape, or holds just its `rows`.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub(super) gradient: &'a Tensor,
    pub(super) rows: Option<&'a [u32]>,
    /// The schedule's, on the learning rate.
    pub(super) factor: f64,
}

impl Step<'_> {
    /// The stretches of the weight that the gradient covers, in its order.
    fn spans(self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.rows.unwrap_or(&[0]);
        let width = self.gradient.elem_count().checked_div(rows.len()).unwrap_or(0);
        rows.iter().map(move |&row| row as usize * width..(row as usize + 1) * width)
    }
}

/// A [`Rule`] with its type erased.
pub(super) trait AnyRule: Send + Sync {
    fn ignores_zeros(&self) -> bool;

    fn apply(&self, weight: &Tensor, step: Step<'_>, slot: &mut Slot) -> Result<()>;
}

impl<R: Rule> AnyRule for R {
    fn ignores_zeros(&self) -> bool {
        Rule::ignores_zeros(self)
    }

    fn apply(&self, weight: &Tensor, step: Step<'_>, slot: &mut Slot) -> Result<()> {
        if step.rows.is_none() && step.gradient.shape() != weight.shape() {
            let (gradient, weight) = (step.gradient.shape(), weight.shape());
            return Err(invalid(format!(
                "a gradient of shape {gradient:?} came for one of {weight:?}"
            )));
        }
        slot.updates = slot.updates.saturating_add(1);
        let Slot { updates, state, master } = slot;
        let mut on_master = |master: &mut [f32]| update(self, master, step, state, *updates);
        let outcome = match weight.dtype() {
            DType::BF16 => through_master::<bf16>(weight, master, step, &mut on_master),
            DType::F16 => through_master::<f16>(weight, master, step, &mut on_master),
            dtype => with_float!(dtype, F => {
                float::write(weight, |weights: &mut [F]| update(self, weights, step, state, *updates))
            }),
        };
        Ok(outcome.map_err(error)??)
    }
}

fn through_master<H: Half>(
    weight: &Tensor,
    master: &mut [f32],
    step: Step<'_>,
    update: &mut dyn FnMut(&mut [f32]) -> Result<(), Failure>,
) -> candle_core::Result<Result<(), Failure>> {
    float::write(weight, |weights: &mut [H]| {
        step.spans().for_each(|span| refresh(&mut master[span.clone()], &weights[span]));
        let outcome = update(master);
        for span in step.spans() {
            let pairs = weights[span.clone()].iter_mut().zip(&master[span]);
            pairs.for_each(|(weight, &master)| *weight = H::round(master));
        }
        outcome
    })
}

fn update<F: Float>(
    rule: &impl Rule,
    weights: &mut [F],
    step: Step<'_>,
    state: &mut [CpuStorage],
    count: u64,
) -> Result<(), Failure> {
    let learning_rate = rule.learning_rate() * step.factor;
    float::read(step.gradient, |all: &[F]| {
        step.spans().enumerate().try_for_each(|(index, span)| {
            let own = state.iter_mut().map(|all| Ok(&mut F::all_mut(all)?[span.clone()]));
            let mut state = own.collect::<candle_core::Result<SmallVec<[_; 4]>>>()?;
            let gradients = &all[index * span.len()..][..span.len()];
            let (weights, state) = (&mut weights[span], &mut state[..]);
            rule.update(Update { weights, gradients, state, learning_rate, count })
        })
    })?
}

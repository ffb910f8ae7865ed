//! How the learning rate changes from step to step.

use std::f64::consts::PI;

use gradwire_core::Result;
use serde::{Deserialize, Serialize};

use super::rule::{not_negative, within};

/// A factor on the learning rate, as a function of how many steps the optimizer has made.
///
/// The owners count the steps, so trainers that share an optimizer follow one schedule, and a
/// checkpoint resumes it. For any other shape, set a [`constant`](Self::constant) before each step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule(u64, Shape);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Constant(f64),
    Stairs(u64, f64),
    Linear(u64, f64),
    Cosine(u64, f64),
}

impl Schedule {
    /// Always `factor`.
    pub fn constant(factor: f64) -> Self {
        Self(0, Shape::Constant(factor))
    }

    /// Multiplies by `factor` after every `steps`, as PyTorch's `StepLR`. With 1 it is exponential.
    pub fn stairs(steps: u64, factor: f64) -> Self {
        Self(0, Shape::Stairs(steps, factor))
    }

    /// Goes from 1 to `last` in a straight line over `steps`, and stays there.
    pub fn linear(steps: u64, last: f64) -> Self {
        Self(0, Shape::Linear(steps, last))
    }

    /// Goes from 1 to `last` along half a cosine over `steps`, and stays there.
    pub fn cosine(steps: u64, last: f64) -> Self {
        Self(0, Shape::Cosine(steps, last))
    }

    /// Puts `steps` before it, which rise evenly to its first value.
    #[must_use]
    pub fn after_warmup(self, steps: u64) -> Self {
        Self(steps, self.1)
    }

    /// The factor for the step that follows `steps` earlier ones.
    pub fn factor(&self, steps: u64) -> f64 {
        let Self(warmup, shape) = *self;
        let warmth = if steps < warmup { (steps + 1) as f64 / warmup as f64 } else { 1.0 };
        let steps = steps.saturating_sub(warmup);
        let progress = |length: u64| (steps as f64 / length as f64).min(1.0);
        let factor = match shape {
            Shape::Constant(factor) => factor,
            Shape::Stairs(length, factor) => factor.powf((steps / length.max(1)) as f64),
            Shape::Linear(length, last) => 1.0 + (last - 1.0) * progress(length),
            Shape::Cosine(length, last) => {
                last + (1.0 - last) * (1.0 + (PI * progress(length)).cos()) / 2.0
            }
        };
        warmth * factor
    }

    pub(super) fn check(&self) -> Result<()> {
        let (length, factor) = match self.1 {
            Shape::Constant(factor) => (1, factor),
            Shape::Stairs(length, factor)
            | Shape::Linear(length, factor)
            | Shape::Cosine(length, factor) => (length, factor),
        };
        within(&[("the schedule's length", length as f64)], "at least 1", |steps| steps >= 1.0)?;
        not_negative(&[("the schedule's factor", factor)])
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self::constant(1.0)
    }
}

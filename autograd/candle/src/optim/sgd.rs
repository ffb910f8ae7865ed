//! Stochastic gradient descent.

use gradwire_core::{Error, ErrorKind, Failure};
use serde::{Deserialize, Serialize};

use super::rule::{Rule, Update, not_negative, settings};
use crate::float::Float;

/// Stochastic gradient descent, as `torch.optim.SGD`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Plain descent at `learning_rate`.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    settings! {
        /// How much of the velocity each step keeps. The default is 0.
        momentum: f64,
        /// How much of each gradient after the first is kept out of the velocity. The default is 0.
        dampening: f64,
        /// Whether to look ahead along the velocity. It needs momentum, and no dampening.
        nesterov: bool,
        /// How much of each weight is added to its gradient. The default is 0.
        weight_decay: f64,
    }
}

impl Rule for Sgd {
    const NAME: &'static str = "gradwire.optim.sgd";

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn check(&self) -> Result<(), Failure> {
        if self.nesterov && (self.momentum == 0.0 || self.dampening != 0.0) {
            let message = "Nesterov's method needs momentum, and no dampening";
            return Err(Error::new(ErrorKind::Invalid, message).into());
        }
        Ok(not_negative(&[
            ("momentum", self.momentum),
            ("dampening", self.dampening),
            ("weight decay", self.weight_decay),
        ])?)
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        if self.momentum == 0.0 { vec![] } else { vec![("momentum_buffer", 0.0)] }
    }

    fn ignores_zeros(&self) -> bool {
        self.momentum == 0.0 && self.weight_decay == 0.0
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let admitted = if update.count == 1 { 1.0 } else { 1.0 - self.dampening };
        let [rate, decay, momentum, admitted] =
            [update.learning_rate, self.weight_decay, self.momentum, admitted].map(F::from_f64);
        if self.momentum == 0.0 {
            return update
                .for_each(|weight, gradient, []| *weight -= rate * (gradient + decay * *weight));
        }
        let nesterov = self.nesterov;
        update.for_each(|weight, gradient, [velocity]| {
            let gradient = gradient + decay * *weight;
            *velocity = (momentum * *velocity + admitted * gradient).flush();
            *weight -= rate * if nesterov { gradient + momentum * *velocity } else { *velocity };
        })
    }
}

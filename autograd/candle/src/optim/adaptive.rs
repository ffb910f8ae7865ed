//! The other rules that give each element a rate of its own.

use gradwire_core::Failure;
use serde::{Deserialize, Serialize};

use super::rule::{Rule, Update, fractions, not_negative, settings, within};
use crate::float::Float;

/// Divides by the root of the sum of all squared gradients, as `torch.optim.Adagrad`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Adagrad {
    learning_rate: f64,
    rate_decay: f64,
    initial_sum: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl Adagrad {
    /// PyTorch's default settings, at `learning_rate`.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, rate_decay: 0.0, initial_sum: 0.0, epsilon: 1e-10, weight_decay: 0.0 }
    }

    settings! {
        /// The rate is divided by one plus this for each earlier update. The default is 0.
        rate_decay: f64,
        /// Where the sum of squares starts. The default is 0.
        initial_sum: f64,
        /// What keeps the divisor from zero. The default is `1e-10`.
        epsilon: f64,
        /// How much of each weight is added to its gradient. The default is 0.
        weight_decay: f64,
    }
}

impl Rule for Adagrad {
    const NAME: &'static str = "gradwire.optim.adagrad";

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn check(&self) -> Result<(), Failure> {
        Ok(not_negative(&[
            ("the rate's decay", self.rate_decay),
            ("the initial sum", self.initial_sum),
            ("epsilon", self.epsilon),
            ("weight decay", self.weight_decay),
        ])?)
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        vec![("sum", self.initial_sum)]
    }

    fn ignores_zeros(&self) -> bool {
        self.weight_decay == 0.0
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let rate = update.learning_rate / (1.0 + (update.count as f64 - 1.0) * self.rate_decay);
        let [rate, epsilon, decay] = [rate, self.epsilon, self.weight_decay].map(F::from_f64);
        update.for_each(|weight, gradient, [sum]| {
            let gradient = gradient + decay * *weight;
            *sum += gradient * gradient;
            *weight -= rate * (gradient / (sum.sqrt() + epsilon));
        })
    }
}

/// Scales by the ratio of recent steps to recent gradients, as `torch.optim.Adadelta`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Adadelta {
    learning_rate: f64,
    rho: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl Adadelta {
    /// PyTorch's default settings, at `learning_rate`, which is usually 1.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, rho: 0.9, epsilon: 1e-6, weight_decay: 0.0 }
    }

    settings! {
        /// How much of its two averages each step keeps. The default is 0.9.
        rho: f64,
        /// What is added under both roots. The default is `1e-6`.
        epsilon: f64,
        /// How much of each weight is added to its gradient. The default is 0.
        weight_decay: f64,
    }
}

impl Rule for Adadelta {
    const NAME: &'static str = "gradwire.optim.adadelta";

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn check(&self) -> Result<(), Failure> {
        fractions(&[("rho", self.rho)])?;
        Ok(not_negative(&[("epsilon", self.epsilon), ("weight decay", self.weight_decay)])?)
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        vec![("square_avg", 0.0), ("acc_delta", 0.0)]
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let [rate, rho, new, epsilon, decay] =
            [update.learning_rate, self.rho, 1.0 - self.rho, self.epsilon, self.weight_decay]
                .map(F::from_f64);
        update.for_each(|weight, gradient, [square, moved]| {
            let gradient = gradient + decay * *weight;
            *square = (rho * *square + new * gradient * gradient).flush();
            let delta = ((*moved + epsilon) / (*square + epsilon)).sqrt() * gradient;
            *moved = (rho * *moved + new * delta * delta).flush();
            *weight -= rate * delta;
        })
    }
}

/// Divides by the root of a moving average of squared gradients, as `torch.optim.RMSprop`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RmsProp {
    learning_rate: f64,
    alpha: f64,
    epsilon: f64,
    momentum: f64,
    centered: bool,
    weight_decay: f64,
}

impl RmsProp {
    /// PyTorch's default settings, at `learning_rate`.
    pub fn new(learning_rate: f64) -> Self {
        let (alpha, epsilon) = (0.99, 1e-8);
        Self { learning_rate, alpha, epsilon, momentum: 0.0, centered: false, weight_decay: 0.0 }
    }

    settings! {
        /// How much of its averages each step keeps. The default is 0.99.
        alpha: f64,
        /// What keeps the divisor from zero. The default is `1e-8`.
        epsilon: f64,
        /// How much of the velocity each step keeps. The default is 0.
        momentum: f64,
        /// Whether to divide by the gradient's deviation from its mean. The default is not to.
        centered: bool,
        /// How much of each weight is added to its gradient. The default is 0.
        weight_decay: f64,
    }
}

impl Rule for RmsProp {
    const NAME: &'static str = "gradwire.optim.rmsprop";

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn check(&self) -> Result<(), Failure> {
        fractions(&[("alpha", self.alpha)])?;
        Ok(not_negative(&[
            ("epsilon", self.epsilon),
            ("momentum", self.momentum),
            ("weight decay", self.weight_decay),
        ])?)
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        let mean = self.centered.then_some(("grad_avg", 0.0));
        let velocity = (self.momentum > 0.0).then_some(("momentum_buffer", 0.0));
        [Some(("square_avg", 0.0)), mean, velocity].into_iter().flatten().collect()
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let Self { alpha, epsilon, momentum, weight_decay, .. } = *self;
        let [rate, alpha, new, epsilon, momentum, decay] =
            [update.learning_rate, alpha, 1.0 - alpha, epsilon, momentum, weight_decay]
                .map(F::from_f64);
        let change = |weight: &mut F,
                      gradient: F,
                      square: &mut F,
                      mean: Option<&mut F>,
                      velocity: Option<&mut F>| {
            let gradient = gradient + decay * *weight;
            *square = (alpha * *square + new * gradient * gradient).flush();
            let mut variance = *square;
            if let Some(mean) = mean {
                *mean = (*mean + new * (gradient - *mean)).flush();
                variance -= *mean * *mean;
            }
            let mut step = gradient / (variance.sqrt() + epsilon);
            if let Some(velocity) = velocity {
                *velocity = (momentum * *velocity + step).flush();
                step = *velocity;
            }
            *weight -= rate * step;
        };
        match (self.centered, self.momentum > 0.0) {
            (false, false) => update.for_each(|w, g, [square]| change(w, g, square, None, None)),
            (true, false) => {
                update.for_each(|w, g, [square, m]| change(w, g, square, Some(m), None))
            }
            (false, true) => {
                update.for_each(|w, g, [square, v]| change(w, g, square, None, Some(v)))
            }
            (true, true) => {
                update.for_each(|w, g, [square, m, v]| change(w, g, square, Some(m), Some(v)))
            }
        }
    }
}

/// Follows only the gradient's sign, with steps that grow while it holds, as `torch.optim.Rprop`.
///
/// The learning rate is the size of the first step, so a schedule has no effect on it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rprop {
    learning_rate: f64,
    etas: (f64, f64),
    step_sizes: (f64, f64),
}

impl Rprop {
    /// PyTorch's default settings, at `learning_rate`.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, etas: (0.5, 1.2), step_sizes: (1e-6, 50.0) }
    }

    /// The factors of a step when the sign changes and when it holds. The defaults are 0.5 and 1.2.
    #[must_use]
    pub fn etas(self, shrink: f64, grow: f64) -> Self {
        Self { etas: (shrink, grow), ..self }
    }

    /// The bounds of a step. The defaults are `1e-6` and 50.
    #[must_use]
    pub fn step_sizes(self, least: f64, most: f64) -> Self {
        Self { step_sizes: (least, most), ..self }
    }
}

impl Rule for Rprop {
    const NAME: &'static str = "gradwire.optim.rprop";

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn check(&self) -> Result<(), Failure> {
        let Self { etas: (shrink, grow), step_sizes: (least, most), .. } = *self;
        within(&[("the first eta", shrink)], "between 0 and 1", |eta| 0.0 < eta && eta < 1.0)?;
        within(&[("the second eta", grow)], "more than 1", |eta| eta > 1.0)?;
        within(&[("the largest step", most)], "at least the smallest", |most| most >= least)?;
        Ok(not_negative(&[("the smallest step", least)])?)
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        vec![("prev", 0.0), ("step_size", self.learning_rate)]
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let Self { etas: (shrink, grow), step_sizes: (least, most), .. } = *self;
        let [shrink, grow, least, most, zero] = [shrink, grow, least, most, 0.0].map(F::from_f64);
        update.for_each(|weight, gradient, [previous, size]| {
            let agreement = gradient * *previous;
            *previous = gradient;
            if agreement > zero {
                *size *= grow;
            } else if agreement < zero {
                (*size, *previous) = (*size * shrink, zero);
            }
            if *size < least {
                *size = least;
            } else if *size > most {
                *size = most;
            }
            if *previous > zero {
                *weight -= *size;
            } else if *previous < zero {
                *weight += *size;
            }
        })
    }
}

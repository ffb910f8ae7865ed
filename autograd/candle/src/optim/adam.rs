//! Adam and its variants.

use gradwire_core::Failure;
use serde::{Deserialize, Serialize};

use super::rule::{Rule, Update, fractions, not_negative};
use crate::float::Float;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Settings {
    learning_rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    weight_decay: f64,
}

macro_rules! variant {
    (
        $(#[$doc:meta])* $rule:ident, $name:literal, $second_moment:literal,
        weight_decay: $weight_decay:literal, $update:ident
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        pub struct $rule(Settings);

        impl $rule {
            /// PyTorch's default settings, at `learning_rate`.
            pub fn new(learning_rate: f64) -> Self {
                let (betas, epsilon) = ((0.9, 0.999), 1e-8);
                Self(Settings { learning_rate, betas, epsilon, weight_decay: $weight_decay })
            }

            /// How much of each of its two moments a step keeps. The defaults are 0.9 and 0.999.
            #[must_use]
            pub fn betas(self, first: f64, second: f64) -> Self {
                Self(Settings { betas: (first, second), ..self.0 })
            }

            /// What keeps the divisor from zero. The default is `1e-8`.
            #[must_use]
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self(Settings { epsilon, ..self.0 })
            }

            #[doc = concat!("How fast weights shrink. The default is ", $weight_decay, ".")]
            #[must_use]
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Settings { weight_decay, ..self.0 })
            }
        }

        impl Rule for $rule {
            const NAME: &'static str = $name;

            fn learning_rate(&self) -> f64 {
                self.0.learning_rate
            }

            fn check(&self) -> Result<(), Failure> {
                let Settings { betas, epsilon, weight_decay, .. } = self.0;
                fractions(&[("the first beta", betas.0), ("the second beta", betas.1)])?;
                Ok(not_negative(&[("epsilon", epsilon), ("weight decay", weight_decay)])?)
            }

            fn state(&self) -> Vec<(&'static str, f64)> {
                vec![("exp_avg", 0.0), ($second_moment, 0.0)]
            }

            fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
                self.0.$update(update)
            }
        }
    };
}

variant! {
    /// Adam, as `torch.optim.Adam`. Weight decay is added to the gradient.
    Adam, "gradwire.optim.adam", "exp_avg_sq", weight_decay: 0.0, coupled
}

variant! {
    /// Adam with weight decay apart from the gradient, as `torch.optim.AdamW`.
    AdamW, "gradwire.optim.adamw", "exp_avg_sq", weight_decay: 0.01, decoupled
}

variant! {
    /// Adam with the infinity norm, as `torch.optim.Adamax`.
    Adamax, "gradwire.optim.adamax", "exp_inf", weight_decay: 0.0, infinity_norm
}

/// Adam for the rows that a sparse gradient has, as `torch.optim.SparseAdam`.
///
/// The other rows and their moments stay as they are, so a step costs nothing for them. A dense gradient
/// has every row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SparseAdam(Adam);

impl SparseAdam {
    /// PyTorch's default settings, at `learning_rate`.
    pub fn new(learning_rate: f64) -> Self {
        Self(Adam::new(learning_rate))
    }

    /// How much of each of its two moments a step keeps. The defaults are 0.9 and 0.999.
    #[must_use]
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self(self.0.betas(first, second))
    }

    /// What keeps the divisor from zero. The default is `1e-8`.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(self.0.epsilon(epsilon))
    }
}

impl Rule for SparseAdam {
    const NAME: &'static str = "gradwire.optim.sparse_adam";

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn check(&self) -> Result<(), Failure> {
        self.0.check()
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        self.0.state()
    }

    fn ignores_zeros(&self) -> bool {
        true
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        // Unlike Adam, it adds epsilon before it corrects the second moment.
        let Self(Adam(settings)) = *self;
        let epsilon = settings.epsilon / correction(settings.betas.1, update.count).sqrt();
        Settings { epsilon, ..settings }.coupled(update)
    }
}

impl Settings {
    fn coupled<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        self.adam(update, self.weight_decay, 1.0)
    }

    fn decoupled<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let kept = 1.0 - update.learning_rate * self.weight_decay;
        self.adam(update, 0.0, kept)
    }

    /// Adds `decay` of each weight to its gradient, and multiplies the weight by `kept`.
    fn adam<F: Float>(
        &self,
        update: Update<'_, '_, F>,
        decay: f64,
        kept: f64,
    ) -> Result<(), Failure> {
        let (beta1, beta2) = self.betas;
        // With both corrections in the constants, an element costs one root and one division.
        let root = correction(beta2, update.count).sqrt();
        let rate = update.learning_rate * root / correction(beta1, update.count);
        let [rate, epsilon, decay, kept, new1, beta2, new2] =
            [rate, self.epsilon * root, decay, kept, 1.0 - beta1, beta2, 1.0 - beta2]
                .map(F::from_f64);
        update.for_each(|weight, gradient, [mean, square]| {
            let gradient = gradient + decay * *weight;
            *mean = (*mean + new1 * (gradient - *mean)).flush();
            *square = (beta2 * *square + new2 * gradient * gradient).flush();
            *weight = kept * *weight - rate * (*mean / (square.sqrt() + epsilon));
        })
    }

    fn infinity_norm<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        let (beta1, beta2) = self.betas;
        let rate = update.learning_rate / correction(beta1, update.count);
        let [rate, epsilon, decay, new1, beta2] =
            [rate, self.epsilon, self.weight_decay, 1.0 - beta1, beta2].map(F::from_f64);
        update.for_each(|weight, gradient, [mean, norm]| {
            let gradient = gradient + decay * *weight;
            let (old, new) = (beta2 * *norm, gradient.abs() + epsilon);
            *mean = (*mean + new1 * (gradient - *mean)).flush();
            *norm = if old > new { old } else { new };
            *weight -= rate * (*mean / *norm);
        })
    }
}

/// The share of a moving average that comes from its `count` terms, and not from its start at zero.
fn correction(beta: f64, count: u64) -> f64 {
    1.0 - beta.powf(count as f64)
}

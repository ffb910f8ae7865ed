//! The arithmetic of an optimizer.

use gradwire_core::{Error, ErrorKind, Failure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::float::Float;
use crate::kernels::vectorized;

/// How a weight changes, given its gradient. The value holds the settings, which travel to each owner.
///
/// A rule of your own must be [served](super::serve) by every worker that owns weights. It then has
/// schedules, clipping and checkpoints as the built-in rules do.
pub trait Rule: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Its name in checkpoints, and that of the function which builds it on an owner.
    const NAME: &'static str;

    /// The learning rate, before any [`Schedule`](super::Schedule) scales it.
    fn learning_rate(&self) -> f64;

    /// Fails if the settings make no sense. Each owner asks when the optimizer is built.
    fn check(&self) -> Result<(), Failure> {
        Ok(())
    }

    /// The name and first value of each number that it keeps for every element of a weight.
    fn state(&self) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Whether the rows that a gradient lacks are to stay as they are, with their state.
    ///
    /// If so, a row-sparse gradient gives one update for each of its rows. If not, it is made dense.
    fn ignores_zeros(&self) -> bool {
        false
    }

    /// Changes one weight, or one row of it, in place.
    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure>;
}

/// What a [`Rule`] works on. All of the slices have the same length.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a, 'state, F> {
    /// The elements to change. For a weight of half precision they are its master copy, in `f32`.
    pub weights: &'a mut [F],
    /// Their gradients, after any clipping.
    pub gradients: &'a [F],
    /// A slice for each entry of [`Rule::state`], in that order.
    pub state: &'a mut [&'state mut [F]],
    /// The learning rate of this step.
    pub learning_rate: f64,
    /// How many updates this weight has had, this one included.
    pub count: u64,
}

impl<F: Float> Update<'_, '_, F> {
    /// Calls `change` with each element, its gradient and its `N` numbers of state.
    ///
    /// It is one pass over memory, which the compiler can vectorise. It fails if the rule's
    /// [`state`](Rule::state) does not have `N` entries.
    #[inline]
    pub fn for_each<const N: usize>(
        self,
        change: impl Fn(&mut F, F, &mut [F; N]),
    ) -> Result<(), Failure> {
        let Self { weights, gradients, state, .. } = self;
        let entries = state.len();
        let Ok(state) = <&mut [_; N]>::try_from(state) else {
            return Err(
                format!("the rule declares {entries} numbers of state, and uses {N}").into()
            );
        };
        vectorized(
            #[inline(always)]
            move || {
                // With the lengths known to be equal, the loop has no checks of bounds.
                let length = weights.len();
                let state = state.each_mut().map(|numbers| &mut numbers[..length]);
                let gradients = &gradients[..length];
                for index in 0..length {
                    let mut own = [F::zero(); N];
                    for entry in 0..N {
                        own[entry] = state[entry][index];
                    }
                    let mut weight = weights[index];
                    change(&mut weight, gradients[index], &mut own);
                    weights[index] = weight;
                    for entry in 0..N {
                        state[entry][index] = own[entry];
                    }
                }
            },
        );
        Ok(())
    }
}

/// Fails unless each of `settings` is finite and not negative.
pub(super) fn not_negative(settings: &[(&str, f64)]) -> Result<(), Error> {
    within(settings, "finite and at least 0", |value| (0.0..f64::INFINITY).contains(&value))
}

/// Fails unless each of `settings` is at least 0 and less than 1.
pub(super) fn fractions(settings: &[(&str, f64)]) -> Result<(), Error> {
    within(settings, "at least 0 and less than 1", |value| (0.0..1.0).contains(&value))
}

pub(super) fn within(
    settings: &[(&str, f64)],
    range: &str,
    is_fine: impl Fn(f64) -> bool,
) -> Result<(), Error> {
    match settings.iter().find(|(_, value)| !is_fine(*value)) {
        Some((name, value)) => {
            Err(Error::new(ErrorKind::Invalid, format!("{name} is {value}, but must be {range}")))
        }
        None => Ok(()),
    }
}

/// Methods that each replace one setting.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $name: $kind) -> Self {
            self.$name = $name;
            self
        }
    )*};
}
pub(super) use settings;

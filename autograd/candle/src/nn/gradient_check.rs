//! Compares a backward pass with central differences.

use candle_core::{DType, Result, Tensor, bail};
use gradwire_autograd_core::with_grad_enabled;

use super::random::Random;
use crate::float;

/// With this step, a central difference in `f64` is right to about nine digits.
const STEP: f64 = 1e-6;
const ABSOLUTE_TOLERANCE: f64 = 1e-6;
const RELATIVE_TOLERANCE: f64 = 1e-5;

/// Fails, naming the element, unless backward gives the true gradient of `function` for all `variables`.
///
/// They are `Var`s or [weights](super::Weight::tensor) of `f64`, which `function` uses. Each element
/// is moved a little and put back, so keep them small, and away from points where the function has a
/// corner. The output may have any shape: its elements are summed with random factors.
///
/// ```
/// use gradwire::candle_core::{Device, Var};
/// use gradwire::nn::{check_gradients, ops};
///
/// let x = Var::new(&[0.5f64, -1.0, 2.0], &Device::Cpu)?;
/// check_gradients(&[&x], || ops::softmax_last_dim(&x))?;
/// assert!(check_gradients(&[&x], || gradwire::candle_nn::ops::softmax_last_dim(&x)).is_err());
/// # Ok::<(), gradwire::Failure>(())
/// ```
pub fn check_gradients(variables: &[&Tensor], function: impl Fn() -> Result<Tensor>) -> Result<()> {
    let is_fit = |x: &&Tensor| x.is_variable() && x.dtype() == DType::F64;
    if variables.is_empty() || !variables.iter().all(is_fit) {
        bail!("a check of gradients needs variables, all of F64")
    }
    let loss = || {
        let (output, mut random) = (with_grad_enabled(true, &function)?, Random::new(0, "factors"));
        let factors = (0..output.elem_count()).map(|_| random.normal());
        (Tensor::from_iter(factors, output.device())? * output.flatten_all()?)?.sum_all()
    };
    let gradients = loss()?.backward()?;
    for (number, &variable) in variables.iter().enumerate() {
        let gradient =
            gradients.get(variable).cloned().map_or_else(|| variable.zeros_like(), Ok)?;
        if gradient.shape() != variable.shape() {
            bail!("variable {number} has a gradient of shape {:?}", gradient.shape())
        }
        for (index, given) in gradient.flatten_all()?.to_vec1::<f64>()?.into_iter().enumerate() {
            let set = |value| {
                float::write(variable, |all: &mut [f64]| std::mem::replace(&mut all[index], value))
            };
            let value = set(0.0)?;
            let at = |step: f64| set(value + step).and_then(|_| loss()?.to_scalar::<f64>());
            let (above, below) = (at(STEP), at(-STEP));
            set(value)?;
            let measured = (above? - below?) / (2.0 * STEP);
            let error = (given - measured).abs();
            if !error.is_finite()
                || error > ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * measured.abs()
            {
                bail!(
                    "backward gives {given} for element {index} of variable {number}, \
                     and central differences give {measured}"
                )
            }
        }
    }
    Ok(())
}

//! Normalisations that have a gradient.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::Init;

use crate::nn::ops;
use crate::nn::weight::Weight;
use crate::nn::weights::Weights;

/// Normalises the last dimension, then scales and shifts it.
///
/// Use it in place of `candle_nn::LayerNorm`, through which no gradient passes.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Weight,
    bias: Weight,
    epsilon: f64,
}

impl LayerNorm {
    /// Takes `weight` and `bias` from `weights`. It adds `epsilon`, often `1e-5`, to the variance.
    pub fn new(weights: &Weights, width: usize, epsilon: f64) -> Result<Self> {
        let weight = weights.get(width, "weight", Init::Const(1.0))?;
        Ok(Self { weight, bias: weights.get(width, "bias", Init::Const(0.0))?, epsilon })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        check_fits(x, &self.weight)?;
        ops::layer_norm(x, &self.weight.snapshot()?, &self.bias.snapshot()?, self.epsilon)
    }
}

/// Divides the last dimension by the root of its mean square, then scales it.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Weight,
    epsilon: f64,
}

impl RmsNorm {
    /// Takes `weight` from `weights`. It adds `epsilon`, often `1e-6`, to the mean square.
    pub fn new(weights: &Weights, width: usize, epsilon: f64) -> Result<Self> {
        Ok(Self { weight: weights.get(width, "weight", Init::Const(1.0))?, epsilon })
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        check_fits(x, &self.weight)?;
        ops::rms_norm(x, &self.weight.snapshot()?, self.epsilon)
    }
}

fn check_fits(x: &Tensor, weight: &Weight) -> Result<()> {
    if x.dims().last() != weight.tensor().dims().last() {
        bail!("an input of shape {:?} does not fit {weight:?}", x.shape())
    }
    Ok(())
}

//! Layer normalisation that has a gradient.

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::Init;

use super::weight::Weight;
use super::weights::Weights;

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
        if x.dims().last() != self.weight.tensor().dims().last() {
            bail!("an input of shape {:?} does not fit {:?}", x.shape(), self.weight)
        }
        let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?;
        let normal = centred.broadcast_div(&deviation)?;
        normal.broadcast_mul(&self.weight.snapshot()?)?.broadcast_add(&self.bias.snapshot()?)
    }
}

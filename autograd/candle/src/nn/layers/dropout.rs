//! Dropout whose masks are computed from keys, and so do not depend on where or when it runs.

use candle_core::{Device, Result, Tensor, bail};

use crate::float::{read, widen, with_float};
use crate::kernels::{Real, from_rows};
use crate::nn::ops::record::{Backward, gradient_of, integers, record};
use crate::nn::random::Random;
use crate::nn::weights::Weights;

/// Sets elements to zero at random, and scales the others up so that the mean stays.
///
/// Each row of a batch has a *key*, which travels with it. Its mask depends only on that key and on the
/// layer's name, so neither the cut into micro-batches nor the split into stages changes the result.
///
/// ```
/// use gradwire::candle_core::{DType, Device, Tensor};
/// use gradwire::nn::{Dropout, Weights};
///
/// let dropout = Dropout::new(&Weights::seeded(0).pp("dropout"), 0.5)?;
/// let (x, keys) = (Tensor::ones((4, 9), DType::F32, &Device::Cpu)?, Dropout::keys(7, 0, 4)?);
/// let whole = dropout.forward(&x, &keys, true)?.to_vec2::<f32>()?;
/// let last = dropout.forward(&x.narrow(0, 3, 1)?, &keys.narrow(0, 3, 1)?, true)?;
/// assert_eq!(last.to_vec2::<f32>()?, whole[3..]);
/// # Ok::<(), gradwire::Failure>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    rate: f64,
    layer: u64,
}

/// Decides on the elements of one row.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    key: u64,
    rate: f64,
}

impl Dropout {
    /// Drops the share `rate`. It has no weights, and takes only its name from `weights`.
    pub fn new(weights: &Weights, rate: f64) -> Result<Self> {
        if !(0.0..1.0).contains(&rate) {
            bail!("the rate of dropout is {rate}, but must be at least 0 and less than 1")
        }
        Ok(Self { rate, layer: Random::new(0, weights.prefix()).next() })
    }

    /// A key for each of the `rows` of the batch of that `step`.
    pub fn keys(seed: u64, step: u64, rows: usize) -> Result<Tensor> {
        let mut random = Random::new(seed, "dropout").with(step);
        Tensor::from_iter((0..rows).map(|_| random.next().cast_signed()), &Device::Cpu)
    }

    /// Drops elements of `x`, which has a row for each of `keys`. Unless `training`, it gives `x`.
    pub fn forward(&self, x: &Tensor, keys: &Tensor, training: bool) -> Result<Tensor> {
        let Some(masks) = self.masks(x, keys, training)? else { return Ok(x.clone()) };
        with_float!(x.dtype(), F => masked::<F>(&widen(x)?, masks))?.to_dtype(x.dtype())
    }

    /// One for each row of `x`, unless nothing is dropped.
    pub(super) fn masks(
        &self,
        x: &Tensor,
        keys: &Tensor,
        training: bool,
    ) -> Result<Option<Vec<Mask>>> {
        if !training || self.rate == 0.0 {
            return Ok(None);
        }
        if x.rank() == 0 || keys.dims() != &x.dims()[..1] {
            let (keys, x) = (keys.shape(), x.shape());
            bail!("dropout needs a key for each row, and has keys of shape {keys:?} for {x:?}")
        }
        let layer = Mask { key: self.layer, rate: self.rate };
        let keys = integers("the keys of dropout", keys)?;
        Ok(Some(keys.into_iter().map(|key| layer.part(key.cast_unsigned())).collect()))
    }
}

impl Mask {
    /// An independent mask for each `index`.
    pub(super) fn part(self, index: u64) -> Self {
        Self { key: Random::new(self.key, "").with(index).next(), ..self }
    }

    /// Multiplies each element by zero, or by what makes up for the others.
    #[inline(always)]
    pub(super) fn apply<F: Real>(self, row: &mut [F]) {
        let (low, high) = (self.key as u32, (self.key >> 32) as u32);
        let (least, factor) = ((self.rate * 2f64.powi(32)) as u32, F::of(1.0 / (1.0 - self.rate)));
        for (index, x) in row.iter_mut().enumerate() {
            let draw = scramble(scramble(index as u32 ^ low).wrapping_add(high));
            *x *= if draw < least { F::zero() } else { factor };
        }
    }
}

/// MurmurHash3's last step. A hash of the index vectorises, where a generator's sequence does not.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

fn masked<F: Real>(x: &Tensor, masks: Vec<Mask>) -> Result<Tensor> {
    let apply = move |x: &Tensor| {
        read(x, |x: &[F]| {
            from_rows(
                x.len(),
                x.len() / masks.len().max(1),
                #[inline(always)]
                |row, y| {
                    y.copy_from_slice(&x[row * y.len()..][..y.len()]);
                    masks[row].apply(y);
                },
            )
        })
    };
    record(&[x], (apply(x)?, x.shape()), move |Backward { inputs: [x, ..], gradient, .. }| {
        Ok([gradient_of(x, apply(gradient)?)?, None, None])
    })
}

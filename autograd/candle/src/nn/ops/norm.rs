//! Layer and RMS normalisation, which differ in whether they take the mean away.

use candle_core::{Result, Tensor, bail};

use super::record::{Backward, Gradients, gradient_of, record};
use crate::float::{read3, widen, with_float};
use crate::kernels::{Real, dot, from_rows, sum_of, vectorized};

/// Gives the last dimension a mean of 0 and a variance of 1, then multiplies by `weight` and adds `bias`.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Result<Tensor> {
    Norm { is_centred: true, epsilon }.apply(x, weight, bias)
}

/// Divides the last dimension by the root of its mean square, then multiplies by `weight`.
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    Norm { is_centred: false, epsilon }.apply(x, weight, &weight.zeros_like()?)
}

#[derive(Clone, Copy)]
struct Norm {
    is_centred: bool,
    epsilon: f64,
}

impl Norm {
    fn apply(self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let last = &x.dims()[x.rank().saturating_sub(1)..];
        if x.rank() == 0 || weight.dims() != last || bias.dims() != last {
            let (x, weight, bias) = (x.shape(), weight.shape(), bias.shape());
            bail!(
                "a weight of shape {weight:?} and a bias of {bias:?} do not fit an input of {x:?}"
            )
        }
        let wide = widen(x)?;
        let (weight, bias) = (weight.to_dtype(wide.dtype())?, bias.to_dtype(wide.dtype())?);
        with_float!(x.dtype(), F => self.forward::<F>(&wide, &weight, &bias))?.to_dtype(x.dtype())
    }

    /// What is taken from each element of a row, and what that is then multiplied by.
    #[inline(always)]
    fn statistics<F: Real>(self, row: &[F]) -> (F, F) {
        let width = F::of(row.len() as f64);
        let mean = if self.is_centred { sum_of(row, |x| x) / width } else { F::zero() };
        let variance = sum_of(row, |x| (x - mean) * (x - mean)) / width;
        (mean, F::one() / (variance + F::of(self.epsilon)).sqrt())
    }

    fn forward<F: Real>(self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let y = read3((x, weight, bias), |x: &[F], weight, bias| {
            from_rows(
                x.len(),
                weight.len(),
                #[inline(always)]
                |row, y| {
                    let x = &x[row * y.len()..][..y.len()];
                    let (mean, factor) = self.statistics(x);
                    for (((y, &x), &weight), &bias) in y.iter_mut().zip(x).zip(weight).zip(bias) {
                        *y = (x - mean) * factor * weight + bias;
                    }
                },
            )
        })?;
        record(&[x, weight, bias], (y, x.shape()), move |backward| self.backward::<F>(backward))
    }

    fn backward<F: Real>(self, backward: Backward<'_>) -> Result<Gradients> {
        let Backward { inputs: [x, weight, bias], gradient, .. } = backward;
        let (mut for_x, width) = (vec![F::zero(); x.elem_count()], weight.elem_count());
        let [mut for_weight, mut for_bias, mut normal] = [(); 3].map(|()| vec![F::zero(); width]);
        read3((x, weight, gradient), |x: &[F], weight, gradient| {
            vectorized(
                #[inline(always)]
                || {
                    let (weight, normal) = (&weight[..width], &mut normal[..width]);
                    let (for_weight, for_bias) = (&mut for_weight[..width], &mut for_bias[..width]);
                    for (row, for_x) in for_x.chunks_exact_mut(width.max(1)).enumerate() {
                        let (x, for_x) = (&x[row * width..][..width], &mut for_x[..width]);
                        let gradient = &gradient[row * width..][..width];
                        let (mean, factor) = self.statistics(x);
                        for index in 0..width {
                            normal[index] = (x[index] - mean) * factor;
                            for_x[index] = gradient[index] * weight[index];
                        }
                        for index in 0..width {
                            for_weight[index] += gradient[index] * normal[index];
                            for_bias[index] += gradient[index];
                        }
                        let count = F::of(width as f64);
                        let sum = if self.is_centred { sum_of(for_x, |x| x) } else { F::zero() };
                        let (shift, along) = (sum / count, dot(for_x, normal) / count);
                        for (for_x, &normal) in for_x.iter_mut().zip(&*normal) {
                            *for_x = factor * (*for_x - shift - normal * along);
                        }
                    }
                },
            );
        })?;
        Ok([gradient_of(x, for_x)?, gradient_of(weight, for_weight)?, gradient_of(bias, for_bias)?])
    }
}

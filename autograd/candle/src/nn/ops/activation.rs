//! Functions of each element, and softmax.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use candle_core::{Result, Tensor, bail};

use super::record::{Backward, gradient_of, record};
use crate::float::{read, read2, widen, with_float};
use crate::kernels::{self, Real, dot, from_rows, zip_with};

/// GELU with the exact normal distribution, as PyTorch's default and BERT have it.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    with_float!(x.dtype(), F => gated::<F, Normal>(&widen(x)?))?.to_dtype(x.dtype())
}

/// GELU approximated by `tanh`, as GPT-2 has it.
pub fn gelu_tanh(x: &Tensor) -> Result<Tensor> {
    with_float!(x.dtype(), F => gated::<F, Tanh>(&widen(x)?))?.to_dtype(x.dtype())
}

/// `x * sigmoid(x)`.
pub fn silu(x: &Tensor) -> Result<Tensor> {
    with_float!(x.dtype(), F => gated::<F, Sigmoid>(&widen(x)?))?.to_dtype(x.dtype())
}

/// Softmax over the last dimension. A row that is all negative infinity gives zeros.
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    with_float!(x.dtype(), F => softmax_of::<F>(&widen(x)?))?.to_dtype(x.dtype())
}

/// What an activation multiplies its input by.
trait Gate: 'static {
    /// Its value and its derivative.
    fn at<F: Real>(x: F) -> (F, F);
}

enum Normal {}
enum Tanh {}
enum Sigmoid {}

/// The square root of 2 / π.
const ROOT: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

impl Gate for Normal {
    #[inline(always)]
    fn at<F: Real>(x: F) -> (F, F) {
        (x.normal_cdf(), F::of(ROOT / 2.0) * (F::of(-0.5) * x * x).exp())
    }
}

impl Gate for Tanh {
    /// `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
    #[inline(always)]
    fn at<F: Real>(x: F) -> (F, F) {
        // The gate is flat long before this, and an infinite square would make its derivative NaN.
        let square = if x.abs() > F::of(100.0) { F::of(1e4) } else { x * x };
        let (linear, cubic) = (F::of(2.0 * ROOT), F::of(2.0 * ROOT * 0.044715) * square);
        let (gate, slope) = Sigmoid::at(x * (linear + cubic));
        (gate, slope * (linear + F::of(3.0) * cubic))
    }
}

impl Gate for Sigmoid {
    #[inline(always)]
    fn at<F: Real>(x: F) -> (F, F) {
        let gate = x.sigmoid();
        (gate, gate * (F::of(1.0) - gate))
    }
}

fn gated<F: Real, G: Gate>(x: &Tensor) -> Result<Tensor> {
    let y = read(x, |x: &[F]| {
        zip_with(
            x,
            x,
            #[inline(always)]
            |x, _| x * G::at(x).0,
        )
    })?;
    record(&[x], (y, x.shape()), |Backward { inputs: [x, ..], gradient, .. }| {
        let for_x = read2((x, gradient), |x: &[F], gradient| {
            zip_with(
                x,
                gradient,
                #[inline(always)]
                |x, gradient| {
                    let (gate, slope) = G::at(x);
                    (gradient * (gate + x * slope)).flush()
                },
            )
        })?;
        Ok([gradient_of(x, for_x)?, None, None])
    })
}

fn softmax_of<F: Real>(x: &Tensor) -> Result<Tensor> {
    let Some(&width) = x.dims().last() else {
        bail!("softmax needs a dimension, and got a scalar")
    };
    let y = read(x, |x: &[F]| {
        from_rows(
            x.len(),
            width,
            #[inline(always)]
            |row, y| {
                y.copy_from_slice(&x[row * width..][..width]);
                kernels::softmax(y);
            },
        )
    })?;
    record(&[x], (y, x.shape()), move |Backward { inputs: [x, ..], output, gradient }| {
        let for_x = read2((output, gradient), |y: &[F], gradient| {
            from_rows(
                y.len(),
                width,
                #[inline(always)]
                |row, for_x| {
                    let [y, gradient] = [y, gradient].map(|all| &all[row * width..][..width]);
                    let mean = dot(y, gradient);
                    for ((for_x, &y), &gradient) in for_x.iter_mut().zip(y).zip(gradient) {
                        *for_x = y * (gradient - mean);
                    }
                },
            )
        })?;
        Ok([gradient_of(x, for_x)?, None, None])
    })
}

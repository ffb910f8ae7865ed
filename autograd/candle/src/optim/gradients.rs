//! The gradients of one share's weights, and their norm.

use gradwire_core::{Error, ErrorKind, Result};

use super::rule::within;
use crate::engine::Gradient;
use crate::error::error;
use crate::float::{self, Float, widen, with_float};
use crate::kernels::vectorized;

/// Terms to be summed, each with the place of its weight in the share.
pub(super) type Terms = Vec<(usize, Gradient)>;

/// One for each weight that has a gradient. Those of half precision are summed in `f32`.
#[derive(Clone)]
pub(super) struct Gradients(pub(super) Vec<Option<Gradient>>);

impl Gradients {
    pub(super) fn none(weights: usize) -> Self {
        Self(vec![None; weights])
    }

    /// Adds `factor` times each of `terms`.
    pub(super) fn add(&mut self, terms: Terms, factor: f64) -> Result<()> {
        for (place, term) in terms {
            let term = scaled(term.map(widen).map_err(error)?, factor)?;
            self.0[place] = Some(match &self.0[place] {
                Some(total) => total.add(&term).map_err(error)?,
                None => term,
            });
        }
        Ok(())
    }

    /// The sum of the squares of all elements.
    pub(super) fn squared_norm(&self) -> Result<f64> {
        #[inline(always)]
        fn of<F: Float>(elements: &[F]) -> f64 {
            // Separate sums, because the compiler may not reorder one to vectorise it.
            let (mut sums, (chunks, rest)) = ([0.0; 8], elements.as_chunks::<8>());
            let mut add = |chunk: &[F]| {
                sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x.to_f64() * x.to_f64());
            };
            chunks.iter().for_each(|chunk| add(chunk));
            add(rest);
            sums.iter().sum()
        }
        let squares = self.0.iter().flatten().map(Gradient::values).map(|values| {
            with_float!(values.dtype(), F => float::read(values, |all: &[F]| {
                vectorized(#[inline(always)] || of(all))
            }))
        });
        squares.sum::<candle_core::Result<_>>().map_err(error)
    }
}

pub(super) fn scaled(gradient: Gradient, factor: f64) -> Result<Gradient> {
    if factor == 1.0 { Ok(gradient) } else { gradient.map(|all| all * factor).map_err(error) }
}

/// The factor that brings gradients of `norm` down to `limit`, as PyTorch's `clip_grad_norm_` has it.
pub(super) fn clipping(norm: f64, limit: f64) -> Result<f64> {
    within(&[("the limit of the norm", limit)], "more than 0", |limit| limit > 0.0)?;
    if !norm.is_finite() {
        let message = format!("the norm of the gradients is {norm}, so no weight was updated");
        return Err(Error::new(ErrorKind::Failed, message));
    }
    Ok((limit / (norm + 1e-6)).min(1.0))
}

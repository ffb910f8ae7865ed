//! Max and average pooling.

use candle_core::{Module, Result, Tensor, bail};

use super::window::{Sliding, Window};
use crate::float::{read, read2, widen, with_float};
use crate::kernels::{Real, from_rows};
use crate::nn::ops::record::{Backward, gradient_of, record};

/// Reduces each place of a window to one number, in every channel.
///
/// Its input is `(batch, channels, width)` or `(batch, channels, height, width)`. Windows may overlap,
/// and need not divide the input: what is left over at its end is not used.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    window: Window,
    is_average: bool,
}

impl Pool {
    /// The greatest element. Of several that are equal, the first gets the gradient.
    pub fn max(window: Window) -> Self {
        Self { window, is_average: false }
    }

    /// The mean, in which padding counts as zeros.
    pub fn average(window: Window) -> Self {
        Self { window, is_average: true }
    }
}

impl Module for Pool {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Window { size, padding, .. } = self.window;
        if padding.0 > size.0 / 2 || padding.1 > size.1 / 2 {
            bail!("the padding of a pooling must be at most half its window: {:?}", self.window)
        }
        let (sliding, wide) = (self.window.slide(x, size)?, widen(x)?);
        let pool =
            with_float!(x.dtype(), F => if self.is_average { average::<F> } else { max::<F> });
        pool(&wide, sliding)?.to_dtype(x.dtype())
    }
}

/// Whether `x` takes the place of `best`. NaN does, so that it is not hidden.
#[inline(always)]
#[expect(clippy::eq_op, reason = "only NaN differs from itself")]
fn beats<F: Real>(x: F, best: F) -> bool {
    (x > best) | (x != x)
}

/// Starts each output at `first`, and has `visit` bring in each element of its window.
fn reduce<F: Real>(
    x: &Tensor,
    sliding: &Sliding,
    first: F,
    visit: impl Fn(&mut F, F) + Sync,
) -> Result<(Vec<F>, Vec<usize>)> {
    let y = read(x, |x: &[F]| {
        from_rows(
            x.len() / sliding.inputs * sliding.outputs,
            sliding.outputs,
            #[inline(always)]
            |plane, y| {
                y.fill(first);
                for run in &sliding.runs {
                    sliding.gather(run, &x[plane * sliding.inputs..], y, &visit);
                }
            },
        )
    })?;
    Ok((y, [&x.dims()[..2], &sliding.dims].concat()))
}

fn average<F: Real>(x: &Tensor, sliding: Sliding) -> Result<Tensor> {
    let share = F::of(1.0 / sliding.taps as f64);
    let add = move |sum: &mut F, x: F| *sum += share * x;
    let output = reduce(x, &sliding, F::zero(), add)?;
    record(&[x], output, move |Backward { inputs: [x, ..], gradient, .. }| {
        let for_x = read(gradient, |gradient: &[F]| {
            from_rows(
                x.elem_count(),
                sliding.inputs,
                #[inline(always)]
                |plane, for_x| {
                    for run in &sliding.runs {
                        sliding.scatter(run, for_x, &gradient[plane * sliding.outputs..], add);
                    }
                },
            )
        })?;
        Ok([gradient_of(x, for_x)?, None, None])
    })
}

fn max<F: Real>(x: &Tensor, sliding: Sliding) -> Result<Tensor> {
    let keep_best = |best: &mut F, x: F| *best = if beats(x, *best) { x } else { *best };
    let output = reduce(x, &sliding, F::NEG_INFINITY, keep_best)?;
    record(&[x], output, move |Backward { inputs: [x, ..], gradient, .. }| {
        let for_x = read2((x, gradient), |x: &[F], gradient| {
            from_rows(x.len(), sliding.inputs, |plane, for_x: &mut [F]| {
                let x = &x[plane * sliding.inputs..];
                let mut winners = vec![(F::NEG_INFINITY, usize::MAX); sliding.outputs];
                for run in &sliding.runs {
                    for (best, at) in
                        winners[run.outputs.clone()].iter_mut().zip(sliding.sources(run))
                    {
                        *best = std::hint::select_unpredictable(
                            beats(x[at], best.0) | (best.1 == usize::MAX),
                            (x[at], at),
                            *best,
                        );
                    }
                }
                for (&(_, at), &gradient) in
                    winners.iter().zip(&gradient[plane * sliding.outputs..])
                {
                    if let Some(for_x) = for_x.get_mut(at) {
                        *for_x += gradient;
                    }
                }
            })
        })?;
        Ok([gradient_of(x, for_x)?, None, None])
    })
}

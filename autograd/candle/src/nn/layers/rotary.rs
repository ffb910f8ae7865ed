//! Rotary position embedding.

use candle_core::{Result, Tensor, bail};

use crate::float::{read, widen, with_float};
use crate::kernels::{Real, from_rows};
use crate::nn::ops::record::{Backward, gradient_of, integers, record};

/// Turns pairs of elements in each head by angles that grow with the position.
///
/// An element is paired with the one half a head further on, as in Llama and GPT-NeoX.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// The angle of each pair at position 1.
    frequencies: Vec<f64>,
    is_interleaved: bool,
}

impl Rotary {
    /// For heads of `head_width`. `base`, often 10,000, sets how slowly the last pair turns.
    pub fn new(head_width: usize, base: f64) -> Result<Self> {
        if head_width == 0 || !head_width.is_multiple_of(2) || !(base > 0.0 && base.is_finite()) {
            bail!("rotation needs an even width and a positive base, not {head_width} and {base}")
        }
        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / head_width as f64);
        Ok(Self {
            frequencies: (0..head_width / 2).map(frequency).collect(),
            is_interleaved: false,
        })
    }

    /// Pairs each element with its neighbour, as GPT-J does.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Turns `x`, of shape `(batch, length, heads * head_width)`.
    ///
    /// `positions` are integers, of shape `(length)` or `(batch, length)`.
    pub fn forward(&self, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let ((batch, length, width), head) = (x.dims3()?, 2 * self.frequencies.len());
        let fits = positions.dims() == [length] || positions.dims() == [batch, length];
        if !fits || !width.is_multiple_of(head) {
            let (x, positions) = (x.shape(), positions.shape());
            bail!(
                "an input of shape {x:?} does not fit heads of {head} and positions {positions:?}"
            )
        }
        let positions = integers("the positions", positions)?;
        with_float!(x.dtype(), F => self.turn::<F>(&widen(x)?, &positions))?.to_dtype(x.dtype())
    }

    fn turn<F: Real>(&self, x: &Tensor, positions: &[i64]) -> Result<Tensor> {
        let angles = positions.iter().flat_map(|&position| {
            self.frequencies.iter().map(move |frequency| (position as f64 * frequency).sin_cos())
        });
        let (sines, cosines) = angles.map(|(sine, cosine)| (F::of(sine), F::of(cosine))).unzip();
        let (pairs, is_interleaved) = (self.frequencies.len(), self.is_interleaved);
        let angles = Angles { sines, cosines, pairs, is_interleaved };
        let y = angles.apply(x, F::one())?;
        record(&[x], (y, x.shape()), move |Backward { inputs: [x, ..], gradient, .. }| {
            Ok([gradient_of(x, angles.apply(gradient, -F::one())?)?, None, None])
        })
    }
}

/// A row of `pairs` for each position.
struct Angles<F> {
    sines: Vec<F>,
    cosines: Vec<F>,
    pairs: usize,
    is_interleaved: bool,
}

impl<F: Real> Angles<F> {
    /// With a `sign` of -1 it turns back.
    fn apply(&self, x: &Tensor, sign: F) -> Result<Vec<F>> {
        let (width, pairs) = (x.dim(2)?, self.pairs);
        read(x, |x: &[F]| {
            from_rows(
                x.len(),
                width,
                #[inline(always)]
                |row, y| {
                    let start = row * pairs % self.sines.len();
                    let (sines, cosines) =
                        (&self.sines[start..][..pairs], &self.cosines[start..][..pairs]);
                    let turn = |pair: usize, a: F, b: F| {
                        let (sine, cosine) = (sign * sines[pair], cosines[pair]);
                        [a * cosine - b * sine, a * sine + b * cosine]
                    };
                    let heads = x[row * width..].chunks_exact(2 * pairs);
                    for (y, x) in y.chunks_exact_mut(2 * pairs).zip(heads) {
                        if self.is_interleaved {
                            let (y, x) =
                                (&mut y.as_chunks_mut().0[..pairs], &x.as_chunks::<2>().0[..pairs]);
                            for pair in 0..pairs {
                                y[pair] = turn(pair, x[pair][0], x[pair][1]);
                            }
                        } else {
                            let (low, high) = y.split_at_mut(pairs);
                            let (high, a, b) =
                                (&mut high[..pairs], &x[..pairs], &x[pairs..][..pairs]);
                            for pair in 0..pairs {
                                [low[pair], high[pair]] = turn(pair, a[pair], b[pair]);
                            }
                        }
                    }
                },
            )
        })
    }
}

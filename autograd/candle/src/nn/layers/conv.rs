//! Convolutions, as products with a matrix that has each place of the window as a column.

use candle_core::{Module, Result, Tensor, bail};

use super::linear::first_values;
use super::window::{Sliding, Window};
use crate::float::{read3, widen, with_float};
use crate::kernels::{Matrix, Real, Write, from_rows, multiply, sum_of};
use crate::nn::ops::record::{Backward, Gradients, gradient_of, record};
use crate::nn::weight::Weight;
use crate::nn::weights::Weights;

/// The sizes of a [`Conv1d`] or a [`Conv2d`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConvConfig {
    inputs: usize,
    outputs: usize,
    window: Window,
    groups: usize,
    has_bias: bool,
}

impl ConvConfig {
    /// From `inputs` channels to `outputs`, with a bias.
    pub fn new(inputs: usize, outputs: usize, window: Window) -> Self {
        Self { inputs, outputs, window, groups: 1, has_bias: true }
    }

    /// Splits the channels into `groups`, each of whose outputs sees only its own inputs.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Leaves the bias out.
    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }
}

/// A convolution of `(batch, channels, width)`, with PyTorch's names, shapes and first values.
#[derive(Clone, Debug)]
pub struct Conv1d(Conv);

/// A convolution of `(batch, channels, height, width)`, with PyTorch's names, shapes and first values.
#[derive(Clone, Debug)]
pub struct Conv2d(Conv);

impl Conv1d {
    /// Takes `weight`, and `bias` if it has one, from `weights`.
    pub fn new(weights: &Weights, config: ConvConfig) -> Result<Self> {
        Conv::new(weights, config, &[config.window.size.1]).map(Self)
    }
}

impl Conv2d {
    /// Takes `weight`, and `bias` if it has one, from `weights`.
    pub fn new(weights: &Weights, config: ConvConfig) -> Result<Self> {
        Conv::new(weights, config, &<[_; 2]>::from(config.window.size)).map(Self)
    }
}

impl Module for Conv1d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

#[derive(Clone, Debug)]
struct Conv {
    config: ConvConfig,
    weight: Weight,
    bias: Option<Weight>,
}

impl Conv {
    fn new(weights: &Weights, config: ConvConfig, size: &[usize]) -> Result<Self> {
        let ConvConfig { inputs, outputs, groups, has_bias, .. } = config;
        let divides = |channels: usize| channels > 0 && channels.is_multiple_of(groups);
        if !divides(inputs) || !divides(outputs) || size.contains(&0) {
            bail!("a convolution needs a window, and channels that its groups divide: {config:?}")
        }
        let init = first_values(size.iter().fold(inputs / groups, |all, &n| all.saturating_mul(n)));
        let weight = weights.get([&[outputs, inputs / groups], size].concat(), "weight", init)?;
        let bias = has_bias.then(|| weights.get(outputs, "bias", init)).transpose()?;
        Ok(Self { config, weight, bias })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (ConvConfig { inputs, outputs, groups, .. }, own) = (self.config, self.weight.tensor());
        if (x.rank(), x.dims().get(1), x.dtype()) != (own.rank(), Some(&inputs), own.dtype()) {
            bail!("an input of {:?} {:?} does not fit {:?}", x.dtype(), x.shape(), self.weight)
        }
        let sliding = self.config.window.slide(x, (1, 1))?;
        let bias = match &self.bias {
            Some(bias) => bias.snapshot()?,
            None => Tensor::zeros(outputs, x.dtype(), x.device())?,
        };
        let operands = [widen(x)?, widen(&self.weight.snapshot()?)?, widen(&bias)?];
        let group =
            Group { sliding, count: groups, inputs: inputs / groups, outputs: outputs / groups };
        with_float!(x.dtype(), F => group.forward::<F>(operands.each_ref()))?.to_dtype(x.dtype())
    }
}

/// One group of one row's channels. The groups of all rows follow each other in memory.
struct Group {
    sliding: Sliding,
    count: usize,
    inputs: usize,
    outputs: usize,
}

impl Group {
    /// How many inputs one output depends on.
    fn depth(&self) -> usize {
        self.inputs * self.sliding.taps
    }

    /// The matrix of the group `index`, with a row for each tap of each channel.
    fn columns<F: Real>(&self, x: &[F], index: usize) -> Vec<F> {
        let sliding @ &Sliding { taps, inputs, outputs, .. } = &self.sliding;
        from_rows(
            self.depth() * outputs,
            taps * outputs,
            #[inline(always)]
            |channel, rows| {
                let plane = &x[(index * self.inputs + channel) * inputs..];
                for run in &sliding.runs {
                    sliding.gather(run, plane, &mut rows[run.tap * outputs..], |to, x| *to = x);
                }
            },
        )
    }

    fn kernel<'a, F>(&self, weight: &'a [F], index: usize) -> Matrix<'a, F> {
        let start = index % self.count * self.outputs * self.depth();
        Matrix::new(&weight[start..], self.outputs, self.depth(), self.depth())
    }

    fn forward<F: Real>(self, operands: [&Tensor; 3]) -> Result<Tensor> {
        let (batch, places) = (operands[0].dim(0)?, self.sliding.outputs);
        let shape = [&[batch, self.count * self.outputs], &self.sliding.dims[..]].concat();
        let y = read3(operands.into(), |x: &[F], weight, bias| {
            from_rows(batch * bias.len() * places, self.outputs * places, |index, y| {
                let bias = &bias[index % self.count * self.outputs..];
                y.chunks_mut(places).zip(bias).for_each(|(plane, &bias)| plane.fill(bias));
                let columns = self.columns(x, index);
                let columns = Matrix::new(&columns, self.depth(), places, places);
                multiply((y, places), Write::Add, F::one(), self.kernel(weight, index), columns);
            })
        })?;
        record(&operands, (y, shape), move |backward| self.backward::<F>(backward))
    }

    fn backward<F: Real>(&self, backward: Backward<'_>) -> Result<Gradients> {
        let Backward { inputs: operands @ [x, weight, bias], gradient, .. } = backward;
        let sliding @ &Sliding { taps, inputs, outputs: places, .. } = &self.sliding;
        let (depth, is_wanted) = (self.depth(), operands.map(Tensor::track_op));
        let [mut for_x, mut for_weight, mut for_bias] = operands.map(|operand| {
            vec![F::zero(); if operand.track_op() { operand.elem_count() } else { 0 }]
        });
        let mut for_columns = vec![F::zero(); depth * places];
        read3((x, weight, gradient), |x: &[F], weight, gradient| {
            for (index, planes) in gradient.chunks(self.outputs * places).enumerate() {
                let gradient = Matrix::new(planes, self.outputs, places, places);
                let first = index % self.count * self.outputs;
                if is_wanted[0] {
                    let kernel = self.kernel(weight, index).t();
                    multiply(
                        (&mut for_columns, places),
                        Write::Replace,
                        F::one(),
                        kernel,
                        gradient,
                    );
                    let planes = for_x[index * self.inputs * inputs..].chunks_mut(inputs);
                    for (plane, rows) in planes.zip(for_columns.chunks(taps * places)) {
                        for run in &sliding.runs {
                            sliding
                                .scatter(run, plane, &rows[run.tap * places..], |to, x| *to += x);
                        }
                    }
                }
                if is_wanted[1] {
                    let columns = self.columns(x, index);
                    let columns = Matrix::new(&columns, depth, places, places).t();
                    let result = (&mut for_weight[first * depth..], depth);
                    multiply(result, Write::Add, F::one(), gradient, columns);
                }
                for (sum, plane) in for_bias.iter_mut().skip(first).zip(planes.chunks(places)) {
                    *sum += sum_of(plane, |x| x);
                }
            }
        })?;
        Ok([gradient_of(x, for_x)?, gradient_of(weight, for_weight)?, gradient_of(bias, for_bias)?])
    }
}

//! A fully connected layer as one operation.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Layout, Module, Result, Shape, Tensor, bail};
use candle_nn::Init;
use gradwire_autograd_core::Saved;

use crate::engine::{Candle, Gradient, deposit};
use crate::float::{self, Float, widen, with_float};
use crate::nn::ops::record::{Backward, Gradients, record_storage};
use crate::nn::weight::Weight;
use crate::nn::weights::Weights;

/// `x * weight^T + bias` over the last dimension, with PyTorch's names, shapes and first values.
///
/// Unlike candle's it computes no gradient for an input or a frozen weight that needs none, and its
/// weights may be updated between the forward and the backward pass.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Weight,
    bias: Option<Weight>,
}

impl Linear {
    /// Takes `weight` and `bias` from `weights`.
    pub fn new(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        let bias = Some(weights.get(outputs, "bias", first_values(inputs))?);
        Ok(Self { bias, ..Self::without_bias(weights, inputs, outputs)? })
    }

    /// Takes only `weight`.
    pub fn without_bias(weights: &Weights, inputs: usize, outputs: usize) -> Result<Self> {
        if inputs == 0 || outputs == 0 {
            bail!("a linear layer needs inputs and outputs, but has {inputs} and {outputs}")
        }
        let weight = weights.get((outputs, inputs), "weight", first_values(inputs))?;
        Ok(Self { weight, bias: None })
    }

    /// The matrix, with a row for each output.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// The bias, if it has one.
    pub fn bias(&self) -> Option<&Weight> {
        self.bias.as_ref()
    }
}

pub(super) fn first_values(inputs: usize) -> Init {
    let bound = (inputs as f64).sqrt().recip();
    Init::Uniform { lo: -bound, up: bound }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let variable = self.weight.tensor();
        let (outputs, inputs) = variable.dims2()?;
        if x.dims().last() != Some(&inputs) || x.dtype() != variable.dtype() {
            bail!("an input of {:?} {:?} does not fit {:?}", x.dtype(), x.shape(), self.weight)
        }
        let (dtype, x) = (x.dtype(), widen(x)?.contiguous()?);
        let (rows, saved) = (x.elem_count() / inputs, self.weight.parameter().save());
        let mut y = saved.with(|weight| {
            let weight = widen(weight)?;
            let (left, right) = (x.storage_and_layout(), weight.storage_and_layout());
            let matrix = Layout::contiguous_with_offset((rows, inputs), float::span(left.1)?.start);
            let (sizes, transposed) = ((1, rows, outputs, inputs), right.1.transpose(0, 1)?);
            float::on_cpu(&left.0)?.matmul(float::on_cpu(&right.0)?, sizes, &matrix, &transposed)
        })?;
        if let Some(bias) = &self.bias {
            with_float!(dtype, F => add_to_rows::<F>(&mut y, &widen(bias.tensor())?))?;
        }
        let shape = Shape::from([&x.dims()[..x.rank() - 1], &[outputs]].concat());
        let (weight, bias) = (self.weight.operand(), self.bias.as_ref().map(Weight::operand));
        let operands = Vec::from_iter([&x, &weight].into_iter().chain(&bias));
        let product = Product { layer: self.clone(), saved };
        record_storage(&operands, (y, shape), Box::new(move |it| product.backward(it)))?
            .to_dtype(dtype)
    }
}

fn add_to_rows<F: Float>(matrix: &mut CpuStorage, row: &Tensor) -> Result<()> {
    let matrix = F::all_mut(matrix)?;
    float::read(row, |row: &[F]| matrix.chunks_exact_mut(row.len()).for_each(|sum| add(sum, row)))
}

fn sum_of_rows<F: Float>(matrix: &Tensor) -> Result<Tensor> {
    let width = matrix.dim(1)?;
    let mut sum = vec![F::zero(); width];
    float::read(matrix, |all: &[F]| all.chunks_exact(width).for_each(|row| add(&mut sum, row)))?;
    Tensor::from_vec(sum, width, matrix.device())
}

fn add<F: Float>(sum: &mut [F], more: &[F]) {
    sum.iter_mut().zip(more).for_each(|(sum, &more)| *sum += more);
}

/// What a forward pass leaves for its backward pass.
struct Product {
    layer: Linear,
    saved: Saved<Candle>,
}

impl Product {
    fn backward(&self, backward: Backward<'_>) -> Result<Gradients> {
        let Backward { inputs: [x, weight, bias], gradient, .. } = backward;
        let (outputs, inputs) = weight.dims2()?;
        let rows = x.elem_count() / inputs;
        let gradient = gradient.reshape((rows, outputs))?;
        let (mut for_x, mut for_weight, mut for_bias) = (None, None, None);
        if x.track_op() {
            let product = self.saved.with(|weight| gradient.matmul(&widen(&weight.detach())?))?;
            for_x = Some(product.reshape(x.shape())?);
        }
        if weight.track_op() && !self.layer.weight.is_frozen() {
            let product = gradient.t()?.matmul(&x.detach().reshape((rows, inputs))?)?;
            for_weight = deposit(weight, Gradient::Dense(product.to_dtype(weight.dtype())?))?;
        }
        if bias.track_op() && self.layer.bias.as_ref().is_some_and(|bias| !bias.is_frozen()) {
            let sum = with_float!(bias.dtype(), F => sum_of_rows::<F>(&gradient))?;
            for_bias = deposit(bias, Gradient::Dense(sum.to_dtype(bias.dtype())?))?;
        }
        Ok([for_x, for_weight, for_bias])
    }
}

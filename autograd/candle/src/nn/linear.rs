//! A fully connected layer as one operation.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp3, Layout, Module, Result, Shape, Tensor, bail};
use candle_nn::Init;
use gradwire_autograd_core::Saved;
use parking_lot::Mutex;

use super::weight::Weight;
use super::weights::Weights;
use crate::engine::{Candle, Gradient, deposit};
use crate::float::{self, Float, with_float};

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

fn first_values(inputs: usize) -> Init {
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
        self.weight.note_use();
        let (x, saved) = (x.contiguous()?, self.weight.parameter().save());
        let rows = x.elem_count() / inputs;
        let mut y = saved.with(|weight| {
            let (left, right) = (x.storage_and_layout(), weight.storage_and_layout());
            let matrix = Layout::contiguous_with_offset((rows, inputs), left.1.start_offset());
            let (sizes, transposed) = ((1, rows, outputs, inputs), right.1.transpose(0, 1)?);
            float::on_cpu(&left.0)?.matmul(float::on_cpu(&right.0)?, sizes, &matrix, &transposed)
        })?;
        if let Some(bias) = &self.bias {
            bias.note_use();
            with_float!(x.dtype(), F => add_to_rows::<F>(&mut y, bias.tensor()))?;
        }
        let shape = Shape::from([&x.dims()[..x.rank() - 1], &[outputs]].concat());
        let product = Product { layer: self.clone(), saved, output: Mutex::new(Some((y, shape))) };
        match &self.bias {
            Some(bias) => x.apply_op3(variable, bias.tensor(), product),
            // Not the weight again: locking it twice would deadlock with an update in between.
            None => x.apply_op3(variable, &Tensor::zeros(0, x.dtype(), x.device())?, product),
        }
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

/// Puts a finished output in the graph. Computing it in `cpu_fwd`, under candle's locks, would take
/// those and the parameter's in the opposite order to an update.
struct Product {
    layer: Linear,
    saved: Saved<Candle>,
    output: Mutex<Option<(CpuStorage, Shape)>>,
}

impl CustomOp3 for Product {
    fn name(&self) -> &'static str {
        "gradwire-linear"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.output
            .lock()
            .take()
            .ok_or_else(|| candle_core::Error::msg("an output was taken twice"))
    }

    fn bwd(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (outputs, inputs) = weight.dims2()?;
        let rows = x.elem_count() / inputs;
        let gradient = gradient.reshape((rows, outputs))?;
        let (mut for_x, mut for_weight, mut for_bias) = (None, None, None);
        if x.track_op() {
            let product = self.saved.with(|weight| gradient.matmul(&weight.detach()))?;
            for_x = Some(product.reshape(x.shape())?);
        }
        if !self.layer.weight.is_frozen() {
            let product = gradient.t()?.matmul(&x.detach().reshape((rows, inputs))?)?;
            for_weight = deposit(weight, Gradient::Dense(product))?;
        }
        if self.layer.bias.as_ref().is_some_and(|bias| !bias.is_frozen()) {
            let sum = with_float!(bias.dtype(), F => sum_of_rows::<F>(&gradient))?;
            for_bias = deposit(bias, Gradient::Dense(sum))?;
        }
        Ok((for_x, for_weight, for_bias))
    }
}

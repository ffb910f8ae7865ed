//! One layer's forward and backward pass, at the sizes of GPT-2 on 4 × 128 tokens.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Module, Shape, Tensor};
use clap::{Parser, ValueEnum};
use gradwire::nn::{Attention, Dropout, LayerNorm, Linear, RmsNorm, Rotary, Weight, Weights, ops};
use gradwire::optim::{LocalOptimizer, Sgd};
use harness::{Process, Sample, Stopwatch};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: usize = 4;
const LENGTH: usize = 128;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const VOCABULARY: usize = 50257;

/// One launch of one case. `cargo xtask bench` runs this.
#[derive(Parser)]
struct Options {
    layer: Layer,
    /// How long to measure.
    #[arg(long, default_value_t = 300)]
    millis: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Layer {
    Linear,
    Gelu,
    GeluTanh,
    Silu,
    Softmax,
    Norm,
    RmsNorm,
    Rotary,
    Attention,
    Dropout,
    CrossEntropy,
}

/// The layer, and the shape of its input.
fn build(layer: Layer, weights: &Weights) -> Result<(Box<dyn Module>, Shape)> {
    let of_width = |width: usize| Shape::from((BATCH, LENGTH, width));
    Ok(match layer {
        Layer::Linear => (Box::new(Linear::new(weights, WIDTH, 4 * WIDTH)?), of_width(WIDTH)),
        Layer::Gelu => (Box::new(ops::gelu), of_width(4 * WIDTH)),
        Layer::GeluTanh => (Box::new(ops::gelu_tanh), of_width(4 * WIDTH)),
        Layer::Silu => (Box::new(ops::silu), of_width(4 * WIDTH)),
        Layer::Softmax => (Box::new(ops::softmax_last_dim), (BATCH, HEADS, LENGTH, LENGTH).into()),
        Layer::Norm => (Box::new(LayerNorm::new(weights, WIDTH, 1e-5)?), of_width(WIDTH)),
        Layer::RmsNorm => (Box::new(RmsNorm::new(weights, WIDTH, 1e-6)?), of_width(WIDTH)),
        Layer::Rotary => {
            let rotary = Rotary::new(WIDTH / HEADS, 1e4)?;
            let positions = Tensor::arange(0, LENGTH as u32, &Device::Cpu)?;
            (Box::new(move |x: &Tensor| rotary.forward(x, &positions)), of_width(WIDTH))
        }
        Layer::Attention => {
            (Box::new(|x: &Tensor| Attention::causal(HEADS).forward_packed(x)), of_width(3 * WIDTH))
        }
        Layer::Dropout => {
            let (dropout, keys) = (Dropout::new(weights, 0.1)?, Dropout::keys(0, 0, BATCH)?);
            (Box::new(move |x: &Tensor| dropout.forward(x, &keys, true)), of_width(WIDTH))
        }
        Layer::CrossEntropy => {
            let labels = (0..BATCH * LENGTH).map(|_| fastrand::u32(..VOCABULARY as u32));
            let labels = Tensor::from_iter(labels, &Device::Cpu)?.reshape((BATCH, LENGTH))?;
            (Box::new(move |x: &Tensor| ops::cross_entropy(x, &labels, -100)), of_width(VOCABULARY))
        }
    })
}

/// Starts a backward pass from a given gradient, as torch's `backward` can and candle's cannot.
struct Seed(Tensor);

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

fn main() -> Result<()> {
    let (options, weights) = (Options::parse(), Weights::seeded(0));
    let (layer, shape) = build(options.layer, &weights)?;
    let x: Weight = weights.insert("x", &Tensor::randn(0f32, 1.0, shape, &Device::Cpu)?)?;
    let seed = layer.forward(x.tensor())?.randn_like(0.0, 1.0)?;
    let mut gradients = LocalOptimizer::new(weights.all(), Sgd::new(0.0))?;
    let mut stopwatch = Stopwatch::new(Duration::from_millis(options.millis), Process::this())?;
    while stopwatch.lap()? {
        gradients.discard_accumulated();
        gradients.backward(&layer.forward(x.tensor())?.apply_op1(Seed(seed.clone()))?)?;
    }
    let micros = stopwatch.latency()?.value;
    let gradient = gradients.gradient(&x)?.context("there is no gradient")?.to_dense()?;
    let size = gradient.abs()?.sum_all()?.to_scalar::<f32>()?;
    ensure!(size.is_normal(), "the size of the gradient is {size}");
    Sample::of(micros / 1e3).print()
}

//! Layers, checkpoints and candle's own operators, in one process and with no worker.

mod candle_traps;
mod checkpoints;
mod files;
mod fused;
mod layers;
mod optimizers;
mod recompute;
mod windows;

use gradwire_candle::candle_core::{DType, Device, Result, Shape, Tensor, Var};

/// Numbers between -1 and 1, no two alike, which differ with `salt`.
fn varied(shape: impl Into<Shape>, salt: usize) -> Result<Tensor> {
    let shape = shape.into();
    let elements = (1..=shape.elem_count()).map(|index| ((index * index + 7 * salt) as f32).sin());
    Tensor::from_iter(elements, &Device::Cpu)?.reshape(shape)
}

fn flat(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1()
}

fn are_close(left: &[f64], right: &[f64], tolerance: f64) -> bool {
    let is_close = |(left, right): (&f64, &f64)| (left - right).abs() <= tolerance;
    left.len() == right.len() && left.iter().zip(right).all(is_close)
}

/// A variable of `f64`, as a check of gradients needs.
fn variable(shape: impl Into<Shape>, salt: usize) -> Result<Tensor> {
    Ok(Var::from_tensor(&varied(shape, salt)?.to_dtype(DType::F64)?)?.into_inner())
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let is_close = are_close(&flat(actual).unwrap(), &flat(expected).unwrap(), tolerance);
    assert!(is_close && actual.dims() == expected.dims(), "{actual}\nis not\n{expected}");
}

#[track_caller]
fn assert_fails<T, E: ToString>(outcome: std::result::Result<T, E>, cause: &str) {
    let Err(failure) = outcome else { panic!("it did not fail with {cause:?}") };
    assert!(failure.to_string().contains(cause), "{}", failure.to_string());
}

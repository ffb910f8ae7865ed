//! gradwire's engine for candle, and the parts of a training job that are built on it.
//!
//! [`install`] gives a worker gradient [`Context`]s of candle's tensors, and the built-in
//! [`Operator`]s. [`nn`] has models that live on other workers, [`optim`] updates their weights where
//! they are, and [`checkpoint`] saves both. Most programs use all this through the crate `gradwire`.

// Each module uses only those on the lines below its own, and the public API of the autograd core.
//
//   worker          `install` and `WorkerExt`
//   checkpoint      saves and loads the state of optimizers
//   optim           updates weights
//   collectives     all-reduce and its kin on tensors
//   nn, operators   weights, layers, models and pipelines; the operators that are called by name
//   engine          candle as an `Engine`: its backward pass, its gradients, its tensors on the wire
//   kernels         vectorised arithmetic on slices
//   the rest        errors, calls, files and their headers; tensors as slices of floats
//
// Spans and events have targets under `gradwire_autograd`, the name that programs filter by.

mod calls;
pub mod checkpoint;
pub mod collectives;
mod engine;
mod error;
mod files;
mod float;
mod header;
mod kernels;
pub mod nn;
mod operators;
pub mod optim;
mod worker;

pub use engine::{Candle, Context, Gradient, Parameter, Rows, deposit};
pub use operators::{OPERATOR, Operand, Operator};
pub use worker::{WorkerExt, install};
pub use {candle_core, candle_nn};

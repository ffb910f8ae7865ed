//! Gradient contexts that follow remote calls, and one backward pass through all of them.
//!
//! Inside a [`Context`], each tensor that needs a gradient and crosses to another worker leaves an
//! *edge*. [`Context::backward`] sends gradients back along the edges, and stores each parameter's
//! gradient in the context, on the worker that has the parameter.
//!
//! This crate knows no tensor library. One plugs in as an [`Engine`], as `gradwire-candle` does, and
//! can send its tensors in the form that [`tensor`] describes.

// Each module uses only those on the lines below its own.
//
//   install, handle, updates   what a program calls: `install`, `Context`, `Updates`
//   pass                       the backward pass
//   context                    what a worker records of each context, and how contexts spread and end
//   parameter                  parameters, their saved versions, and the log of their updates
//   engine                     the contract with a tensor library
//   ids, no_grad, tensor       names of contexts, edges and passes; inference; the description of a tensor
//
// Spans have targets under `gradwire_autograd`, the name that programs filter by.

mod context;
pub mod engine;
mod handle;
mod ids;
mod install;
mod no_grad;
mod parameter;
mod pass;
pub mod tensor;
mod updates;

pub use context::record::Report;
pub use engine::{Engine, Graph};
pub use handle::{Context, ContextGuard};
pub use ids::ContextId;
pub use install::install;
pub use no_grad::{is_grad_enabled, no_grad, with_grad_enabled};
pub use parameter::{Parameter, Saved};
pub use updates::Updates;

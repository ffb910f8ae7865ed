//! Gradient contexts that follow remote calls, and one backward pass through all of them.
//!
//! Inside a [`Context`], each tensor that needs a gradient and crosses to another worker leaves an
//! *edge*. [`Context::backward`] sends gradients back along the edges, and stores each parameter's
//! gradient in the context, on the worker that has the parameter.
//!
//! The tensor library sits behind [`Engine`]. The feature `candle` adds the engine for candle.

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "candle")]
pub mod checkpoint;
mod context;
pub mod engine;
mod extension;
#[cfg(feature = "candle")]
mod float;
#[cfg(feature = "candle")]
pub mod nn;
#[cfg(feature = "candle")]
pub mod optim;
mod parameter;
mod pass;

pub use context::{Context, ContextId, Report};
pub use engine::Engine;
pub use extension::install;
pub use parameter::{Parameter, Saved, Updates};
pub use pass::Graph;

#[cfg(feature = "candle")]
mod sealed {
    pub trait IsWorker {}

    impl IsWorker for gradwire_core::Worker {}
}

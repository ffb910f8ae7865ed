//! Gradient contexts that follow remote calls, and one backward pass through all of them.
//!
//! Inside a [`Context`], each tensor that needs a gradient and crosses to another worker leaves an
//! *edge*. [`Context::backward`] sends gradients back along the edges, and stores each parameter's
//! gradient in the context, on the worker that has the parameter.
//!
//! The tensor library sits behind [`Engine`]. The feature `candle` adds the engine for candle.
//!
//! This crate only re-exports `gradwire-autograd-core` and, with that feature, `gradwire-candle`.

#[doc(inline)]
pub use gradwire_autograd_core::{
    Context, ContextGuard, ContextId, Engine, Graph, Parameter, Report, Saved, Updates, engine,
    install, is_grad_enabled, no_grad, tensor, with_grad_enabled,
};
#[cfg(feature = "candle")]
#[doc(inline)]
pub use gradwire_candle::{checkpoint, nn, optim};

/// The engine for candle, and tensor operators that every worker with it serves.
#[cfg(feature = "candle")]
pub mod candle {
    #[doc(inline)]
    pub use gradwire_candle::{
        Candle, Context, Gradient, OPERATOR, Operand, Operator, Parameter, Rows, WorkerExt,
        collectives, deposit, install,
    };
    pub use gradwire_candle::{candle_core, candle_nn};
}

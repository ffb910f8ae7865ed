//! What a worker gains from this crate.

use std::sync::Arc;

use gradwire_core::{Builder, Failure, Result, Worker};

use crate::engine::{Candle, Context, SuspendingOps};
use crate::{checkpoint, nn, operators, optim};

/// Gives the worker that `builder` makes gradient contexts for candle, the built-in operators,
/// and what it needs to own remote modules, optimizers and their checkpoints.
pub fn install(builder: Builder) -> Builder {
    let builder = builder.extension(Arc::new(SuspendingOps::default()));
    let builder = operators::serve(gradwire_autograd_core::install::<Candle>(builder));
    checkpoint::serve(optim::serve_built_in(nn::serve(builder)))
}

mod sealed {
    pub trait IsWorker {}

    impl IsWorker for gradwire_core::Worker {}
}

/// Opens gradient contexts of candle tensors on a [`Worker`]. No other type can implement it.
pub trait WorkerExt: sealed::IsWorker {
    /// Runs `body` in a new context, and then closes it, as [`Context::open`] does.
    ///
    /// Dropping the future drops `body`, and closes the context too.
    fn autograd<T, F>(&self, body: impl FnOnce(Context) -> F) -> impl Future<Output = Result<T>>
    where
        F: Future<Output = Result<T, Failure>>;

    /// [`autograd`](Self::autograd) for a thread that may block.
    fn autograd_blocking<T>(&self, body: impl FnOnce(Context) -> Result<T, Failure>) -> Result<T>;
}

impl WorkerExt for Worker {
    fn autograd<T, F>(&self, body: impl FnOnce(Context) -> F) -> impl Future<Output = Result<T>>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        Context::open(self, body)
    }

    fn autograd_blocking<T>(&self, body: impl FnOnce(Context) -> Result<T, Failure>) -> Result<T> {
        Context::open_blocking(self, body)
    }
}

//! The engine for candle, and tensor operators that every worker with it serves.

mod backward;
mod gradient;
mod operators;
mod stack;
mod wire;

use std::hash::{Hash, Hasher};

use candle_core::Tensor;
use gradwire_core::{Builder, Error, ErrorKind, Failure, Result, Worker};
pub use {candle_core, candle_nn};

pub use self::backward::deposit;
pub use self::gradient::{Gradient, Rows};
pub use self::operators::{OPERATOR, Operand, Operator};
use crate::engine::{Engine, Role, StorageId, Sweep, TensorId};

/// A gradient context of candle tensors.
pub type Context = crate::Context<Candle>;

/// A candle variable with a version.
pub type Parameter = crate::Parameter<Candle>;

/// Gives the worker that `builder` makes gradient contexts for candle, the built-in operators,
/// and what it needs to own remote modules, optimizers and their checkpoints.
pub fn install(builder: Builder) -> Builder {
    let builder = operators::serve(crate::install::<Candle>(builder));
    crate::checkpoint::serve(crate::optim::serve_built_in(crate::nn::serve(builder)))
}

/// Opens gradient contexts of candle tensors on a [`Worker`]. No other type can implement it.
pub trait WorkerExt: crate::sealed::IsWorker {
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

/// Turns one of candle's errors into one of gradwire's, of kind [`ErrorKind::Failed`].
pub(crate) fn error(cause: candle_core::Error) -> Error {
    Error::new(ErrorKind::Failed, cause.to_string()).with_source(cause)
}

/// The [`Engine`] for candle. Its parameters are `Var`s, and tensors arrive on the CPU.
#[derive(Clone, Copy, Debug)]
pub enum Candle {}

impl Engine for Candle {
    type Tensor = Tensor;
    type Gradient = Gradient;

    fn id(tensor: &Tensor) -> TensorId {
        /// candle shows the number in an id to nothing but a hasher.
        struct Number(u64);
        impl Hasher for Number {
            fn write(&mut self, bytes: &[u8]) {
                self.0 = bytes.iter().rfold(self.0, |number, &byte| number << 8 | u64::from(byte));
            }

            fn write_usize(&mut self, number: usize) {
                self.0 = number as u64;
            }

            fn finish(&self) -> u64 {
                self.0
            }
        }
        let mut number = Number(0);
        tensor.id().hash(&mut number);
        TensorId(number.finish())
    }

    fn role(tensor: &Tensor) -> Role {
        if !tensor.track_op() || tensor.dtype().is_int() {
            Role::Constant
        } else if tensor.is_variable() {
            Role::Parameter
        } else {
            Role::Computed
        }
    }

    fn unit(loss: &Tensor) -> Result<Option<Tensor>> {
        (loss.elem_count() == 1).then(|| loss.ones_like()).transpose().map_err(error)
    }

    fn trace(roots: &[Tensor], visit: impl FnMut(usize, TensorId)) -> Result<()> {
        backward::trace(roots, visit).map_err(error)
    }

    async fn backward(sweep: Sweep<Self>) -> Result<()> {
        if sweep.is_ready() {
            return backward::run(&sweep);
        }
        // candle's backward is one call, so it can wait for a seed only by blocking.
        sweep.clone().worker().spawn_blocking(move || Ok(backward::run(&sweep)?)).await
    }

    fn accumulate(total: &Gradient, more: &Gradient) -> Result<Gradient> {
        total.add(more).map_err(error)
    }

    fn copy(tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().force_contiguous().map_err(error)
    }

    fn discard(tensor: Tensor) {
        if tensor.track_op() && !tensor.is_variable() {
            stack::on_deep_stack(|| drop(tensor));
        }
    }

    fn storage(parameter: &Tensor) -> Option<StorageId> {
        Some(wire::storage_id(&parameter.storage_and_layout().0))
    }

    fn is_lent(parameter: &Tensor) -> bool {
        let lock = candle_core::StorageRef::rwlock(&parameter.storage_and_layout().0);
        lock.is_locked()
    }
}

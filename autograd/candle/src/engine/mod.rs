//! candle as an [`Engine`].
//!
//! Each file uses only those before it: [`types`], [`gradient`], [`coroutine`], [`waiting`],
//! [`suspending`], [`description`], [`backward`], [`lending`], [`wire`].

mod backward;
mod coroutine;
pub(crate) mod description;
mod gradient;
mod lending;
mod suspending;
mod types;
mod waiting;
mod wire;

use std::hash::{Hash, Hasher};

use candle_core::Tensor;
use gradwire_autograd_core::engine::{
    Engine, Receipt, Role, StorageId, Sweep, TensorId, on_large_stack,
};
use gradwire_core::Result;

pub use self::backward::deposit;
pub(crate) use self::backward::{anchor, local_backward, local_backward_into, wait_in_backward};
pub use self::gradient::{Gradient, Rows};
pub(crate) use self::suspending::SuspendingOps;
pub use self::types::{Candle, Context, Parameter};
use crate::error::{error, invalid};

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
        backward::run(sweep).await
    }

    fn accumulate(total: &Gradient, more: &Gradient) -> Result<Gradient> {
        total.add(more).map_err(error)
    }

    fn adopt_gradient(parameter: &Tensor, gradient: Gradient) -> Result<Gradient> {
        gradient.check_fits(parameter).map_err(|cause| invalid(cause.to_string()))?;
        // It may be a view of a weight, as for a decay of the program's own.
        gradient.map(|values| values.detach().force_contiguous()).map_err(error)
    }

    fn gradient_size(gradient: &Gradient) -> usize {
        gradient.values().elem_count()
    }

    fn copy(tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().force_contiguous().map_err(error)
    }

    fn discard(tensor: Tensor) {
        if tensor.track_op() && !tensor.is_variable() {
            on_large_stack(|| drop(tensor));
        }
    }

    fn on_received(tensor: &Tensor, receipt: impl FnOnce() -> Receipt) {
        backward::keep_receipt(tensor, receipt);
    }

    fn storage(parameter: &Tensor) -> Option<StorageId> {
        crate::float::on_cpu(&parameter.storage_and_layout().0).ok().map(lending::storage_id)
    }

    fn is_lent(parameter: &Tensor) -> bool {
        let lock = candle_core::StorageRef::rwlock(&parameter.storage_and_layout().0);
        lock.is_locked()
    }

    fn stop_lending(parameter: &Tensor) -> bool {
        lending::stop_lending(parameter)
    }
}

//! An operation on a tensor's values, along its first dimension.

use candle_core::{CpuStorage, DType, Shape, Tensor, WithDType};
use futures_util::{FutureExt, TryFutureExt};
use gradwire_collectives::{Communicator, Element, Reduction};
use gradwire_core::{BoxFuture, Result};
use half::{bf16, f16};

use crate::error::{error, invalid};
use crate::float;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    AllReduce(Reduction),
    Broadcast(usize),
    ReduceScatter(Reduction),
    AllGather,
    AllToAll,
}

pub(super) type Running = BoxFuture<'static, Result<(CpuStorage, Shape)>>;

impl Operation {
    pub(super) fn has_dim(self) -> bool {
        !matches!(self, Self::AllReduce(_) | Self::Broadcast(_))
    }

    /// Begins it on a copy of `tensor`, which is on the CPU, and has a dimension if it needs one.
    pub(super) fn begin(self, members: &Communicator, tensor: &Tensor) -> Result<Running> {
        let shape = self.result_shape(tensor.dims(), members.size())?;
        match tensor.dtype() {
            DType::U8 => self.begin_as::<u8>(members, tensor, shape),
            DType::U32 => self.begin_as::<u32>(members, tensor, shape),
            DType::I16 => self.begin_as::<i16>(members, tensor, shape),
            DType::I32 => self.begin_as::<i32>(members, tensor, shape),
            DType::I64 => self.begin_as::<i64>(members, tensor, shape),
            DType::BF16 => self.begin_as::<bf16>(members, tensor, shape),
            DType::F16 => self.begin_as::<f16>(members, tensor, shape),
            DType::F32 => self.begin_as::<f32>(members, tensor, shape),
            DType::F64 => self.begin_as::<f64>(members, tensor, shape),
            other => Err(invalid(format!("collective operations take no tensors of {other:?}"))),
        }
    }

    fn result_shape(self, dims: &[usize], members: usize) -> Result<Shape> {
        let mut dims = dims.to_vec();
        match (self, dims.first_mut()) {
            (Self::ReduceScatter(_) | Self::AllToAll, Some(size)) if *size % members != 0 => {
                let message =
                    format!("a dimension of {size} does not divide among {members} members");
                return Err(invalid(message));
            }
            (Self::ReduceScatter(_), Some(size)) => *size /= members,
            (Self::AllGather, Some(size)) => *size *= members,
            _ => {}
        }
        Ok(dims.into())
    }

    fn begin_as<T: Element + WithDType>(
        self,
        members: &Communicator,
        tensor: &Tensor,
        shape: Shape,
    ) -> Result<Running> {
        let input = float::read(&tensor.detach(), <[T]>::to_vec).map_err(error)?;
        let output = || bytemuck::zeroed_vec::<T>(shape.elem_count());
        let running = match self {
            Self::AllReduce(reduction) => members.all_reduce(input, reduction).boxed(),
            Self::Broadcast(root) => members.broadcast(input, root).boxed(),
            Self::ReduceScatter(how) => members.reduce_scatter(input, output(), how).boxed(),
            Self::AllGather => members.all_gather(input, output()).boxed(),
            Self::AllToAll => members.all_to_all(input, output()).boxed(),
        };
        Ok(running.map_ok(|output| (T::to_cpu_storage_owned(output), shape)).boxed())
    }
}

//! Puts an operation into candle's graph. Its gradient is another operation.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use futures_util::future::join;
use gradwire_autograd_core::is_grad_enabled;
use gradwire_collectives::{Communicator, Reduction};
use gradwire_core::Result;

use super::operation::Operation;
use crate::engine::{SuspendingOps, anchor, wait_in_backward};
use crate::error::{error, invalid};
use crate::nn::ops::record::{Backward, record_storage};

/// Each operation's gradient has a sequence of its own, or else passes that took two in different orders
/// would mix their gradients up. The names come round after so many, since the worker keeps a counter for each.
const GRADIENT_SEQUENCES: i64 = 1024;

pub(super) fn differentiable(
    members: &Communicator,
    operation: Operation,
    tensor: &Tensor,
    dim: usize,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    let begun = begin(members, operation, tensor, dim);
    if begun.is_err() {
        // This takes the two places in the sequence, and tells the others that nothing will come.
        (0..2).for_each(|_| drop(members.all_reduce([0u8; 0], Reduction::Max)));
    }
    async { begun?.await }
}

fn begin(
    members: &Communicator,
    operation: Operation,
    tensor: &Tensor,
    dim: usize,
) -> Result<impl Future<Output = Result<Tensor>> + Send + use<>> {
    let ops = members.worker().extension::<SuspendingOps>().ok_or_else(|| {
        invalid("the worker has no engine for candle: build it with `candle::install`")
    })?;
    if operation.has_dim() && dim >= tensor.rank() {
        return Err(invalid(format!(
            "a tensor of shape {:?} has no dimension {dim}",
            tensor.dims()
        )));
    }
    let input = tensor.to_device(&Device::Cpu).and_then(|it| to_front(&it, dim)).map_err(error)?;
    let values = operation.begin(members, &input)?;

    let is_tracked = is_grad_enabled() && tensor.track_op() && tensor.dtype().is_float();
    let shape = digest(tensor.dims(), dim);
    let facts = [is_tracked.into(), ops.next_number().cast_signed(), shape, !shape];
    let facts = members.all_reduce(facts, Reduction::Max);

    let (members, tensor) = (members.clone(), tensor.clone());
    Ok(async move {
        let (values, facts) = join(values, facts).await;
        let (values, [any_is_tracked, number, greatest, least]) = (values?, facts?);
        if greatest != !least {
            let (name, shape) = (members.worker().info(), tensor.dims());
            return Err(invalid(format!(
                "the members disagree on the shape or the dimension: {name} has {shape:?} and {dim}"
            )));
        }
        let output = if any_is_tracked == 0 {
            Ok(constant(values))
        } else {
            let members = members.named(&format!("gradient {}", number % GRADIENT_SEQUENCES));
            let token = ops.token();
            // The anchor has candle track the result even if this member's input is a constant.
            record_storage(
                &[&input, &anchor()],
                values,
                Box::new(move |backward| {
                    let _ = &token;
                    let own = gradient(&members, operation, &backward)?;
                    Ok([backward.inputs[0].track_op().then_some(own), None, None])
                }),
            )
        };
        output.and_then(|it| to_front(&it, dim)?.to_device(tensor.device())).map_err(error)
    })
}

/// It is its own inverse.
fn to_front(tensor: &Tensor, dim: usize) -> candle_core::Result<Tensor> {
    if dim == 0 { Ok(tensor.clone()) } else { tensor.transpose(0, dim) }
}

fn digest(dims: &[usize], dim: usize) -> i64 {
    let mix = |digest: i64, size: &usize| (digest ^ *size as i64).wrapping_mul(0x100_0000_01b3);
    dims.iter().chain([&dim]).fold(-1, mix)
}

fn constant((storage, shape): (CpuStorage, Shape)) -> Tensor {
    Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), false)
}

fn gradient(
    members: &Communicator,
    operation: Operation,
    backward: &Backward<'_>,
) -> candle_core::Result<Tensor> {
    use Operation::*;
    use Reduction::{Mean, Sum};
    let run = |operation: Operation, tensor: &Tensor| {
        wait_in_backward(async { operation.begin(members, tensor)?.await }).map(constant)
    };
    let Backward { inputs: [input, ..], output, gradient } = *backward;
    // Gives each element's gradient to the members whose input was the extreme, in equal shares.
    let share = |gradient: Tensor, extreme: &Tensor| {
        let is_extreme = input.detach().eq(&extreme.detach())?;
        let sharers = run(AllReduce(Sum), &is_extreme.to_dtype(DType::U32)?)?;
        let shares = (&gradient / sharers.to_dtype(gradient.dtype())?)?;
        is_extreme.where_cond(&shares, &shares.zeros_like()?)
    };
    match operation {
        AllReduce(Sum | Mean) | AllToAll => run(operation, gradient),
        AllReduce(_) => share(run(AllReduce(Sum), gradient)?, output),
        Broadcast(root) if root == members.position() => run(AllReduce(Sum), gradient),
        Broadcast(_) => run(AllReduce(Sum), gradient)?.zeros_like(),
        ReduceScatter(Sum) => run(AllGather, gradient),
        ReduceScatter(Mean) => run(AllGather, gradient)? / members.size() as f64,
        ReduceScatter(_) => share(run(AllGather, gradient)?, &run(AllGather, output)?),
        AllGather => run(ReduceScatter(Sum), gradient),
    }
}

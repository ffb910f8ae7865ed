//! The collective operations on tensors, with their gradients.
//!
//! Each takes its place in the [`Communicator`]'s sequence when it is called, and gives a new tensor on the
//! input's device. All members give tensors of one shape and type.
//!
//! The gradients are those of the sum of all members' losses. If any member's input needs a gradient, so do
//! all the results. Every member must then run a backward pass through its result, in a
//! [`Context`](crate::Context) or with candle's own `backward`. That blocks, so call it from a thread that may.
//!
//! ```
//! use gradwire::candle::{WorkerExt, collectives};
//! use gradwire::candle_core::{Device, Var};
//! use gradwire::collectives::Communicator;
//!
//! # gradwire::block_on(async {
//! # let worker = gradwire::worker("solo")
//! #     .join(gradwire::Group::fixed(gradwire::LocalMeeting::new(), 0, 1)).await?;
//! let everyone = Communicator::new(&worker).await?;
//! let own = Var::new(&[[1f32, 2.0]], &Device::Cpu)?;
//! let gradient = worker.autograd(async |context| {
//!     let rows = collectives::all_gather(&everyone, &own, 0).await?;
//!     context.backward(&rows.sqr()?.sum_all()?).await?;
//!     Ok(context.gradient(&own)?.ok_or("it has no gradient")?.to_dense()?)
//! });
//! assert_eq!(gradient.await?.to_vec2::<f32>()?, [[2.0, 4.0]]);
//! # worker.shutdown().await?;
//! # Ok::<(), gradwire::Failure>(()) }).unwrap();
//! ```

mod gradients;
mod operation;

use candle_core::Tensor;
use gradwire_collectives::{Communicator, Reduction};
use gradwire_core::Result;

use self::gradients::differentiable;
use self::operation::Operation;

/// The reduction of all members' tensors. Of a minimum or maximum, those that reach it share the gradient.
pub fn all_reduce(
    members: &Communicator,
    tensor: &Tensor,
    reduction: Reduction,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    differentiable(members, Operation::AllReduce(reduction), tensor, 0)
}

/// The tensor of the member at the position `root`. The others' give only the shape and the type.
pub fn broadcast(
    members: &Communicator,
    tensor: &Tensor,
    root: usize,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    differentiable(members, Operation::Broadcast(root), tensor, 0)
}

/// This member's part of the reduction of all members' tensors, which is cut into equal parts along `dim`.
pub fn reduce_scatter(
    members: &Communicator,
    tensor: &Tensor,
    dim: usize,
    reduction: Reduction,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    differentiable(members, Operation::ReduceScatter(reduction), tensor, dim)
}

/// All members' tensors, joined along `dim` in the order of their positions.
pub fn all_gather(
    members: &Communicator,
    tensor: &Tensor,
    dim: usize,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    differentiable(members, Operation::AllGather, tensor, dim)
}

/// Cuts the tensor along `dim` into an equal part for each member, and joins those that come for this one.
pub fn all_to_all(
    members: &Communicator,
    tensor: &Tensor,
    dim: usize,
) -> impl Future<Output = Result<Tensor>> + Send + use<> {
    differentiable(members, Operation::AllToAll, tensor, dim)
}

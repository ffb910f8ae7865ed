//! All-reduce and the other collective operations, on plain buffers.
//!
//! Programs use this crate as `gradwire::collectives`, and `gradwire::worker` has [installed](install) it.
//! A [`Communicator`] has the operations.
//!
//! ```
//! use gradwire_collectives::{Communicator, Reduction};
//! # use gradwire_core::{Result, Worker};
//!
//! async fn average(worker: &Worker, gradients: &mut [f32]) -> Result<()> {
//!     let everyone = Communicator::new(worker).await?;
//!     everyone.all_reduce(gradients, Reduction::Mean).await?;
//!     Ok(())
//! }
//! ```

// Each layer uses only those to its right:
// `replica` → `communicator` → `algorithms` → `exchange` → `signature` → `reduction` → `element`.
mod algorithms;
mod communicator;
mod element;
mod exchange;
mod reduction;
pub mod replica;
mod signature;

pub use communicator::Communicator;
pub use element::Element;
pub use half::{bf16, f16};
pub use reduction::Reduction;

/// Lets the worker that `builder` makes take part in collective operations.
pub fn install(builder: gradwire_core::Builder) -> gradwire_core::Builder {
    exchange::install(builder)
}

//! Data-parallel training of the weights of an optimizer.
//!
//! Each file uses only those before it: [`owner`], [`parts`], [`state`], [`handle`], [`local`] and [`distributed`].

mod distributed;
mod handle;
mod local;
mod owner;
mod parts;
mod state;

pub use self::handle::{Replica, ShardLoss};
pub(super) use self::owner::serve;
pub use self::state::Replicable;

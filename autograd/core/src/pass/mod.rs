//! The distributed backward pass.
//!
//! A gradient for an edge is differentiated as soon as it arrives, unless the edge's graph overlaps
//! that of others on the same worker (see [`overlaps`](crate::context::overlaps)). Such a group waits until it
//! is complete, or until [`discovery`] has told which of its edges the loss reaches; those then share
//! one [`sweep`]. A gradient message is answered when all the work that it caused has ended (see
//! [`drive`]), so the pass is over when the first worker has its answers.
//!
//! Each file uses only those before it: [`protocol`], [`discovery`], [`seeds`], [`progress`], [`sweep`],
//! [`state`], [`drive`], [`entry`].

mod discovery;
mod drive;
mod entry;
mod progress;
mod protocol;
mod seeds;
mod state;
mod sweep;

pub(crate) use self::entry::{run, serve, start_on_owner};

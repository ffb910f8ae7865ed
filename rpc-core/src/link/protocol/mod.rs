//! The protocol of one link. Nothing here does I/O or reads a clock: bytes, events and the time go
//! in, and bytes and [`Effect`]s come out.

mod batch;
mod budget;
mod calls;
mod decoder;
mod frame;
mod outbox;
mod reassembly;
mod serving;
mod session;
mod streak;
#[cfg(test)]
pub(super) mod tests;
mod window;

pub(super) use batch::Batch;
pub(super) use budget::Budgets;
pub(super) use decoder::Decoder;
pub use frame::{FrameHeader, FrameType, request_kind};
pub(super) use session::{Effect, Session};

/// How a peer broke the protocol. It ends the link.
pub(super) type Violation = &'static str;

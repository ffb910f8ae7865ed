//! The protocol with no I/O: two sessions, stepped by hand.

mod cancelling;
mod chunks;
mod closing;
mod credit;
mod handlers;
mod pair;
mod recordings;
mod violations;

pub(in crate::link) use recordings::recording;

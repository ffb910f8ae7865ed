//! Typed functions: declaring them, calling them and serving them.

pub(crate) mod destination;
pub(crate) mod function;
pub(crate) mod handler;
pub(crate) mod incoming;
pub(crate) mod outgoing;
mod stamp;

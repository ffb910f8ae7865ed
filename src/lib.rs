//! gradwire.

pub mod runtime;

pub use gradwire_core::*;

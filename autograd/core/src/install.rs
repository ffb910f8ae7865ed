//! Puts the parts together on a worker.

use std::sync::Arc;

use gradwire_core::Builder;

use crate::context::release;
use crate::context::state::WorkerState;
use crate::engine::Engine;
use crate::pass;

/// Gives the worker that `builder` makes gradient contexts for the engine `E`.
///
/// A worker has one engine, and all workers that share a context must have the same.
pub fn install<E: Engine>(builder: Builder) -> Builder {
    let builder = builder.extension(Arc::new(WorkerState::<E>::new()));
    pass::serve::<E>(release::serve::<E>(builder))
}

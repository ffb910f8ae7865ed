//! Counts the ops whose `bwd` waits for other workers.
//!
//! A sweep that has all its seeds runs on the executor, where nothing may wait. candle does not show which
//! ops a graph has, so while a worker has any of these, all its sweeps run as coroutines.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gradwire_core::{Extension, Worker};

#[derive(Default)]
pub(crate) struct SuspendingOps {
    /// Each op has a clone.
    alive: Arc<()>,
    numbered: AtomicU64,
}

impl Extension for SuspendingOps {}

impl SuspendingOps {
    pub(super) fn exist_on(worker: &Worker) -> bool {
        worker.extension::<Self>().is_some_and(|ops| Arc::strong_count(&ops.alive) > 1)
    }

    /// What such an op must keep.
    pub(crate) fn token(&self) -> Arc<()> {
        self.alive.clone()
    }

    /// A greater number each time.
    pub(crate) fn next_number(&self) -> u64 {
        self.numbered.fetch_add(1, Relaxed)
    }
}

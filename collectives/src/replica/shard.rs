//! One shard of a step, as the model sees it.

use std::fmt;
use std::sync::Arc;

use gradwire_core::Result;
use parking_lot::Mutex;

use super::layout::Values;
use super::sums::Sums;

/// A piece of the global batch that this replica is to compute, and where its gradients go.
///
/// Clones can go to hooks and other threads. They fail once the shard's computation has ended.
#[derive(Clone)]
pub struct Shard {
    pub(super) sums: Arc<Mutex<Sums>>,
    pub(super) ticket: u64,
    pub(super) index: usize,
}

impl Shard {
    /// Which of the step's shards it is.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Says what it counts for among the shards, such as its number of rows, in place of 1.
    ///
    /// Set it before anything is added. With a weight of 0, its terms and its loss are ignored.
    pub fn set_weight(&self, weight: f64) -> Result<()> {
        self.sums.lock().set_weight(self.ticket, weight)
    }

    /// Adds a term to the [`Part`](super::Part) of that index.
    ///
    /// Add each as soon as the backward pass has it, in any order: a bucket's reduction starts when its
    /// parts have had as many terms as in earlier shards. One more is still right, but costs a second reduction.
    pub fn add(&self, part: usize, term: Values<'_>) -> Result<()> {
        self.sums.lock().add(self.ticket, part, term)
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard").field("index", &self.index).finish_non_exhaustive()
    }
}

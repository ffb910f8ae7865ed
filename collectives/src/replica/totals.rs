//! What a step gives the model, and what a replica asks of that.

use gradwire_core::Failure;

use super::layout::{Array, Layout, Values};

/// What every replica has a copy of: the weights, the optimizer's state, and whatever else training depends on.
///
/// If [`apply`](Self::apply) or [`load`](Self::load) fails, this copy may differ from the others, so the
/// replica leaves its group.
pub trait State {
    /// Updates the weights. Equal states must stay equal, bit for bit.
    fn apply(&mut self, totals: Totals<'_>) -> impl Future<Output = Result<(), Failure>>;

    /// All of it, for a newcomer.
    fn save(&mut self) -> impl Future<Output = Result<Vec<u8>, Failure>>;

    /// Becomes what another replica has [saved](Self::save).
    fn load(&mut self, saved: Vec<u8>) -> impl Future<Output = Result<(), Failure>>;

    /// A hash of the weights. A newcomer's must be its donor's, and at the end all must have the same.
    fn digest(&mut self) -> impl Future<Output = Result<u64, Failure>>;
}

/// The sums over all shards of a step. They have the same bits on every replica.
#[derive(Clone, Copy, Debug)]
pub struct Totals<'a> {
    pub(super) layout: &'a Layout,
    pub(super) buckets: &'a [Option<Array>],
    pub(super) is_used: &'a [bool],
    pub(super) weight: f64,
}

impl<'a> Totals<'a> {
    /// The sum of what was added to `part`, each term times its shard's weight. It is `None` if nothing was.
    pub fn sum(&self, part: usize) -> Option<Values<'a>> {
        let place = self.layout.places.get(part).filter(|_| self.is_used[part])?;
        Some(self.buckets[place.bucket].as_ref()?.slice(place.range.clone()))
    }

    /// The sum of the shards' weights, which is more than zero. Divide by it for a mean.
    pub fn weight(&self) -> f64 {
        self.weight
    }
}

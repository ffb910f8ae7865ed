//! Some of the received tensors that each edge reaches, so that discovery need not walk for each.
//!
//! If many edges share a large graph, as a decoder's steps share the encoder, and are discovered one
//! after another, a walk for each is quadratic. An engine cannot be told to skip what it has seen.
//! But one walk from all edges names, for every received tensor, one edge that reaches it. In a
//! random order that is any of them, so a few such walks find the edges that discovery needs.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::engine::TensorId;
use crate::ids::EdgeSerial;

/// How many edges are remembered for each received tensor, on average.
const MOST_FOR_A_TENSOR: usize = 64;

#[derive(Default)]
pub(crate) struct Samples {
    reaches: BTreeSet<(EdgeSerial, TensorId)>,
    sampled_until: EdgeSerial,
    /// How many operations discovery has visited since the latest sample.
    visits: usize,
    taken: u64,
}

impl Samples {
    /// Some of the received tensors under `serial`, if it has been in a sample.
    pub(crate) fn under(&self, serial: EdgeSerial) -> Option<impl Iterator<Item = TensorId>> {
        let known = self.reaches.range((serial, TensorId(0))..=(serial, TensorId(u64::MAX)));
        (serial < self.sampled_until).then(|| known.map(|(_, tensor)| *tensor))
    }

    /// Counts a walk of discovery. Once those have cost more than one over all `operations`, it
    /// gives the order in which to walk `held` for the next sample.
    pub(crate) fn count(
        &mut self,
        visits: usize,
        operations: usize,
        held: &BTreeSet<EdgeSerial>,
    ) -> Option<Vec<EdgeSerial>> {
        self.visits += visits;
        if held.len() < 2 || self.visits <= operations.max(held.len()) {
            return None;
        }
        (self.visits, self.taken) = (0, self.taken + 1);
        // Not seeded by chance, so that a simulation repeats.
        let (hasher, mut order) = (BuildHasherDefault::<DefaultHasher>::new(), Vec::new());
        order.extend(held);
        order.sort_by_cached_key(|serial| hasher.hash_one((self.taken, *serial)));
        Some(order)
    }

    /// Takes in what a walk in `order` has found, on a worker that has `received` tensors.
    pub(crate) fn add(
        &mut self,
        order: &[EdgeSerial],
        found: impl Iterator<Item = (EdgeSerial, TensorId)>,
        received: usize,
    ) {
        if self.reaches.len() > MOST_FOR_A_TENSOR * received {
            self.reaches.clear();
        }
        self.reaches.extend(found);
        let until = order.iter().max().map(|last| last.next());
        self.sampled_until = self.sampled_until.max(until.unwrap_or_default());
    }
}

//! Which of a worker's edges must be differentiated together, because their graphs overlap.
//!
//! Finding the exact overlaps takes a walk for each edge, which is quadratic. Two walks find, for
//! every operation, the first and the last edge that reach it, and all edges from the one to the
//! other go in one *span*. That may join more than it must, which costs only some parallelism.
//!
//! Leaving edges out can only split spans. So a [`Plan`] of the edges that a loss reaches never
//! crosses the end of any span that the worker has meanwhile, and no group is run twice.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use gradwire_core::Result;
use rustc_hash::FxHashMap;

use crate::engine::{Engine, Held, TensorId};
use crate::ids::EdgeSerial;

pub(crate) type Span = RangeInclusive<EdgeSerial>;

/// Starting afresh is not worth it for fewer operations.
const FEWEST_TO_FORGET: usize = 1024;

/// The operations under some edges.
pub(crate) struct Walk {
    /// Each with the first edge that reaches it.
    first: Vec<(TensorId, EdgeSerial)>,
    /// Each with the last, unless there is only one edge.
    last: Vec<(TensorId, EdgeSerial)>,
}

impl Walk {
    /// Walks from `serials`, which ascend, and which begin at `roots`.
    pub(crate) fn new<E: Engine>(serials: &[EdgeSerial], mut roots: Held<E>) -> Result<Self> {
        let (mut first, mut last) = (Vec::new(), Vec::new());
        E::trace(&roots, |root, tensor| first.push((tensor, serials[root])))?;
        if serials.len() > 1 {
            roots.reverse();
            E::trace(&roots, |root, tensor| {
                last.push((tensor, serials[serials.len() - 1 - root]))
            })?;
        }
        Ok(Self { first, last })
    }
}

/// Edges that are to be walked.
pub(crate) struct Batch {
    pub(crate) serials: Vec<EdgeSerial>,
    /// Whether they are all that are held, so that what was known before can be forgotten.
    is_whole: bool,
}

/// What is known of the graphs under a worker's edges. It grows with them, so that a pass walks only
/// those that are new, however many others are still held.
#[derive(Default)]
pub(crate) struct Overlaps {
    /// The edges with a graph that has not been freed.
    held: BTreeSet<EdgeSerial>,
    /// The last edge of each span, by its first. An edge in none stands alone.
    spans: BTreeMap<EdgeSerial, EdgeSerial>,
    /// For each operation, an edge in the span of all held edges that reach it.
    reached_by: FxHashMap<TensorId, EdgeSerial>,
    walked_until: EdgeSerial,
    /// How many operations there were after the latest whole batch.
    fresh_operations: usize,
}

impl Overlaps {
    pub(crate) fn hold(&mut self, serial: EdgeSerial) {
        self.held.insert(serial);
    }

    /// Says whether the edge was held.
    pub(crate) fn free(&mut self, serial: EdgeSerial) -> bool {
        self.held.remove(&serial)
    }

    pub(crate) fn held(&self) -> &BTreeSet<EdgeSerial> {
        &self.held
    }

    /// About how many operations the held edges reach.
    pub(crate) fn operations(&self) -> usize {
        self.reached_by.len()
    }

    pub(crate) fn span(&self, serial: EdgeSerial) -> Span {
        match self.spans.range(..=serial).next_back() {
            Some((&first, &last)) if serial <= last => first..=last,
            _ => serial..=serial,
        }
    }

    /// Where the first span begins that one of `operations` lies under.
    pub(crate) fn earliest_over(&self, operations: &[TensorId]) -> Option<EdgeSerial> {
        let mut edges: Vec<_> =
            operations.iter().filter_map(|it| self.reached_by.get(it)).collect();
        edges.sort_unstable();
        let edge = edges.into_iter().find(|&&edge| self.is_in_held_span(edge))?;
        Some(*self.span(*edge).start())
    }

    /// What must be walked for the spans to be up to date.
    pub(crate) fn next_batch(&self) -> Option<Batch> {
        self.held.range(self.walked_until..).next()?;
        // The operations of freed edges pile up. Doubling pays for walking the rest again.
        let is_whole = self.reached_by.is_empty()
            || self.reached_by.len() > 2 * self.fresh_operations + FEWEST_TO_FORGET;
        let from = if is_whole { EdgeSerial::default() } else { self.walked_until };
        Some(Batch { serials: self.held.range(from..).copied().collect(), is_whole })
    }

    /// Takes in the walk of `batch`. Other passes may have added theirs since, and freed edges.
    pub(crate) fn add(&mut self, batch: &Batch, walk: &Walk) {
        let until = batch.serials.last().map_or(self.walked_until, |last| last.next());
        if batch.is_whole && until >= self.walked_until {
            (self.spans, self.reached_by) = Default::default();
            self.fresh_operations = walk.first.len();
        }
        self.walked_until = self.walked_until.max(until);
        self.merge(walk);
    }

    fn merge(&mut self, walk: &Walk) {
        self.reached_by.reserve(walk.first.len());
        // A batch's own edges are joined even if they have been freed: those between may not have.
        for (visits, is_within_batch) in [(&walk.first, false), (&walk.last, true)] {
            let mut joined = None;
            for &(operation, edge) in visits {
                let Some(other) = self.reached_by.insert(operation, edge) else { continue };
                if other != edge
                    && joined.replace((other, edge)) != Some((other, edge))
                    && (is_within_batch || self.is_in_held_span(other))
                {
                    self.join(other.min(edge), other.max(edge));
                }
            }
        }
    }

    fn is_in_held_span(&self, serial: EdgeSerial) -> bool {
        self.held.range(self.span(serial)).next().is_some()
    }

    fn join(&mut self, earlier: EdgeSerial, later: EdgeSerial) {
        let (first, last) = (*self.span(earlier).start(), *self.span(later).end());
        self.spans.extract_if(first..=last, |_, _| true).for_each(drop);
        self.spans.insert(first, last);
    }
}

/// The groups of just those edges that a pass is sure to reach.
#[derive(Default)]
pub(crate) struct Plan(Overlaps);

impl Plan {
    /// Groups `serials`, which ascend, and which begin at `roots`.
    pub(crate) fn new<E: Engine>(serials: &[EdgeSerial], roots: Held<E>) -> Result<Self> {
        if serials.len() < 2 {
            return Ok(Self::default());
        }
        let mut overlaps =
            Overlaps { held: serials.iter().copied().collect(), ..Overlaps::default() };
        overlaps.merge(&Walk::new(serials, roots)?);
        overlaps.reached_by = FxHashMap::default();
        Ok(Self(overlaps))
    }

    /// The edges that share a sweep with `serial`, itself included, unless it stands alone.
    pub(crate) fn group(&self, serial: EdgeSerial) -> Option<Vec<EdgeSerial>> {
        let span = self.0.span(serial);
        (span.start() != span.end() && self.0.held.contains(&serial))
            .then(|| self.0.held.range(span).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The operations that each edge reaches, by serial.
    #[derive(Default)]
    struct Graphs(Vec<Vec<u64>>, Overlaps);

    impl Graphs {
        fn send(&mut self, operations: impl IntoIterator<Item = u64>) -> EdgeSerial {
            let serial = EdgeSerial(self.0.len() as u64);
            self.0.push(operations.into_iter().collect());
            self.1.hold(serial);
            serial
        }

        fn walk(&self, batch: &Batch) -> Walk {
            let visits = |serials: &mut dyn Iterator<Item = &EdgeSerial>| {
                let mut seen = BTreeSet::new();
                serials
                    .flat_map(|&edge| self.0[edge.0 as usize].iter().map(move |&it| (it, edge)))
                    .filter_map(|(it, edge)| seen.insert(it).then_some((TensorId(it), edge)))
                    .collect()
            };
            let (first, last) =
                (visits(&mut batch.serials.iter()), visits(&mut batch.serials.iter().rev()));
            Walk { first, last }
        }

        /// Says how many operations it walked.
        fn update(&mut self) -> usize {
            let batch = self.1.next_batch().unwrap();
            let walk = self.walk(&batch);
            self.1.add(&batch, &walk);
            walk.first.len()
        }

        fn spans(&self) -> Vec<(u64, u64)> {
            self.1.spans.iter().map(|(first, last)| (first.0, last.0)).collect()
        }
    }

    #[test]
    fn spans_are_the_same_however_the_edges_are_batched() {
        let edges: [&[u64]; 7] = [&[0], &[1], &[1, 2], &[2], &[3], &[4], &[4, 5]];
        for size in 1..=edges.len() {
            let mut graphs = Graphs::default();
            for batch in edges.chunks(size) {
                batch.iter().for_each(|edge| _ = graphs.send(edge.iter().copied()));
                graphs.update();
            }
            assert_eq!(graphs.spans(), [(1, 3), (5, 6)]);
            assert_eq!(graphs.1.earliest_over(&[9, 5, 2].map(TensorId)), Some(EdgeSerial(1)));
        }
    }

    #[test]
    fn an_edge_that_is_freed_during_a_walk_hides_no_overlap() {
        let mut graphs = Graphs::default();
        let [first, ..] = [(); 3].map(|()| graphs.send([0]));
        let batch = graphs.1.next_batch().unwrap();
        let walk = graphs.walk(&batch);
        graphs.1.free(first);
        graphs.1.add(&batch, &walk);
        assert_eq!(graphs.spans(), [(0, 2)]);
    }

    #[test]
    fn held_edges_are_seldom_walked_again_and_freed_ones_are_forgotten() {
        let (mut holding, mut freeing, mut walked) = (Graphs::default(), Graphs::default(), 0);
        for step in 0..2000 {
            holding.send(10 * step..10 * step + 10);
            walked += holding.update();
            let serial = freeing.send(10 * step..10 * step + 10);
            freeing.update();
            freeing.1.free(serial);
            assert!(freeing.1.operations() < 2 * FEWEST_TO_FORGET);
        }
        assert!(walked <= 3 * 20_000, "{walked}");
    }
}

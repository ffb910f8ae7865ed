//! Remembers which of other workers' contexts have closed, in bounded memory.

use std::collections::BTreeMap;
use std::ops::Range;

use gradwire_core::{Incarnation, WorkerInfo};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::ids::{ContextId, ContextSerial};

/// How many ranges are tolerated before the opener is asked to fill the gaps.
const FEWEST_TO_COMPACT: usize = 256;

/// After hearing of this many new openers, a worker looks which of the earlier ones are still members.
const OPENERS_BETWEEN_PRUNINGS: usize = 256;

/// An opener's account of all its contexts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct OpenContexts {
    /// How many it has opened.
    pub(super) opened: u64,
    /// Which of them are still open, in order.
    pub(super) open: Vec<ContextSerial>,
}

/// The contexts that are known to have closed, by opener.
#[derive(Default)]
pub(super) struct ClosedContexts {
    by_opener: FxHashMap<Incarnation, Closed>,
    new_openers: usize,
}

impl ClosedContexts {
    pub(super) fn contains(&self, id: ContextId) -> bool {
        self.by_opener.get(&id.opener).is_some_and(|closed| closed.contains(id.serial.0))
    }

    /// Adds `id`, and says whether to ask its opener which contexts are open.
    pub(super) fn insert(
        &mut self,
        id: ContextId,
        roster: impl FnOnce() -> Vec<WorkerInfo>,
    ) -> bool {
        self.new_openers += usize::from(!self.by_opener.contains_key(&id.opener));
        if self.new_openers == OPENERS_BETWEEN_PRUNINGS {
            self.new_openers = 0;
            // Nobody reports the end of an opener that only ever reached this worker through others.
            // One that has just gone may still have requests under way, so it is kept for a round.
            let members: FxHashSet<_> = roster().iter().map(WorkerInfo::incarnation).collect();
            self.by_opener.retain(|opener, closed| {
                members.contains(opener) || !std::mem::replace(&mut closed.absent, true)
            });
        }
        self.by_opener.entry(id.opener).or_default().insert(id.serial.0)
    }

    /// Adds every context that `opener` has had, but those in `open`.
    pub(super) fn learn(&mut self, opener: Incarnation, open: &OpenContexts) {
        self.by_opener.entry(opener).or_default().learn(open);
    }

    pub(super) fn forget(&mut self, opener: Incarnation) {
        self.by_opener.remove(&opener);
    }
}

/// One opener's serials, as ranges that do not touch.
///
/// A worker hears only of the contexts that reached it, which leaves gaps. [`OpenContexts`] fills all
/// but the contexts that are still open, so their number bounds the ranges.
struct Closed {
    /// Each range's end, by its start.
    ranges: BTreeMap<u64, u64>,
    /// `None` while the opener is being asked.
    compact_at: Option<usize>,
    /// Whether the opener has been found missing from the roster.
    absent: bool,
}

impl Default for Closed {
    fn default() -> Self {
        Self { ranges: BTreeMap::new(), compact_at: Some(FEWEST_TO_COMPACT), absent: false }
    }
}

impl Closed {
    fn contains(&self, serial: u64) -> bool {
        self.ranges.range(..=serial).next_back().is_some_and(|(_, &end)| serial < end)
    }

    /// Adds `serial`, and says whether to ask the opener now.
    fn insert(&mut self, serial: u64) -> bool {
        self.insert_range(serial..serial.saturating_add(1));
        self.compact_at.take_if(|limit| self.ranges.len() >= *limit).is_some()
    }

    fn learn(&mut self, contexts: &OpenContexts) {
        let mut start = 0;
        for open in contexts.open.iter().map(|serial| serial.0).chain([contexts.opened]) {
            self.insert_range(start..open);
            start = open.saturating_add(1);
        }
        self.compact_at = Some(FEWEST_TO_COMPACT.max(2 * (contexts.open.len() + 1)));
    }

    fn insert_range(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&other_start, &other_end)) =
            self.ranges.range(..=end).next_back().filter(|(_, other_end)| **other_end >= start)
        {
            self.ranges.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.ranges.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_gaps_stay() {
        let mut closed = Closed::default();
        for serial in [5, 3, 4, 4, 9] {
            closed.insert(serial);
        }
        let found: Vec<u64> = (0..12).filter(|&serial| closed.contains(serial)).collect();
        assert_eq!((found, closed.ranges.len()), (vec![3, 4, 5, 9], 2));
    }

    #[test]
    fn memory_is_bounded_although_one_context_never_closes_and_most_go_elsewhere() {
        let (mut closed, mut most) = (Closed::default(), 0);
        for serial in (1..300_000).step_by(3) {
            if closed.insert(serial) {
                let open = vec![ContextSerial(0), ContextSerial(serial + 1)];
                closed.learn(&OpenContexts { opened: serial + 2, open });
            }
            most = most.max(closed.ranges.len());
            assert!(closed.contains(serial) && closed.contains(1));
            assert!(!closed.contains(0) && !closed.contains(serial + 1));
        }
        assert_eq!(most, FEWEST_TO_COMPACT - 1);
    }

    #[test]
    fn openers_that_have_left_the_group_are_forgotten_in_time() {
        let mut closed = ClosedContexts::default();
        let member = WorkerInfo::new("a", 0, Incarnation(0)).unwrap();
        for opener in 0..10_000 {
            closed.insert((Incarnation(opener), 7).into(), || vec![member.clone()]);
            assert!(closed.by_opener.len() <= 2 * OPENERS_BETWEEN_PRUNINGS + 1);
            for kept in [0, opener, opener.saturating_sub(200)] {
                assert!(closed.contains((Incarnation(kept), 7).into()));
            }
        }
    }
}

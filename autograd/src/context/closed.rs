//! Remembers which of one opener's contexts have closed, in bounded memory.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How many ranges are tolerated before the opener is asked to fill the gaps.
const FEWEST_TO_COMPACT: usize = 256;

/// An opener's account of all its contexts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Census {
    /// How many it has opened.
    pub(crate) opened: u64,
    /// Which of them are still open, in order.
    pub(crate) open: Vec<u64>,
}

/// Serials, as ranges that do not touch.
///
/// A worker hears only of the contexts that reached it, which leaves gaps. A [`Census`] fills all
/// but the contexts that are still open, so their number bounds the ranges.
pub(crate) struct Closed {
    /// Each range's end, by its start.
    ranges: BTreeMap<u64, u64>,
    /// `None` while a census is on its way.
    compact_at: Option<usize>,
    /// Whether the opener has been found missing from the roster.
    pub(super) absent: bool,
}

impl Default for Closed {
    fn default() -> Self {
        Self { ranges: BTreeMap::new(), compact_at: Some(FEWEST_TO_COMPACT), absent: false }
    }
}

impl Closed {
    pub(crate) fn contains(&self, serial: u64) -> bool {
        self.ranges.range(..=serial).next_back().is_some_and(|(_, &end)| serial < end)
    }

    /// Adds `serial`, and says whether to ask for a census now.
    pub(crate) fn insert(&mut self, serial: u64) -> bool {
        self.insert_range(serial..serial.saturating_add(1));
        self.compact_at.take_if(|limit| self.ranges.len() >= *limit).is_some()
    }

    pub(crate) fn learn(&mut self, census: &Census) {
        let mut start = 0;
        for &open in census.open.iter().chain([&census.opened]) {
            self.insert_range(start..open);
            start = open.saturating_add(1);
        }
        self.compact_at = Some(FEWEST_TO_COMPACT.max(2 * (census.open.len() + 1)));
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
                closed.learn(&Census { opened: serial + 2, open: vec![0, serial + 1] });
            }
            most = most.max(closed.ranges.len());
            assert!(closed.contains(serial) && closed.contains(1));
            assert!(!closed.contains(0) && !closed.contains(serial + 1));
        }
        assert_eq!(most, FEWEST_TO_COMPACT - 1);
    }
}

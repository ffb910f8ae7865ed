//! Which of a worker's edges must be differentiated together, because their graphs overlap.
//!
//! Finding the exact overlaps takes a walk for each edge, which is quadratic. Two walks find, for
//! every operation, the first and the last edge that reach it, and all edges from the one to the
//! other go in one group. That may join more than it must, which costs only some parallelism.
//!
//! Leaving edges out can only split groups. So a plan of the edges that a loss reaches fits inside
//! every plan that the worker may have made meanwhile, and no group is run twice.

use gradwire_core::Result;
use rustc_hash::FxHashMap;

use crate::engine::{Engine, Held};
use crate::ids::EdgeSerial;

/// Groups of two or more edges, all in the order of time. An edge in no group stands alone.
#[derive(Default)]
pub(crate) struct Plan {
    groups: Vec<Vec<EdgeSerial>>,
}

impl Plan {
    /// Groups `serials`, which ascend, and which begin at `roots`.
    pub(crate) fn new<E: Engine>(serials: &[EdgeSerial], mut roots: Held<E>) -> Result<Self> {
        if serials.len() < 2 {
            return Ok(Self::default());
        }
        let mut first_root = FxHashMap::default();
        E::trace(&roots, |root, tensor| {
            first_root.insert(tensor, root);
        })?;
        let mut overlaps_until: Vec<usize> = (0..serials.len()).collect();
        roots.reverse();
        E::trace(&roots, |from_the_end, tensor| {
            if let Some(&first) = first_root.get(&tensor) {
                let last = serials.len() - 1 - from_the_end;
                overlaps_until[first] = overlaps_until[first].max(last);
            }
        })?;
        Ok(Self::from_overlaps(serials, &overlaps_until))
    }

    fn from_overlaps(serials: &[EdgeSerial], overlaps_until: &[usize]) -> Self {
        let (mut groups, mut start, mut end) = (Vec::new(), 0, 0);
        for (index, &until) in overlaps_until.iter().enumerate() {
            end = end.max(until);
            if index == end {
                groups.extend((start < end).then(|| serials[start..=end].to_vec()));
                start = end + 1;
            }
        }
        Self { groups }
    }

    /// The group that `serial` is in.
    pub(crate) fn group(&self, serial: EdgeSerial) -> Option<&[EdgeSerial]> {
        let group =
            &self.groups[self.groups.partition_point(|group| group[0] <= serial).checked_sub(1)?];
        group.binary_search(&serial).is_ok().then_some(group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_spans_merge_and_the_rest_stand_alone() {
        let plan =
            Plan::from_overlaps(&[1, 2, 4, 5, 6, 7, 9].map(EdgeSerial), &[0, 2, 3, 3, 4, 6, 6]);
        let groups: Vec<_> = (0..10).map(|serial| plan.group(EdgeSerial(serial))).collect();
        let (first, second) = ([2, 4, 5].map(EdgeSerial), [7, 9].map(EdgeSerial));
        let (first, second) = (Some(&first[..]), Some(&second[..]));
        assert_eq!(groups, [None, None, first, None, first, first, None, second, None, second]);
    }
}

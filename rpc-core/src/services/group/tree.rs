//! The tree along which the members of a set talk, so that none talks to all.
//!
//! A subtree is a range of positions whose first is its root. Values that are joined on their way up
//! are therefore in order.

use std::ops::Range;

/// Up to one more than this, a set is a star.
const FAN_OUT: usize = 8;

/// One position's place in the tree.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Branch {
    pub(super) position: usize,
    pub(super) parent: Option<usize>,
    /// The subtree of each child.
    pub(super) children: Vec<Range<usize>>,
}

impl Branch {
    pub(super) fn new(position: usize, size: usize) -> Self {
        let (mut subtree, mut parent) = (0..size, None);
        while let Some(below) = children(subtree.clone()).find(|it| it.contains(&position)) {
            (parent, subtree) = (Some(subtree.start), below);
        }
        Self { position, parent, children: children(subtree).collect() }
    }

    /// The place in a tree of one level, however large.
    pub(super) fn of_star(position: usize, size: usize) -> Self {
        let leaves = (1..size).filter(|_| position == 0).map(|leaf| leaf..leaf + 1);
        Self { position, parent: (position > 0).then_some(0), children: leaves.collect() }
    }
}

pub(super) fn is_star(size: usize) -> bool {
    size <= FAN_OUT + 1
}

fn children(subtree: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let (first, below) = (subtree.start + 1, subtree.len().saturating_sub(1));
    let count = below.min(FAN_OUT);
    (0..count).map(move |child| first + child * below / count..first + (child + 1) * below / count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_and_children_agree_and_the_tree_is_shallow() {
        for (size, depth) in [(1, 0), (2, 1), (9, 1), (10, 2), (73, 2), (74, 3), (1000, 4)] {
            let all = Vec::from_iter((0..size).map(|position| Branch::new(position, size)));
            for branch in &all {
                let below = all.iter().filter(|it| it.parent == Some(branch.position));
                let heads = branch.children.iter().map(|subtree| subtree.start);
                assert!(below.map(|it| it.position).eq(heads), "{branch:?} of {size}");
            }
            let ancestors =
                |branch| std::iter::successors(Some(branch), |it: &&Branch| Some(&all[it.parent?]));
            assert_eq!(all.iter().map(|it| ancestors(it).count() - 1).max(), Some(depth));
            assert_eq!(is_star(size), depth <= 1);
        }
    }
}

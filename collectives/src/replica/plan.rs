//! Who applies, copies and computes what, once the replicas of a view have said where they stand.
//!
//! Every replica draws these conclusions from the same list, so they need not be sent.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

/// What a replica's state is worth. A later one counts for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Standing {
    /// It came to a running group, and has yet to copy.
    Newcomer,
    /// It founded the group, and has only its own first weights.
    Founder,
    /// It has the weights that the replicas agree on.
    Member,
    /// It knows that all members have ended their training.
    Finished,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) standing: Standing,
    /// Of its layout.
    pub(super) fingerprint: u64,
    /// How many it has applied.
    pub(super) steps: u64,
    /// Whether it has voted for the next step, and so holds all of its result.
    pub(super) is_prepared: bool,
    /// The shards of the next step that its sums hold.
    pub(super) shards: Vec<usize>,
}

/// What one replica does before it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// It is up to date. If it holds a result, nobody has applied that, and it is void.
    Keep,
    /// Another has applied the step that it voted for.
    Apply,
    /// It takes the state of the replica at that position.
    Copy { donor: usize },
    /// Its model is another.
    Leave,
}

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    GoOn {
        /// How many all will have applied.
        steps: u64,
        actions: Vec<Action>,
    },
    Finished,
    /// All are newcomers.
    NoSource,
}

pub(super) fn plan(statuses: &[Status]) -> Plan {
    let worth = |status: &Status| (status.standing, status.steps);
    let best = statuses.iter().enumerate().max_by_key(|&(at, it)| (worth(it), Reverse(at)));
    let (first, source) = match best {
        Some((_, it)) if it.standing == Standing::Finished => return Plan::Finished,
        Some((first, it)) if it.standing != Standing::Newcomer => (first, it),
        _ => return Plan::NoSource,
    };
    // Founders that are equally far may still differ.
    let is_current = |at: usize| {
        at == first || source.standing == Standing::Member && worth(&statuses[at]) == worth(source)
    };
    let donors = Vec::from_iter((0..statuses.len()).filter(|&at| is_current(at)));
    let mut copies = 0;
    let action = |(at, status): (usize, &Status)| {
        if status.fingerprint != source.fingerprint {
            Action::Leave
        } else if is_current(at) {
            Action::Keep
        } else if status.is_prepared && status.steps.checked_add(1) == Some(source.steps) {
            Action::Apply
        } else {
            copies += 1;
            Action::Copy { donor: donors[(copies - 1) % donors.len()] }
        }
    };
    Plan::GoOn { steps: source.steps, actions: statuses.iter().enumerate().map(action).collect() }
}

/// The shards that the replica at `position` is to compute, of `count`. Each of them `held` some already.
///
/// Those that nobody holds are dealt out in turn, since all replicas wait for the last.
pub(super) fn deal(count: usize, held: &[Vec<usize>], position: usize) -> Vec<usize> {
    let mut taken = Vec::from_iter(held.iter().flatten().copied());
    taken.sort_unstable();
    let missing = (0..count).filter(|shard| taken.binary_search(shard).is_err());
    missing.skip(position).step_by(held.len()).collect()
}

#[cfg(test)]
mod tests {
    use super::Action::{Apply, Copy, Keep, Leave};
    use super::Standing::{Finished, Founder, Member, Newcomer};
    use super::*;

    fn status(standing: Standing, steps: u64) -> Status {
        Status { standing, fingerprint: 0, steps, is_prepared: false, shards: Vec::new() }
    }

    fn prepared(steps: u64) -> Status {
        Status { is_prepared: true, ..status(Member, steps) }
    }

    fn go_on<const N: usize>(steps: u64, actions: [Action; N]) -> Plan {
        Plan::GoOn { steps, actions: actions.into() }
    }

    #[test]
    fn a_step_that_one_has_applied_is_applied_by_all_and_any_other_by_none() {
        assert_eq!(plan(&[prepared(4), status(Member, 5)]), go_on(5, [Apply, Keep]));
        assert_eq!(plan(&[prepared(4), prepared(4)]), go_on(4, [Keep, Keep]));
        assert_eq!(plan(&[prepared(3), prepared(5)]), go_on(5, [Copy { donor: 1 }, Keep]));
    }

    #[test]
    fn founders_begin_from_the_first_of_the_furthest_unless_one_has_begun() {
        let [zero, seven] = [0, 7].map(|steps| status(Founder, steps));
        let from = |donor| Copy { donor };
        assert_eq!(plan(&[zero, seven.clone(), seven.clone()]), go_on(7, [from(1), Keep, from(1)]));
        assert_eq!(plan(&[seven, status(Member, 0)]), go_on(0, [from(1), Keep]));
    }

    #[test]
    fn newcomers_are_spread_over_the_donors_and_are_never_the_source() {
        let (old, new) = (|| status(Member, 2), || status(Newcomer, 9));
        let from = |donor| Copy { donor };
        let all = [new(), old(), old(), new(), new()];
        assert_eq!(plan(&all), go_on(2, [from(1), Keep, Keep, from(2), from(1)]));
        assert_eq!(plan(&[new(), new()]), Plan::NoSource);
        assert_eq!(plan(&[new(), old(), status(Finished, 2)]), Plan::Finished);
        assert_eq!(plan(&[Status { fingerprint: 1, ..new() }, old()]), go_on(2, [Leave, Keep]));
    }

    #[test]
    fn each_missing_shard_goes_to_one_replica() {
        let held = [vec![0, 3], vec![], vec![1, 99]];
        assert_eq!([0, 1, 2].map(|at| deal(8, &held, at)), [&[2, 6][..], &[4, 7], &[5]]);
        assert_eq!(deal(1, &[vec![], vec![]], 1), [0; 0]);
    }
}

//! Which change the members' promises call for.

use std::collections::{BTreeMap, BTreeSet};

use super::Agreement;
use super::message::{Change, Member, Promise, Removal, Rounds, ViewId};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::services::group::tree;

/// So that a change fits in a small message. The others are admitted by the next.
const MOST_JOINING: usize = 64;

pub(super) fn decide(
    leader: &Agreement,
    parent: ViewId,
    mut promises: BTreeMap<WorkerInfo, Promise>,
) -> Change {
    let mut removed = Vec::new();
    for member in leader.members.iter().map(Member::info) {
        let removal = match leader.suspects.get(&member.incarnation()) {
            Some(suspicion) if suspicion.said_goodbye => Removal::Abandoned,
            Some(_) => Removal::Died,
            None if promises.get(member).is_some_and(|it| it.is_leaving) => Removal::Left,
            None => continue,
        };
        removed.push((member.clone(), removal));
    }
    let finish_through = each(promises.values().map(|promise| promise.begun), u64::min);
    removed.iter().for_each(|(member, _)| drop(promises.remove(member)));

    let mut quarrels = quarrels(&promises);
    if leader.needs_quorum {
        // Two that cannot reach each other cannot train together.
        while let Some(culprit) = most_involved(&quarrels) {
            quarrels.retain(|(accuser, accused)| *accuser != culprit && *accused != culprit);
            promises.remove(&culprit);
            removed.push((culprit, Removal::Died));
        }
    }
    let vouched = BTreeSet::from_iter(quarrels.iter().map(|(_, accused)| accused.incarnation()));
    let was_whole = leader.last.as_ref().is_none_or(|last| last.vouched.is_empty());
    let breaks_tree = was_whole && !vouched.is_empty() && !tree::is_star(leader.members.len());
    let (joined, refused) = admit(&promises);
    let reached = promises.values().flat_map(|promise| [promise.begun, promise.void_through]);
    Change {
        parent,
        author: leader.me.incarnation(),
        removed,
        joined,
        refused,
        vouched: vouched.into_iter().collect(),
        breaks_tree,
        finish_through,
        resume_after: each(promises.values().map(|promise| promise.begun), u64::min),
        void_through: each(reached, u64::max),
    }
}

fn each(all: impl Iterator<Item = Rounds>, choose: fn(u64, u64) -> u64) -> Rounds {
    all.reduce(|a, b| std::array::from_fn(|purpose| choose(a[purpose], b[purpose])))
        .unwrap_or_default()
}

/// Who suspects whom, among those who are to stay.
fn quarrels(staying: &BTreeMap<WorkerInfo, Promise>) -> Vec<(WorkerInfo, WorkerInfo)> {
    let by_id: BTreeMap<Incarnation, _> = staying.keys().map(|it| (it.incarnation(), it)).collect();
    let mut quarrels = Vec::new();
    for (accuser, promise) in staying {
        let accused = promise.suspects.iter().filter_map(|suspect| by_id.get(suspect));
        quarrels.extend(accused.map(|accused| (accuser.clone(), (*accused).clone())));
    }
    quarrels
}

/// The one in the most quarrels, so that a member with a bad network does not drive out all the others.
fn most_involved(quarrels: &[(WorkerInfo, WorkerInfo)]) -> Option<WorkerInfo> {
    let mut scores = BTreeMap::<_, (usize, usize)>::new();
    for (accuser, accused) in quarrels {
        scores.entry(accuser).or_default().0 += 1;
        let (involved, times_accused) = scores.entry(accused).or_default();
        (*involved, *times_accused) = (*involved + 1, *times_accused + 1);
    }
    scores.into_iter().max_by_key(|(_, score)| *score).map(|(member, _)| member.clone())
}

fn admit(staying: &BTreeMap<WorkerInfo, Promise>) -> (Vec<Member>, Vec<(WorkerInfo, WorkerInfo)>) {
    let (mut joined, mut refused) = (Vec::<Member>::new(), Vec::new());
    for applicant in staying.values().flat_map(|promise| &promise.applicants).take(MOST_JOINING) {
        let new = applicant.info();
        let clashes =
            |other: &&WorkerInfo| other.name() == new.name() || other.rank() == new.rank();
        if let Some(rival) = staying.keys().find(clashes) {
            refused.push((new.clone(), rival.clone()));
        // The next change shows whether a rival that is only just joining is alive.
        } else if joined.iter().map(Member::info).all(|other| !clashes(&other)) {
            joined.push(applicant.clone());
        }
    }
    (joined, refused)
}

//! The leader's side: it gathers promises, has a change accepted, and tells everyone.

use std::collections::{BTreeMap, BTreeSet};

use super::decision::decide;
use super::message::{Body, Change, Member, Minority, Promise, ViewId};
use super::{Agreement, Exit};
use crate::kernel::identity::WorkerInfo;

pub(super) enum Proposal {
    Preparing(BTreeMap<WorkerInfo, Promise>),
    Accepting(Change, BTreeSet<WorkerInfo>),
}

/// A decided change on its way. Those who stay hear of it first, so that all of them know of a
/// newcomer before it can call them, and none lists a leaver by the time that it is free to go.
pub(super) struct Installation {
    pub(super) view: ViewId,
    awaited: BTreeSet<WorkerInfo>,
    /// The change and those whom it removes, until they and the newcomers have been told.
    untold: Option<(Change, Vec<WorkerInfo>)>,
}

impl Installation {
    pub(super) fn excuse(&mut self, who: &WorkerInfo) {
        self.awaited.remove(who);
    }

    pub(super) fn is_to_tell(&self, who: &WorkerInfo) -> bool {
        self.untold.as_ref().is_some_and(|(_, removed)| removed.contains(who))
    }
}

impl Agreement {
    pub(super) fn count_vote(&mut self, from: &WorkerInfo, vote: Body) {
        match (&mut self.voting.proposal, vote) {
            (Some(Proposal::Preparing(promises)), Body::Promise(promise)) => {
                promises.insert(from.clone(), promise);
            }
            (Some(Proposal::Accepting(_, voters)), Body::Accepted) => {
                voters.insert(from.clone());
            }
            _ => {}
        }
    }

    /// Takes one step as the leader, and says whether another may follow.
    pub(super) fn lead(&mut self, view: ViewId, is_due: bool) -> bool {
        let Some(proposal) = &self.voting.proposal else {
            let may_begin = is_due && self.installation.is_none();
            if may_begin {
                self.voting.has_promised = true;
                self.voting.proposal = Some(Proposal::Preparing(BTreeMap::new()));
                self.send_to_all(view, &Body::Prepare { last: self.last.clone() });
            }
            return may_begin;
        };
        if !self.have_all_voted(proposal) {
            return false;
        }
        if !self.has_quorum() {
            let minority = Minority { reached: self.trusted().count(), of: self.members.len() };
            self.send_to_all(view, &Body::NoQuorum(minority));
            self.exit(Exit::NoQuorum(minority));
            return false;
        }
        match self.voting.proposal.take() {
            Some(Proposal::Preparing(promises)) => self.propose(view, promises),
            Some(Proposal::Accepting(change, _)) => self.announce(change),
            None => {}
        }
        true
    }

    fn have_all_voted(&self, proposal: &Proposal) -> bool {
        let (count, has_voted): (_, &dyn Fn(&WorkerInfo) -> bool) = match proposal {
            Proposal::Preparing(promises) => (promises.len(), &|who| promises.contains_key(who)),
            Proposal::Accepting(_, voters) => (voters.len(), &|who| voters.contains(who)),
        };
        // Counting first spares a large group a search for each vote.
        count + self.suspects.len() + 1 >= self.members.len()
            && self.trusted().all(|member| *member == self.me || has_voted(member))
    }

    /// Whether the members that this worker trusts are sure to be the only ones who go on.
    fn has_quorum(&self) -> bool {
        let (reached, all) = (self.trusted().count(), self.members.len());
        let has_first = self.members.first().map(Member::info) == Some(&self.me);
        !self.needs_quorum
            || 2 * reached > all
            || (2 * reached == all && has_first)
            || self.suspects.values().all(|suspicion| suspicion.is_proven)
    }

    fn propose(&mut self, view: ViewId, mut promises: BTreeMap<WorkerInfo, Promise>) {
        promises.insert(self.me.clone(), self.promise());
        // An earlier leader may have installed what was accepted from it.
        let accepted = promises.values().filter_map(|promise| promise.accepted.as_ref());
        let earlier = accepted.max_by_key(|(rank, _)| *rank).map(|(_, change)| change.clone());
        let change = earlier.unwrap_or_else(|| decide(self, view, promises));
        self.voting.accepted = Some((self.me.rank(), change.clone()));
        self.send_to_all(view, &Body::Accept(change.clone()));
        self.voting.proposal = Some(Proposal::Accepting(change, BTreeSet::new()));
    }

    fn announce(&mut self, change: Change) {
        let (staying, removed): (Vec<_>, _) =
            self.others().into_iter().partition(|other| change.removal_of(other).is_none());
        let view = change.id();
        self.waiting.clear();
        self.install(change.clone());
        staying.iter().for_each(|member| self.send(member, view, Body::Install(change.clone())));
        let (awaited, untold) = (staying.into_iter().collect(), Some((change, removed)));
        self.installation = Some(Installation { view, awaited, untold });
    }

    /// Takes an installation to its next stage, and says whether it could.
    pub(super) fn follow_installation(&mut self) -> bool {
        let Some(Installation { view, untold, .. }) =
            self.installation.take_if(|installation| installation.awaited.is_empty())
        else {
            return false;
        };
        let Some((change, removed)) = untold else { return true };
        removed.iter().for_each(|who| self.send(who, view, Body::Install(change.clone())));
        // If the view has changed again meanwhile, the newcomers have had their part in that.
        if self.view == Some(view) {
            let newcomers = change.joined.iter().map(Member::info);
            let awaited = BTreeSet::from_iter(
                newcomers.filter(|who| !self.suspects.contains_key(&who.incarnation())).cloned(),
            );
            awaited.iter().for_each(|newcomer| self.send_welcome(newcomer));
            self.installation = Some(Installation { view, awaited, untold: None });
        }
        true
    }
}

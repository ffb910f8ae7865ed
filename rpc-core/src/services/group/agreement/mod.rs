//! How the members of a changing group agree on each next view. It does no I/O and has no clock.
//!
//! Each view is decided by one instance of Paxos among the members of the view before. A member's
//! leader is the lowest rank that it does not suspect, and it heeds no other. Suspicion is final, so
//! leaders only ever go up in rank, and their ranks serve as ballots. A leader waits for every member
//! that it does not suspect, so no live member is more than one view behind.
//!
//! Messages may be repeated and overtake each other. One that is lost must end in suspicion.

mod decision;
mod leading;
pub(crate) mod message;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::leading::{Installation, Proposal};
use self::message::{Body, Change, Envelope, Member, Minority, Promise, Removal, Rounds, ViewId};
use crate::kernel::identity::{Incarnation, WorkerInfo};

/// What this worker knows of a member that it can no longer reach.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Suspicion {
    pub(crate) said_goodbye: bool,
    /// Whether it is certainly not going on elsewhere.
    pub(crate) is_proven: bool,
}

/// Why this worker is in no further view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Left,
    Dropped,
    NoQuorum(Minority),
}

#[derive(Debug)]
pub(crate) enum Output {
    Send(WorkerInfo, Envelope),
    /// The end of these must be reported.
    Watch(Vec<WorkerInfo>),
    /// The first view, with the change that made it unless it is the group's first.
    Welcomed(ViewId, Vec<Member>, Option<Change>),
    /// The next view, and its members.
    Installed(Change, Vec<WorkerInfo>),
    Exited(Exit),
}

pub(crate) struct Agreement {
    me: WorkerInfo,
    needs_quorum: bool,
    /// `None` until this worker is welcomed.
    view: Option<ViewId>,
    /// By rank.
    members: Vec<Member>,
    last: Option<Change>,
    exit: Option<Exit>,

    /// How many collectives this worker has begun. Its user must not raise it while unsettled.
    pub(crate) begun: Rounds,
    void_through: Rounds,
    suspects: BTreeMap<Incarnation, Suspicion>,
    /// The suspects that a leader has heard of, and has kept.
    vouched: BTreeSet<Incarnation>,
    applicants: BTreeMap<Incarnation, Member>,
    is_leaving: bool,
    /// The latest request or prepare of each sender that cannot be answered yet.
    waiting: BTreeMap<WorkerInfo, Envelope>,

    voting: Voting,
    installation: Option<Installation>,
    outputs: Vec<Output>,
}

/// What lasts for one view.
#[derive(Default)]
struct Voting {
    /// The leader whose members, or who itself, is being watched.
    watched: Option<Incarnation>,
    /// The leader that has been asked for a change.
    requested: Option<Incarnation>,
    has_promised: bool,
    accepted: Option<(u32, Change)>,
    proposal: Option<Proposal>,
}

impl Agreement {
    pub(crate) fn new(me: WorkerInfo, needs_quorum: bool) -> Self {
        Self {
            me,
            needs_quorum,
            view: None,
            members: Vec::new(),
            last: None,
            exit: None,
            begun: Rounds::default(),
            void_through: Rounds::default(),
            suspects: BTreeMap::new(),
            vouched: BTreeSet::new(),
            applicants: BTreeMap::new(),
            is_leaving: false,
            waiting: BTreeMap::new(),
            voting: Voting::default(),
            installation: None,
            outputs: Vec::new(),
        }
    }

    /// Does all that the inputs so far call for, and gives what is to happen, in order.
    pub(crate) fn advance(&mut self) -> Vec<Output> {
        while self.follow_installation() || self.take_part() {}
        std::mem::take(&mut self.outputs)
    }

    /// Whether no change is under way or called for, as far as this worker knows.
    pub(crate) fn is_settled(&self) -> bool {
        let is_in = self.view.is_some() && self.exit.is_none();
        is_in && !self.voting.has_promised && !self.wants_change()
    }

    /// Whether this worker is out, and nobody depends on it for news.
    pub(crate) fn is_done(&self) -> bool {
        self.exit.is_some() && self.installation.is_none()
    }

    pub(crate) fn member(&self, who: &WorkerInfo) -> Option<&Member> {
        let place = self.members.binary_search_by(|member| member.info().cmp(who));
        self.members.get(place.ok()?)
    }

    pub(crate) fn leader(&self) -> &WorkerInfo {
        self.trusted().next().unwrap_or(&self.me)
    }

    /// Starts with a view, unless this worker has one or is not in it.
    pub(crate) fn welcome(&mut self, view: ViewId, mut members: Vec<Member>, last: Option<Change>) {
        if self.view.is_some() || members.iter().all(|member| *member.info() != self.me) {
            return;
        }
        members.sort_by(|a, b| a.info().cmp(b.info()));
        if let Some(last) = &last {
            (self.begun, self.void_through) = (last.resume_after, last.void_through);
        }
        self.outputs.push(Output::Welcomed(view, members.clone(), last.clone()));
        (self.view, self.members, self.last) = (Some(view), members, last);
        self.receive_waiting();
    }

    pub(crate) fn suspect(&mut self, who: &WorkerInfo, suspicion: Suspicion) {
        self.applicants.remove(&who.incarnation());
        self.waiting.remove(who);
        self.installation.iter_mut().for_each(|installation| installation.excuse(who));
        if *who != self.me && self.member(who).is_some() {
            self.suspects.entry(who.incarnation()).or_insert(suspicion);
            self.receive_waiting();
        }
    }

    /// Asks that `applicant` be admitted. One that has been is welcomed again.
    pub(crate) fn sponsor(&mut self, applicant: Member) {
        if self.member(applicant.info()).is_none() {
            self.applicants.insert(applicant.info().incarnation(), applicant);
        } else if self.installation.is_none() {
            self.send_welcome(applicant.info());
        }
    }

    pub(crate) fn leave(&mut self) {
        self.is_leaving = true;
    }

    pub(crate) fn receive(&mut self, from: &WorkerInfo, Envelope { view, body }: Envelope) {
        let is_suspect = self.suspects.contains_key(&from.incarnation());
        if let Some(change) = body.decided().filter(|change| Some(change.parent) == self.view)
            && self.exit.is_none()
            && !is_suspect
        {
            self.catch_up(change.clone());
        }
        let is_current = self.view == Some(view) && self.exit.is_none() && !is_suspect;
        match body {
            Body::Welcome { members, last } => {
                self.welcome(view, members, last);
                self.send(from, view, Body::Installed);
            }
            Body::Request { .. } | Body::Prepare { .. } if self.view.is_none() => {
                self.waiting.insert(from.clone(), Envelope { view, body });
                self.send(from, view, Body::Unwelcomed);
            }
            Body::Request { .. } | Body::Prepare { .. } | Body::Accept(_)
                if !is_current || self.member(from).is_none() =>
            {
                self.answer_outsider(from, view);
            }
            Body::Prepare { .. } if from == self.leader() => {
                self.voting.has_promised = true;
                self.send(from, view, Body::Promise(self.promise()));
            }
            Body::Request { .. } => {
                self.waiting.entry(from.clone()).or_insert(Envelope { view, body });
            }
            Body::Prepare { .. } => {
                drop(self.waiting.insert(from.clone(), Envelope { view, body }))
            }
            Body::Accept(change) if from == self.leader() => {
                self.voting.accepted = Some((from.rank(), change));
                self.send(from, view, Body::Accepted);
            }
            Body::Install(_) => {
                let has_it =
                    self.view.is_some_and(|ours| ours == view || ours.serial > view.serial);
                self.send(from, view, if has_it { Body::Installed } else { Body::Parted });
            }
            Body::Installed | Body::Parted => {
                let about = self.installation.as_mut().filter(|it| it.view == view);
                about.into_iter().for_each(|installation| installation.excuse(from));
                if is_current && matches!(body, Body::Parted) {
                    self.suspect(from, Suspicion::default());
                }
            }
            _ if !is_current => {}
            Body::Promise(_) | Body::Accepted => self.count_vote(from, body),
            Body::Unwelcomed if self.member(from).is_some() => self.send_welcome(from),
            Body::NoQuorum(minority) if from == self.leader() => {
                self.exit(Exit::NoQuorum(minority));
            }
            Body::Accept(_) | Body::Unwelcomed | Body::NoQuorum(_) => {}
        }
    }

    /// Answers a question about a view that is not this worker's, or from one that it does not heed.
    fn answer_outsider(&mut self, from: &WorkerInfo, view: ViewId) {
        match self.last.clone().filter(|last| last.parent == view) {
            // It is told in its turn.
            Some(_) if self.installation.as_ref().is_some_and(|it| it.is_to_tell(from)) => {}
            Some(last) => self.send(from, last.id(), Body::Install(last)),
            None => self.send(from, view, self.refusal(from, view)),
        }
    }

    /// A leader without a quorum says so again, since this answer may overtake its verdict.
    fn refusal(&self, to: &WorkerInfo, view: ViewId) -> Body {
        let has_led = self.view == Some(view) && self.voting.proposal.is_some();
        match self.exit {
            Some(Exit::NoQuorum(minority)) if has_led && self.trusted().any(|it| it == to) => {
                Body::NoQuorum(minority)
            }
            _ => Body::Parted,
        }
    }

    fn receive_waiting(&mut self) {
        for (from, envelope) in std::mem::take(&mut self.waiting) {
            self.receive(&from, envelope);
        }
    }

    /// Takes one step in the current view, and says whether another may follow.
    fn take_part(&mut self) -> bool {
        let Some(view) = self.view.filter(|_| self.exit.is_none()) else { return false };
        let leader = self.leader().clone();
        let is_leader = leader == self.me;
        if self.voting.watched.replace(leader.incarnation()) != Some(leader.incarnation()) {
            let watched = if is_leader { self.others() } else { vec![leader.clone()] };
            self.outputs.push(Output::Watch(watched));
        }
        // One that is waiting here suspects this worker's leader, which has to find that out.
        let is_due = self.wants_change() || !self.waiting.is_empty();
        if is_leader {
            return self.lead(view, is_due);
        }
        if is_due
            && self.voting.requested.replace(leader.incarnation()) != Some(leader.incarnation())
        {
            self.send(&leader, view, Body::Request { last: self.last.clone() });
        }
        false
    }

    fn wants_change(&self) -> bool {
        // Only a follower of the first member can live with a suspect.
        let follows_first = || {
            let first = self.members.first().map(Member::info);
            first.is_some_and(|first| *first != self.me && first == self.leader())
        };
        let is_accepted = |suspect| self.vouched.contains(suspect) && follows_first();
        self.is_leaving || !self.applicants.is_empty() || !self.suspects.keys().all(is_accepted)
    }

    fn promise(&self) -> Promise {
        Promise {
            accepted: self.voting.accepted.clone(),
            begun: self.begun,
            void_through: self.void_through,
            suspects: self.suspects.keys().copied().collect(),
            applicants: self.applicants.values().cloned().collect(),
            is_leaving: self.is_leaving,
        }
    }

    /// Installs what another leader has decided.
    fn catch_up(&mut self, change: Change) {
        // Those who have promised this worker wait for it alone.
        if self.voting.proposal.is_some() {
            self.send_to_all(change.id(), &Body::Install(change.clone()));
        }
        self.install(change);
        self.receive_waiting();
    }

    fn install(&mut self, change: Change) {
        let removed = BTreeSet::from_iter(change.removed.iter().map(|(who, _)| who.incarnation()));
        self.members.retain(|member| !removed.contains(&member.info().incarnation()));
        self.members.extend(change.joined.iter().cloned());
        self.members.sort_by(|a, b| a.info().cmp(b.info()));
        self.suspects.retain(|suspect, _| !removed.contains(suspect));
        self.vouched.extend(&change.vouched);
        self.vouched.retain(|vouched| self.suspects.contains_key(vouched));
        let decided = change.joined.iter().map(Member::info);
        for applicant in decided.chain(change.refused.iter().map(|(applicant, _)| applicant)) {
            self.applicants.remove(&applicant.incarnation());
        }
        if !change.keeps_the_view() {
            self.void_through = change.void_through;
        }
        (self.view, self.voting) = (Some(change.id()), Voting::default());
        let members = self.members.iter().map(|member| member.info().clone()).collect();
        self.outputs.push(Output::Installed(change.clone(), members));
        let removal = change.removal_of(&self.me);
        self.last = Some(change);
        match removal {
            Some(Removal::Left) => self.exit(Exit::Left),
            Some(Removal::Abandoned | Removal::Died) => self.exit(Exit::Dropped),
            None => {}
        }
    }

    fn exit(&mut self, exit: Exit) {
        self.exit = Some(exit);
        self.outputs.push(Output::Exited(exit));
        self.receive_waiting();
    }

    /// The members that this worker does not suspect, by rank.
    fn trusted(&self) -> impl Iterator<Item = &WorkerInfo> {
        let members = self.members.iter().map(Member::info);
        members.filter(|member| !self.suspects.contains_key(&member.incarnation()))
    }

    fn others(&self) -> Vec<WorkerInfo> {
        self.trusted().filter(|member| **member != self.me).cloned().collect()
    }

    fn send_welcome(&mut self, to: &WorkerInfo) {
        let Some(view) = self.view else { return };
        self.send(
            to,
            view,
            Body::Welcome { members: self.members.clone(), last: self.last.clone() },
        );
    }

    fn send_to_all(&mut self, view: ViewId, body: &Body) {
        self.others().iter().for_each(|other| self.send(other, view, body.clone()));
    }

    fn send(&mut self, to: &WorkerInfo, view: ViewId, body: Body) {
        self.outputs.push(Output::Send(to.clone(), Envelope { view, body }));
    }
}

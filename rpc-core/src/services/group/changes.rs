//! Runs the [`Agreement`] of a changing group: feeds it what happens, and does what it says.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::agreement::message::{Change, Envelope, Member, Minority, Removal, ViewId};
use super::agreement::{Agreement, Exit, Output};
use super::description::Membership;
use super::events::GroupEvent;
use super::set::{Set, SetName};
use super::suspicion::{self, Pauses};
use super::{GroupState, relay, roster, spawn_quietly};
use crate::kernel::deferral::DeferringMutex;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::peer_state::PeerState;

const AGREE: RemoteFn<Envelope, ()> = RemoteFn::new("gradwire.group.agree").quiet();

/// The group's other locks may be taken while `state` is held, and not the other way round.
pub(super) struct Changes {
    state: DeferringMutex<State>,
    pub(super) pauses: Mutex<Option<Pauses>>,
    done: Latch<()>,
}

struct State {
    agreement: Agreement,
    /// How each application that this worker sponsors has ended.
    applications: BTreeMap<Incarnation, Arc<Latch<Result<()>>>>,
}

impl Changes {
    pub(super) fn new(me: &WorkerInfo, membership: Membership) -> Self {
        let agreement =
            Agreement::new(me.clone(), matches!(membership, Membership::Elastic { .. }));
        let state = DeferringMutex::new(State { agreement, applications: BTreeMap::new() });
        Self { state, pauses: Mutex::default(), done: Latch::default() }
    }

    pub(super) fn close(&self, cause: &Error) {
        self.state.lock().refuse_all(cause);
        self.done.set(());
        let pauses = self.pauses.lock().take();
        drop(pauses);
    }
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, AGREE, |group, call, envelope| async move {
        if !group.membership.changes() {
            return Err(Error::invalid("the members of this group do not change").into());
        }
        group.tasks.check_running()?;
        group.peers.get_or_insert(call.caller());
        tracing::debug!(from = %call.caller(), ?envelope, "a message about views");
        group.feed(|state| state.agreement.receive(call.caller(), envelope));
        Ok(())
    });
}

impl GroupState {
    /// Starts with the group's first view.
    pub(super) fn found_with(self: &Arc<Self>, founder: Incarnation, members: Vec<Member>) {
        let view = ViewId { serial: 0, author: founder };
        self.feed(|state| state.agreement.welcome(view, members, None));
    }

    /// Has the group admit `applicant`, whose welcome follows.
    pub(super) async fn sponsor(self: &Arc<Self>, applicant: Member) -> Result<()> {
        let who = applicant.info().clone();
        let peer = self.peers.get_or_insert(&who);
        let outcome = self.feed(|state| -> Result<_> {
            // Asked under the lock, so that whatever makes these fail finds the application.
            let out = |cause: Error| Error::new(ErrorKind::Connection, cause.to_string());
            self.views.check().map_err(out)?;
            roster::check_new(&peer)?;
            let is_member = state.agreement.member(&who).is_some();
            state.agreement.sponsor(applicant);
            Ok((!is_member)
                .then(|| state.applications.entry(who.incarnation()).or_default().clone()))
        })?;
        match outcome {
            Some(outcome) => outcome.wait().await.clone(),
            None => Ok(()),
        }
    }

    /// Has every member take this worker out of its view, and off its roster.
    pub(crate) async fn leave_view(self: &Arc<Self>) {
        self.feed(|state| state.agreement.leave());
        self.changes.done.wait().await;
    }

    /// Takes note that `peer` is gone, or out of reach.
    pub(super) fn suspect(self: &Arc<Self>, peer: &PeerState) {
        self.feed(|state| state.suspect(self, peer));
    }

    fn feed<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.changes.state.lock();
        // What a promise says of the rounds that have begun must stay true.
        if let Some(begun) = self.views.hold() {
            state.agreement.begun = begun;
        }
        let result = input(state);
        // Carrying out one output may be the next input.
        while let outputs = state.agreement.advance()
            && !outputs.is_empty()
        {
            outputs.into_iter().for_each(|output| state.carry_out(self, output));
        }
        if state.agreement.is_settled() {
            self.views.settle();
        }
        if state.agreement.is_done() {
            self.changes.done.set(());
        }
        result
    }
}

impl State {
    fn suspect(&mut self, group: &GroupState, peer: &PeerState) {
        let (runtime, who) = (group.runtime(), &peer.info);
        let process = self.agreement.member(who).and_then(|member| member.process.as_deref());
        let has_kept_up =
            group.changes.pauses.lock().as_ref().is_some_and(|it| it.has_kept_up(runtime.now()));
        let suspicion = suspicion::weigh(runtime, peer.departure.get(), process, has_kept_up);
        tracing::debug!(%who, ?suspicion, "a worker is out of reach");
        self.agreement.suspect(who, suspicion);
        self.answer(who, Err(Error::new(ErrorKind::Connection, format!("{who} is out of reach"))));
    }

    fn answer(&mut self, applicant: &WorkerInfo, outcome: Result<()>) {
        self.applications.remove(&applicant.incarnation()).map(|latch| latch.set(outcome));
    }

    /// Sends the applicants on to another member.
    fn refuse_all(&mut self, cause: &Error) {
        let error = Error::new(ErrorKind::Connection, cause.to_string());
        let applications = std::mem::take(&mut self.applications).into_values();
        applications.for_each(|latch| _ = latch.set(Err(error.clone())));
    }

    fn carry_out(&mut self, group: &Arc<GroupState>, output: Output) {
        match output {
            Output::Send(to, envelope) => {
                spawn_quietly(group, |group| async move { send(&group, &to, envelope).await });
            }
            Output::Watch(members) => {
                members.iter().for_each(|it| roster::watch(group, &group.peers.get_or_insert(it)));
            }
            Output::Welcomed(view, members, last) => {
                roster::fill(group, members.iter().map(|member| member.contact.clone()));
                let members = Vec::from_iter(members.iter().map(|member| member.info().clone()));
                self.suspect_the_gone(group, members.iter());
                let set = set_of(group, view, &members, last.as_ref());
                set.into_iter().for_each(|set| group.views.begin(view.serial, set, last.as_ref()));
                group.joined.set(Ok(()));
                group.host.close(&Error::new(ErrorKind::Connection, "the group has been founded"));
            }
            Output::Installed(change, members) => self.install(group, &change, &members),
            Output::Exited(exit) => {
                let cause = describe(group, exit);
                if exit != Exit::Left {
                    tracing::warn!(error = %cause, "this worker is out of its group");
                }
                group.views.close(&cause, exit == Exit::Left);
                self.refuse_all(&cause);
                relay::check_all(group, None);
            }
        }
    }

    fn install(&mut self, group: &Arc<GroupState>, change: &Change, members: &[WorkerInfo]) {
        for (member, removal) in &change.removed {
            let event = if *removal == Removal::Died { GroupEvent::Died } else { GroupEvent::Left };
            roster::record_departure(group, &group.peers.get_or_insert(member), event);
            group.collectives.sets.forget(member);
        }
        for member in &change.joined {
            roster::add(group, member.contact.clone());
            self.answer(member.info(), Ok(()));
        }
        for (applicant, rival) in &change.refused {
            let message = format!("{applicant} cannot join: {rival} has that name or rank");
            self.answer(applicant, Err(Error::invalid(message)));
        }
        if !change.keeps_the_view() {
            group.views.replace(change, set_of(group, change.id(), members, Some(change)));
            relay::check_all(group, None);
        }
        // An end that came before the change must count in the new view too.
        self.suspect_the_gone(group, members.iter());
    }

    fn suspect_the_gone<'a>(
        &mut self,
        group: &GroupState,
        members: impl Iterator<Item = &'a WorkerInfo>,
    ) {
        for peer in members.map(|member| group.peers.get_or_insert(member)) {
            if let Err(cause) = roster::check_new(&peer) {
                self.suspect(group, &peer);
                group.views.lose(&peer.info, false, &cause);
            }
        }
    }
}

fn set_of(
    group: &GroupState,
    view: ViewId,
    members: &[WorkerInfo],
    change: Option<&Change>,
) -> Option<Arc<Set>> {
    let members = members.iter().map(|member| group.peers.get_or_insert(member)).collect();
    let are_parted = change.is_some_and(|change| !change.vouched.is_empty());
    Set::new(SetName::View(view), members, &group.info, are_parted).ok()
}

async fn send(group: &Arc<GroupState>, to: &WorkerInfo, envelope: Envelope) {
    let Err(error) = group.calls.deliver(to, AGREE, envelope).await else { return };
    // One that is stopping will say goodbye or die, and that tells more.
    if error.kind() != ErrorKind::NotRunning && group.tasks.check_running().is_ok() {
        group.suspect(&group.peers.get_or_insert(to));
    }
}

fn describe(group: &GroupState, exit: Exit) -> Error {
    let me = &group.info;
    match (exit, group.membership) {
        (Exit::Left, _) => Error::new(ErrorKind::NotRunning, format!("{me} has left the group")),
        (Exit::Dropped, Membership::Elastic { .. }) => Error::new(
            ErrorKind::NoQuorum,
            format!(
                "{me} has no quorum: a member could not reach it, and the others go on without it"
            ),
        ),
        (Exit::Dropped, _) => Error::new(
            ErrorKind::Connection,
            format!("{me} has been dropped from the group, since a member could not reach it"),
        ),
        (Exit::NoQuorum(Minority { reached, of }), _) => Error::new(
            ErrorKind::NoQuorum,
            format!(
                "{me} has no quorum: its side has {reached} of the group's {of} members, and the \
                 others may be going on without it"
            ),
        ),
    }
}

//! How each member keeps its roster.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;

use super::description::Membership;
use super::events::GroupEvent;
use super::{GroupState, spawn_quietly};
use crate::kernel::agent::Departure;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::kernel::runtime::until;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::peer_state::PeerState;

/// To how many a worker that gives up connects first, and how long it waits for them.
const SUCCESSORS: usize = 8;
const LINKING_GRACE: Duration = Duration::from_secs(1);

/// In a fixed group each member decides for itself who is dead, so the host only makes it look.
const LOOK: RemoteFn<WorkerInfo, ()> = RemoteFn::new("gradwire.group.look").quiet();
const PING: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.ping").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add(PING, |_, ()| async { Ok(()) });
    functions.add_with(group, LOOK, |group, _, peer| async move {
        group.joined().await?;
        watch(&group, &group.peers.get_or_insert(&peer));
        Ok(())
    });
}

/// Makes the first roster.
pub(super) fn fill(group: &GroupState, contacts: impl Iterator<Item = Contact>) {
    group.peers.add_members(contacts.filter(|contact| introduce(group, contact)).collect());
}

pub(super) fn add(group: &GroupState, contact: Contact) {
    if introduce(group, &contact) {
        group.peers.add_members(vec![contact.clone()]);
        group.events.announce(GroupEvent::Joined(contact.worker));
    }
}

/// Tells the agent of `contact`, and says whether it belongs on the roster.
fn introduce(group: &GroupState, contact: &Contact) -> bool {
    group.agent.add_contact(contact.clone());
    let peer = group.peers.get_or_insert(&contact.worker);
    peer.dial_only.store(contact.dial_only, Ordering::SeqCst);
    !peer.departure_recorded.load(Ordering::SeqCst)
}

/// Fails if `peer` is gone or has been taken off the roster, either of which is final.
pub(super) fn check_new(peer: &PeerState) -> Result<()> {
    peer.check_present()?;
    if peer.departure_recorded.load(Ordering::SeqCst) {
        let message = format!("{} has been dropped from the group, and must start anew", peer.info);
        return Err(Error::new(ErrorKind::Refused, message));
    }
    Ok(())
}

pub(super) fn record_departure(
    group: &GroupState,
    state: &PeerState,
    event: fn(WorkerInfo) -> GroupEvent,
) {
    let was_member = group.peers.is_member(&state.info);
    // A member of a fixed group stays on the roster, so that calls to it can say how it ended.
    let stays = was_member && !group.membership.changes();
    if state.info == group.info || (!was_member && group.joined.get().is_none()) {
        return;
    }
    if state.departure_recorded.swap(true, Ordering::SeqCst) {
        return;
    }
    if !stays {
        group.peers.remove_member(&state.info);
    }
    if was_member {
        group.events.announce(event(state.info.clone()));
    }
}

pub(super) fn on_peer_gone(group: &Arc<GroupState>, state: &PeerState, how: &Departure) {
    let Departure::Died(error) = how else {
        return record_departure(group, state, GroupEvent::Left);
    };
    let is_member = group.peers.is_member(&state.info);
    if is_member {
        tracing::warn!(%error, "a member is gone");
    }
    record_departure(group, state, GroupEvent::Died);
    if is_member && !group.membership.changes() && group.host.admits() {
        let dead = state.info.clone();
        spawn_quietly(group, |group| async move {
            let members = group.peers.members();
            let others = members.iter().filter(|member| member.info != group.info);
            join_all(others.map(|other| group.calls.deliver(&other.info, LOOK, dead.clone())))
                .await;
        });
    }
}

impl GroupState {
    /// Connects to those who may lead next, before this worker stops without having left its view.
    /// A goodbye goes only along links, and without one they would need a quorum to go on.
    pub(crate) async fn link_to_successors(&self) {
        let is_elastic = matches!(self.membership, Membership::Elastic { .. });
        if is_elastic && self.views.check().is_ok() {
            let members = self.peers.members();
            let successors = members.iter().filter(|it| it.info != self.info).take(SUCCESSORS);
            let pings = join_all(successors.map(|it| self.calls.deliver(&it.info, PING, ())));
            until(self.runtime(), Some(self.runtime().now() + LINKING_GRACE), pings).await;
        }
    }
}

/// Makes sure that the end of `peer` will be noticed.
pub(super) fn watch(group: &Arc<GroupState>, peer: &Arc<PeerState>) {
    if peer.info != group.info && !peer.watched.swap(true, Ordering::Relaxed) {
        let peer = peer.clone();
        spawn_quietly(group, |group| async move {
            let answer = group.calls.deliver(&peer.info, PING, ()).await;
            // An agent need not report the end of one that it has never reached.
            if answer.is_err_and(|error| error.kind() == ErrorKind::Connection)
                && group.membership.changes()
            {
                group.suspect(&peer);
            }
        });
    }
}

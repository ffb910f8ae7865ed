//! How each member keeps its roster.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::description::Membership;
use super::events::GroupEvent;
use super::{GroupState, spawn_quietly};
use crate::kernel::agent::Departure;
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::peer_state::PeerState;

const UPDATE: RemoteFn<Change, ()> = RemoteFn::new("gradwire.group.update").quiet();
pub(super) const PING: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.ping").quiet();

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Change {
    /// The whole roster, for a worker that is joining.
    Welcome(Vec<Contact>),
    Joined(Contact),
    Left(WorkerInfo),
    Died(WorkerInfo),
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add(PING, |_, ()| async { Ok(()) });
    functions.add_with(group, UPDATE, |group, _, change| async move {
        apply(&group, change);
        Ok(())
    });
}

/// Tells `members` of a change, and waits until each has applied it or is gone.
pub(super) async fn tell(group: &Arc<GroupState>, members: &[Arc<PeerState>], change: &Change) {
    let others = members.iter().filter(|member| member.info != group.info);
    join_all(others.map(|member| group.calls.deliver(&member.info, UPDATE, change.clone()))).await;
}

/// Changes may be applied twice, since they are sent again after a broken link.
pub(super) fn apply(group: &Arc<GroupState>, change: Change) {
    let add = |contact: Contact| {
        let has_ended =
            group.peers.get_or_insert(&contact.worker).departure_recorded.load(Ordering::SeqCst);
        group.agent.add_contact(contact.clone());
        !has_ended && group.peers.add_member(contact)
    };
    match change {
        Change::Welcome(_) if group.joined.get().is_some() => {}
        Change::Welcome(contacts) => {
            contacts.into_iter().for_each(|contact| _ = add(contact));
            let members = group.peers.contacts().into_iter().map(|contact| contact.worker);
            group.view.set(super::view::View::new(0, members.collect()));
            group.joined.set(Ok(()));
        }
        Change::Joined(contact) => {
            if add(contact.clone()) {
                group.events.announce(GroupEvent::Joined(contact.worker));
            }
        }
        // In a fixed group each member decides that for itself, so this only makes it look.
        Change::Died(peer) if group.membership != Membership::Open => {
            watch(group, &group.peers.get_or_insert(&peer));
        }
        // A successor may be told of its predecessor's end. Unknown here, that one is stale already.
        Change::Died(peer) | Change::Left(peer)
            if group.peers.known(peer.incarnation()).is_none()
                && group.peers.named(peer.name()).is_ok() => {}
        Change::Died(peer) => {
            record_departure(group, &group.peers.get_or_insert(&peer), GroupEvent::Died)
        }
        Change::Left(peer) => {
            record_departure(group, &group.peers.get_or_insert(&peer), GroupEvent::Left)
        }
    }
}

fn record_departure(group: &GroupState, state: &PeerState, event: fn(WorkerInfo) -> GroupEvent) {
    let was_member = group.peers.is_member(&state.info);
    // A member of a fixed group stays on the roster, so that calls to it can say how it ended.
    let stays = was_member && group.membership != Membership::Open;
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

pub(super) fn on_peer_gone(group: &Arc<GroupState>, state: &Arc<PeerState>, how: &Departure) {
    let must_tell = group.host.admits.load(Ordering::SeqCst) && group.peers.is_member(&state.info);
    let peer = state.info.clone();
    let change = match how {
        Departure::Left(_) => {
            record_departure(group, state, GroupEvent::Left);
            (group.membership == Membership::Open).then_some(Change::Left(peer))
        }
        Departure::Died(error) => {
            if group.peers.is_member(&peer) {
                tracing::warn!(%error, "a member is gone");
            }
            record_departure(group, state, GroupEvent::Died);
            Some(Change::Died(peer))
        }
    };
    if let Some(change) = change.filter(|_| must_tell) {
        spawn_quietly(group, |group| async move {
            let _turn = group.host.turn.lock().await;
            tell(&group, &group.peers.members(), &change).await;
        });
    }
}

/// Makes sure that the agent will report the end of `peer`.
pub(super) fn watch(group: &Arc<GroupState>, peer: &Arc<PeerState>) {
    if peer.info != group.info && !peer.watched.swap(true, Ordering::Relaxed) {
        let peer = peer.info.clone();
        spawn_quietly(group, |group| async move { _ = group.calls.deliver(&peer, PING, ()).await });
    }
}

//! How each member keeps its roster.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::description::Membership;
use super::events::GroupEvent;
use super::spawn_quietly;
use crate::kernel::agent::Departure;
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::calls::outgoing::deliver;
use crate::services::ledger::Ledger;
use crate::services::node::Node;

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

pub(super) fn serve(functions: &mut Functions) {
    functions.add(PING, |_, ()| async { Ok(()) });
    functions.add(UPDATE, |call, change| async move {
        apply(call.node(), change);
        Ok(())
    });
}

/// Tells `members` of a change, and waits until each has applied it or is gone.
pub(super) async fn tell(node: &Arc<Node>, members: &[Arc<Ledger>], change: &Change) {
    let others = members.iter().filter(|member| member.peer != node.info);
    join_all(others.map(|member| deliver(node, &member.peer, UPDATE, change.clone()))).await;
}

/// Changes may be applied twice, since they are sent again after a broken link.
pub(super) fn apply(node: &Arc<Node>, change: Change) {
    let enrol = |contact: Contact| {
        let has_ended = node.peers.get_to_know(&contact.worker).mourned.load(Ordering::SeqCst);
        node.agent.add_contact(contact.clone());
        !has_ended && node.peers.enrol(contact)
    };
    match change {
        Change::Welcome(_) if node.group.joined.get().is_some() => {}
        Change::Welcome(contacts) => {
            contacts.into_iter().for_each(|contact| _ = enrol(contact));
            node.group.joined.set(Ok(()));
        }
        Change::Joined(contact) => {
            if enrol(contact.clone()) {
                node.group.events.announce(GroupEvent::Joined(contact.worker));
            }
        }
        // In a fixed group each member decides that for itself, so this only makes it look.
        Change::Died(peer) if node.group.membership != Membership::Open => {
            watch(node, &node.peers.get_to_know(&peer));
        }
        Change::Died(peer) => mourn(node, &node.peers.get_to_know(&peer), GroupEvent::Died),
        Change::Left(peer) => mourn(node, &node.peers.get_to_know(&peer), GroupEvent::Left),
    }
}

fn mourn(node: &Node, ledger: &Ledger, event: fn(WorkerInfo) -> GroupEvent) {
    let was_member = node.peers.is_member(&ledger.peer);
    // A member of a fixed group stays on the roster, so that calls to it can say how it ended.
    let stays = was_member && node.group.membership != Membership::Open;
    if ledger.peer == node.info || (!was_member && node.group.joined.get().is_none()) {
        return;
    }
    if ledger.mourned.swap(true, Ordering::SeqCst) {
        return;
    }
    if !stays {
        node.peers.retire(&ledger.peer);
    }
    if was_member {
        node.group.events.announce(event(ledger.peer.clone()));
    }
}

pub(super) fn on_peer_gone(node: &Arc<Node>, ledger: &Arc<Ledger>, how: &Departure) {
    let must_tell = node.info.rank() == 0 && node.peers.is_member(&ledger.peer);
    let peer = ledger.peer.clone();
    let change = match how {
        Departure::Left(_) => {
            mourn(node, ledger, GroupEvent::Left);
            (node.group.membership == Membership::Open).then_some(Change::Left(peer))
        }
        Departure::Died(error) => {
            if node.peers.is_member(&peer) {
                tracing::warn!(%error, "a member is gone");
            }
            mourn(node, ledger, GroupEvent::Died);
            Some(Change::Died(peer))
        }
    };
    if let Some(change) = change.filter(|_| must_tell) {
        spawn_quietly(node, |node| async move {
            let _turn = node.group.host.turn.lock().await;
            tell(&node, &node.peers.members(), &change).await;
        });
    }
}

/// Makes sure that the agent will report the end of `peer`.
pub(super) fn watch(node: &Arc<Node>, peer: &Arc<Ledger>) {
    if peer.peer != node.info && !peer.watched.swap(true, Ordering::Relaxed) {
        let peer = peer.peer.clone();
        spawn_quietly(node, |node| async move { _ = deliver(&node, &peer, PING, ()).await });
    }
}

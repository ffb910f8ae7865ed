//! Hands the first roster to the members that found a group together, along their tree, and to visitors.

use std::sync::Arc;

use futures_util::future::join_all;

use super::agreement::message::Member;
use super::tree::Branch;
use super::{GroupState, roster};
use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;

/// Takes the members by rank, and whether to pass them on. It gives the positions that it could not reach.
const WELCOME: RemoteFn<(Arc<[Member]>, bool), Vec<usize>> =
    RemoteFn::new("gradwire.group.welcome").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, WELCOME, |group, _, (members, is_to_spread)| async move {
        accept(&group, &members);
        Ok(if is_to_spread { spread(&group, &members).await } else { Vec::new() })
    });
}

/// Waits until each of `members`, of which this worker is the first, has the roster or is gone.
pub(super) async fn found(group: &Arc<GroupState>, members: Arc<[Member]>) {
    accept(group, &members);
    // Each has a link to the host, whatever else it can reach.
    let unreached = match members.iter().any(|member| member.contact.dial_only) {
        true => Vec::from_iter(1..members.len()),
        false => spread(group, &members).await,
    };
    let unreached = unreached.into_iter().filter_map(|position| members.get(position));
    join_all(unreached.map(|member| tell(group, member.info(), &members, false))).await;
}

pub(super) async fn show(group: &Arc<GroupState>, visitor: &WorkerInfo) {
    let contacts = group.peers.contacts().into_iter();
    let members = contacts.map(|contact| Member { contact, process: None }).collect();
    group.peers.get_or_insert(visitor);
    drop(tell(group, visitor, &members, false).await);
}

async fn tell(
    group: &Arc<GroupState>,
    to: &WorkerInfo,
    members: &Arc<[Member]>,
    is_to_spread: bool,
) -> Result<Vec<usize>> {
    group.calls.deliver(to, WELCOME, (members.clone(), is_to_spread)).await
}

async fn spread(group: &Arc<GroupState>, members: &Arc<[Member]>) -> Vec<usize> {
    let position = members.iter().position(|member| *member.info() == group.info);
    let subtrees = position.into_iter().flat_map(|it| Branch::new(it, members.len()).children);
    let below = subtrees.map(async |subtree| {
        let unreached = tell(group, members[subtree.start].info(), members, true).await;
        unreached.unwrap_or_else(|_| subtree.collect())
    });
    join_all(below).await.concat()
}

/// It may come twice, since it is sent again after a broken link.
fn accept(group: &Arc<GroupState>, members: &[Member]) {
    let Some(founder) = members.first().filter(|_| group.joined.get().is_none()) else { return };
    if group.membership.changes() {
        return group.found_with(founder.info().incarnation(), members.to_vec());
    }
    let _turn = group.host.welcoming.lock();
    if group.joined.get().is_some() {
        return;
    }
    roster::fill(group, members.iter().map(|member| member.contact.clone()));
    match group.collectives.sets.of(group.peers.members(), &group.info) {
        Ok(set) => {
            group.views.begin(0, set.clone(), None);
            for member in &set.members {
                _ = member
                    .check_present()
                    .inspect_err(|it| group.views.lose(&member.info, false, it));
            }
        }
        Err(_) => group.views.close(&Error::invalid("a visitor is in no view"), false),
    }
    group.joined.set(Ok(()));
}

//! How a restarted rank 0 finds its elastic group, instead of founding a second one.
//!
//! It cannot know whether the group lives, so it gathers founders as ever. Living members never apply,
//! so that cannot succeed. Meanwhile it applies at the other addresses that it has, and the group's
//! leader keeps looking at the meeting point, to invite it.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use super::agreement::message::Member;
use super::description::Membership;
use super::joining::apply_to;
use super::meeting_point::MeetingPoint;
use super::{GroupState, host, spawn_quietly};
use crate::kernel::address::Address;
use crate::kernel::error::{ErrorKind, Result};
use crate::kernel::runtime::{Backoff, until};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

const INVITE: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.invite").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, INVITE, |group, call, ()| async move {
        let own = group.host.own.lock().clone().filter(|_| group.joined.get().is_none());
        match own {
            Some(own) => Ok(apply_to(&group, call.caller(), &own, None).await?),
            None => Ok(()),
        }
    });
}

pub(super) async fn found_or_rejoin(
    group: &Arc<GroupState>,
    own: Member,
    through: &[Address],
    deadline: Option<Instant>,
) -> Result<()> {
    *group.host.own.lock() = Some(own.clone());
    let try_all = async || -> Result<bool> {
        for address in through {
            let apply = async {
                let member = group.agent.introduce(address).await?.worker;
                apply_to(group, &member, &own, deadline).await
            };
            match apply.await {
                Ok(()) => return Ok(true),
                Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
                Err(error) => tracing::debug!(%address, %error, "no living group is there"),
            }
        }
        Ok(false)
    };
    let rejoin = pin!(async {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        while group.joined.get().is_none() {
            try_all().await?;
            backoff.pause(group.runtime()).await;
        }
        std::future::pending().await
    });
    let found = pin!(async {
        // A group of one would be complete at once, and higher ranks may have outlived it.
        if group.membership == (Membership::Elastic { size: 1 })
            && until(group.runtime(), deadline, try_all()).await.unwrap_or(Ok(false))?
            && let Some(joined) = until(group.runtime(), deadline, group.joined()).await
        {
            return joined;
        }
        host::found(group, own.clone(), deadline).await
    });
    let (Either::Left((outcome, _)) | Either::Right((outcome, _))) = select(found, rejoin).await;
    // A welcome ends the gathering.
    group.joined.get().cloned().unwrap_or(outcome)
}

/// Looks for rank 0 at the meeting point whenever this worker leads a view without it.
pub(super) fn keep_inviting(group: &Arc<GroupState>, meeting: Arc<dyn MeetingPoint>) {
    let invite = async move |group: &Arc<GroupState>| {
        let address = meeting.locate(&group.tasks.runtime).await?;
        let host = group.agent.introduce(&address).await?.worker;
        group.peers.get_or_insert(&host);
        group.calls.deliver(&host, INVITE, ()).await
    };
    spawn_quietly(group, |group| async move {
        while let Ok(view) = group.views.current().await {
            let first = view.members().first().filter(|first| first.rank() != 0);
            let (is_to_invite, ended) = (first == Some(&group.info), pin!(view.ended()));
            let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
            let inviting = pin!(async {
                if !is_to_invite {
                    return std::future::pending::<()>().await;
                }
                loop {
                    backoff.pause(group.runtime()).await;
                    drop(invite(&group).await);
                }
            });
            select(ended, inviting).await;
        }
    });
}

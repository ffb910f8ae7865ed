//! Knowing that all work in the group has ended.
//!
//! Each worker numbers its activities: calls, handlers and tasks. The coordinator asks all members,
//! in rounds, to wait until they are idle and then say how many they have had. When two rounds in
//! a row agree, there was a moment between them at which all were idle. Any request that was still
//! on its way then had been given up by its caller, and bears a number below the caller's count; each
//! round hands out the previous counts as fences, and such a request is refused when it arrives.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{FutureExt, select_all};

use super::collective::{Meeting, Purpose};
use super::{GroupState, uninterrupted};
use crate::kernel::activity::ActivityId;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::join_all;
use crate::kernel::identity::Incarnation;
use crate::kernel::runtime::until;
use crate::kernel::scope::RequestState;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::peer_state::PeerState;
use crate::services::wire::Packed;

type Counts = Vec<(Incarnation, ActivityId)>;
type Wait<'a> = Pin<&'a mut (dyn Future<Output = Result<()>> + Send)>;

const PROBE: RemoteFn<Counts, ActivityId> = RemoteFn::new("gradwire.group.probe").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, PROBE, |group, _, fences| async move {
        for (peer, fence) in fences {
            group.peers.known(peer).inspect(|peer| peer.raise_fence(fence));
        }
        Ok(group.tasks.idle().await?)
    });
}

/// Fails inside a handler or a task of this worker's, for which `what` would wait for ever.
pub(crate) fn refuse_from_within(group: &GroupState, what: &str) -> Result<()> {
    if RequestState::current().worker == Some(group.info.incarnation()) {
        return Err(Error::invalid(format!(
            "`{what}` cannot be called inside work that it would wait for"
        )));
    }
    Ok(())
}

pub(crate) async fn sync(group: &Arc<GroupState>, deadline: Option<Instant>) -> Result<()> {
    refuse_from_within(group, "sync")?;
    let meeting = Meeting::begin(group, Purpose::Sync, group.peers.members(), deadline)?;
    // The others wait for each of its steps, so those go on even while the future is not polled.
    let steps = |meeting: Meeting| async move {
        uninterrupted(&meeting.group.clone(), |_| take_steps(meeting)).await
    };
    meeting.attend(0, steps).await
}

pub(crate) async fn quiesce(
    group: &Arc<GroupState>,
    purpose: Purpose,
    deadline: Option<Instant>,
) -> Result<()> {
    Meeting::begin(group, purpose, group.peers.members(), deadline)?.attend(0, take_steps).await
}

async fn take_steps(mut meeting: Meeting) -> Result<()> {
    let group = &meeting.group.clone();
    meeting.step(Packed::new(&())).await?;
    let late = || Error::new(ErrorKind::Timeout, "timed out waiting for the group's work to end");
    let mut verdict = Ok(());
    if *meeting.coordinator() == group.info {
        let members = &meeting.members;
        let quiet = pin!(probe_until_quiet(group, members));
        let gone = pin!(async { Err(group.peers.first_gone(members).await) });
        // The step below then says why.
        let given_up = pin!(meeting.next_step_fails().map(Ok));
        let first = select_all([gone as Wait<'_>, given_up, quiet]);
        let detected = until(group.runtime(), meeting.deadline, first).await;
        verdict = detected.map_or_else(|| Err(late()), |(first, ..)| first);
    }
    let told = meeting.step(Packed::new(&verdict)).await;
    verdict?;
    // All have come, so whoever seems to be missing from this step is waiting for the work.
    let told =
        told.map_err(|error| if error.kind() == ErrorKind::Timeout { late() } else { error });
    told?.into_iter().try_for_each(|verdict| verdict.unpack::<Result<()>, _>()?)
}

async fn probe(
    group: &Arc<GroupState>,
    member: &Arc<PeerState>,
    fences: Counts,
) -> Result<ActivityId> {
    match group.calls.deliver(&member.info, PROBE, fences).await {
        // The member is on its way out, and its goodbye will say why.
        Err(error)
            if error.kind() == ErrorKind::NotRunning && group.tasks.check_running().is_ok() =>
        {
            Err(group.peers.first_gone(std::slice::from_ref(member)).await)
        }
        answer => answer,
    }
}

async fn probe_until_quiet(group: &Arc<GroupState>, members: &[Arc<PeerState>]) -> Result<()> {
    let mut previous = Counts::new();
    loop {
        let probes: Vec<_> =
            members.iter().map(|member| probe(group, member, previous.clone())).collect();
        let counts = join_all(probes).await?;
        let counts: Counts =
            members.iter().map(|member| member.info.incarnation()).zip(counts).collect();
        if counts == previous {
            return Ok(());
        }
        previous = counts;
    }
}

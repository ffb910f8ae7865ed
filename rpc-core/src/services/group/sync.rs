//! Knowing that all work in the group has ended.
//!
//! Each worker numbers its activities: calls, handlers and tasks. The coordinator asks all members, in
//! rounds along the tree, to wait until they are idle and then say how many they have had. When two
//! rounds in a row agree, there was a moment between them at which all were idle. Any request that was
//! still on its way then had been given up by its caller, and bears a number below the caller's count;
//! each round hands out the previous counts as fences, and such a request is refused when it arrives.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{FutureExt, select_all, try_join};

use super::GroupState;
use super::collective::{Entry, Meeting, Purpose};
use super::relay::unknown_set;
use super::set::{Set, SetName};
use crate::kernel::activity::ActivityId;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::join_all;
use crate::kernel::runtime::until;
use crate::kernel::scope::RequestState;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::wire::Packed;

/// By position.
type Counts = Vec<ActivityId>;
type Wait<'a> = Pin<&'a mut (dyn Future<Output = Result<()>> + Send)>;

/// Takes the fences of the whole set, and gives the counts of the callee's subtree.
const PROBE: RemoteFn<(SetName, Counts), Counts> = RemoteFn::new("gradwire.group.probe").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, PROBE, |group, _, (set, fences)| async move {
        let set = group.find_set(set, None).await?.ok_or_else(unknown_set)?;
        Ok(probe_subtree(&group, &set, &fences).await?)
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
    Entry::new(group, Purpose::Sync, None, deadline)?.attend(0, true, take_steps).await
}

/// The `sync` of a fixed group's shutdown.
pub(crate) async fn quiesce(group: &Arc<GroupState>, deadline: Option<Instant>) -> Result<()> {
    Entry::new(group, Purpose::Shutdown, None, deadline)?.attend(0, false, take_steps).await
}

async fn take_steps(mut meeting: Meeting) -> Result<()> {
    let (group, set) = (&meeting.group.clone(), &meeting.set.clone());
    meeting.step(Ok(None)).await?;
    let late = || Error::new(ErrorKind::Timeout, "timed out waiting for the group's work to end");
    let mut verdict = None;
    if set.branch.parent.is_none() {
        let quiet = pin!(probe_until_quiet(group, set));
        let gone = pin!(async { Err(group.peers.first_gone(&set.members).await) });
        // The step below then says why.
        let given_up = pin!(meeting.next_step_fails().map(Ok));
        let first = select_all([gone as Wait<'_>, given_up, quiet]);
        let detected = until(group.runtime(), meeting.deadline, first).await;
        verdict = Some(detected.map_or_else(|| Err(late()), |(first, ..)| first));
    }
    let told = meeting.step(verdict.as_ref().map(Packed::new).transpose()).await;
    verdict.transpose()?;
    // All have come, so whoever seems to be missing from this step is waiting for the work.
    let told =
        told.map_err(|error| if error.kind() == ErrorKind::Timeout { late() } else { error });
    told?.into_iter().try_for_each(|verdict| verdict.unpack::<Result<()>, _>()?)
}

async fn probe_subtree(group: &Arc<GroupState>, set: &Set, fences: &Counts) -> Result<Counts> {
    set.members.iter().zip(fences).for_each(|(member, fence)| member.raise_fence(*fence));
    let probe = async |position: usize| {
        let child = &set.members[position..=position];
        match group.calls.deliver(set.at(position), PROBE, (set.name, fences.clone())).await {
            // The member is on its way out, and its goodbye will say why.
            Err(error)
                if error.kind() == ErrorKind::NotRunning && group.tasks.check_running().is_ok() =>
            {
                Err(group.peers.first_gone(child).await)
            }
            answer => answer,
        }
    };
    let below = join_all(Vec::from_iter(set.arrivals().skip(1).map(probe)));
    let (own, below) = try_join(group.tasks.idle(), below).await?;
    Ok([vec![own], below.concat()].concat())
}

async fn probe_until_quiet(group: &Arc<GroupState>, set: &Set) -> Result<()> {
    let mut previous = Counts::new();
    loop {
        let counts = probe_subtree(group, set, &previous).await?;
        if counts == previous {
            return Ok(());
        }
        previous = counts;
    }
}

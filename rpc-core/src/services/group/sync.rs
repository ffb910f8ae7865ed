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
use super::uninterrupted;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::join_all;
use crate::kernel::identity::Incarnation;
use crate::kernel::runtime::until;
use crate::kernel::scope::Frame;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::calls::outgoing::deliver;
use crate::services::ledger::Ledger;
use crate::services::node::Node;

type Counts = Vec<(Incarnation, u64)>;
type Wait<'a> = Pin<&'a mut (dyn Future<Output = Result<()>> + Send)>;

const PROBE: RemoteFn<Counts, u64> = RemoteFn::new("gradwire.group.probe").quiet();

pub(super) fn serve(functions: &mut Functions) {
    functions.add(PROBE, |call, fences| async move {
        let node = call.node();
        for (peer, fence) in fences {
            node.peers.known(peer).inspect(|ledger| ledger.raise_fence(fence));
        }
        Ok(node.tasks.idle().await?)
    });
}

/// Fails inside a handler or a task of this worker's, for which `what` would wait for ever.
pub(super) fn refuse_from_within(node: &Node, what: &str) -> Result<()> {
    if Frame::current().worker == Some(node.info.incarnation()) {
        return Err(Error::invalid(format!(
            "`{what}` cannot be called inside work that it would wait for"
        )));
    }
    Ok(())
}

/// The others wait for each of this worker's steps, so those go on even if the future is dropped.
pub(crate) async fn sync(node: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
    refuse_from_within(node, "sync")?;
    uninterrupted(node, |node| async move { quiesce(&node, Purpose::Sync, deadline).await }).await
}

pub(super) async fn quiesce(
    node: &Arc<Node>,
    purpose: Purpose,
    deadline: Option<Instant>,
) -> Result<()> {
    let mut meeting = Meeting::begin(node, purpose, node.peers.members(), deadline)?;
    meeting.exchange(()).await?;
    let late = || Error::new(ErrorKind::Timeout, "timed out waiting for the group's work to end");
    let mut verdict = Ok(());
    if *meeting.coordinator() == node.info {
        let members = &meeting.members;
        let quiet = pin!(probe_until_quiet(node, members));
        let gone = pin!(async { Err(node.peers.first_gone(members).await) });
        // The step below then says why.
        let given_up = pin!(meeting.next_step_fails().map(Ok));
        let first = select_all([gone as Wait<'_>, given_up, quiet]);
        let detected = until(node.runtime(), meeting.deadline, first).await;
        verdict = detected.map_or_else(|| Err(late()), |(first, ..)| first);
    }
    let told = meeting.exchange(verdict.clone()).await;
    verdict?;
    // All have come, so whoever seems to be missing from this step is waiting for the work.
    let told =
        told.map_err(|error| if error.kind() == ErrorKind::Timeout { late() } else { error });
    told?.into_iter().try_for_each(|(_, verdict)| verdict)
}

async fn probe(node: &Arc<Node>, member: &Arc<Ledger>, fences: Counts) -> Result<u64> {
    match deliver(node, &member.peer, PROBE, fences).await.0 {
        // The member is on its way out, and its goodbye will say why.
        Err(error)
            if error.kind() == ErrorKind::NotRunning && node.tasks.check_running().is_ok() =>
        {
            Err(node.peers.first_gone(std::slice::from_ref(member)).await)
        }
        answer => answer,
    }
}

async fn probe_until_quiet(node: &Arc<Node>, members: &[Arc<Ledger>]) -> Result<()> {
    let mut previous = Counts::new();
    loop {
        let probes: Vec<_> =
            members.iter().map(|member| probe(node, member, previous.clone())).collect();
        let counts = join_all(probes).await?;
        let counts: Counts =
            members.iter().map(|member| member.peer.incarnation()).zip(counts).collect();
        if counts == previous {
            return Ok(());
        }
        previous = counts;
    }
}

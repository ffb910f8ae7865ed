//! Stopping in good order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::node::{Node, StopOnDrop};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::until;
use crate::services::group::description::Membership;
use crate::services::group::sync::{quiesce, refuse_from_within};

/// How long the goodbyes get even when the timeout has ended. An agent that owes no reply needs less.
const GOODBYE_GRACE: Duration = Duration::from_secs(3);
/// How many leaked references an error lists.
const LEAKS_LISTED: usize = 32;

pub(super) async fn shutdown(node: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
    refuse_from_within(&node.group, "shutdown")?;
    if node.tasks.check_running().is_err() || !node.group.begin_shutdown() {
        return Ok(());
    }
    let _stop = StopOnDrop(node.clone());
    let outcome = match node.group.membership {
        Membership::Fixed { .. } => stop_together(node, deadline).await,
        Membership::Open | Membership::Elastic { .. } | Membership::Visitor => {
            let late = || {
                Err(Error::new(
                    ErrorKind::Timeout,
                    "timed out waiting for this worker's work to end",
                ))
            };
            until(&*node.tasks.runtime, deadline, leave_alone(node)).await.unwrap_or_else(late)
        }
    };
    let leaks = check_leaks(node);
    let runtime = &*node.tasks.runtime;
    let cut_off = deadline.map(|deadline| deadline.max(runtime.now() + GOODBYE_GRACE));
    let left = until(runtime, cut_off, leave(node, outcome.clone().err())).await;
    let late =
        || Error::new(ErrorKind::Timeout, "timed out waiting for peers to take their replies");
    outcome.and(left.ok_or_else(late)).and(leaks)
}

pub(super) async fn serve_until_stopped(node: &Arc<Node>) -> Result<()> {
    refuse_from_within(&node.group, "serve_until_stopped")?;
    let _stop = StopOnDrop(node.clone());
    if node.group.membership.changes() {
        node.group.end_of_service().await;
    }
    shutdown(node, None).await?;
    // A clone may have begun the shutdown, and is not to be cut short.
    node.group.stopped().await;
    Ok(())
}

/// Ends this worker's work, tells its peers, and stops.
pub(super) async fn leave(node: &Arc<Node>, cause: Option<Error>) {
    let _stop = StopOnDrop(node.clone());
    node.group.link_to_successors().await;
    node.tasks.stop();
    node.streams.stop();
    node.group.end_waits(cause.as_ref());
    node.agent.leave(cause).await;
}

async fn stop_together(node: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
    quiesce(&node.group, deadline).await?;
    node.references.release_all();
    quiesce(&node.group, deadline).await
}

async fn leave_alone(node: &Arc<Node>) -> Result<()> {
    if node.group.membership.changes() {
        node.group.leave_view().await;
    }
    node.tasks.activities.start_leaving();
    node.tasks.idle().await?;
    node.references.release_all();
    node.tasks.idle().await.map(drop)
}

fn check_leaks(node: &Node) -> Result<()> {
    let mut holders = node.references.table.holders();
    if !node.check_leaks || holders.is_empty() {
        return Ok(());
    }
    holders.sort();
    let describe = |(id, holder): &(_, _)| match node.peers.known(*holder) {
        Some(holder) => format!("{id} by {}", holder.info),
        None => format!("{id} by {holder}"),
    };
    let listed: Vec<_> = holders.iter().take(LEAKS_LISTED).map(describe).collect();
    let message = format!("{} references are still held: {}", holders.len(), listed.join(", "));
    Err(Error::new(ErrorKind::Leak, message))
}

//! Stopping in good order.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::collective::Purpose;
use super::description::Membership;
use super::host::LEAVE;
use super::roster::{self, Change};
use super::sync::{quiesce, refuse_from_within};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::until;
use crate::services::calls::outgoing::deliver;
use crate::services::node::{Node, StopOnDrop};
use crate::services::references::release_all;

/// How many leaked references an error lists.
const LEAKS_LISTED: usize = 32;

pub(crate) async fn shutdown(node: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
    refuse_from_within(node, "shutdown")?;
    if node.tasks.check_running().is_err() || node.group.shutting_down.swap(true, Ordering::SeqCst)
    {
        return Ok(());
    }
    let _stop = StopOnDrop(node.clone());
    let outcome = match node.group.membership {
        Membership::Fixed { .. } => stop_together(node, deadline).await,
        Membership::Open | Membership::Visitor => {
            let late = || {
                Err(Error::new(
                    ErrorKind::Timeout,
                    "timed out waiting for this worker's work to end",
                ))
            };
            until(node.runtime(), deadline, leave_alone(node)).await.unwrap_or_else(late)
        }
    };
    let leaks = check_leaks(node);
    leave(node, outcome.clone().err()).await;
    outcome.and(leaks)
}

/// Ends this worker's work, tells its peers, and stops.
pub(crate) async fn leave(node: &Arc<Node>, cause: Option<Error>) {
    let _stop = StopOnDrop(node.clone());
    node.tasks.stop();
    node.group.end_waits(&node.info, cause.as_ref());
    node.agent.leave(cause).await;
}

async fn stop_together(node: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
    quiesce(node, Purpose::Shutdown, deadline).await?;
    release_all(node);
    quiesce(node, Purpose::Shutdown, deadline).await
}

async fn leave_alone(node: &Arc<Node>) -> Result<()> {
    if node.group.membership == Membership::Open {
        let host = node.peers.ranked(0).ok().filter(|host| host.peer != node.info);
        let seen_off = match host {
            Some(host) => deliver(node, &host.peer, LEAVE, ()).await.0.is_ok(),
            None => false,
        };
        if !seen_off {
            let _turn = node.group.host.turn.lock().await;
            roster::tell(node, &node.peers.members(), &Change::Left(node.info.clone())).await;
        }
    }
    node.tasks.idle().await?;
    release_all(node);
    node.tasks.idle().await.map(drop)
}

fn check_leaks(node: &Node) -> Result<()> {
    let mut holders = node.references.holders();
    if !node.group.check_leaks || holders.is_empty() {
        return Ok(());
    }
    holders.sort();
    let describe = |(id, holder): &(_, _)| match node.peers.known(*holder) {
        Some(holder) => format!("{id} by {}", holder.peer),
        None => format!("{id} by {holder}"),
    };
    let listed: Vec<_> = holders.iter().take(LEAKS_LISTED).map(describe).collect();
    let message = format!("{} references are still held: {}", holders.len(), listed.join(", "));
    Err(Error::new(ErrorKind::Leak, message))
}

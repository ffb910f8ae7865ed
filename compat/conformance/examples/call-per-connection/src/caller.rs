//! Making calls.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use gradwire_core::link::Transport;
use gradwire_core::{
    Address, Completion, Contact, Departure, Error, ErrorKind, Message, Priority, Request, Result,
};
use gradwire_tcp::Tcp;

use crate::latch::{Latch, race};
use crate::node::{Node, Peer};
use crate::wire::{Opening, Purpose, Wire, broken};

/// Connects and states a purpose. The callee accepts by saying who it is.
async fn open(
    node: &Node,
    address: &Address,
    to: Option<&Peer>,
    purpose: Purpose,
) -> Result<(Wire, Contact)> {
    let runtime = &node.config.runtime;
    let connection = Tcp::new().connect(runtime, &address.resolve(&**runtime).await?).await;
    let mut wire = Wire(connection.map_err(broken)?);
    let (group, from) = (node.config.group.clone(), node.contact.clone());
    wire.send(&Opening { group, from, to: to.map(|to| to.contact.worker.clone()), purpose })
        .await?;
    let callee = wire.receive::<Result<Contact>>().await??;
    Ok((wire, callee))
}

async fn reach(node: &Node, peer: &Peer, purpose: Purpose) -> Result<Wire> {
    let address = peer.contact.addresses.first().ok_or_else(|| broken("there is no address"))?;
    Ok(open(node, address, Some(peer), purpose).await?.0)
}

pub(crate) async fn introduce(node: &Node, address: &Address) -> Result<Contact> {
    Ok(open(node, address, None, Purpose::Introduction).await?.1)
}

pub(crate) async fn call(
    node: Arc<Node>,
    request: Request,
    completion: Completion,
    cancelled: Latch<()>,
) {
    let deadline = request.deadline;
    let given_up = race(
        async {
            cancelled.wait().await;
            Err(Error::new(ErrorKind::Cancelled, "the call was cancelled"))
        },
        async {
            let Some(deadline) = deadline else { return pending().await };
            node.config.runtime.sleep_until(deadline).await;
            Err(Error::new(ErrorKind::Timeout, "the call timed out"))
        },
    );
    // The connection outlives the completion: a callee that is leaving waits for it to be hung up.
    let mut wire = None;
    let outcome = race(given_up, exchange(&node, request, &mut wire)).await;
    let may_have_run = wire.is_some();
    completion.complete(outcome.unwrap_or_else(|error| Err(error.with_may_have_run(may_have_run))));
}

/// The outer error is the agent's, and the inner one the callee's.
async fn exchange(
    node: &Arc<Node>,
    request: Request,
    wire: &mut Option<Wire>,
) -> Result<Result<Message>> {
    let peer = node.peer(&request.to)?;
    if request.to != node.contact.worker {
        tie(node, &peer).await?;
    }
    let control = request.priority == Priority::Control;
    let wire = wire.insert(reach(node, &peer, Purpose::Call { control }).await?);
    wire.send_message(&request.message).await?;
    drop(request);
    match wire.receive::<Result<()>>().await? {
        Ok(()) => wire.receive_message(&node.config.limits).await.map(Ok),
        Err(error) => Ok(Err(error)),
    }
}

/// Waits for a lifeline to `peer`. That has a task of its own, so that no cancelled call cuts it.
async fn tie(node: &Arc<Node>, peer: &Arc<Peer>) -> Result<()> {
    if peer.tied.get().is_none() && !peer.tying.swap(true, SeqCst) {
        let (holder, peer) = (node.clone(), peer.clone());
        node.spawn(async move {
            match reach(&holder, &peer, Purpose::Lifeline).await {
                Ok(wire) => holder.hold_lifeline(&peer, wire).await,
                Err(cause) => holder.mourn(&peer, Departure::Died, &format!("is dead: {cause}")),
            }
        });
    }
    let tied = async {
        peer.tied.wait().await;
        Ok(())
    };
    race(async { Err(peer.gone.wait().await) }, tied).await
}

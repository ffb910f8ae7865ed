//! Taking calls.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use gradwire_core::{Contact, Error, ErrorKind, Result};

use crate::latch::race;
use crate::node::{Node, Peer};
use crate::wire::{Opening, Purpose, Wire};

/// How long to wait for a descriptor to come free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

pub(crate) async fn accept(node: Arc<Node>) {
    let runtime = &node.config.runtime;
    loop {
        let next = poll_fn(|cx| match &mut *node.listener.lock() {
            Some(listener) => listener.poll_accept(cx),
            None => Poll::Pending,
        });
        match next.await {
            Ok(connection) => {
                let server = node.clone();
                // A failure concerns that connection alone, and its caller sees it too.
                node.spawn(async move { _ = serve(&server, Wire(connection)).await });
            }
            Err(_) => runtime.sleep_until(runtime.now() + ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(node: &Node, mut wire: Wire) -> Result<()> {
    let opening: Opening = wire.receive().await?;
    let admitted = admit(node, &opening);
    wire.send::<Result<&Contact, &Error>>(&admitted.as_ref().map(|_| &node.contact)).await?;
    let peer = admitted?;
    match opening.purpose {
        Purpose::Introduction => {}
        Purpose::Lifeline => node.hold_lifeline(&peer, wire).await,
        Purpose::Call { control } => answer(node, &peer, wire, control).await?,
    }
    Ok(())
}

fn admit(node: &Node, opening: &Opening) -> Result<Arc<Peer>> {
    if opening.group != node.config.group {
        let message = format!("the group here is {:?}", node.config.group);
        return Err(Error::new(ErrorKind::Refused, message));
    }
    if opening.to.as_ref().is_some_and(|to| *to != node.contact.worker) {
        return Err(Error::new(ErrorKind::Connection, "another worker has its address now"));
    }
    let peer = node.add_contact(opening.from.clone());
    peer.gone.get().map_or(Ok(peer), Err)
}

async fn answer(node: &Node, caller: &Peer, mut wire: Wire, control: bool) -> Result<()> {
    let _running = control.then(|| node.answering.begin());
    let request = wire.receive_message(&node.config.limits).await?;
    let abandoned = async {
        race(wire.hung_up(), async { _ = caller.gone.wait().await }).await;
        None
    };
    let process = async { Some(node.callback.process(&caller.contact.worker, request).await) };
    let Some(outcome) = race(abandoned, process).await else { return Ok(()) };

    let _replying = node.answering.begin();
    wire.send(&outcome.as_ref().map(drop)).await?;
    if let Ok(reply) = outcome {
        wire.send_message(&reply).await?;
    }
    wire.hung_up().await;
    Ok(())
}

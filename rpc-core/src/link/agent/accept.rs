//! Taking connections, from peers and from strangers.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use super::hub::Hub;
use crate::kernel::error::{ErrorKind, Result};
use crate::kernel::future::yield_once;
use crate::kernel::runtime::{Backoff, until};
use crate::link::handshake::{Handshake, Introduction, Verdict, refused};
use crate::link::{Connection, Listener};

/// How long a peer that is turned away gets to take the reason.
const PARTING_GRACE: Duration = Duration::from_secs(1);

pub(super) async fn accept_all(hub: Arc<Hub>, mut listener: Box<dyn Listener>) {
    loop {
        match poll_fn(|cx| listener.poll_accept(cx)).await {
            Ok(connection) => {
                // A real peer needs two round trips, so the oldest is the likeliest to be idling.
                let pending = hub.handshakes.running();
                pending
                    .iter()
                    .rev()
                    .skip(hub.config.limits.handshakes - 1)
                    .for_each(|oldest| oldest.cancel());
                hub.handshakes.spawn(hub.runtime(), greet(hub.clone(), connection));
                yield_once().await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                let pause = Duration::from_millis(50);
                Backoff::new(pause, pause).pause(hub.runtime()).await;
            }
        }
    }
}

async fn greet(hub: Arc<Hub>, mut connection: Box<dyn Connection>) {
    let deadline = hub.runtime().now() + hub.config.silence_limit;
    match until(hub.runtime(), Some(deadline), examine(&hub, &mut *connection)).await {
        Some(Ok(Some(theirs))) => {
            return hub.peer_for(theirs.contact.clone()).adopt(&hub, connection, &theirs);
        }
        Some(Ok(None)) => {}
        Some(Err(error)) if error.kind() == ErrorKind::Refused => {
            tracing::warn!(%error, "refused a connection")
        }
        Some(Err(error)) => return tracing::debug!(%error, "lost a connection"),
        None => return tracing::warn!("closed a connection that did not finish its handshake"),
    }
    let deadline = hub.runtime().now() + PARTING_GRACE;
    until(hub.runtime(), Some(deadline), poll_fn(|cx| connection.poll_close(cx))).await;
}

/// Gives the dialler's introduction if a link is to be made.
async fn examine(hub: &Hub, connection: &mut dyn Connection) -> Result<Option<Introduction>> {
    let mut handshake = Handshake::greet(connection, &hub.config, false).await?;
    let theirs: Introduction = handshake.hear().await?;
    let verdict = judge(hub, &theirs);
    handshake.tell(&verdict).await?;
    match verdict {
        Verdict::Welcome(_) => Ok(theirs.wanted.is_some().then_some(theirs)),
        Verdict::Refused(error) => Err(error),
        Verdict::SomeoneElse | Verdict::Leaving(_) => Ok(None),
    }
}

fn judge(hub: &Hub, theirs: &Introduction) -> Verdict {
    let (ours, dialler) = (&hub.config.worker, &theirs.contact.worker);
    if theirs.wanted.is_some_and(|wanted| wanted != ours.incarnation())
        || dialler.incarnation() == ours.incarnation()
    {
        return Verdict::SomeoneElse;
    }
    if let Err(error) = theirs.check(&hub.config) {
        return Verdict::Refused(error);
    }
    if let Some(error) = hub.peer(dialler).ok().and_then(|peer| peer.gone()) {
        return Verdict::Refused(refused(format!(
            "{ours} has declared {dialler} dead, for good ({})",
            error.message()
        )));
    }
    match hub.leaving.get() {
        Some(cause) => Verdict::Leaving(cause.clone()),
        None => Verdict::Welcome(Introduction::new(&hub.config, hub.contact.clone(), None)),
    }
}

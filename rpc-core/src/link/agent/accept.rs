//! Taking connections, from peers and from strangers.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::hub::Hub;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::yield_once;
use crate::kernel::runtime::{Backoff, until};
use crate::kernel::shortage::{explain, is_shortage};
use crate::link::handshake::{Handshake, Introduction, Verdict, refused};
use crate::link::{Connection, Listener};

/// How long a peer that is turned away gets to take the reason.
const PARTING_GRACE: Duration = Duration::from_secs(1);
/// How long a listener is left alone after an error.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn accept_all(hub: Arc<Hub>, mut listener: Box<dyn Listener>) {
    // An error is logged once, not each time that it is met again.
    let mut logged = None;
    loop {
        let (error, connection) = match poll_fn(|cx| listener.poll_accept(cx)).await {
            // A connection may need a second descriptor for its handshake.
            Ok(connection) => match hub.spares.keep().and_then(|()| hub.spares.check_room()) {
                Err(error) if is_shortage(&error) => (error, Some(connection)),
                _ => {
                    logged = None;
                    start_handshake(&hub, connection);
                    yield_once().await;
                    continue;
                }
            },
            Err(error) => (error, None),
        };
        if logged.replace(error.kind()) != Some(error.kind()) {
            tracing::warn!(error = %explain(&error), "cannot accept a connection");
        }
        if is_shortage(&error) && turn_away(&hub, &mut *listener, connection, &error).await {
            yield_once().await;
        } else {
            Backoff::new(PAUSE, PAUSE).pause(hub.runtime()).await;
        }
    }
}

fn start_handshake(hub: &Arc<Hub>, connection: Box<dyn Connection>) {
    // A real peer needs two round trips, so the oldest is the likeliest to be idling.
    let pending = hub.handshakes.running();
    pending.iter().rev().skip(hub.config.limits.handshakes - 1).for_each(|oldest| oldest.cancel());
    hub.handshakes.spawn(hub.runtime(), greet(hub.clone(), connection));
}

/// Tells whoever made `connection`, or else the next to wait at `listener`, that this worker lives
/// and what it lacks. Says whether there was anyone.
async fn turn_away(
    hub: &Hub,
    listener: &mut dyn Listener,
    connection: Option<Box<dyn Connection>>,
    cause: &io::Error,
) -> bool {
    let Some(_freed) = hub.spares.free() else { return false };
    let connection = match connection {
        Some(connection) => Poll::Ready(Ok(connection)),
        None => poll_fn(|cx| Poll::Ready(listener.poll_accept(cx))).await,
    };
    let Poll::Ready(Ok(mut connection)) = connection else { return false };
    let message = format!("{} cannot take a connection: {}", hub.config.worker, explain(cause));
    let tell = async {
        let shortage = Error::new(ErrorKind::Overloaded, message);
        let _ = examine(hub, &mut *connection, Some(shortage)).await;
        poll_fn(|cx| connection.poll_close(cx)).await
    };
    // Others wait meanwhile, so a stranger who says nothing gets little time.
    let deadline = hub.runtime().now() + PARTING_GRACE.min(hub.config.silence_limit / 2);
    until(hub.runtime(), Some(deadline), tell).await;
    true
}

async fn greet(hub: Arc<Hub>, mut connection: Box<dyn Connection>) {
    let deadline = hub.runtime().now() + hub.config.silence_limit;
    match until(hub.runtime(), Some(deadline), examine(&hub, &mut *connection, None)).await {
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

/// Gives the dialler's introduction if a link is to be made. With a `shortage` none is.
async fn examine(
    hub: &Hub,
    connection: &mut dyn Connection,
    shortage: Option<Error>,
) -> Result<Option<Introduction>> {
    let mut handshake = Handshake::greet(connection, &hub.config, false).await?;
    let greeted = hub.runtime().now();
    let mut theirs: Introduction = handshake.hear().await?;
    theirs.round_trip = hub.runtime().now().saturating_duration_since(greeted);
    let verdict = match (judge(hub, &theirs), shortage) {
        (Verdict::Welcome(_), Some(shortage)) => Verdict::Refused(shortage),
        (verdict, _) => verdict,
    };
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

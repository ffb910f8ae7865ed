//! Making connections.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::hub::Hub;
use super::link::Link;
use super::listen::candidates;
use super::peer::Ending;
use crate::kernel::address::Address;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation};
use crate::kernel::runtime::{Backoff, until};
use crate::kernel::shortage::{explain, is_shortage};
use crate::link::handshake::{Handshake, Introduction, Verdict};
use crate::link::{Connection, Transport};

/// How one attempt went.
enum Attempt {
    Welcomed(Box<dyn Connection>, Introduction),
    /// The worker is certainly not at that address.
    Absent(Error),
    /// Another attempt may succeed.
    Failed(Error),
    /// One of the two workers lacks descriptors or the like, which is no sign of a death.
    Short(Error),
    Leaving(Option<Error>),
    Refused(Error),
}

const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Connects `link`, or ends it. The watchdog ends it if that takes longer than the silence limit.
pub(super) async fn connect(link: Arc<Link>) {
    let (runtime, limit) = (link.hub.runtime(), link.hub.config.silence_limit);
    let keep_trying = async {
        let mut backoff = Backoff::new(Duration::from_millis(1), LONGEST_PAUSE.min(limit / 8));
        let mut short_since = None;
        while let Some(failure) = try_each_transport(&link).await {
            if failure.kind() != ErrorKind::Overloaded {
                short_since = None;
            } else if runtime.now() >= *short_since.get_or_insert(runtime.now()) + limit / 2 {
                tracing::warn!(peer = %link.peer.contact.worker, error = %failure, "cannot connect");
                return link.close(Ending::Short(failure));
            }
            link.peer.note_failure(Some(failure));
            backoff.pause(runtime).await;
        }
    };
    futures_util::future::select(std::pin::pin!(link.closed.wait()), std::pin::pin!(keep_trying))
        .await;
}

/// Gives the reason to try again, unless the matter is settled one way or the other.
async fn try_each_transport(link: &Arc<Link>) -> Option<Error> {
    let (hub, Contact { worker, addresses, .. }) = (&link.hub, &link.peer.contact);
    let (mut absent, mut unsure) = (Vec::new(), Vec::new());
    for transport in &hub.transports {
        let Some(address) =
            addresses.iter().find(|address| address.scheme() == Some(transport.scheme()))
        else {
            continue;
        };
        match attempt(hub, &**transport, address, Some(worker.incarnation())).await {
            Attempt::Welcomed(connection, theirs) => {
                for error in absent.iter().chain(&unsure) {
                    tracing::info!(peer = %worker, %address, %error, "a better transport cannot reach the peer");
                }
                link.peer.note_failure(None);
                link.open(connection, theirs.credit_bytes, theirs.silence_limit, theirs.round_trip);
            }
            Attempt::Leaving(cause) => link.close(Ending::Goodbye(cause)),
            Attempt::Refused(error) => link.close(Ending::Dead(error.message().to_owned())),
            Attempt::Absent(error) => {
                absent.push(error);
                continue;
            }
            Attempt::Failed(error) => {
                tracing::debug!(peer = %worker, %error, "an attempt to connect failed");
                unsure.push(error);
                continue;
            }
            Attempt::Short(error) => {
                // The peer has answered, or has not been asked. Either way it has not been silent.
                link.heard.store(true, Relaxed);
                unsure.push(error);
                continue;
            }
        }
        return None;
    }
    if unsure.is_empty() {
        let cause =
            absent.last().map_or("it has no transport in common with this worker", Error::message);
        link.peer.note_failure(None);
        link.close(Ending::Dead(cause.to_owned()));
    }
    unsure.into_iter().max_by_key(|error| error.kind() == ErrorKind::Overloaded)
}

pub(super) async fn introduce(hub: &Hub, address: &Address) -> Result<Contact> {
    let mut failure =
        Error::new(ErrorKind::Connection, format!("the worker at {address} is shutting down"));
    for transport in candidates(&hub.transports, address)? {
        match attempt(hub, &**transport, address, None).await {
            Attempt::Welcomed(_, Introduction { mut contact, .. }) => {
                // The way by which it was reached is known to work, whatever it believes its own to be.
                if let Some((host, port)) = address.host_and_port() {
                    let as_reached = |own: Address| match own.scheme() == Some(transport.scheme()) {
                        true => own.on_host(host).on_port(port),
                        false => own.on_host(host),
                    };
                    contact.addresses = contact.addresses.into_iter().map(as_reached).collect();
                }
                return Ok(contact);
            }
            Attempt::Refused(error) => {
                return Err(error.context(format_args!("refused at {address}")));
            }
            Attempt::Absent(error) | Attempt::Failed(error) => failure = error,
            Attempt::Short(error) => return Err(error),
            Attempt::Leaving(_) => {}
        }
    }
    Err(failure)
}

async fn attempt(
    hub: &Hub,
    transport: &dyn Transport,
    address: &Address,
    wanted: Option<Incarnation>,
) -> Attempt {
    let unreachable = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Connection, format!("cannot connect to {address}: {cause}"))
    };
    let short = |cause: &io::Error| {
        let message = format!("{} cannot open a connection: {}", hub.config.worker, explain(cause));
        Attempt::Short(Error::new(ErrorKind::Overloaded, message))
    };
    if let Some(cause) = hub.spares.keep().err().filter(is_shortage) {
        return short(&cause);
    }
    let steps = async {
        let endpoint = address.resolve(hub.runtime()).await?;
        let mut connection = match transport.connect(&hub.config.runtime, &endpoint).await {
            Ok(connection) => connection,
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound
                ) =>
            {
                return Ok(Attempt::Absent(unreachable(&cause)));
            }
            Err(cause) if is_shortage(&cause) => return Ok(short(&cause)),
            Err(cause) => return Err(unreachable(&cause)),
        };
        let mut handshake = Handshake::greet(&mut *connection, &hub.config, true).await?;
        let asked = hub.runtime().now();
        handshake.tell(&Introduction::new(&hub.config, hub.contact.clone(), wanted)).await?;
        Ok(match handshake.hear().await? {
            Verdict::Welcome(mut theirs) => {
                theirs.round_trip = hub.runtime().now().saturating_duration_since(asked);
                theirs.check(&hub.config).map(|()| Attempt::Welcomed(connection, theirs))?
            }
            Verdict::SomeoneElse => {
                Attempt::Absent(unreachable(&"another worker listens there now"))
            }
            Verdict::Leaving(cause) => Attempt::Leaving(cause),
            Verdict::Refused(error) if error.kind() == ErrorKind::Overloaded => {
                Attempt::Short(error)
            }
            Verdict::Refused(error) => Attempt::Refused(error),
        })
    };
    // Half, so that the next transport gets its turn before the peer is given up.
    let deadline = hub.runtime().now() + hub.config.silence_limit / 2;
    match until(hub.runtime(), Some(deadline), steps).await {
        Some(Ok(attempt)) => attempt,
        Some(Err(error)) if error.kind() == ErrorKind::Refused => Attempt::Refused(error),
        // A resolver or a backend's library may not pass on why it failed.
        Some(Err(error)) => match hub.spares.check_room() {
            Err(cause) if is_shortage(&cause) => short(&cause),
            _ => Attempt::Failed(error),
        },
        None => Attempt::Failed(unreachable(&"there is no answer")),
    }
}

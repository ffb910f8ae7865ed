//! Reaching a worker that only dials.
//!
//! It keeps a link to its *broker*, the lowest rank that listens. Whoever wants a link asks that
//! one, which passes the request on. The broker carries no other traffic.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, select};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::hub::Hub;
use super::link::Link;
use super::peer::{Ending, Peer};
use crate::kernel::agent::{Completion, Priority, Request};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::oneshot;
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::kernel::message::{Message, MessageKind};
use crate::kernel::runtime::Backoff;

/// Requests of this kind are for the agent itself.
pub(super) const KIND: &str = "gradwire.link.dial";

/// How many are asked first, since the two may not agree on who is alive.
const BROKERS: usize = 3;

#[derive(Serialize, Deserialize)]
struct Invitation {
    dialler: WorkerInfo,
    to: Contact,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// The dialler lives, and has been asked.
    Dialling,
    /// The dialler has said goodbye, with this cause.
    Left(Option<Error>),
    Failed(Error),
}

pub(super) fn impossible(hub: &Hub, peer: &WorkerInfo) -> Error {
    Error::invalid(format!(
        "{} and {peer} both only dial, so neither can connect to the other: one of them must listen",
        hub.config.worker
    ))
}

/// Several may have gone silent at once, with their machine, so it does not wait for each to be found dead.
pub(super) fn keep_link_to_broker(hub: &Arc<Hub>) {
    let is_responsive = |link: Arc<Link>| {
        link.silent_for() < hub.config.silence_limit / if link.is_open() { 4 } else { 20 }
    };
    if hub.contact.dial_only && hub.leaving.get().is_none() {
        hub.listeners_by_rank().iter().any(|peer| peer.link(hub).is_ok_and(is_responsive));
    }
}

/// Asks until the peer has dialled. The watchdog ends `link` if nobody hears of the peer for the silence limit.
pub(super) async fn invite(link: Arc<Link>) {
    let (hub, limit) = (&link.hub, link.hub.config.silence_limit);
    let invitation =
        Invitation { dialler: link.peer.contact.worker.clone(), to: hub.contact.clone() };
    let keep_asking = async {
        let mut backoff = Backoff::new(Duration::from_millis(20).min(limit / 8), limit / 8);
        while !link.is_open() {
            match ask_around(hub, &invitation).await {
                Answer::Dialling => link.heard.store(true, Relaxed),
                Answer::Left(_) if link.is_open() => {}
                Answer::Left(cause) => return link.close(Ending::Goodbye(cause)),
                Answer::Failed(error) => {
                    link.peer.note_failure(Some(error.context("it only dials, and has not")));
                }
            }
            backoff.pause(hub.runtime()).await;
        }
    };
    select(pin!(link.closed.wait()), pin!(keep_asking)).await;
}

async fn ask_around(hub: &Arc<Hub>, invitation: &Invitation) -> Answer {
    let listeners = hub.listeners_by_rank();
    let (brokers, others) = listeners.split_at(BROKERS.min(listeners.len()));
    let mut failure = Error::new(ErrorKind::Connection, "there is nobody to ask it to");
    for broker in brokers {
        match ask(hub, broker, invitation).await {
            // The silence is the broker's, which will be found dead in its turn.
            Err(error) if error.kind() == ErrorKind::Timeout => return Answer::Dialling,
            Ok(Answer::Failed(error)) | Err(error) => failure = error,
            Ok(answer) => return answer,
        }
    }
    // A newcomer knows only the member through which it is joining.
    let linked = others.iter().filter(|peer| peer.links().iter().any(|link| link.is_open()));
    let answers = join_all(linked.map(|peer| ask(hub, peer, invitation))).await;
    let mut answers = answers.into_iter().flatten();
    answers.find(|answer| !matches!(answer, Answer::Failed(_))).unwrap_or(Answer::Failed(failure))
}

async fn ask(hub: &Arc<Hub>, whom: &Arc<Peer>, invitation: &Invitation) -> Result<Answer> {
    let deadline = hub.runtime().now() + hub.config.silence_limit / 2;
    call(whom.link(hub)?, invitation, deadline).await
}

async fn call(link: Arc<Link>, invitation: &Invitation, deadline: Instant) -> Result<Answer> {
    let mut request = Request::new(link.peer.contact.worker.clone(), encode(KIND, invitation)?);
    (request.priority, request.deadline) = (Priority::Control, Some(deadline));
    let (promise, reply) = oneshot();
    link.call(request, Completion::new(move |outcome| _ = promise.complete(outcome)));
    decode(&reply.await?)
}

/// Dials, or passes the invitation on to the one who is to.
pub(super) async fn serve(hub: &Arc<Hub>, request: Message) -> Result<Message> {
    let invitation: Invitation = decode(&request)?;
    let answer = if invitation.dialler == hub.config.worker {
        hub.peer_for(invitation.to).link(hub).map(|_| Answer::Dialling)
    } else {
        pass_on(hub, &invitation).await
    };
    encode("", &answer.unwrap_or_else(Answer::Failed))
}

async fn pass_on(hub: &Hub, invitation: &Invitation) -> Result<Answer> {
    let dialler = hub.peer(&invitation.dialler)?;
    if let Some(cause) = dialler.goodbye() {
        return Ok(Answer::Left(cause));
    }
    let link = dialler.links().into_iter().find(|link| link.is_open()).ok_or_else(|| {
        let unlinked = format!("{} has no link to it", hub.config.worker);
        dialler.gone().unwrap_or_else(|| Error::new(ErrorKind::Connection, unlinked))
    })?;
    // Shorter than the asker's own wait, so that it can tell whose silence this is.
    match call(link, invitation, hub.runtime().now() + hub.config.silence_limit / 4).await {
        // It is computing. Were it frozen, that link would soon end.
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(Answer::Dialling),
        answer => answer,
    }
}

fn encode(kind: &str, value: &impl Serialize) -> Result<Message> {
    let mut message = Message::new(MessageKind::new(kind));
    ciborium::into_writer(value, &mut message.payload)
        .map_err(|error| Error::new(ErrorKind::Encode, error.to_string()))?;
    Ok(message)
}

fn decode<T: DeserializeOwned>(message: &Message) -> Result<T> {
    ciborium::from_reader(&message.payload[..])
        .map_err(|error| Error::new(ErrorKind::Decode, error.to_string()))
}

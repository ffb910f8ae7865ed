//! The links to one peer, and the verdict on it when they end.
//!
//! Either end may dial, so there can be two links. Each end sends its requests on the older, and
//! every reply goes back the way its request came; no tie needs breaking.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::hub::Hub;
use super::link::{Link, Side};
use super::{dial, dial_back};
use crate::kernel::agent::Departure;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, WorkerInfo};
use crate::link::handshake::Introduction;
use crate::link::{Connection, pipe};

const SELF_PIPE_BYTES: usize = 256 << 10;

pub(super) type Links = SmallVec<[Arc<Link>; 2]>;

pub(super) struct Peer {
    pub(super) contact: Contact,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: Links,
    /// It has said goodbye, and is gone once its other link has delivered what it holds.
    goodbye: Option<Goodbye>,
    gone: Option<Error>,
    /// Whether a link to it has been open, so that its end has to be noticed.
    was_linked: bool,
    /// Why the dial that is under way has not succeeded so far.
    dial_failure: Option<Error>,
    /// The link whose calls wait for a peer that only dials to do so.
    invited: Option<Arc<Link>>,
}

struct Goodbye {
    cause: Option<Error>,
    /// What calls to the peer fail with.
    error: Error,
}

/// Why a link ends.
pub(super) enum Ending {
    /// The peer may well be alive.
    Broken(String),
    /// It could not be made, because one end lacks descriptors or the like.
    Short(Error),
    Goodbye(Option<Error>),
    /// The peer is silent, or refuses connections although it listens.
    Dead(String),
    /// This worker is stopping.
    Stopped,
}

/// What follows from the end of a link.
pub(super) struct Detached {
    pub(super) error: Error,
    pub(super) departure: Option<Departure>,
    pub(super) others_to_close: Links,
    pub(super) redial: bool,
}

impl Peer {
    pub(super) fn new(contact: Contact) -> Arc<Self> {
        Arc::new(Self { contact, state: Mutex::default() })
    }

    /// Stands in for one that went so long ago that nothing else is remembered of it.
    pub(super) fn long_gone(worker: &WorkerInfo) -> Arc<Self> {
        let state = State { gone: Some(Error::long_gone(worker)), ..State::default() };
        Arc::new(Self {
            contact: Contact::new(worker.clone(), Vec::new()),
            state: Mutex::new(state),
        })
    }

    pub(super) fn links(&self) -> Links {
        self.state.lock().links.clone()
    }

    pub(super) fn gone(&self) -> Option<Error> {
        self.state.lock().gone.clone()
    }

    /// If it has said goodbye, the error over which it left.
    pub(super) fn goodbye(&self) -> Option<Option<Error>> {
        self.state.lock().goodbye.as_ref().map(|goodbye| goodbye.cause.clone())
    }

    /// Keeps why dialling fails, to quote it if the peer is given up as silent.
    pub(super) fn note_failure(&self, failure: Option<Error>) {
        self.state.lock().dial_failure = failure;
    }

    /// The link to send on. If there is none, one is made, and queues calls until it has connected.
    pub(super) fn link(self: &Arc<Self>, hub: &Arc<Hub>) -> Result<Arc<Link>> {
        self.link_silent_for(hub, Duration::ZERO)
    }

    pub(super) fn link_silent_for(
        self: &Arc<Self>,
        hub: &Arc<Hub>,
        silence: Duration,
    ) -> Result<Arc<Link>> {
        let mut state = self.state.lock();
        if let Some(link) = state.links.iter().find(|link| link.is_open()).or(state.links.first()) {
            return Ok(link.clone());
        }
        if let Some(error) = &state.gone {
            return Err(error.clone());
        }
        if self.contact.dial_only && self.contact.worker != hub.config.worker {
            if hub.contact.dial_only {
                return Err(dial_back::impossible(hub, &self.contact.worker));
            }
            let link = Link::new(hub, self, Side::Accepted, silence)?;
            state.links.push(link.clone());
            state.invited = Some(link.clone());
            drop(state);
            link.spawn_driver();
            hub.dials.spawn(hub.runtime(), dial_back::invite(link.clone()));
            return Ok(link);
        }
        let link = Link::new(hub, self, Side::Dialled, silence)?;
        let other_end =
            link.is_to_self().then(|| Link::new(hub, self, Side::Accepted, silence)).transpose()?;
        state.links.extend([link.clone()].into_iter().chain(other_end.clone()));
        drop(state);
        link.spawn_driver();
        match other_end {
            None => hub.dials.spawn(hub.runtime(), dial::connect(link.clone())),
            Some(other_end) => {
                other_end.spawn_driver();
                let (credit, silence_limit) =
                    (hub.config.limits.credit_bytes, hub.config.silence_limit);
                for (end, connection) in [&link, &other_end].into_iter().zip(pipe(SELF_PIPE_BYTES))
                {
                    end.open(connection, credit, silence_limit, Duration::ZERO);
                }
            }
        }
        Ok(link)
    }

    /// Takes a connection that the peer has made. It has given up any that it made before.
    pub(super) fn adopt(
        self: &Arc<Self>,
        hub: &Arc<Hub>,
        connection: Box<dyn Connection>,
        theirs: &Introduction,
    ) {
        let mut state = self.state.lock();
        if state.gone.is_some() {
            return;
        }
        let (invited, mut earlier) = (state.invited.take(), None);
        let link = match invited {
            Some(link) => {
                state.dial_failure = None;
                drop(state);
                link
            }
            None => {
                let Ok(link) = Link::new(hub, self, Side::Accepted, Duration::ZERO) else { return };
                earlier = state.links.iter().find(|link| link.side == Side::Accepted).cloned();
                state.links.push(link.clone());
                drop(state);
                link.spawn_driver();
                link
            }
        };
        link.open(connection, theirs.credit_bytes, theirs.silence_limit, theirs.round_trip);
        if let Some(earlier) = earlier {
            earlier.close(Ending::Broken("the peer has connected again".to_owned()));
        }
        // `leave` may have gone through the links just before this one was among them.
        if let Some(cause) = hub.leaving.get() {
            link.drain(cause.clone());
        }
    }

    /// Removes a link that is ending, unless someone else has.
    pub(super) fn detach(&self, hub: &Hub, link: &Arc<Link>, ending: Ending) -> Option<Detached> {
        let (peer, mut state) = (&self.contact.worker, self.state.lock());
        let place = state.links.iter().position(|other| Arc::ptr_eq(other, link))?;
        state.links.remove(place);
        let lost = |message: String| Error::new(ErrorKind::Connection, message);
        state.was_linked |= link.is_open();
        let was_invited = state.invited.take_if(|invited| Arc::ptr_eq(invited, link)).is_some();
        let dial_failure =
            state.dial_failure.take_if(|_| link.side == Side::Dialled || was_invited);
        let is_wanted = state.was_linked || !matches!(ending, Ending::Short(_));
        let (is_stopping, is_dead) =
            (matches!(ending, Ending::Stopped), matches!(ending, Ending::Dead(_)));
        let error = match ending {
            Ending::Stopped => Error::not_running(&hub.config.worker),
            Ending::Broken(cause) => lost(format!("the connection to {peer} was lost: {cause}")),
            Ending::Short(error) => error,
            Ending::Dead(cause) => {
                let because = dial_failure.map(|failure| format!(" ({})", failure.message()));
                lost(format!("{peer} is dead: {cause}{}", because.unwrap_or_default()))
            }
            Ending::Goodbye(cause) => {
                let because =
                    cause.as_ref().map(|it| format!(" after an error: {it}")).unwrap_or_default();
                let error = lost(format!("{peer} has shut down{because}"));
                state.goodbye.insert(Goodbye { cause, error }).error.clone()
            }
        };
        let farewell = state.goodbye.as_ref().map(|goodbye| &goodbye.error);
        let error = state.gone.as_ref().or(farewell).cloned().unwrap_or(error);
        let mut detached =
            Detached { error, departure: None, others_to_close: Links::new(), redial: false };
        if is_stopping || state.gone.is_some() || state.links.iter().any(|link| link.is_open()) {
            return Some(detached);
        }
        if state.goodbye.is_none() && !is_dead {
            // Whether the peer takes a new connection tells whether it is alive.
            detached.redial = is_wanted && hub.leaving.get().is_none() && !link.is_to_self();
            return Some(detached);
        }
        let how = if state.goodbye.is_some() { Departure::Left } else { Departure::Died };
        state.gone = Some(detached.error.clone());
        detached.departure = Some(how(detached.error.clone()));
        detached.others_to_close = state.links.clone();
        Some(detached)
    }
}

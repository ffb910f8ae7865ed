//! What the agent's tasks share: the listener, the peers, and how far stopping has come.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gradwire_core::link::{Listener, Transport};
use gradwire_core::{
    Address, AgentConfig, Contact, Departure, Endpoint, Error, ErrorKind, RequestCallback, Result,
    WorkerInfo,
};
use gradwire_tcp::Tcp;
use parking_lot::Mutex;

use crate::latch::{Busy, Latch, race};
use crate::wire::Wire;

pub(crate) struct Node {
    pub(crate) config: AgentConfig,
    pub(crate) callback: Arc<dyn RequestCallback>,
    pub(crate) contact: Contact,
    pub(crate) listener: Mutex<Option<Box<dyn Listener>>>,
    /// Control requests that are running, and replies that their callers have yet to take.
    pub(crate) answering: Busy,
    peers: Mutex<HashMap<WorkerInfo, Arc<Peer>>>,
    lifelines: Busy,
    goodbye: Latch<Option<Error>>,
    stopped: Latch<()>,
}

pub(crate) struct Peer {
    pub(crate) contact: Contact,
    /// Whether a lifeline has been asked for.
    pub(crate) tying: AtomicBool,
    pub(crate) tied: Latch<()>,
    pub(crate) gone: Latch<Error>,
}

impl Node {
    pub(crate) async fn listen(
        config: AgentConfig,
        callback: Arc<dyn RequestCallback>,
    ) -> Result<Arc<Self>> {
        let at = match config.listen.first() {
            Some(address) => address.resolve(&*config.runtime).await?,
            None => Endpoint::Ip((config.interface, 0).into()),
        };
        if config.key.is_some() || !matches!(at, Endpoint::Ip(ip) if ip.ip().is_loopback()) {
            let message = "this agent takes no key, and listens only at a port of loopback";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let listener = Tcp::new().listen(&config.runtime, &at).await;
        let listener = listener.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot listen at {at:?}: {error}"))
        })?;
        let address = Address::new("tcp", &listener.endpoint());
        Ok(Arc::new(Self {
            contact: Contact::new(config.worker.clone(), vec![address]),
            config,
            callback,
            listener: Mutex::new(Some(listener)),
            answering: Busy::default(),
            peers: Mutex::default(),
            lifelines: Busy::default(),
            goodbye: Latch::default(),
            stopped: Latch::default(),
        }))
    }

    /// Runs `task` until it ends or the agent stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped.clone();
        self.config.runtime.spawn(Box::pin(async move { race(stopped.wait(), task).await }));
    }

    pub(crate) fn add_contact(&self, contact: Contact) -> Arc<Peer> {
        let (worker, (tying, tied, gone)) = (contact.worker.clone(), Default::default());
        let new = || Arc::new(Peer { contact, tying, tied, gone });
        self.peers.lock().entry(worker).or_insert_with(new).clone()
    }

    pub(crate) fn peer(&self, worker: &WorkerInfo) -> Result<Arc<Peer>> {
        if *worker == self.contact.worker {
            return Ok(self.add_contact(self.contact.clone()));
        }
        let peer = self.peers.lock().get(worker).cloned();
        peer.ok_or_else(|| Error::new(ErrorKind::Connection, format!("{worker} has no address")))
    }

    /// Holds a lifeline until the peer ends or this worker says goodbye.
    pub(crate) async fn hold_lifeline(&self, peer: &Peer, mut wire: Wire) {
        let _holding = self.lifelines.begin();
        peer.tied.set(());
        let heard = async { Ok(wire.receive::<Option<Error>>().await) };
        match race(heard, async { Err(self.goodbye.wait().await) }).await {
            Ok(Ok(None)) => self.mourn(peer, Departure::Left, "has left"),
            Ok(Ok(Some(cause))) => self.mourn(peer, Departure::Left, &format!("has left: {cause}")),
            Ok(Err(cause)) => self.mourn(peer, Departure::Died, &format!("is dead: {cause}")),
            Err(cause) => {
                // Hanging up before the peer has could reset the connection and lose the note.
                if wire.send(&cause).await.is_ok() {
                    wire.hung_up().await;
                }
            }
        }
    }

    pub(crate) fn mourn(&self, peer: &Peer, how: fn(Error) -> Departure, what: &str) {
        let worker = &peer.contact.worker;
        let error = Error::new(ErrorKind::Connection, format!("worker {worker} {what}"));
        if peer.gone.set(error.clone()) {
            self.callback.peer_gone(worker, how(error));
        }
    }

    pub(crate) async fn leave(&self, cause: Option<Error>) {
        let runtime = &self.config.runtime;
        let in_good_order = async {
            self.answering.idle().await;
            self.goodbye.set(cause);
            self.lifelines.idle().await;
        };
        race(in_good_order, runtime.sleep_until(runtime.now() + self.config.silence_limit)).await;
    }

    pub(crate) fn stop(&self) {
        self.listener.lock().take();
        self.stopped.set(());
    }
}

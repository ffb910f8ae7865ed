//! What all of an agent's links share, and the watchdog that keeps them alive.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::accept::accept_all;
use super::link::Link;
use super::peer::{Ending, Peer};
use super::watchdog::WatchdogTasks;
use crate::kernel::address::Address;
use crate::kernel::agent::{AgentConfig, Departure, RequestCallback};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};
use crate::kernel::runtime::{Runtime, until};
use crate::link::protocol::Budgets;
use crate::link::{Listener, Transport};

/// If there are few links, one whose executor is busy goes unserved for at most two ticks.
const LONGEST_TICK: Duration = Duration::from_millis(50);
/// Trying a connection costs a system call, so the more links there are, the less often each is tried.
const RESCUES_PER_TICK: usize = 16;
/// How long a worker that leaves waits for its peers to take their last replies.
const LEAVING_GRACE: Duration = Duration::from_secs(2);
/// How many peers that are gone are remembered, and so refused should they come back.
const REMEMBERED: usize = 4096;

pub(super) struct Hub {
    pub(super) config: AgentConfig,
    pub(super) contact: Contact,
    pub(super) transports: Vec<Arc<dyn Transport>>,
    pub(super) budgets: Arc<Budgets>,
    /// Set when the agent begins to leave, with the error that made it.
    pub(super) leaving: OnceLock<Option<Error>>,
    pub(super) dials: WatchdogTasks,
    pub(super) handshakes: WatchdogTasks,
    listeners: WatchdogTasks,
    /// Taken when the agent stops.
    callback: Mutex<Option<Arc<dyn RequestCallback>>>,
    watchdog: Mutex<Option<Box<dyn Send + Sync>>>,
    peers: RwLock<FxHashMap<Incarnation, Arc<Peer>>>,
    gone: Mutex<VecDeque<Incarnation>>,
}

impl Hub {
    pub(super) fn new(
        config: AgentConfig,
        transports: Vec<Arc<dyn Transport>>,
        addresses: Vec<Address>,
        callback: Arc<dyn RequestCallback>,
    ) -> Arc<Self> {
        Arc::new(Self {
            contact: Contact::new(config.worker.clone(), addresses),
            budgets: Arc::new(Budgets::new(config.limits)),
            config,
            transports,
            leaving: OnceLock::new(),
            dials: WatchdogTasks::default(),
            handshakes: WatchdogTasks::default(),
            listeners: WatchdogTasks::default(),
            callback: Mutex::new(Some(callback)),
            watchdog: Mutex::default(),
            peers: RwLock::default(),
            gone: Mutex::default(),
        })
    }

    pub(super) fn start(
        self: &Arc<Self>,
        listeners: impl Iterator<Item = Box<dyn Listener>>,
    ) -> Result<()> {
        self.peer_for(self.contact.clone());
        let period = LONGEST_TICK.min(self.config.silence_limit / 10);
        let (hub, mut last) = (Arc::downgrade(self), self.runtime().now());
        let tick = move || {
            let Some(hub) = hub.upgrade() else { return };
            let now = hub.runtime().now();
            // Time for which this worker was itself frozen is not held against its peers.
            hub.tick(
                now.saturating_duration_since(std::mem::replace(&mut last, now)).min(3 * period),
            );
        };
        let watchdog = self.runtime().every(period, Box::new(tick));
        let no_thread =
            |cause| Error::new(ErrorKind::Io, format!("cannot start the watchdog thread: {cause}"));
        *self.watchdog.lock() = Some(watchdog.map_err(no_thread)?);
        listeners.for_each(|listener| {
            self.listeners.spawn(self.runtime(), accept_all(self.clone(), listener))
        });
        Ok(())
    }

    fn tick(&self, elapsed: Duration) {
        [&self.listeners, &self.handshakes, &self.dials]
            .into_iter()
            .for_each(WatchdogTasks::poll_all);
        let links = self.links();
        let rescue_interval = LONGEST_TICK * (links.len() / RESCUES_PER_TICK) as u32;
        links.iter().for_each(|link| link.tick(elapsed, rescue_interval));
    }

    pub(super) fn runtime(&self) -> &dyn Runtime {
        &*self.config.runtime
    }

    pub(super) fn callback(&self) -> Result<Arc<dyn RequestCallback>> {
        self.callback.lock().clone().ok_or_else(|| Error::not_running(&self.config.worker))
    }

    pub(super) fn peer(&self, worker: &WorkerInfo) -> Result<Arc<Peer>> {
        let known = self.peers.read().get(&worker.incarnation()).cloned();
        known.ok_or_else(|| {
            Error::new(ErrorKind::UnknownWorker, format!("it is not known where {worker} listens"))
        })
    }

    /// The first contact for a worker stands: for rank 0 that is the one by which it was really reached.
    pub(super) fn peer_for(&self, contact: Contact) -> Arc<Peer> {
        self.peers
            .write()
            .entry(contact.worker.incarnation())
            .or_insert_with(|| Peer::new(contact))
            .clone()
    }

    fn links(&self) -> Vec<Arc<Link>> {
        let peers: Vec<_> = self.peers.read().values().cloned().collect();
        peers.iter().flat_map(|peer| peer.links()).collect()
    }

    pub(super) fn report_gone(&self, peer: &WorkerInfo, how: Departure) {
        let mut gone = self.gone.lock();
        gone.push_back(peer.incarnation());
        let forgotten = (gone.len() > REMEMBERED).then(|| gone.pop_front()).flatten();
        drop(gone);
        forgotten.map(|incarnation| self.peers.write().remove(&incarnation));
        if let Ok(callback) = self.callback() {
            callback.peer_gone(peer, how);
        }
    }

    pub(super) async fn leave(&self, cause: Option<Error>) {
        let cause = self.leaving.get_or_init(|| cause);
        let mut links = self.links();
        links.retain(|link| link.is_open() && !link.is_to_self());
        links.iter().for_each(|link| link.drain(cause.clone()));
        let deadline = self.runtime().now() + LEAVING_GRACE.min(self.config.silence_limit);
        until(
            self.runtime(),
            Some(deadline),
            join_all(links.iter().map(|link| link.closed.wait())),
        )
        .await;
    }

    pub(super) fn stop(&self) {
        let callback = self.callback.lock().take();
        let watchdog = self.watchdog.lock().take();
        drop((watchdog, callback));
        [&self.handshakes, &self.dials]
            .into_iter()
            .flat_map(WatchdogTasks::close)
            .for_each(|task| task.cancel());
        self.links().iter().for_each(|link| link.close(Ending::Stopped));
        // Last, because closing a listener may end its connections.
        self.listeners.close().iter().for_each(|task| task.cancel_and_wait());
    }
}

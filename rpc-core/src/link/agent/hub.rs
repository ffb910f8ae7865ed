//! What all of an agent's links share, and the watchdog that keeps them alive.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

use super::accept::accept_all;
use super::dial_back;
use super::helpers::Helpers;
use super::link::Link;
use super::peer::{Ending, Peer};
use super::spares::Spares;
use super::watchdog::WatchdogTasks;
use crate::kernel::address::Address;
use crate::kernel::agent::{AgentConfig, Departure, RequestCallback};
use crate::kernel::deferral::Deferral;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};
use crate::kernel::runtime::Runtime;
use crate::kernel::scope::guarded;
use crate::link::protocol::Budgets;
use crate::link::{Listener, Transport};

/// If there are few links, one whose executor is busy goes unserved for at most two ticks.
const LONGEST_TICK: Duration = Duration::from_millis(50);
/// Trying a connection costs a system call, so the more links there are, the less often each is tried.
const RESCUES_PER_TICK: usize = 16;
/// For how many peers that are gone it is remembered how they ended. Of the rest only the incarnation is.
const REMEMBERED: usize = 4096;

pub(super) struct Hub {
    pub(super) config: AgentConfig,
    pub(super) contact: Contact,
    pub(super) transports: Vec<Arc<dyn Transport>>,
    pub(super) budgets: Arc<Budgets>,
    pub(super) helpers: Helpers,
    pub(super) spares: Spares,
    /// Set when the agent begins to leave, with the error that made it.
    pub(super) leaving: OnceLock<Option<Error>>,
    pub(super) dials: WatchdogTasks,
    pub(super) handshakes: WatchdogTasks,
    listeners: WatchdogTasks,
    /// Taken when the agent stops.
    callback: Mutex<Option<Arc<dyn RequestCallback>>>,
    watchdog: Mutex<Option<Box<dyn Send + Sync>>>,
    peers: RwLock<Peers>,
}

#[derive(Default)]
struct Peers {
    known: FxHashMap<Incarnation, Arc<Peer>>,
    /// Those of them that are gone, oldest first.
    gone: VecDeque<Incarnation>,
    /// Those that went before. A verdict is final, so these stay.
    forgotten: FxHashSet<Incarnation>,
}

impl Peers {
    fn record_gone(&mut self, peer: Incarnation) {
        self.gone.push_back(peer);
        if self.gone.len() > REMEMBERED
            && let Some(oldest) = self.gone.pop_front()
        {
            self.known.remove(&oldest);
            self.forgotten.insert(oldest);
        }
    }

    fn forgotten(&self, worker: &WorkerInfo) -> Option<Arc<Peer>> {
        self.forgotten.contains(&worker.incarnation()).then(|| Peer::long_gone(worker))
    }
}

impl Hub {
    pub(super) fn new(
        config: AgentConfig,
        transports: Vec<Arc<dyn Transport>>,
        addresses: Vec<Address>,
        callback: Arc<dyn RequestCallback>,
    ) -> Arc<Self> {
        Arc::new(Self {
            contact: Contact {
                dial_only: config.dial_only,
                ..Contact::new(config.worker.clone(), addresses)
            },
            budgets: Arc::new(Budgets::new(config.limits)),
            helpers: Helpers::new(&config.runtime),
            spares: Spares::default(),
            config,
            transports,
            leaving: OnceLock::new(),
            dials: WatchdogTasks::default(),
            handshakes: WatchdogTasks::default(),
            listeners: WatchdogTasks::default(),
            callback: Mutex::new(Some(callback)),
            watchdog: Mutex::default(),
            peers: RwLock::default(),
        })
    }

    pub(super) fn start(
        self: &Arc<Self>,
        listeners: impl Iterator<Item = Box<dyn Listener>>,
    ) -> Result<()> {
        self.peer_for(self.contact.clone());
        // If there are none to spare, the first connection says so.
        let _ = self.spares.keep();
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

    fn tick(self: &Arc<Self>, elapsed: Duration) {
        let deferral = Deferral::begin();
        // A runtime that panics must not end every deadline and heartbeat.
        drop(guarded(|| self.serve_all(elapsed)));
        self.helpers.free(deferral.end());
    }

    fn serve_all(self: &Arc<Self>, elapsed: Duration) {
        self.helpers.expire(self.runtime().now());
        [&self.listeners, &self.handshakes, &self.dials]
            .into_iter()
            .for_each(WatchdogTasks::poll_all);
        dial_back::keep_link_to_broker(self);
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
        let peers = self.peers.read();
        let known = peers.known.get(&worker.incarnation()).cloned();
        known.or_else(|| peers.forgotten(worker)).ok_or_else(|| {
            Error::new(ErrorKind::UnknownWorker, format!("it is not known where {worker} listens"))
        })
    }

    /// The first contact for a worker stands: for rank 0 that is the one by which it was really reached.
    pub(super) fn peer_for(&self, contact: Contact) -> Arc<Peer> {
        let mut peers = self.peers.write();
        peers.forgotten(&contact.worker).unwrap_or_else(|| {
            let known = peers.known.entry(contact.worker.incarnation());
            known.or_insert_with(|| Peer::new(contact)).clone()
        })
    }

    /// The other workers that can be dialled and are not gone.
    pub(super) fn listeners_by_rank(&self) -> Vec<Arc<Peer>> {
        let mut peers: Vec<_> = self.peers.read().known.values().cloned().collect();
        peers.retain(|peer| {
            !peer.contact.dial_only
                && peer.contact.worker != self.config.worker
                && peer.gone().is_none()
        });
        peers.sort_by(|a, b| a.contact.worker.cmp(&b.contact.worker));
        peers
    }

    fn links(&self) -> Vec<Arc<Link>> {
        let peers: Vec<_> = self.peers.read().known.values().cloned().collect();
        peers.iter().flat_map(|peer| peer.links()).collect()
    }

    pub(super) fn report_gone(&self, peer: &WorkerInfo, how: Departure) {
        self.peers.write().record_gone(peer.incarnation());
        if let Ok(callback) = self.callback() {
            callback.peer_gone(peer, how);
        }
    }

    pub(super) async fn leave(&self, cause: Option<Error>) {
        let cause = self.leaving.get_or_init(|| cause);
        let mut links = self.links();
        links.retain(|link| link.is_open() && !link.is_to_self());
        join_all(links.iter().map(|link| link.leave(cause.as_ref()))).await;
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
        self.spares.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_stays_gone_however_many_go_after_it() {
        let worker = |number| WorkerInfo::new("w", 1, Incarnation(number)).unwrap();
        let mut peers = Peers::default();
        for gone in (0..=REMEMBERED as u64).map(worker) {
            peers
                .known
                .insert(gone.incarnation(), Peer::new(Contact::new(gone.clone(), Vec::new())));
            peers.record_gone(gone.incarnation());
        }
        assert_eq!(peers.known.len(), REMEMBERED);
        assert!(peers.forgotten(&worker(0)).is_some_and(|peer| peer.gone().is_some()));
        assert!(peers.forgotten(&worker(u64::MAX)).is_none());
    }
}

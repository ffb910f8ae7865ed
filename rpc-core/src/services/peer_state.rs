//! What a worker keeps about one peer: open calls, totals, and whether it is still there.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::snapshot::{OpenCall, Snapshot, Traffic};
use crate::kernel::activity::{Activity, ActivityId};
use crate::kernel::agent::Departure;
use crate::kernel::backlog::Backlog;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::{Promise, oneshot};
use crate::kernel::identity::WorkerInfo;

/// Labels can be made up without end, so those after this many share one total.
const MOST_TOTALS: usize = 1024;

pub(crate) struct PeerState {
    pub(crate) info: WorkerInfo,
    pub(crate) departure: OnceLock<Departure>,
    /// Whether a later incarnation has taken its name.
    pub(crate) superseded: AtomicBool,
    /// Whether its end has been told to the program.
    pub(crate) departure_recorded: AtomicBool,
    /// Whether a request has gone to it, so that the agent will report its end.
    pub(crate) watched: AtomicBool,
    /// Whether it is a member that listens nowhere.
    pub(crate) dial_only: AtomicBool,
    pub(crate) backlog: Backlog,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unsettled: FxHashMap<ActivityId, Entry>,
    totals: FxHashMap<SmolStr, Totals>,
    /// Its requests with a lower id were given up before a `sync`, and must not start after it.
    fence: ActivityId,
}

struct Entry {
    function: SmolStr,
    started: Instant,
    watchers: Vec<Promise<()>>,
}

#[derive(Default)]
struct Totals {
    calls: u64,
    errors: u64,
    bytes_sent: u64,
    bytes_received: u64,
    micros: Option<Histogram<u64>>,
}

/// How one call went.
pub(crate) struct CallStats {
    pub(crate) failed: bool,
    pub(crate) bytes_sent: usize,
    pub(crate) bytes_received: usize,
    pub(crate) took: Duration,
}

impl PeerState {
    pub(crate) fn new(info: WorkerInfo) -> Arc<Self> {
        Arc::new(Self {
            info,
            departure: OnceLock::new(),
            superseded: AtomicBool::new(false),
            departure_recorded: AtomicBool::new(false),
            dial_only: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            backlog: Backlog::default(),
            state: Mutex::default(),
        })
    }

    /// Stands in for one that went so long ago that nothing else is remembered of it.
    pub(crate) fn long_gone(info: &WorkerInfo) -> Arc<Self> {
        let state = Self::new(info.clone());
        state.departure.get_or_init(|| Departure::Died(Error::long_gone(info)));
        state.departure_recorded.store(true, Ordering::SeqCst);
        state
    }

    pub(crate) fn check_present(&self) -> Result<()> {
        self.departure.get().map_or(Ok(()), |departure| Err(departure.error().clone()))
    }

    pub(crate) fn open(&self, call: ActivityId, function: &SmolStr, started: Instant) {
        self.watched.store(true, Ordering::Relaxed);
        let entry = Entry { function: function.clone(), started, watchers: Vec::new() };
        self.state.lock().unsettled.insert(call, entry);
    }

    pub(crate) fn record(&self, function: &SmolStr, stats: &CallStats) {
        let mut state = self.state.lock();
        let has_place = state.totals.len() < MOST_TOTALS || state.totals.contains_key(function);
        let name = if has_place { function.clone() } else { SmolStr::new_static("(others)") };
        let totals = state.totals.entry(name).or_default();
        totals.calls += 1;
        totals.errors += u64::from(stats.failed);
        totals.bytes_sent += stats.bytes_sent as u64;
        totals.bytes_received += stats.bytes_received as u64;
        if totals.micros.is_none() {
            totals.micros = Histogram::new(2).ok();
        }
        if let Some(micros) = &mut totals.micros {
            // It grows to fit any time that a process can live.
            let _ = micros.record(stats.took.as_micros() as u64);
        }
    }

    /// Notes that a call has ended, and that every reference in its reply has been claimed.
    pub(crate) fn settle(&self, call: ActivityId) {
        let entry = self.state.lock().unsettled.remove(&call);
        entry
            .into_iter()
            .flat_map(|entry| entry.watchers)
            .for_each(|watcher| _ = watcher.complete(Ok(())));
    }

    pub(crate) async fn settled(&self, call: ActivityId) -> Result<()> {
        let (watcher, settled) = oneshot();
        match self.state.lock().unsettled.get_mut(&call) {
            Some(entry) => entry.watchers.push(watcher),
            None => return Ok(()),
        }
        settled.await
    }

    /// Lets the peer's request `call` start. The lock makes that one step with raising the fence.
    pub(crate) fn admit(
        &self,
        call: ActivityId,
        begin: impl FnOnce() -> Result<Activity>,
    ) -> Result<Activity> {
        self.check_present()?;
        let state = self.state.lock();
        if call < state.fence {
            return Err(Error::new(ErrorKind::Cancelled, "the caller had given this request up"));
        }
        begin()
    }

    pub(crate) fn raise_fence(&self, call: ActivityId) {
        let mut state = self.state.lock();
        state.fence = state.fence.max(call);
    }

    pub(crate) fn report(&self, now: Instant, snapshot: &mut Snapshot) {
        let state = self.state.lock();
        snapshot.calls.extend(state.unsettled.values().map(|entry| OpenCall {
            peer: self.info.clone(),
            function: entry.function.to_string(),
            age: now.saturating_duration_since(entry.started),
        }));
        snapshot.traffic.extend(state.totals.iter().map(|(function, totals)| {
            let at = |quantile| {
                let micros =
                    totals.micros.as_ref().map(|micros| micros.value_at_quantile(quantile));
                Duration::from_micros(micros.unwrap_or(0))
            };
            Traffic {
                peer: self.info.clone(),
                function: function.to_string(),
                calls: totals.calls,
                errors: totals.errors,
                bytes_sent: totals.bytes_sent,
                bytes_received: totals.bytes_received,
                p50: at(0.5),
                p90: at(0.9),
                p99: at(0.99),
            }
        }));
    }
}

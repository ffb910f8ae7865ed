//! One link: a session, and the connection that carries it. `effects`, `pump`, `reading` and `leaving`
//! have more of it.
//!
//! # Locks
//!
//! They are taken in the order `io`, `liveness`, `session`, `timer`, and any may be left out. The hub's
//! and the peer's locks are not held while one of these is taken. Effects are collected under
//! `session`, and [performed](Link::perform) once every lock has been released. So are the buffers
//! that are dropped under `io` or `session` freed, since their owners may be foreign.
//!
//! # Who wakes whom
//!
//! The driver does the link's work, and `waker` wakes it. The connection is always polled with that
//! waker, so whoever else reads or writes (a caller, a handler's task, the watchdog) leaves no
//! wake-up behind for itself. They wake the driver if they leave output unwritten, bring a deadline
//! forward, or close the link. `relieved` wakes the callers that wait for room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::task::Waker;
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::Mutex;

use super::driver::Driver;
use super::effects::{InPlace, Unstarted};
use super::hub::Hub;
use super::peer::{Ending, Peer};
use super::pump::{Io, Reading};
use super::reading::Callers;
use super::watchdog::Signal;
use crate::kernel::agent::{Canceller, Completion, Request, RequestCallback};
use crate::kernel::deferral::DeferringMutex;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::latch::Latch;
use crate::link::Connection;
use crate::link::protocol::{Effect, Session};

const HEARTBEATS_PER_SILENCE_LIMIT: u32 = 10;

pub(super) struct Link {
    pub(super) hub: Arc<Hub>,
    pub(super) peer: Arc<Peer>,
    pub(super) side: Side,
    pub(super) closed: Latch<()>,
    pub(super) callback: Arc<dyn RequestCallback>,
    pub(super) io: DeferringMutex<Option<Io>>,
    pub(super) session: DeferringMutex<Session>,
    is_open: AtomicBool,
    created: Instant,
    pub(super) relieved: Event,
    pub(super) in_place: InPlace,
    pub(super) callers: Callers,
    /// `Some` while a task is on its way to start these. Nothing else is locked while this is.
    pub(super) unstarted: Mutex<Option<Vec<Unstarted>>>,
    liveness: Mutex<Liveness>,
    pub(super) heard: AtomicBool,

    pub(super) signal: Arc<Signal>,
    /// Wakes the driver.
    pub(super) waker: Waker,
    /// When the driver's timer will fire.
    pub(super) timer: Mutex<Option<Instant>>,
    /// Whether the driver is sure to run again without being woken.
    pub(super) is_polling: AtomicBool,
    /// Whether someone else has written since the driver last ran, so that an answer is due.
    pub(super) has_written: AtomicBool,
    /// Whether the driver has run since the watchdog last came.
    pub(super) was_driven: AtomicBool,
}

/// Which end of the connection this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Dialled,
    Accepted,
}

/// What is to be done about output that has just been queued.
pub(super) struct Queued {
    /// Whether writing it from this thread is cheap.
    pub(super) write_now: bool,
    /// Whether the driver has work even if all of it is written.
    pub(super) needs_driver: bool,
}

struct Liveness {
    silent_for: Duration,
    since_rescue: Duration,
    since_heartbeat: Duration,
    heartbeat_interval: Duration,
}

impl Link {
    pub(super) fn new(
        hub: &Arc<Hub>,
        peer: &Arc<Peer>,
        side: Side,
        silent_for: Duration,
    ) -> Result<Arc<Self>> {
        let signal = Arc::new(Signal::default());
        Ok(Arc::new(Self {
            callback: hub.callback()?,
            hub: hub.clone(),
            peer: peer.clone(),
            side,
            closed: Latch::default(),
            io: DeferringMutex::new(None),
            session: DeferringMutex::new(Session::new(hub.budgets.clone())),
            is_open: AtomicBool::new(false),
            created: hub.runtime().now(),
            relieved: Event::new(),
            in_place: InPlace::default(),
            callers: Callers::new(hub.config.polling, hub.runtime().now()),
            unstarted: Mutex::default(),
            liveness: Mutex::new(Liveness {
                silent_for,
                since_rescue: Duration::ZERO,
                since_heartbeat: Duration::ZERO,
                heartbeat_interval: Duration::MAX,
            }),
            heard: AtomicBool::new(false),
            waker: signal.clone().into(),
            signal,
            timer: Mutex::new(None),
            is_polling: AtomicBool::new(false),
            has_written: AtomicBool::new(false),
            was_driven: AtomicBool::new(false),
        }))
    }

    pub(super) fn spawn_driver(self: &Arc<Self>) {
        self.hub.runtime().spawn(Box::pin(Driver::new(self.clone())));
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    pub(super) fn age(&self) -> Duration {
        self.hub.runtime().now().saturating_duration_since(self.created)
    }

    pub(super) fn silent_for(&self) -> Duration {
        self.liveness.lock().silent_for
    }

    pub(super) fn is_to_self(&self) -> bool {
        self.peer.contact.worker.incarnation() == self.hub.config.worker.incarnation()
    }

    pub(super) fn open(
        &self,
        connection: Box<dyn Connection>,
        peers_credit: usize,
        peers_silence_limit: Duration,
        round_trip: Duration,
    ) {
        let strictest = peers_silence_limit.min(self.hub.config.silence_limit);
        self.liveness.lock().heartbeat_interval = strictest / HEARTBEATS_PER_SILENCE_LIMIT;
        self.heard.store(true, Relaxed);
        *self.io.lock() = Some(Io::new(connection, self.hub.config.limits));
        self.session.lock().open(peers_credit, round_trip);
        self.is_open.store(true, Release);
        self.relieved.notify(usize::MAX);
        self.waker.wake_by_ref();
        self.release_connection_if_closed();
    }

    pub(super) fn call(self: Arc<Self>, request: Request, mut completion: Completion) -> Canceller {
        completion.deadline = request.deadline;
        let (deadline, mut session) = (request.deadline, self.session.lock());
        let id = match session.call(request, completion) {
            Ok(id) => id,
            Err((completion, error)) => {
                drop(session);
                completion.complete(Err(error));
                return Canceller::default();
            }
        };
        let is_earliest = |deadline| self.timer.lock().is_none_or(|timer| deadline < timer);
        let (write_now, needs_driver) = (session.should_write(), deadline.is_some_and(is_earliest));
        let reads_reply = session.is_for_its_caller(id) && self.may_be_read_by_callers();
        drop(session);
        if !reads_reply {
            self.hand_back();
            self.send_queued(Queued { write_now, needs_driver });
        } else if !self.try_write() || needs_driver {
            self.waker.wake_by_ref();
        }
        Canceller::on_link(self, id, reads_reply)
    }

    /// Over a pipe to itself, the caller would only keep its callee from running.
    fn may_be_read_by_callers(&self) -> bool {
        !self.hub.config.polling.is_zero() && !self.is_to_self()
    }

    pub(super) fn give_up(self: &Arc<Self>, id: u64) {
        let mut effects = vec![Effect::Relieve];
        self.session.lock().give_up(
            id,
            &Error::new(ErrorKind::Cancelled, "cancelled"),
            &mut effects,
        );
        self.waker.wake_by_ref();
        self.perform(effects);
    }

    /// Writes from this thread if that is cheap, which spares a hop, and else leaves it to the driver.
    pub(super) fn send_queued(&self, Queued { write_now, needs_driver }: Queued) {
        let is_written = write_now && self.try_write();
        self.has_written.store(true, SeqCst);
        let should_start_polling =
            !self.hub.config.polling.is_zero() && !self.is_polling.load(SeqCst);
        if !is_written || needs_driver || should_start_polling {
            self.waker.wake_by_ref();
        }
    }

    pub(super) async fn room(&self) {
        while !self.session.lock().has_room() {
            let relieved = self.relieved.listen();
            if !self.session.lock().has_room() {
                relieved.await;
            }
        }
    }

    pub(super) fn expire(self: &Arc<Self>, now: Instant) {
        let mut effects = Vec::new();
        self.session.lock().expire(now, &mut effects);
        if !effects.is_empty() {
            self.waker.wake_by_ref();
            self.perform(effects);
        }
    }

    /// Does on the watchdog's thread what cannot wait for an executor that may be busy.
    /// The connection is tried with each heartbeat, and else once in `rescue_interval`.
    pub(super) fn tick(self: &Arc<Self>, elapsed: Duration, rescue_interval: Duration) {
        let mut liveness = self.liveness.lock();
        liveness.since_heartbeat += elapsed;
        liveness.since_rescue += elapsed;
        let mut rescue = liveness.since_rescue >= rescue_interval;
        if liveness.since_heartbeat >= liveness.heartbeat_interval && !self.is_to_self() {
            liveness.since_heartbeat = Duration::ZERO;
            self.session.lock().heartbeat();
            rescue = true;
        }
        // Reading is left to a driver that runs, since each request read here would need a task.
        let was_driven = self.was_driven.swap(false, Relaxed);
        if rescue {
            liveness.since_rescue = if was_driven { rescue_interval } else { Duration::ZERO };
        }
        drop(liveness);
        if !was_driven {
            self.replace_driver_if_held_up();
        }
        // No call is to time out while its reply lies unread.
        let now = self.hub.runtime().now();
        let is_due = self.session.lock().first_deadline().is_some_and(|deadline| deadline <= now);
        let needs_driver = if is_due || (rescue && !was_driven) {
            self.pump(Reading::Rescue).needs_another_turn
        } else {
            rescue && !self.try_write()
        };
        self.expire(now);
        let has_more_to_send = self.session.lock().fit_window(elapsed, self.age());
        if needs_driver || has_more_to_send {
            self.waker.wake_by_ref();
        }
        let (limit, mut liveness) = (self.hub.config.silence_limit, self.liveness.lock());
        let is_alive = self.heard.swap(false, Relaxed) || self.is_to_self();
        liveness.silent_for = if is_alive { Duration::ZERO } else { liveness.silent_for + elapsed };
        if liveness.silent_for >= limit {
            drop(liveness);
            self.close(Ending::Dead(format!("it has been silent for {limit:?}")));
        }
    }

    pub(super) fn close(self: &Arc<Self>, ending: Ending) {
        let Some(detached) = self.peer.detach(&self.hub, self, ending) else { return };
        let mut effects = Vec::new();
        self.session.lock().close(&detached.error, &mut effects);
        self.closed.set(());
        self.release_connection_if_closed();
        self.waker.wake_by_ref();
        if detached.redial {
            let silent_for = if self.heard.load(Relaxed) {
                Duration::ZERO
            } else {
                self.liveness.lock().silent_for
            };
            // It fails only if the peer is gone by now, or this worker has stopped.
            let _ = self.peer.link_silent_for(&self.hub, silent_for);
        }
        let link = self.clone();
        self.hub.helpers.run(move || {
            // Before the calls fail, so that their callers find the peer gone already.
            if let Some(departure) = detached.departure {
                link.hub.report_gone(&link.peer.contact.worker, departure);
            }
            detached.others_to_close.iter().for_each(|other| other.close(Ending::Stopped));
            link.perform(effects);
        });
    }

    /// If someone is using the connection just now, they call this again when they are done.
    pub(super) fn release_connection_if_closed(&self) {
        if self.closed.get().is_some() {
            let connection = self.io.try_lock().and_then(|mut io| io.take());
            drop(connection);
        }
    }
}

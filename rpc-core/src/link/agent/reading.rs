//! Lets a caller read its own reply, which spares it the hop from the driver's thread.
//!
//! That pays only if the driver keeps off the connection meanwhile, and is not woken by it. So while
//! calls come one at a time and no request comes the other way, the driver *stands by*: it asks for no
//! wake-up, and takes over when the callers hand the link back or have been away for a moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::link::Link;
use super::polling::Polling;
use super::pump::Reading;
use crate::kernel::agent::OpenCall;

/// How long after a caller's last turn the driver takes over. What arrives unasked may wait that long.
const LEASE: Duration = Duration::from_millis(1);

pub(super) struct Callers {
    polling: Mutex<(Polling, u64)>,
    epoch: Instant,
    /// Until when the link is theirs, in nanoseconds since the epoch.
    lease: AtomicU64,
    pub(super) is_driver_standing_by: AtomicBool,
}

impl Callers {
    pub(super) fn new(window: Duration, now: Instant) -> Self {
        Self {
            polling: Mutex::new((Polling::new(window), 0)),
            epoch: now,
            lease: AtomicU64::new(0),
            is_driver_standing_by: AtomicBool::new(false),
        }
    }

    /// Whether there may be a lease. It needs no clock.
    pub(super) fn have_come(&self) -> bool {
        self.lease.load(Relaxed) != 0
    }

    /// When the driver is to take over, unless that is now.
    pub(super) fn lease(&self, now: Instant) -> Option<Instant> {
        let nanoseconds = self.lease.load(SeqCst);
        let end = self.epoch + Duration::from_nanos(nanoseconds);
        let has_ended = || self.lease.compare_exchange(nanoseconds, 0, SeqCst, SeqCst).is_ok();
        (end > now || !has_ended()).then_some(end)
    }

    fn renew(&self, now: Instant) {
        let end = now.saturating_duration_since(self.epoch) + LEASE;
        self.lease.store(end.as_nanos() as u64, Release);
    }
}

impl Link {
    /// Has the driver serve the link from now on.
    pub(super) fn hand_back(&self) {
        if self.callers.have_come() {
            self.callers.lease.store(0, SeqCst);
            self.waker.wake_by_ref();
        }
    }

    /// Says whether the caller is to come again.
    fn read_for(self: &Arc<Self>, id: u64, polling: &mut Polling, is_first_turn: bool) -> bool {
        let (runtime, callers) = (self.hub.runtime(), &self.callers);
        let mut now = runtime.now();
        if is_first_turn {
            // The caller's other work goes first, since it may be about to make more calls.
            polling.has_called(now);
            callers.renew(now);
            return polling.advance(now, false, true);
        }
        loop {
            let turn = self.pump(Reading::ByCaller(id));
            // A driver that has not stood by may have lost its wake-up to that read.
            if !callers.is_driver_standing_by.load(SeqCst) {
                self.waker.wake_by_ref();
            }
            now = runtime.now();
            if turn.handoffs.completed {
                polling.has_completed(now);
            }
            let keep_polling = polling.advance(now, turn.needs_another_turn, false);
            if turn.needs_another_turn {
                callers.renew(now);
                return keep_polling || turn.handoffs.completed;
            }
            if !keep_polling {
                return false;
            }
            if !polling.keeps_core(now) {
                callers.renew(now);
                std::thread::yield_now();
                polling.has_yielded(now, runtime.now());
                return true;
            }
        }
    }
}

impl OpenCall for Link {
    fn cancel(self: Arc<Self>, id: u64) {
        // Its caller will not read again, and the next may give up as soon.
        self.leave_to_driver();
        self.give_up(id);
    }

    fn read_reply(self: Arc<Self>, id: u64, waker: &Waker) -> bool {
        let mut state = self.callers.polling.try_lock();
        let goes_on = state.as_deref_mut().is_some_and(|(polling, latest)| {
            let is_first_turn = std::mem::replace(latest, id) != id;
            self.session.lock().is_for_its_caller(id) && self.read_for(id, polling, is_first_turn)
        });
        drop(state);
        let session = self.session.lock();
        let (is_open, is_theirs) =
            (session.latest_open_call().is_some(), session.is_for_its_caller(id));
        drop(session);
        if !(goes_on && is_theirs) {
            self.callers.lease.store(0, SeqCst);
            self.waker.wake_by_ref();
        } else if is_open {
            self.hub.runtime().wake_when_idle(waker);
        }
        goes_on && is_theirs
    }

    fn leave_to_driver(&self) {
        self.session.lock().end_streak();
        self.callers.lease.store(0, SeqCst);
        self.waker.wake_by_ref();
    }
}

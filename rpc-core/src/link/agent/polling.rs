//! Decides when a link polls. Waking a sleeping core costs more than a small call, so polling pays as
//! long as something tends to arrive within the window. On a crowded machine it does not, and is backed off.

use std::time::{Duration, Instant};

/// Polling is skipped for at most this many waits in a row.
const MOST_SKIPPED: u32 = 63;
/// So many misses in a row are how every burst of traffic ends, and cost nothing.
const FREE_MISSES: u32 = 3;
/// After a yield that lost the core, polling rests for so many times as long, up to the limit.
const REST_FACTOR: u32 = 16;
const LONGEST_REST: Duration = Duration::from_millis(100);
/// About one round trip over loopback.
const LONGEST_WITHOUT_YIELD: Duration = Duration::from_micros(30);
/// How many waits yield from their start, after two in a row in which keeping the core did not pay.
/// One alone is usually the kernel's tick.
const POLITE_WAITS: u32 = 16;
/// A reply is sure to come, so it gets so many windows: enough for a small layer's forward pass.
const WINDOWS_FOR_A_REPLY: u32 = 20;
/// After so many hits without a pause, being ready to sleep costs more than getting ready again will.
const HITS_OF_A_STREAK: u32 = 16;
/// How long a link that only serves looks for the next request before other tasks get their turn. On a
/// runtime with several threads, that turn costs more than such a call.
const NEXT_REQUEST: Duration = Duration::from_micros(4);

/// Skips more and more waits while polling for them misses.
#[derive(Default)]
struct Record {
    misses: u32,
    skips: u32,
}

impl Record {
    fn hit(&mut self) {
        *self = Self::default();
    }

    fn miss(&mut self) {
        self.misses = self.misses.saturating_add(1);
        let period = 2u32.saturating_pow(self.misses.saturating_sub(FREE_MISSES));
        self.skips = (period - 1).min(MOST_SKIPPED);
    }

    fn allows_wait(&mut self) -> bool {
        let skips = self.skips;
        self.skips = skips.saturating_sub(1);
        skips == 0
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum OthersTurn {
    AsUsual,
    PutOff,
    Overdue,
}

pub(super) struct Polling {
    window: Duration,
    until: Option<Instant>,
    traffic: Record,
    /// Until when to poll for a reply to the latest call.
    reply_due: Option<Instant>,
    replies: Record,
    hits: u32,
    rests_until: Option<Instant>,
    keeps_core_until: Option<Instant>,
    kept_core_in_vain: bool,
    owes_yield: bool,
    polite_waits: u32,
    /// How many turns in a row have moved something with no call of this worker's own.
    served: u32,
    next_requests: Record,
    next_request_due: Option<Instant>,
    /// When other tasks get their turn, however quickly requests come.
    turn_due: Option<Instant>,
}

impl Polling {
    pub(super) fn new(window: Duration) -> Self {
        Self {
            window,
            until: None,
            traffic: Record::default(),
            reply_due: None,
            replies: Record::default(),
            hits: 0,
            rests_until: None,
            keeps_core_until: None,
            kept_core_in_vain: false,
            owes_yield: false,
            polite_waits: 0,
            served: 0,
            next_requests: Record::default(),
            next_request_due: None,
            turn_due: None,
        }
    }

    pub(super) fn is_off(&self) -> bool {
        self.until.is_none()
    }

    pub(super) fn stop(&mut self) {
        (self.until, self.reply_due) = (None, None);
    }

    /// Says whether to look again without yielding, which itself takes a good part of a small call.
    /// If that brings nothing, what is waited for may need this very core.
    pub(super) fn keeps_core(&mut self, now: Instant) -> bool {
        if self.keeps_core_until.take_if(|end| now >= *end).is_some()
            && std::mem::replace(&mut self.kept_core_in_vain, true)
        {
            self.polite_waits = POLITE_WAITS;
        }
        !std::mem::take(&mut self.owes_yield) && self.keeps_core_until.is_some()
    }

    /// Decides about the turn that other tasks get after traffic. A link `only_serves` if it has neither
    /// made, completed nor spawned anything in this turn.
    pub(super) fn turn_for_others(
        &mut self,
        now: Instant,
        has_moved: bool,
        only_serves: bool,
    ) -> OthersTurn {
        self.served = if only_serves { self.served.saturating_add(has_moved.into()) } else { 0 };
        let was_put_off = self.next_request_due.is_some();
        if has_moved && self.next_request_due.take().is_some() {
            self.next_requests.hit();
        } else if self.next_request_due.take_if(|due| now >= *due).is_some() {
            self.next_requests.miss();
        }
        let may_put_off = self.served >= HITS_OF_A_STREAK && !self.is_off();
        if has_moved && may_put_off && self.next_requests.allows_wait() {
            let turn_due = *self.turn_due.get_or_insert(now + LONGEST_WITHOUT_YIELD);
            self.next_request_due = (now < turn_due).then(|| now + NEXT_REQUEST);
        }
        if may_put_off && self.next_request_due.is_some() {
            return OthersTurn::PutOff;
        }
        (self.next_request_due, self.turn_due) = (None, None);
        if was_put_off { OthersTurn::Overdue } else { OthersTurn::AsUsual }
    }

    /// Notes a new call, before [`advance`](Self::advance).
    pub(super) fn has_called(&mut self, now: Instant) {
        self.count_late_reply(now);
        if !self.window.is_zero() && self.replies.allows_wait() {
            self.reply_due = Some(now + self.window * WINDOWS_FOR_A_REPLY);
        }
    }

    /// Notes that a call has ended, before [`has_called`](Self::has_called).
    pub(super) fn has_completed(&mut self, now: Instant) {
        self.count_late_reply(now);
        if self.reply_due.take().is_some() {
            self.replies.hit();
        }
    }

    fn count_late_reply(&mut self, now: Instant) {
        if self.reply_due.take_if(|due| now >= *due).is_some() {
            self.replies.miss();
        }
    }

    /// A caller has been woken, and may be waiting for this thread. While more is due it gets one turn.
    pub(super) fn give_way(&mut self, is_more_due: bool) {
        self.owes_yield = is_more_due;
        self.keeps_core_until.take_if(|_| !is_more_due);
    }

    /// Yielding to a thread that computes loses the core for its whole time slice, and what arrives
    /// meanwhile does not win it back, as it would for a thread that slept.
    pub(super) fn has_yielded(&mut self, from: Instant, to: Instant) {
        let lost = to.saturating_duration_since(from);
        if lost > self.window {
            self.rests_until = Some(to + lost.saturating_mul(REST_FACTOR).min(LONGEST_REST));
        }
    }

    /// Counts a turn, after [`advance`](Self::advance). It is true once in each long run of polling.
    pub(super) fn begins_streak(&mut self, has_moved: bool) -> bool {
        self.hits = if self.is_off() { 0 } else { self.hits.saturating_add(has_moved.into()) };
        has_moved && self.hits == HITS_OF_A_STREAK
    }

    /// Says whether to go on polling.
    pub(super) fn advance(&mut self, now: Instant, has_moved: bool, has_written: bool) -> bool {
        self.rests_until.take_if(|end| now >= *end);
        self.count_late_reply(now);
        if has_moved && !has_written && self.keeps_core_until.is_some() {
            self.kept_core_in_vain = false;
        }
        if has_moved || has_written {
            self.keeps_core_until = (self.polite_waits == 0).then(|| now + LONGEST_WITHOUT_YIELD);
            self.polite_waits = self.polite_waits.saturating_sub(1);
        }
        let end = (now + self.window).max(self.reply_due.unwrap_or(now));
        match self.until {
            _ if self.rests_until.is_some() => self.until = None,
            Some(until) if has_moved || has_written => {
                if has_moved && now <= until {
                    self.traffic.hit();
                }
                self.until = Some(end);
            }
            Some(until) if now >= until => {
                self.until = None;
                self.traffic.miss();
            }
            None if (has_moved || has_written) && !self.window.is_zero() => {
                let pays = self.reply_due.is_some() || self.traffic.allows_wait();
                self.until = pays.then_some(end);
            }
            _ => {}
        }
        self.until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 waits are polled, when what is waited for always takes `delay`.
    fn polled_waits(window: Duration, delay: Duration) -> usize {
        let (mut polling, mut now) = (Polling::new(window), Instant::now());
        let wait = |_: &u32| {
            let polled = polling.advance(now, true, false);
            now += delay;
            polling.advance(now, false, false);
            polled
        };
        (0..1000).filter(wait).count()
    }

    #[test]
    fn polling_goes_on_while_it_pays_and_backs_off_when_it_does_not() {
        let window = Duration::from_micros(100);
        assert_eq!(polled_waits(window, window / 2), 1000);
        assert!((1..30).contains(&polled_waits(window, window * 2)));
        assert_eq!(polled_waits(Duration::ZERO, window), 0);
    }

    /// How many of 1,000 calls are polled for beyond the window. Other traffic follows each at once.
    fn polled_calls(window: Duration, delay: Duration) -> usize {
        let (mut polling, mut now) = (Polling::new(window), Instant::now());
        let call = |_: &u32| {
            polling.has_called(now);
            polling.advance(now, false, true);
            polling.advance(now, true, false);
            let polled = polling.advance(now + window * 2, false, false);
            now += delay;
            polling.has_completed(now);
            polling.advance(now, true, false);
            polled
        };
        (0..1000).filter(call).count()
    }

    #[test]
    fn a_reply_is_polled_for_longer_unless_replies_come_too_late() {
        let window = Duration::from_micros(100);
        assert_eq!(polled_calls(window, window * (WINDOWS_FOR_A_REPLY - 1)), 1000);
        assert!((1..30).contains(&polled_calls(window, window * (WINDOWS_FOR_A_REPLY + 1))));
        assert_eq!(polled_calls(Duration::ZERO, window), 0);
    }

    #[test]
    fn a_call_that_stays_open_lengthens_no_later_wait() {
        let (window, start) = (Duration::from_micros(100), Instant::now());
        let mut polling = Polling::new(window);
        polling.has_called(start);
        let later = start + window * WINDOWS_FOR_A_REPLY;
        assert!(polling.advance(later, true, false));
        assert!(!polling.advance(later + window, false, false));
    }

    #[test]
    fn the_core_is_kept_only_while_that_brings_something() {
        let (mut polling, start) = (Polling::new(Duration::from_micros(100)), Instant::now());
        let mut late = start;
        for _ in 0..2 {
            polling.advance(late, true, false);
            assert!(polling.keeps_core(late));
            late += LONGEST_WITHOUT_YIELD;
            assert!(!polling.keeps_core(late));
        }
        let is_polite = |_: &u32| polling.advance(late, true, false) && !polling.keeps_core(late);
        assert_eq!((0..1000).take_while(is_polite).count(), POLITE_WAITS as usize);
    }

    #[test]
    fn a_woken_caller_gets_one_turn_while_more_is_due_and_else_all() {
        let (mut polling, now) = (Polling::new(Duration::from_micros(100)), Instant::now());
        for is_more_due in [true, false] {
            polling.advance(now, true, false);
            polling.give_way(is_more_due);
            assert_eq!(
                [(); 3].map(|()| polling.keeps_core(now)),
                [false, is_more_due, is_more_due]
            );
        }
    }

    /// How many turns other tasks get in 1,000 requests that are `gap` apart, and their longest wait.
    fn turns_of_others(gap: u32) -> (u32, Duration) {
        let (mut polling, start) = (Polling::new(Duration::from_micros(100)), Instant::now());
        let (mut turns, mut owed_since, mut longest) = (0, None, Duration::ZERO);
        for micros in 0..1000 * gap {
            let (now, has_moved) =
                (start + Duration::from_micros(micros.into()), micros % gap == 0);
            polling.advance(now, has_moved, false);
            owed_since = owed_since.or(has_moved.then_some(now));
            if polling.turn_for_others(now, has_moved, true) != OthersTurn::PutOff
                && let Some(since) = owed_since.take()
            {
                (turns, longest) = (turns + 1, longest.max(now - since));
            }
        }
        (turns, longest)
    }

    #[test]
    fn other_tasks_wait_only_for_requests_that_follow_at_once_and_never_for_long() {
        let (turns, longest) = turns_of_others(3);
        assert!(turns < 150 && longest == LONGEST_WITHOUT_YIELD, "{turns}, {longest:?}");
        assert_eq!(turns_of_others(10), (1000, NEXT_REQUEST));
    }

    #[test]
    fn polling_rests_after_a_yield_that_lost_the_core() {
        let (window, slice) = (Duration::from_micros(100), Duration::from_millis(3));
        let (mut polling, start) = (Polling::new(window), Instant::now());
        polling.has_yielded(start, start + window);
        assert!(polling.advance(start + window, true, false));
        polling.has_yielded(start, start + slice);
        assert!(!polling.advance(start + slice * REST_FACTOR, true, false));
        assert!(polling.advance(start + slice * (REST_FACTOR + 1), true, false));
    }
}

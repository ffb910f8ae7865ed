//! The task that serves a link: it pumps, keeps the timer, and polls briefly before it sleeps.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::link::Link;
use super::peer::Ending;
use super::pump::Reading;
use crate::kernel::runtime::BoxFuture;

/// Polling is skipped for at most this many waits in a row.
const MOST_SKIPPED: u32 = 63;
/// So many misses in a row are how every burst of traffic ends, and cost nothing.
const FREE_MISSES: u32 = 3;
/// After a yield that lost the core, polling rests for so many times as long, up to the limit.
const REST_FACTOR: u32 = 16;
const LONGEST_REST: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    link: Arc<Link>,
    timer: Option<(Instant, BoxFuture<'static, ()>)>,
    polling: Polling,
}

impl Driver {
    pub(super) fn new(link: Arc<Link>) -> Self {
        let polling = Polling::new(link.hub.config.polling);
        Self { link, timer: None, polling }
    }

    /// One timer serves all calls. It is moved only to an earlier time, or after it has fired.
    fn keep_timer(&mut self, now: Instant, cx: &mut Context<'_>) {
        let link = &self.link;
        if self.timer.take_if(|(due, _)| *due <= now).is_some() {
            link.expire(now);
        }
        let (session, armed) = (link.session.lock(), self.timer.as_ref().map(|(due, _)| *due));
        let wanted = [session.first_deadline(), armed].into_iter().flatten().min();
        *link.timer.lock() = wanted;
        drop(session);
        if let Some(due) = wanted.filter(|_| wanted != armed) {
            self.timer = Some((due, link.hub.runtime().sleep_until(due)));
        }
        let is_new = wanted != armed;
        if let Some((due, sleep)) = &mut self.timer
            && (is_new || self.polling.until.is_none())
            && sleep.as_mut().poll(cx).is_ready()
        {
            *due = now;
            cx.waker().wake_by_ref();
        }
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        this.link.signal.0.register(cx.waker());
        loop {
            let was_polling = this.polling.until.is_some();
            let turn =
                this.link.pump(if was_polling { Reading::Polling } else { Reading::Waiting });
            if this.link.closed.get().is_some() {
                return Poll::Ready(());
            }
            let now = this.link.hub.runtime().now();
            let has_written =
                this.link.has_written.load(SeqCst) && this.link.has_written.swap(false, SeqCst);
            let keep_polling = this.polling.advance(now, turn.needs_another_turn, has_written);
            if keep_polling != was_polling {
                this.link.is_polling.store(keep_polling, SeqCst);
            }
            this.keep_timer(now, cx);
            let link = &this.link;
            // What has just been handed work may compute for long. A plain wake lets another thread
            // take this task over, whereas one that is put off would wait for this thread.
            if turn.handoffs.spawned || (turn.handoffs.completed && !link.session.lock().is_idle())
            {
                cx.waker().wake_by_ref();
            } else if turn.needs_another_turn || keep_polling {
                if !turn.needs_another_turn {
                    std::thread::yield_now();
                    this.polling.has_yielded(now, link.hub.runtime().now());
                }
                link.hub.runtime().wake_when_idle(cx.waker());
            } else if was_polling {
                continue;
            }
            return Poll::Pending;
        }
    }
}

impl Drop for Driver {
    // If the runtime is going away, the link's calls must not be left waiting.
    fn drop(&mut self) {
        self.link.close(Ending::Stopped);
        self.link.release_connection_if_closed();
    }
}

/// Decides when to poll. Waking a sleeping core costs more than a small call, so polling pays as long
/// as something tends to arrive within the window. On a crowded machine it does not, and is backed off.
struct Polling {
    window: Duration,
    until: Option<Instant>,
    misses: u32,
    skips: u32,
    rests_until: Option<Instant>,
}

impl Polling {
    fn new(window: Duration) -> Self {
        Self { window, until: None, misses: 0, skips: 0, rests_until: None }
    }

    /// Yielding to a thread that computes loses the core for its whole time slice, and what arrives
    /// meanwhile does not win it back, as it would for a thread that slept.
    fn has_yielded(&mut self, from: Instant, to: Instant) {
        let lost = to.saturating_duration_since(from);
        if lost > self.window {
            self.rests_until = Some(to + lost.saturating_mul(REST_FACTOR).min(LONGEST_REST));
        }
    }

    /// Says whether to go on polling.
    fn advance(&mut self, now: Instant, has_moved: bool, has_written: bool) -> bool {
        self.rests_until.take_if(|end| now >= *end);
        match self.until {
            _ if self.rests_until.is_some() => self.until = None,
            Some(until) if has_moved || has_written => {
                if has_moved && now <= until {
                    self.misses = 0;
                }
                self.until = Some(now + self.window);
            }
            Some(until) if now >= until => {
                self.until = None;
                self.misses = self.misses.saturating_add(1);
                self.skips = 2u32
                    .saturating_pow(self.misses.saturating_sub(FREE_MISSES))
                    .min(MOST_SKIPPED + 1)
                    - 1;
            }
            None if (has_moved || has_written) && !self.window.is_zero() => {
                match self.skips.checked_sub(1) {
                    Some(left) => self.skips = left,
                    None => self.until = Some(now + self.window),
                }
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

//! The task that serves a link: it pumps, keeps the timer, and polls briefly before it sleeps.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};
use std::time::Instant;

use super::link::Link;
use super::peer::Ending;
use super::polling::{OthersTurn, Polling};
use super::pump::Reading;
use crate::kernel::runtime::BoxFuture;

pub(super) struct Driver {
    link: Arc<Link>,
    timer: Option<(Instant, BoxFuture<'static, ()>)>,
    polling: Polling,
    latest_call: Option<u64>,
    /// Fires when it is to see whether callers are still reading for themselves.
    lease: Option<BoxFuture<'static, ()>>,
    is_replaced: bool,
}

impl Driver {
    pub(super) fn new(link: Arc<Link>) -> Self {
        link.is_polling.store(false, SeqCst);
        link.callers.is_driver_standing_by.store(false, SeqCst);
        let polling = Polling::new(link.hub.config.polling);
        Self { link, timer: None, polling, latest_call: None, lease: None, is_replaced: false }
    }

    fn note_new_call(&mut self, now: Instant) {
        let latest = self.link.session.lock().latest_open_call();
        if latest > self.latest_call {
            self.latest_call = latest;
            self.polling.has_called(now);
        }
    }

    /// Says whether callers have the link, in which case the task is woken when they may have left it.
    fn stand_by(&mut self, cx: &mut Context<'_>) -> bool {
        let link = &self.link;
        let have_come = link.callers.have_come();
        if !have_come && !link.callers.is_driver_standing_by.load(Relaxed) {
            return false;
        }
        let has_lasted = self.lease.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some();
        let Some(end) = link.callers.lease(link.hub.runtime().now()) else {
            self.lease = None;
            link.callers.is_driver_standing_by.store(false, SeqCst);
            if have_come {
                link.session.lock().note_callers_absence();
            }
            return false;
        };
        if has_lasted {
            link.stop_watching();
        }
        if self.lease.is_none() {
            let timer = self.lease.insert(link.hub.runtime().sleep_until(end));
            if timer.as_mut().poll(cx).is_ready() {
                self.lease = None;
                cx.waker().wake_by_ref();
            }
        }
        link.callers.is_driver_standing_by.store(true, SeqCst);
        true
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
            && (is_new || self.polling.is_off())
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
            this.link.was_driven.store(true, Relaxed);
            if this.link.closed.get().is_none() && this.stand_by(cx) {
                this.polling.stop();
                this.link.is_polling.store(false, SeqCst);
                this.keep_timer(this.link.hub.runtime().now(), cx);
                // Callers write only while they wait. An error is met when this task reads again.
                if this.link.write_turn() {
                    cx.waker().wake_by_ref();
                }
                return Poll::Pending;
            }
            let was_polling = !this.polling.is_off();
            let turn =
                this.link.pump(if was_polling { Reading::Polling } else { Reading::Waiting });
            if turn.handoffs.replaced {
                // The other driver is to write what this one has queued.
                this.is_replaced = true;
                this.link.waker.wake_by_ref();
                return Poll::Ready(());
            }
            if this.link.closed.get().is_some() {
                return Poll::Ready(());
            }
            let now = this.link.hub.runtime().now();
            let has_written =
                this.link.has_written.load(SeqCst) && this.link.has_written.swap(false, SeqCst);
            if turn.handoffs.completed {
                this.polling.has_completed(now);
            }
            if has_written {
                this.note_new_call(now);
            }
            let keep_polling = this.polling.advance(now, turn.needs_another_turn, has_written);
            if this.polling.begins_streak(turn.needs_another_turn) {
                this.link.stop_watching();
            }
            let is_more_due = turn.handoffs.completed && !this.link.session.lock().is_idle();
            if turn.handoffs.completed {
                this.polling.give_way(is_more_due);
            }
            if keep_polling != was_polling {
                this.link.is_polling.store(keep_polling, SeqCst);
            }
            this.keep_timer(now, cx);
            let only_serves = !(has_written || turn.handoffs.completed || turn.handoffs.spawned);
            let others = this.polling.turn_for_others(now, turn.needs_another_turn, only_serves);
            let link = &this.link;
            // What has just been handed work may compute for long. A plain wake lets another thread
            // take this task over, whereas one that is put off would wait for this thread.
            if turn.handoffs.spawned || is_more_due {
                cx.waker().wake_by_ref();
            } else if others == OthersTurn::PutOff {
                continue;
            } else if turn.needs_another_turn || keep_polling {
                if !turn.needs_another_turn && others != OthersTurn::Overdue {
                    if !(this.polling.keeps_core(now) && link.session.lock().only_awaits_few()) {
                        std::thread::yield_now();
                        this.polling.has_yielded(now, link.hub.runtime().now());
                    } else if !has_written {
                        continue;
                    }
                    // Whoever has written may have woken other tasks too. They get one turn while the
                    // message is on its way, and do not wait for its answer.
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
        if !self.is_replaced {
            self.link.close(Ending::Stopped);
        }
        self.link.release_connection_if_closed();
    }
}

//! T9: wakers are woken, and polling alone is enough.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Instant;

use gradwire_core::link::MAX_SEND_BYTES;
use gradwire_core::{BoxFuture, Readiness, Runtime};
use parking_lot::Mutex;

use super::delivery::exchange;
use super::ends::{A_WHILE, End, Polling, Port, each_way, noise, together};
use super::{cases, ensure};
use crate::harness::{Case, Outcome, Rig};

pub(super) fn cases() -> Vec<Case> {
    cases![
        T9: no_wake_up_is_lost,
        T9: the_latest_waker_hears_of_the_end,
        T9: polling_works_while_the_runtime_is_busy,
    ]
}

/// Small turns, then more than fits in both directions at once, then a close.
fn converse(rig: &Rig, [mut one, mut other]: [End; 2]) -> Outcome {
    let (turns, bulk) = (rig.size(300, 50_000), noise(16 << 20));
    let talk = |end: &mut End, starts: bool| {
        for turn in 0..turns {
            if turn % 3 == 0 {
                end.connection.stop_watching();
            }
            if (turn % 2 == 0) == starts { end.send(b"turn") } else { end.expect(b"turn") }?;
        }
        exchange(end, &bulk)?;
        end.close()?;
        end.expect_end()
    };
    together(|| talk(&mut one, true), || talk(&mut other, false)).map(drop)
}

fn no_wake_up_is_lost(rig: &Rig) -> Outcome {
    let mut port = Port::open(rig)?;
    port.poller.polling = Polling::Strict;
    converse(rig, port.connect(rig)?.map(|end| end.polled(Polling::Strict)))
}

fn the_latest_waker_hears_of_the_end(rig: &Rig) -> Outcome {
    each_way(rig, |dropped, waiting, _| {
        let mut waiting = waiting.polled(Polling::Strict);
        let stale = waiting.connection.poll_recv(&mut Context::from_waker(Waker::noop()), &mut [0]);
        ensure(stale.is_pending(), || "`poll_recv` was ready with nothing sent".into())?;
        let vanish = || {
            // Without the pause the case would still pass, but the wait might not have begun.
            thread::sleep(A_WHILE / 5);
            drop(dropped);
            Ok(())
        };
        together(vanish, || waiting.expect_end()).map(drop)
    })
}

fn polling_works_while_the_runtime_is_busy(rig: &Rig) -> Outcome {
    let jam = Jam::default();
    let runtime = Arc::new(Jammable { inner: rig.runtime(), jam: jam.clone() });
    let mut port = Port::open_at(rig, runtime, &rig.endpoint())?;
    let [mut one, mut other] = port.connect(rig)?.map(|end| end.polled(Polling::Busy));
    let [dropped, mut bereft] = port.connect(rig)?.map(|end| end.polled(Polling::Busy));
    *jam.0.lock() = Some(Vec::new());

    let bulk = noise(12 * MAX_SEND_BYTES);
    one.pass(&mut other, &bulk)?;
    other.pass(&mut one, &bulk)?;
    drop(dropped);
    bereft.expect_end()?;

    let held = jam.0.lock().take();
    held.into_iter().flatten().for_each(Waker::wake);
    Ok(())
}

/// While it is `Some`, no task runs and no event is delivered. It keeps the wakers for afterwards.
#[derive(Clone, Default)]
struct Jam(Arc<Mutex<Option<Vec<Waker>>>>);

impl Jam {
    fn unless_jammed<T>(
        &self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if let Some(held) = &mut *self.0.lock() {
            if !held.iter().any(|waker| waker.will_wake(cx.waker())) {
                held.push(cx.waker().clone());
            }
            return Poll::Pending;
        }
        poll(cx)
    }
}

struct Jammable<T> {
    inner: T,
    jam: Jam,
}

impl Runtime for Jammable<Arc<dyn Runtime>> {
    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        let jam = self.jam.clone();
        let task = poll_fn(move |cx| jam.unless_jammed(cx, |cx| task.as_mut().poll(cx)));
        self.inner.spawn(Box::pin(task));
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.inner.spawn_blocking(job)
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        self.inner.sleep_until(deadline)
    }

    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        Ok(Box::new(Jammable { inner: self.inner.watch(source)?, jam: self.jam.clone() }))
    }
}

impl Readiness for Jammable<Box<dyn Readiness>> {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.jam.unless_jammed(cx, |cx| self.inner.poll_readable(cx))
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.jam.unless_jammed(cx, |cx| self.inner.poll_writable(cx))
    }
}

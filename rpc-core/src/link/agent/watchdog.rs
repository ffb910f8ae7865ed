//! Tasks that go on even while every executor thread is computing, because the watchdog polls them too.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::kernel::deferral::DeferringMutex;
use crate::kernel::runtime::{BoxFuture, Runtime};

/// A waker that stays the same whoever polls, and wakes the task that is in charge.
#[derive(Default)]
pub(super) struct Signal(pub(super) AtomicWaker);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake();
    }
}

pub(super) struct WatchdogTask {
    /// Foreign code does not run under it, nor on the watchdog: see `helpers`.
    future: DeferringMutex<Option<BoxFuture<'static, ()>>>,
    signal: Arc<Signal>,
    has_ended: AtomicBool,
}

impl WatchdogTask {
    fn poll(&self) {
        let Some(mut slot) = self.future.try_lock() else {
            // Whoever is polling may have missed what this poll was for.
            return self.signal.0.wake();
        };
        let waker = Waker::from(self.signal.clone());
        let cx = &mut Context::from_waker(&waker);
        if self.has_ended.load(SeqCst)
            || slot.as_mut().is_none_or(|future| future.as_mut().poll(cx).is_ready())
        {
            let ended = slot.take();
            drop(slot);
            drop(ended);
            self.has_ended.store(true, SeqCst);
            self.signal.0.wake();
        }
    }

    /// Drops the future now, or else when the poll that is under way has ended.
    pub(super) fn cancel(&self) {
        self.has_ended.store(true, SeqCst);
        self.poll();
    }

    /// Drops the future before it returns. The future must not call this itself.
    pub(super) fn cancel_and_wait(&self) {
        let cancelled = self.future.lock().take();
        drop(cancelled);
        self.cancel();
    }
}

/// A set of watchdog tasks, oldest first.
#[derive(Default)]
pub(super) struct WatchdogTasks(Mutex<Members>);

#[derive(Default)]
struct Members {
    tasks: Vec<Weak<WatchdogTask>>,
    closed: bool,
}

impl WatchdogTasks {
    pub(super) fn spawn(
        &self,
        runtime: &dyn Runtime,
        future: impl Future<Output = ()> + Send + 'static,
    ) {
        let future = DeferringMutex::new(Some(Box::pin(future) as _));
        let task = Arc::new(WatchdogTask {
            future,
            signal: Arc::default(),
            has_ended: AtomicBool::new(false),
        });
        let mut members = self.0.lock();
        if members.closed {
            return drop(members);
        }
        members.tasks.push(Arc::downgrade(&task));
        drop(members);
        runtime.spawn(Box::pin(poll_fn(move |cx| {
            task.signal.0.register(cx.waker());
            task.poll();
            if task.has_ended.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
        })));
    }

    pub(super) fn running(&self) -> Vec<Arc<WatchdogTask>> {
        let mut members = self.0.lock();
        members.tasks.retain(|task| task.strong_count() > 0);
        let tasks = members.tasks.clone();
        drop(members);
        tasks.iter().filter_map(Weak::upgrade).filter(|task| !task.has_ended.load(SeqCst)).collect()
    }

    pub(super) fn poll_all(&self) {
        self.running().iter().for_each(|task| task.poll());
    }

    /// Refuses new tasks, and gives those that are left to cancel.
    pub(super) fn close(&self) -> Vec<Arc<WatchdogTask>> {
        self.0.lock().closed = true;
        self.running()
    }
}

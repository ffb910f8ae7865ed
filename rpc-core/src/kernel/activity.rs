//! Counts a worker's work, so that `sync` and shutdown can tell when it has ended.
//!
//! A worker that leaves an open group goes on serving its peers for as long as its earlier work
//! lasts, since that may depend on them. What it takes on meanwhile is *late*. Once only late work is
//! left it refuses requests, or else busy peers could keep it for ever.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use event_listener::Event;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::Result;

#[derive(Default)]
pub(crate) struct Activities {
    begun: AtomicU64,
    ended: AtomicU64,
    idle: Event,
    idle_watchers: AtomicUsize,
    is_leaving: AtomicBool,
    /// Late activities begin and end under this lock, so that their count agrees with the others.
    late: Mutex<Late>,
}

#[derive(Default)]
struct Late {
    active: u64,
    is_refusing: bool,
}

/// One piece of work that keeps its worker from being idle: a call, a handler or a task.
pub(crate) struct Activity {
    all: Arc<Activities>,
    pub(crate) id: ActivityId,
    pub(crate) is_late: bool,
}

/// How many activities its worker had begun before this one. A call is known by it on both ends.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ActivityId(pub(crate) u64);

impl Activities {
    /// `is_late` is asked only if the worker is leaving.
    #[inline]
    pub(crate) fn begin(self: &Arc<Self>, is_late: impl FnOnce() -> bool) -> Activity {
        let mut late = (self.is_leaving.load(SeqCst) && is_late()).then(|| self.late.lock());
        late.iter_mut().for_each(|late| late.active += 1);
        let id = ActivityId(self.begun.fetch_add(1, SeqCst));
        Activity { all: self.clone(), id, is_late: late.is_some() }
    }

    pub(crate) fn start_leaving(&self) {
        self.is_leaving.store(true, SeqCst);
    }

    /// Whether the worker is leaving, and has only late work left. That never changes back.
    #[inline]
    pub(crate) fn is_refusing(&self) -> bool {
        self.is_leaving.load(SeqCst) && {
            let mut late = self.late.lock();
            late.is_refusing |= self.active() <= late.active;
            late.is_refusing
        }
    }

    /// How many have not ended.
    pub(crate) fn active(&self) -> u64 {
        let ended = self.ended.load(SeqCst);
        self.begun.load(SeqCst) - ended
    }

    /// Waits until none is left or `check` fails. That is asked again after [`wake`](Self::wake).
    pub(super) async fn idle(&self, check: impl Fn() -> Result<()>) -> Result<ActivityId> {
        struct Watching<'a>(&'a AtomicUsize);
        impl Drop for Watching<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.idle_watchers.fetch_add(1, SeqCst);
        let _watching = Watching(&self.idle_watchers);
        loop {
            let changed = self.idle.listen();
            check()?;
            // `ended` is read first, so the two are equal only if they were so at one moment.
            let ended = self.ended.load(SeqCst);
            if ended == self.begun.load(SeqCst) {
                return Ok(ActivityId(ended));
            }
            changed.await;
        }
    }

    pub(super) fn wake(&self) {
        self.idle.notify(usize::MAX);
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        let all = &self.all;
        let mut late = self.is_late.then(|| all.late.lock());
        late.iter_mut().for_each(|late| late.active -= 1);
        let ended = all.ended.fetch_add(1, SeqCst) + 1;
        drop(late);
        if all.idle_watchers.load(SeqCst) > 0 && ended == all.begun.load(SeqCst) {
            all.wake();
        }
    }
}

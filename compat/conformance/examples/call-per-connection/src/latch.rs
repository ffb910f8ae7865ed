//! Two ways to wait for other tasks.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use event_listener::Event;
use futures_util::future::select;

/// A value that is set once.
#[derive(Clone)]
pub(crate) struct Latch<T>(Arc<(OnceLock<T>, Event)>);

impl<T> Default for Latch<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Latch<T> {
    /// Says whether this was the first time.
    pub(crate) fn set(&self, value: T) -> bool {
        let first = self.0.0.set(value).is_ok();
        self.0.1.notify(usize::MAX);
        first
    }

    pub(crate) fn get(&self) -> Option<T> {
        self.0.0.get().cloned()
    }

    pub(crate) async fn wait(&self) -> T {
        loop {
            let changed = self.0.1.listen();
            if let Some(value) = self.get() {
                return value;
            }
            changed.await;
        }
    }
}

/// Counts work that is under way.
#[derive(Default)]
pub(crate) struct Busy(AtomicUsize, Event);

pub(crate) struct Working<'a>(&'a Busy);

impl Busy {
    pub(crate) fn begin(&self) -> Working<'_> {
        self.0.fetch_add(1, SeqCst);
        Working(self)
    }

    pub(crate) async fn idle(&self) {
        loop {
            let changed = self.1.listen();
            if self.0.load(SeqCst) == 0 {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
        self.0.1.notify(usize::MAX);
    }
}

/// Whichever ends first. If both have, `preferred` wins.
pub(crate) async fn race<T>(
    preferred: impl Future<Output = T>,
    other: impl Future<Output = T>,
) -> T {
    select(pin!(preferred), pin!(other)).await.factor_first().0
}

//! Ways for a case to wait for an event rather than for a time.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_util::future::{Either, select};
use gradwire_core::{Error, ErrorKind};

use super::Outcome;

/// How long a condition that is bound to come true may take to do so.
const PATIENCE: Duration = Duration::from_secs(30);

/// Counts events, and wakes those who wait for a number of them.
#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<(AtomicUsize, Event)>);

/// Adds to a [`Counter`] when it is dropped.
pub(crate) struct DropGuard(Counter);

impl Counter {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// Counts one event, and gives the new count.
    pub(crate) fn add(&self) -> usize {
        let count = self.0.0.fetch_add(1, SeqCst) + 1;
        self.0.1.notify(usize::MAX);
        count
    }

    pub(crate) fn get(&self) -> usize {
        self.0.0.load(SeqCst)
    }

    pub(crate) async fn reached(&self, count: usize) {
        loop {
            let changed = self.0.1.listen();
            if self.get() >= count {
                return;
            }
            changed.await;
        }
    }

    pub(crate) fn on_drop(&self) -> DropGuard {
        DropGuard(self.clone())
    }
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        self.0.add();
    }
}

/// Holds back those who wait at it until it is opened, for good.
#[derive(Clone, Default)]
pub(crate) struct Gate(Counter);

impl Gate {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn open(&self) {
        self.0.add();
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.get() > 0
    }

    pub(crate) async fn opened(&self) {
        self.0.reached(1).await;
    }

    /// Occupies this thread until the gate is open, as a computation would.
    pub(crate) fn occupy(&self) {
        while !self.is_open() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Lets `time` pass. It has a thread of its own, so it does not depend on the runtime under test.
pub(crate) async fn pause(time: Duration) {
    let (over, (_dropped, abandoned)) = (Gate::new(), mpsc::channel::<()>());
    let gate = over.clone();
    thread::spawn(move || {
        let _ = abandoned.recv_timeout(time);
        gate.open();
    });
    over.opened().await;
}

/// Runs `future` for at most `time`.
pub(crate) async fn within<T>(time: Duration, future: impl Future<Output = T>) -> Option<T> {
    match select(pin!(future), pin!(pause(time))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Waits for a `condition` that announces itself in no other way.
pub(crate) async fn eventually(what: &str, mut condition: impl FnMut() -> bool) -> Outcome {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > PATIENCE {
            return Err(format!("waited in vain for this: {what}").into());
        }
        let step = start.elapsed() / 8;
        pause(step.clamp(Duration::from_micros(500), Duration::from_millis(20))).await;
    }
    Ok(())
}

/// Asserts that `result` is an error of `kind` whose text has each of `words`.
#[track_caller]
pub(crate) fn fails_with<T>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) -> Error {
    let Err(error) = result else { panic!("expected an error of kind {kind:?}, but it succeeded") };
    let error: Error = error.into();
    assert_eq!(error.kind(), kind, "wrong kind of error: {error}");
    for word in words {
        assert!(error.to_string().contains(word), "the error does not say {word:?}: {error}");
    }
    error
}

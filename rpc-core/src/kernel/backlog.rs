//! The replies that wait to be written to one peer, and the handlers that wait for them to go.
//!
//! A reply's size is known only once it exists, so what can be held back is the *start* of a handler.
//! That cannot deadlock, since a peer reads its replies whatever its handlers are doing. Only the
//! functions that have made the backlog are held back, so a small call does not wait behind them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use event_listener::Event;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::settings::Limits;

/// Smaller replies are not counted: they are at most twice what their requests are charged.
pub(crate) const LEAST_COUNTED_BYTES: usize = 1 << 10;
/// A function may have this many waiting however large they are, so that the link never runs dry.
const REPLIES_TOLERATED: usize = 4;
const LIMIT_IN_CREDITS: usize = 2;

/// The replies to one peer.
#[derive(Default)]
pub(crate) struct Backlog {
    bytes: Arc<AtomicUsize>,
    by_function: Mutex<FxHashMap<&'static str, Arc<Replies>>>,
}

/// Those of one function.
#[derive(Debug)]
pub(crate) struct Replies {
    backlog_bytes: Arc<AtomicUsize>,
    limit: usize,
    count: AtomicUsize,
    /// Wakes one waiter, which wakes the next when it has started.
    shrunk: Event,
}

/// Counts a reply until it is dropped.
pub(crate) struct Unsent(Arc<Replies>, usize);

/// Lets the next waiter look when it is dropped.
pub(crate) struct Turn(Arc<Replies>);

impl Backlog {
    pub(crate) fn of(&self, function: &'static str, limits: &Limits) -> Arc<Replies> {
        let new = || {
            let (backlog_bytes, limit) = (self.bytes.clone(), limit(limits));
            Arc::new(Replies { backlog_bytes, limit, count: 0.into(), shrunk: Event::new() })
        };
        self.by_function.lock().entry(function).or_insert_with(new).clone()
    }

    /// Whether any function may be held back.
    #[inline]
    pub(crate) fn is_full(&self, limits: &Limits) -> bool {
        self.bytes.load(SeqCst) > limit(limits)
    }
}

fn limit(limits: &Limits) -> usize {
    limits.credit_bytes.saturating_mul(LIMIT_IN_CREDITS)
}

impl Replies {
    pub(crate) fn has_room(&self) -> bool {
        self.count.load(SeqCst) < REPLIES_TOLERATED || self.backlog_bytes.load(SeqCst) <= self.limit
    }

    pub(crate) async fn room(self: &Arc<Self>) -> Turn {
        while !self.has_room() {
            let shrunk = self.shrunk.listen();
            if !self.has_room() {
                shrunk.await;
            }
        }
        Turn(self.clone())
    }

    pub(crate) fn add(self: Arc<Self>, bytes: usize) -> Unsent {
        self.count.fetch_add(1, SeqCst);
        self.backlog_bytes.fetch_add(bytes, SeqCst);
        Unsent(self, bytes)
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, SeqCst);
        self.0.backlog_bytes.fetch_sub(self.1, SeqCst);
        self.0.shrunk.notify(1);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.shrunk.notify(1);
    }
}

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

use super::agent::Priority;
use super::settings::{Limits, REQUEST_OVERHEAD};

/// Smaller replies are not counted: they are at most twice what their requests are charged.
pub(crate) const LEAST_COUNTED_BYTES: usize = 1 << 10;
/// A function may have this many waiting however large they are, so that the link never runs dry.
const REPLIES_TOLERATED: usize = 4;
const LIMIT_IN_CREDITS: usize = 2;

/// The replies to one peer.
#[derive(Default)]
pub(crate) struct Backlog {
    totals: Arc<Totals>,
    by_function: Mutex<FxHashMap<&'static str, Arc<Replies>>>,
}

#[derive(Debug, Default)]
struct Totals {
    unsent_bytes: AtomicUsize,
    /// Of the requests that are held back. Past a limit the link keeps further ones itself.
    held_bytes: AtomicUsize,
}

/// Those of one function.
#[derive(Debug)]
pub(crate) struct Replies {
    totals: Arc<Totals>,
    limit: usize,
    count: AtomicUsize,
    /// Wakes one waiter, which wakes the next when it has started. Top-level requests have their own,
    /// since they may then wait for a thread.
    shrunk: [Event; 2],
}

/// Counts a reply until it is dropped.
pub(crate) struct Unsent(Arc<Replies>, usize);

/// Lets the next waiter look when it is dropped.
pub(crate) struct Turn(Arc<Replies>, Priority);

struct Held<'a>(&'a Totals, usize);

impl Backlog {
    pub(crate) fn of(&self, function: &'static str, limits: &Limits) -> Arc<Replies> {
        let new = || {
            let (totals, limit) = (self.totals.clone(), limit(limits));
            Arc::new(Replies { totals, limit, count: 0.into(), shrunk: Default::default() })
        };
        self.by_function.lock().entry(function).or_insert_with(new).clone()
    }

    /// Whether any function may be held back.
    #[inline]
    pub(crate) fn is_full(&self, limits: &Limits) -> bool {
        self.totals.unsent_bytes.load(SeqCst) > limit(limits)
    }
}

fn limit(limits: &Limits) -> usize {
    limits.base_credit().saturating_mul(LIMIT_IN_CREDITS)
}

impl Replies {
    pub(crate) fn has_room(&self) -> bool {
        self.count.load(SeqCst) < REPLIES_TOLERATED
            || self.totals.unsent_bytes.load(SeqCst) <= self.limit
    }

    /// Holds back a request of `bytes` until there is room.
    pub(crate) async fn room(self: &Arc<Self>, priority: Priority, bytes: usize) -> Turn {
        let held = Held(&self.totals, bytes.saturating_add(REQUEST_OVERHEAD));
        self.totals.held_bytes.fetch_add(held.1, SeqCst);
        while !self.has_room() {
            let shrunk = self.shrunk(priority).listen();
            if !self.has_room() {
                shrunk.await;
            }
        }
        Turn(self.clone(), priority)
    }

    /// The bytes of the peer's requests that are held back, whatever their function.
    pub(crate) fn held_bytes(&self) -> usize {
        self.totals.held_bytes.load(SeqCst)
    }

    pub(crate) fn add(self: Arc<Self>, bytes: usize) -> Unsent {
        self.count.fetch_add(1, SeqCst);
        self.totals.unsent_bytes.fetch_add(bytes, SeqCst);
        Unsent(self, bytes)
    }

    fn shrunk(&self, priority: Priority) -> &Event {
        &self.shrunk[usize::from(priority == Priority::TopLevel)]
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, SeqCst);
        self.0.totals.unsent_bytes.fetch_sub(self.1, SeqCst);
        self.0.shrunk.iter().for_each(|shrunk| _ = shrunk.notify(1));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.shrunk(self.1).notify(1);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.held_bytes.fetch_sub(self.1, SeqCst);
    }
}

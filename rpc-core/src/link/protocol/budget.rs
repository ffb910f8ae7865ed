//! The bytes of requests that are with running handlers, over all of a worker's links.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

use parking_lot::Mutex;

use super::frame::Lane;
use crate::kernel::settings::Limits;

pub(in crate::link) struct Budgets {
    pub(super) limits: Limits,
    used: [AtomicUsize; Lane::ALL.len()],
    /// The links that have requests waiting for handlers of other links to end.
    starved: Mutex<Vec<Waker>>,
    any_starved: AtomicBool,
}

impl Budgets {
    pub(in crate::link) fn new(limits: Limits) -> Self {
        Self {
            limits,
            used: Default::default(),
            starved: Mutex::default(),
            any_starved: AtomicBool::new(false),
        }
    }

    pub(super) fn has_room(&self, lane: Lane) -> bool {
        let limit = match lane {
            Lane::Control => return true,
            Lane::TopLevelSmall | Lane::TopLevelLarge => self.limits.handler_bytes,
            Lane::NestedSmall | Lane::NestedLarge => self.limits.nested_bytes,
        };
        self.used[lane as usize].load(SeqCst) < limit
    }

    pub(super) fn take(&self, lane: Lane, cost: usize) {
        self.used[lane as usize].fetch_add(cost, SeqCst);
    }

    /// Follow it with [`wake_starved`](Self::wake_starved), once no lock is held.
    pub(super) fn give_back(&self, lane: Lane, cost: usize) {
        self.used[lane as usize].fetch_sub(cost, SeqCst);
    }

    pub(super) fn wake_when_freed(&self, waker: &Waker) {
        let mut starved = self.starved.lock();
        if !starved.iter().any(|known| known.will_wake(waker)) {
            starved.push(waker.clone());
        }
        self.any_starved.store(true, SeqCst);
    }

    pub(in crate::link) fn wake_starved(&self) {
        if self.any_starved.load(SeqCst) && self.any_starved.swap(false, SeqCst) {
            let starved = std::mem::take(&mut *self.starved.lock());
            starved.into_iter().for_each(Waker::wake);
        }
    }
}

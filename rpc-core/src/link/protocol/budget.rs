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
    waiters: Mutex<Vec<Waker>>,
    has_waiters: AtomicBool,
    /// Without it, a waiting link would wake itself for ever.
    has_freed: AtomicBool,
}

impl Budgets {
    pub(in crate::link) fn new(limits: Limits) -> Self {
        Self {
            limits,
            used: Default::default(),
            waiters: Mutex::default(),
            has_waiters: AtomicBool::new(false),
            has_freed: AtomicBool::new(false),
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

    /// Follow it with [`wake_waiters`](Self::wake_waiters), once no lock is held.
    pub(super) fn give_back(&self, lane: Lane, cost: usize) {
        self.used[lane as usize].fetch_sub(cost, SeqCst);
        if self.has_waiters.load(SeqCst) {
            self.has_freed.store(true, SeqCst);
        }
    }

    pub(super) fn wake_when_freed(&self, waker: &Waker) {
        let mut waiters = self.waiters.lock();
        if !waiters.iter().any(|known| known.will_wake(waker)) {
            waiters.push(waker.clone());
        }
        self.has_waiters.store(true, SeqCst);
    }

    pub(in crate::link) fn wake_waiters(&self) {
        if self.has_freed.load(SeqCst) && self.has_freed.swap(false, SeqCst) {
            self.has_waiters.store(false, SeqCst);
            let waiters = std::mem::take(&mut *self.waiters.lock());
            waiters.into_iter().for_each(Waker::wake);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::Wake;

    use super::*;

    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }

    #[test]
    fn a_waiting_link_is_woken_only_when_bytes_are_freed() {
        let (budgets, wakes) = (Budgets::new(Limits::default()), Arc::new(Wakes(0.into())));
        budgets.take(Lane::TopLevelSmall, 1);
        budgets.wake_when_freed(&wakes.clone().into());
        budgets.wake_waiters();
        assert_eq!(wakes.0.load(SeqCst), 0);
        budgets.give_back(Lane::TopLevelSmall, 1);
        budgets.wake_waiters();
        assert_eq!(wakes.0.load(SeqCst), 1);
    }
}

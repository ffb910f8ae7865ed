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
    /// Without it, a starved link would wake itself for ever.
    any_freed: AtomicBool,
}

impl Budgets {
    pub(in crate::link) fn new(limits: Limits) -> Self {
        Self {
            limits,
            used: Default::default(),
            starved: Mutex::default(),
            any_starved: AtomicBool::new(false),
            any_freed: AtomicBool::new(false),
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
        if self.any_starved.load(SeqCst) {
            self.any_freed.store(true, SeqCst);
        }
    }

    pub(super) fn wake_when_freed(&self, waker: &Waker) {
        let mut starved = self.starved.lock();
        if !starved.iter().any(|known| known.will_wake(waker)) {
            starved.push(waker.clone());
        }
        self.any_starved.store(true, SeqCst);
    }

    pub(in crate::link) fn wake_starved(&self) {
        if self.any_freed.load(SeqCst) && self.any_freed.swap(false, SeqCst) {
            self.any_starved.store(false, SeqCst);
            let starved = std::mem::take(&mut *self.starved.lock());
            starved.into_iter().for_each(Waker::wake);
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
    fn a_starved_link_is_woken_only_when_bytes_are_freed() {
        let (budgets, wakes) = (Budgets::new(Limits::default()), Arc::new(Wakes(0.into())));
        budgets.take(Lane::TopLevelSmall, 1);
        budgets.wake_when_freed(&wakes.clone().into());
        budgets.wake_starved();
        assert_eq!(wakes.0.load(SeqCst), 0);
        budgets.give_back(Lane::TopLevelSmall, 1);
        budgets.wake_starved();
        assert_eq!(wakes.0.load(SeqCst), 1);
    }
}

//! Room for an engine's recursion, which may go as deep as the graph when it walks or drops one.
//!
//! The depth cannot be known beforehand, so the stacks are large, and only the pages that have been
//! used take memory. A worker's threads share them: one for each would use the address space up.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Weak};

use corosensei::stack::DefaultStack;
use parking_lot::Mutex;

/// Enough for a million of candle's operations in an optimised build, and 200,000 in an unoptimised one.
const STACK_BYTES: usize = 256 << 20;
const IDLE_STACKS: usize = 4;

thread_local! {
    /// Those of the worker for which this thread last worked. Destructors are told of no worker.
    static CURRENT: RefCell<Weak<LargeStacks>> = const { RefCell::new(Weak::new()) };
    static IS_ON_LARGE_STACK: Cell<bool> = const { Cell::new(false) };
}

/// One worker's idle stacks.
#[derive(Default)]
pub(crate) struct LargeStacks(Mutex<Vec<DefaultStack>>);

impl LargeStacks {
    /// Has this thread take its stacks from here. That only saves it from mapping a new one each time.
    pub(crate) fn make_current(self: &Arc<Self>) {
        // The thread may be ending.
        let _ = CURRENT.try_with(|current| {
            if current.borrow().as_ptr() != Arc::as_ptr(self) {
                current.replace(Arc::downgrade(self));
            }
        });
    }
}

/// Runs `work` on this thread, but on a stack of 256 MiB, or where it is if the system will not give one.
///
/// It is for an engine that recurses over a graph. Do not wait for a [seed](super::Sweep::seed) in
/// `work`: every pass that waited would hold such a stack.
pub fn on_large_stack<T>(work: impl FnOnce() -> T) -> T {
    if IS_ON_LARGE_STACK.get() {
        return work();
    }
    let stacks = CURRENT.try_with(|current| current.borrow().upgrade()).ok().flatten();
    let idle = stacks.as_ref().and_then(|stacks| stacks.0.lock().pop());
    let Some(mut stack) = idle.or_else(|| DefaultStack::new(STACK_BYTES).ok()) else {
        return work();
    };
    IS_ON_LARGE_STACK.set(true);
    let outcome = corosensei::on_stack(&mut stack, || catch_unwind(AssertUnwindSafe(work)));
    IS_ON_LARGE_STACK.set(false);
    if let Some(mut idle) = stacks.as_ref().map(|stacks| stacks.0.lock())
        && idle.len() < IDLE_STACKS
    {
        idle.push(stack);
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn threads_share_stacks_and_few_are_kept() {
        const THREADS: usize = 2 * IDLE_STACKS;
        let (stacks, all) = (Arc::<LargeStacks>::default(), Barrier::new(THREADS));
        let on_thread = |work: &(dyn Fn() + Sync)| {
            stacks.make_current();
            on_large_stack(work);
        };
        for _ in 0..THREADS {
            thread::scope(|scope| drop(scope.spawn(|| on_thread(&|| ()))));
        }
        assert_eq!(stacks.0.lock().len(), 1);
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| on_thread(&|| _ = all.wait()));
            }
        });
        assert_eq!(stacks.0.lock().len(), IDLE_STACKS);
    }
}

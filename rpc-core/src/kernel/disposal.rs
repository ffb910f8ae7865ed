//! Drops users' values on a stack that is large enough for the deepest graph.
//!
//! A tensor's destructor recurses through all the operations that made it, which overflows an
//! executor's stack. Switching to a stack that is at hand takes a few instructions, and only the
//! pages that have been used take memory.

use std::cell::Cell;

use corosensei::stack::DefaultStack;
use parking_lot::Mutex;

use super::error::Result;
use super::scope::guarded;

/// Enough for a million of candle's operations in an optimised build, and 200,000 in an unoptimised one.
const STACK_BYTES: usize = 256 << 20;
/// Stacks are shared, since one for each thread would use the address space up. There are only as
/// many as have been in use at once.
const STACKS_KEPT: usize = 64;

thread_local! {
    static IS_ON_LARGE_STACK: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(super) struct LargeStacks(Mutex<Vec<DefaultStack>>);

impl LargeStacks {
    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    /// Drops `value` here and now, on this thread's own stack if the system will not give a large one.
    /// A panic becomes an error.
    pub(super) fn drop_value<T>(&self, value: T) -> Result<()> {
        let drop_it = || guarded(|| drop(value));
        if IS_ON_LARGE_STACK.get() {
            return drop_it();
        }
        let spare = self.0.lock().pop();
        let Some(mut stack) = spare.or_else(|| DefaultStack::new(STACK_BYTES).ok()) else {
            return drop_it();
        };
        IS_ON_LARGE_STACK.set(true);
        let outcome = corosensei::on_stack(&mut stack, drop_it);
        IS_ON_LARGE_STACK.set(false);
        let mut spare = self.0.lock();
        if spare.len() < STACKS_KEPT {
            spare.push(stack);
        }
        outcome
    }
}

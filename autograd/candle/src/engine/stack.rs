//! Room for candle's recursion, which goes as deep as the graph when it sorts or drops one.
//!
//! The depth cannot be known beforehand. So each thread keeps one large stack, of which only the
//! pages that it has used take memory, and switches to it in a few instructions.

use std::cell::RefCell;

use corosensei::stack::DefaultStack;

/// Enough for a million operations in an optimised build, and 200,000 in an unoptimised one.
const STACK_BYTES: usize = 256 << 20;

thread_local! {
    static STACK: RefCell<Option<DefaultStack>> = const { RefCell::new(None) };
}

/// Runs `work` on this thread's large stack, or where it is if the system will not give one.
pub(super) fn on_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    // The thread may be ending, and have dropped its stack.
    if STACK.try_with(|_| ()).is_err() {
        return work();
    }
    STACK.with(|stack| {
        // If it is borrowed, this code is already running on it.
        let Ok(mut stack) = stack.try_borrow_mut() else { return work() };
        if stack.is_none() {
            *stack = DefaultStack::new(STACK_BYTES).ok();
        }
        match stack.as_mut() {
            Some(stack) => corosensei::on_stack(stack, work),
            None => work(),
        }
    })
}

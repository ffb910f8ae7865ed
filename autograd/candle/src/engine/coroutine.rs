//! Lets a call of candle's `backward` wait without holding a thread.
//!
//! candle passes its ops no state, so the op that waits finds its coroutine through a thread-local
//! pointer. Following that is the one unsafe step. Without it a thousand waiting passes take a
//! thousand threads.

use std::cell::Cell;
use std::pin::pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, Yielder};
use gradwire_core::block_on;

/// How to suspend a coroutine, and to have it resumed.
type Controls = (NonNull<Yielder<(), ()>>, Waker);

thread_local! {
    /// Set only while this thread runs the body of a coroutine, and then that coroutine's.
    static RUNNING: Cell<Option<Controls>> = const { Cell::new(None) };
}

/// Work on a stack of its own, which stays on one thread.
pub(super) struct Coroutine(corosensei::Coroutine<(), (), (), DefaultStack>);

impl Coroutine {
    /// `waker` is woken when it is worth resuming again.
    pub(super) fn new(stack: DefaultStack, waker: Waker, work: impl FnOnce() + 'static) -> Self {
        Self(corosensei::Coroutine::with_stack(stack, move |yielder, ()| {
            struct Leave;
            impl Drop for Leave {
                fn drop(&mut self) {
                    RUNNING.set(None);
                }
            }
            RUNNING.set(Some((NonNull::from(yielder), waker)));
            let _leave = Leave;
            work();
        }))
    }

    /// Runs it until it [waits](wait) or has ended.
    pub(super) fn resume(&mut self) -> Poll<()> {
        match self.0.resume(()) {
            CoroutineResult::Yield(()) => Poll::Pending,
            CoroutineResult::Return(()) => Poll::Ready(()),
        }
    }

    /// The stack of one that has ended.
    pub(super) fn into_stack(self) -> DefaultStack {
        self.0.into_stack()
    }
}

/// Waits for `future` by suspending the running coroutine, or by blocking if there is none.
pub(super) fn wait<T>(future: impl Future<Output = T>) -> T {
    let Some((yielder, waker)) = RUNNING.take() else { return block_on(future) };
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            RUNNING.set(Some((yielder, waker)));
            return output;
        }
        #[expect(unsafe_code, reason = "candle gives its ops no way to reach the coroutine")]
        // SAFETY: the yielder lives until its coroutine's body ends. `RUNNING` is cleared before that
        // body is left, by ending or by suspending here, so this call is inside it.
        unsafe { yielder.as_ref() }.suspend(());
    }
}

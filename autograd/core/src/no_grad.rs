//! The scope in which nothing is recorded for a backward pass.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Runs `future` without gradients, as inference needs.
///
/// The scope follows calls and spawned tasks to any depth. In it layers keep no graph, calls carry no
/// gradient context, and tensors arrive as constants. Entering a context turns gradients on again.
///
/// Dropping the returned future drops `future`.
///
/// ```
/// use gradwire_autograd_core::{is_grad_enabled, no_grad};
///
/// assert!(!gradwire_core::block_on(no_grad(async { is_grad_enabled() })));
/// assert!(is_grad_enabled());
/// ```
pub async fn no_grad<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    poll_fn(|cx| with_grad_enabled(false, || future.as_mut().poll(cx))).await
}

/// Runs `work` with gradients, or without them as in [`no_grad`].
pub fn with_grad_enabled<T>(enabled: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            ENABLED.set(self.0);
        }
    }
    let _outer = Restore(ENABLED.replace(enabled));
    work()
}

/// Whether the running code is outside [`no_grad`]. A layer that is not gives constants.
pub fn is_grad_enabled() -> bool {
    ENABLED.get()
}

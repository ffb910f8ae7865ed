//! The scope in which nothing is recorded for a backward pass.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work` and its future without gradients, as inference needs.
///
/// The scope follows calls and spawned tasks to any depth. In it layers keep no graph, calls carry no
/// gradient context, and tensors arrive as constants. Entering a context turns gradients on again.
///
/// It takes a closure because a call starts when it is made, not when it is awaited. Dropping the
/// returned future drops that of `work`.
///
/// ```
/// use gradwire_autograd_core::{is_grad_enabled, no_grad};
///
/// assert!(!gradwire_core::block_on(no_grad(async || is_grad_enabled())));
/// assert!(is_grad_enabled());
/// ```
pub async fn no_grad<F: IntoFuture>(work: impl FnOnce() -> F) -> F::Output {
    let mut future = pin!(with_grad_enabled(false, || work().into_future()));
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

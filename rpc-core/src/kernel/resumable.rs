//! Lets the thread that has run a blocking handler send the reply too, which spares a hop to the executor.

use std::cell::Cell;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::runtime::BoxFuture;

thread_local! {
    /// Inside [`claim`], the task that has been woken, if any.
    static CLAIMED: Cell<Option<Option<Arc<Shared>>>> = const { Cell::new(None) };
}

/// A task that another thread may poll in place of its executor.
pub(crate) struct Resumable(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    executor: AtomicWaker,
}

enum State {
    Idle(BoxFuture<'static, ()>),
    /// With whether another thread has come to poll it meanwhile.
    Polling(bool),
    Ended,
}

impl Resumable {
    pub(crate) fn new(future: impl Future<Output = ()> + Send + 'static) -> Self {
        let state = Mutex::new(State::Idle(Box::pin(future)));
        Self(Arc::new(Shared { state, executor: AtomicWaker::new() }))
    }
}

/// Runs `wake`. A [`Resumable`] that it wakes is left to the result, which polls it as it is dropped.
pub(crate) fn claim<T>(wake: impl FnOnce() -> T) -> (T, Claimed) {
    CLAIMED.set(Some(None));
    (wake(), Claimed(CLAIMED.take().flatten()))
}

pub(crate) struct Claimed(Option<Arc<Shared>>);

impl Drop for Claimed {
    fn drop(&mut self) {
        if let Some(ended) = self.0.take().filter(Shared::poll) {
            ended.executor.wake();
        }
    }
}

impl Shared {
    /// Says whether it has ended.
    fn poll(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        let mut future = match std::mem::replace(&mut *state, State::Polling(false)) {
            State::Idle(future) => future,
            State::Polling(_) => {
                *state = State::Polling(true);
                return false;
            }
            State::Ended => {
                *state = State::Ended;
                return true;
            }
        };
        drop(state);
        let polled = future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.clone())));
        let mut state = self.state.lock();
        let (Poll::Pending, &State::Polling(is_due_again)) = (polled, &*state) else {
            *state = State::Ended;
            return true;
        };
        *state = State::Idle(future);
        drop(state);
        if is_due_again {
            self.executor.wake();
        }
        false
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        match CLAIMED.try_with(Cell::take).ok().flatten() {
            Some(None) => CLAIMED.set(Some(Some(self))),
            Some(first) => {
                CLAIMED.set(Some(first));
                self.executor.wake();
            }
            None => self.executor.wake(),
        }
    }
}

impl Future for Resumable {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.executor.register(cx.waker());
        if self.0.poll() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Resumable {
    // The future's own wakers would keep it for ever.
    fn drop(&mut self) {
        let unfinished = std::mem::replace(&mut *self.0.state.lock(), State::Ended);
        drop(unfinished);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures_util::FutureExt;

    use super::*;
    use crate::kernel::future::oneshot;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }

    #[test]
    fn only_a_claimed_wake_bypasses_the_executor() {
        let ((first, one), (second, two)) = (oneshot::<()>(), oneshot::<()>());
        let (steps, wakes) = (Arc::new(AtomicUsize::new(0)), Arc::new(Wakes::default()));
        let counted = steps.clone();
        let mut task = Resumable::new(async move {
            for step in [one, two] {
                step.await.unwrap();
                counted.fetch_add(1, SeqCst);
            }
        });
        let (waker, seen) = (wakes.clone().into(), || (steps.load(SeqCst), wakes.0.load(SeqCst)));
        assert!(task.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        drop(claim(|| first.complete(Ok(()))));
        assert_eq!(seen(), (1, 0));
        second.complete(Ok(()));
        assert_eq!(seen(), (1, 1));
        assert!(task.poll_unpin(&mut Context::from_waker(&waker)).is_ready());
    }

    #[test]
    fn dropping_it_drops_a_future_that_holds_its_own_waker() {
        let (held, (_promise, never)) = (Arc::new(()), oneshot::<()>());
        let inside = held.clone();
        let task = Resumable::new(async move { drop((never.await, inside)) });
        assert_eq!((task.now_or_never(), Arc::strong_count(&held)), (None, 1));
    }
}

//! Everything that gradwire asks of an executor, a clock and an operating system.

use std::future::{Future, poll_fn};
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

/// A boxed future that can move between threads.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// An async runtime, as a value. Every method may be called from any thread.
pub trait Runtime: Send + Sync + 'static {
    /// Runs `task` in the background. It must not be polled inside this call.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// Starts `job` on a thread that may block.
    ///
    /// The job must not wait in a queue behind other jobs, since they may be waiting for it.
    /// gradwire limits how many of them compute at once.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()>;

    /// A future that ends once [`now`](Self::now) has reached `deadline`. Dropping it clears the timer.
    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()>;

    /// Watches a non-blocking socket, or any other descriptor that can be polled.
    fn watch(&self, source: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>>;

    /// The time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Fills `bytes` so that nobody can guess them.
    fn fill_random(&self, bytes: &mut [u8]) -> io::Result<()> {
        Ok(getrandom::fill(bytes)?)
    }

    /// A name for this process, by which others can tell that it [has ended](Self::has_process_ended).
    /// The default has one only on Linux.
    fn process(&self) -> Option<String> {
        super::process::own()
    }

    /// Whether a [process](Self::process) is certainly gone. An elastic group drops its workers without
    /// a quorum, so when in doubt the answer is no. The default knows of this machine's.
    fn has_process_ended(&self, process: &str) -> bool {
        super::process::has_ended(process)
    }

    /// Wakes the running task again, if possible only after the other tasks that are ready.
    fn wake_when_idle(&self, waker: &Waker) {
        waker.wake_by_ref();
    }

    /// Calls `tick` every `period`, until the returned value is dropped.
    ///
    /// Heartbeats depend on this, so it must go on while every executor thread is busy. The
    /// default has a thread of its own.
    fn every(
        &self,
        period: Duration,
        mut tick: Box<dyn FnMut() + Send>,
    ) -> io::Result<Box<dyn Send + Sync>> {
        let (stop, stopped) = mpsc::sync_channel::<()>(0);
        let thread = thread::Builder::new().name("gradwire-watch".into()).spawn(move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        })?;
        Ok(Box::new(Ticker(Some((stop, thread)))))
    }
}

impl fmt::Debug for dyn Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").finish_non_exhaustive()
    }
}

/// Tells when a descriptor given to [`Runtime::watch`] is worth trying again.
///
/// Try the operation first, and poll only when it would block. `Ready` uses the event up and may
/// be spurious, so try again and poll again. Each direction wakes its latest waker only.
pub trait Readiness: Send + Sync {
    /// Ready if the descriptor has become readable.
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Ready if the descriptor has become writable.
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

impl fmt::Debug for dyn Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readiness").finish_non_exhaustive()
    }
}

struct Ticker(Option<(mpsc::SyncSender<()>, JoinHandle<()>)>);

impl Drop for Ticker {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.0.take() else { return };
        drop(stop);
        if thread.thread().id() != thread::current().id() {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}

/// The moment `timeout` after `now`. One too far off to represent is as good as none.
pub(crate) fn deadline_after(now: Instant, timeout: Option<Duration>) -> Option<Instant> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    timeout.filter(|timeout| *timeout < CENTURY).map(|timeout| now + timeout)
}

/// Runs `future` until `deadline`, and gives `None` if that came first.
pub(crate) async fn until<T>(
    runtime: &dyn Runtime,
    deadline: Option<Instant>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let (mut future, mut timer) = (pin!(future), None);
    poll_fn(|cx| match (future.as_mut().poll(cx), deadline) {
        (Poll::Ready(output), _) => Poll::Ready(Some(output)),
        (Poll::Pending, None) => Poll::Pending,
        // The clock is asked too, because a busy runtime fires no timers.
        (Poll::Pending, Some(deadline)) if runtime.now() >= deadline => Poll::Ready(None),
        (Poll::Pending, Some(deadline)) => {
            let timer = timer.get_or_insert_with(|| runtime.sleep_until(deadline));
            timer.as_mut().poll(cx).map(|()| None)
        }
    })
    .await
}

/// Pauses that grow, between attempts at one thing.
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    pub(crate) async fn pause(&mut self, runtime: &dyn Runtime) {
        let deadline = runtime.now() + self.next;
        self.next = (self.next * 2).min(self.longest);
        until(runtime, Some(deadline), std::future::pending::<()>()).await;
    }
}

pub(crate) fn random_u64(runtime: &dyn Runtime) -> io::Result<u64> {
    let mut bytes = [0; 8];
    runtime.fill_random(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

//! A tokio runtime on a thread of its own.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::coop;

use crate::adapter::Enter;

/// How long a backend's tasks may go on after the last handle, as to tell their peers of the end.
const LINGER: Duration = Duration::from_secs(1);

/// The thread ends soon after the last clone is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Reactor {
    handle: Handle,
    _stop: Arc<oneshot::Sender<Infallible>>,
}

impl Reactor {
    pub(crate) fn start() -> io::Result<Self> {
        // Should no thread take it, it is dropped here, where blocking may be forbidden.
        struct Unstarted(Option<tokio::runtime::Runtime>);
        impl Drop for Unstarted {
            fn drop(&mut self) {
                self.0.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
            }
        }
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let runtime = Unstarted(Some(runtime));
        thread::Builder::new().name("gradwire-io".into()).spawn(move || {
            let runtime = runtime;
            runtime.0.as_ref().inspect(|runtime| runtime.block_on(run_until(stopped)));
        })?;
        Ok(Self { handle, _stop: Arc::new(stop) })
    }
}

async fn run_until(stopped: oneshot::Receiver<Infallible>) {
    _ = stopped.await;
    let tasks_have_ended = async {
        while Handle::current().metrics().num_alive_tasks() > 0 {
            tokio::time::sleep(LINGER / 100).await;
        }
    };
    _ = tokio::time::timeout(LINGER, tasks_have_ended).await;
}

impl Enter for Reactor {
    fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _entered = self.handle.enter();
        // The task that is running may be another runtime's, whose budget would stop a ready stream.
        let work = pin!(coop::unconstrained(async { work() }));
        match work.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => unreachable!("the block awaits nothing"),
        }
    }
}

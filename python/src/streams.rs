//! A stream of pickled items: a Python generator at one end, and threads or event loops at the other.

use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use event_listener::Event;
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use gradwire::{Failure, RemoteStream, Result};
use parking_lot::Mutex;
use pyo3::exceptions::{PyBlockingIOError, PyTimeoutError};
use pyo3::prelude::*;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::error::{OrRaise, failure};
use crate::payload::Payload;
use crate::process::{Object, Process, Unforked, call_in};
use crate::waiting::wait_unless_ready;

/// A generator of payloads that has not been started. The core may drop it anywhere.
struct Unstarted(Object);

/// The same on its own thread, where it is closed too: its `with` blocks may have changed that one's state.
struct Started(Object);

impl IntoIterator for Unstarted {
    type Item = Result<Payload, Failure>;
    type IntoIter = Started;

    fn into_iter(self) -> Started {
        Started(self.0)
    }
}

impl Iterator for Started {
    type Item = Result<Payload, Failure>;

    fn next(&mut self) -> Option<Self::Item> {
        let step = |py: Python<'_>| -> PyResult<Option<Payload>> {
            let next = py.import("builtins")?.getattr("next")?;
            call_in(&next, (self.0.bind(py), py.None()))?.extract()
        };
        let item = Process::attach(|py| step(py).map_err(|error| failure(py, error)));
        item.and_then(|item| item).map_err(Failure::from).transpose()
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // If the interpreter is ending, so is the generator.
        let _ = Process::attach(|py| {
            let generator = self.0.bind(py);
            let close = generator.get_type().getattr("close");
            if let Err(error) = close.and_then(|close| call_in(&close, (generator,))) {
                error.write_unraisable(py, None);
            }
        });
    }
}

/// A stream that any number of threads and event loops may be waiting for.
#[derive(Clone)]
pub(crate) struct Shared {
    /// Empty once it has been closed. Whoever holds the lock does not wait for the GIL.
    stream: Arc<Mutex<Option<RemoteStream<Payload>>>>,
    waiters: Arc<Waiters>,
}

#[derive(Default)]
struct Waiters {
    threads: Event,
    loops: Mutex<Vec<Weak<UnixStream>>>,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.threads.notify(usize::MAX);
        for socket in self.loops.lock().drain(..).filter_map(|socket| socket.upgrade()) {
            // It fails only if the other end has been closed.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

impl Shared {
    fn new(stream: RemoteStream<Payload>) -> Self {
        Self { stream: Arc::new(Mutex::new(Some(stream))), waiters: Arc::default() }
    }

    fn poll(&self) -> Poll<Option<Result<Payload>>> {
        let waker = Waker::from(self.waiters.clone());
        let poll = |stream: &mut RemoteStream<_>| {
            stream.poll_next_unpin(&mut task::Context::from_waker(&waker))
        };
        self.stream.lock().as_mut().map_or(Poll::Ready(None), poll)
    }

    async fn next(&self) -> Option<Result<Payload>> {
        loop {
            let changed = self.waiters.threads.listen();
            match self.poll() {
                Poll::Ready(item) => return item,
                Poll::Pending => changed.await,
            }
        }
    }
}

impl Serialize for Shared {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let written = match &*self.stream.lock() {
            Some(stream) => stream.serialize(serializer),
            None => Err(ser::Error::custom("this stream has been closed")),
        };
        self.waiters.wake_by_ref();
        written
    }
}

impl<'de> Deserialize<'de> for Shared {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self::new)
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Stream(pub(crate) Unforked<Shared>);

impl Stream {
    pub(crate) fn new(worker: &gradwire::Worker, payloads: Object, window: usize) -> Self {
        let stream = worker.stream_blocking(Unstarted(payloads)).with_window(window);
        Self(Unforked::new(Shared::new(stream)))
    }

    /// The next item, or `None` after the last.
    pub(crate) fn next(
        &self,
        py: Python<'_>,
        worker: &gradwire::Worker,
        timeout: Option<Duration>,
    ) -> PyResult<Option<Payload>> {
        let next = std::pin::pin!(self.0.get()?.next());
        let late = std::pin::pin!(worker.sleep(timeout.unwrap_or(Duration::MAX)));
        match wait_unless_ready(py, select(next, late))? {
            Either::Left((item, _)) => item.transpose().or_raise(py),
            Either::Right(_) => Err(PyTimeoutError::new_err(())),
        }
    }
}

#[pymethods]
impl Stream {
    /// The next item or `None`, without waiting. It raises `BlockingIOError` if neither is known yet.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Payload>> {
        match self.0.get()?.poll() {
            Poll::Ready(item) => item.transpose().or_raise(py),
            Poll::Pending => Err(PyBlockingIOError::new_err(())),
        }
    }

    /// Becomes readable when a `poll` that follows this call is worth repeating.
    fn watch(&self) -> PyResult<Watch> {
        let (readable, trigger) = UnixStream::pair()?;
        let (trigger, mut loops) = (Arc::new(trigger), self.0.get()?.waiters.loops.lock());
        loops.retain(|socket| socket.strong_count() > 0);
        loops.push(Arc::downgrade(&trigger));
        Ok(Watch { readable, _trigger: trigger })
    }

    fn close(&self) -> PyResult<()> {
        let shared = self.0.get()?;
        let _stream = shared.stream.lock().take();
        shared.waiters.wake_by_ref();
        Ok(())
    }
}

/// Wakes an event loop without the GIL.
#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Watch {
    readable: UnixStream,
    _trigger: Arc<UnixStream>,
}

#[pymethods]
impl Watch {
    fn fileno(&self) -> RawFd {
        self.readable.as_raw_fd()
    }
}

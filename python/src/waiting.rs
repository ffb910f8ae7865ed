//! The one way in which Python waits: without the GIL, and until Ctrl-C or the interpreter's exit.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use event_listener::Event;
use futures_util::FutureExt;
use gradwire::block_within;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

use crate::process::{Process, Unforked};
use crate::threads;

/// How often a thread of the program's looks for signals.
const SLICE: Duration = Duration::from_millis(50);
/// Ours get none, and may be a thousand.
const LONG_SLICE: Duration = Duration::from_secs(1);

/// A handler gives up its place in the pool meanwhile.
pub(crate) fn wait<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    // This ends a daemon thread in silence.
    let (process, exiting) = (Process::current(), || PySystemExit::new_err(()));
    let _pass = process.enter().ok_or_else(exiting)?;
    let (mut future, slice) = (pin!(future), if threads::is_ours() { LONG_SLICE } else { SLICE });
    if threads::is_ours() {
        *process.handler_began.lock() = None;
    }
    loop {
        let output = py.detach(|| block_within(slice, future.as_mut()));
        if process.is_exiting() {
            return Err(exiting());
        }
        process.housekeeper().collect(py);
        match output {
            Some(output) => return Ok(output),
            None => py.check_signals()?,
        }
    }
}

/// The same for a future that is cheap to poll and often ready, which then costs no turn at the GIL.
pub(crate) fn wait_unless_ready<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = T> + Send,
) -> PyResult<T> {
    let mut future = pin!(future);
    future.as_mut().now_or_never().map_or_else(|| wait(py, future), Ok)
}

/// Something that happens once.
#[derive(Default)]
pub(crate) struct Flag {
    is_set: AtomicBool,
    changed: Event,
}

impl Flag {
    pub(crate) fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.changed.notify(usize::MAX);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_set() {
            return Ok(());
        }
        let changed = self.changed.listen();
        if self.is_set() { Ok(()) } else { wait(py, changed) }
    }
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Latch(Unforked<Flag>);

#[pymethods]
impl Latch {
    #[new]
    fn new() -> Self {
        Self(Unforked::new(Flag::default()))
    }

    fn set(&self) -> PyResult<()> {
        self.0.get().map(Flag::set)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get()?.wait(py)
    }
}

//! What keeps our threads and values from harming an interpreter that forks or ends.
//!
//! A thread that takes the GIL while the interpreter ends is killed in mid-stack, which aborts the
//! process. So ours take it only through [`Process::attach`], which the package closes at exit.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use gradwire::{Error, ErrorKind};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::housekeeper::Housekeeper;
use crate::threads;

static FIRST: LazyLock<Process> = LazyLock::new(Process::default);

/// The state of one process. A forked child starts afresh, since its parent's locks may be held for ever.
#[derive(Default)]
pub(crate) struct Process {
    /// Set in the child, where all the rest is the parent's.
    child: OnceLock<Box<Process>>,
    /// How many threads hold a [`Pass`].
    inside: AtomicUsize,
    is_exiting: AtomicBool,
    /// When the latest handler began, until one ends or waits.
    pub(crate) handler_began: Mutex<Option<Instant>>,
    housekeeper: Housekeeper,
}

/// Leave to take the GIL. The interpreter's exit waits for it.
pub(crate) struct Pass(&'static Process);

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.inside.fetch_sub(1, SeqCst);
    }
}

impl Process {
    pub(crate) fn current() -> &'static Self {
        let mut process = &*FIRST;
        while let Some(child) = process.child.get() {
            process = child;
        }
        process
    }

    fn is_inherited(&self) -> bool {
        self.child.get().is_some()
    }

    pub(crate) fn is_exiting(&self) -> bool {
        self.is_exiting.load(SeqCst)
    }

    pub(crate) fn enter(&'static self) -> Option<Pass> {
        self.inside.fetch_add(1, SeqCst);
        Some(Pass(self)).filter(|_| !self.is_exiting())
    }

    /// Runs `work` with the GIL, unless the interpreter is ending.
    pub(crate) fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> gradwire::Result<T> {
        let ending = || Error::new(ErrorKind::NotRunning, "its program is ending");
        let _pass = Self::current().enter().ok_or_else(ending)?;
        threads::keep_state();
        Ok(Python::attach(work))
    }

    /// Starts a thread that may [`attach`](Self::attach) often.
    pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        threads::spawn(name, work, || Self::current().enter())
    }

    pub(crate) fn housekeeper(&'static self) -> &'static Housekeeper {
        self.housekeeper.start(|| {
            let work = || self.housekeeper.run(|chores| drop(Self::attach(chores)));
            Self::spawn("gradwire-keeper", work)
        });
        &self.housekeeper
    }
}

/// Calls into Python code that may run for longer than the interpreter's exit will wait.
///
/// Python ends such a thread by unwinding it, and our destructors would then touch the dead
/// interpreter. So the thread stops here instead, until the process ends.
pub(crate) fn call_in<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyResult<Bound<'py, PyAny>> {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            while !std::thread::panicking() {
                std::thread::park();
            }
        }
    }
    let (arguments, stop) = (arguments.into_pyobject(function.py())?, Stop);
    // The compiler takes Python's C functions never to unwind, and must not see that this is one.
    let call: &dyn Fn() -> _ = &|| function.call1(&arguments);
    let outcome = std::hint::black_box(call)();
    std::mem::forget(stop);
    outcome
}

/// Drops now what the core has let go of.
#[pyfunction]
pub(crate) fn collect(py: Python<'_>) {
    Process::current().housekeeper.collect(py);
}

#[pyfunction]
pub(crate) fn after_fork() {
    Process::current().child.get_or_init(Box::default);
}

/// Keeps our threads out of the interpreter from now on, and ends every wait.
#[pyfunction]
pub(crate) fn begin_exit() {
    Process::current().is_exiting.store(true, SeqCst);
}

/// Says whether those that were in it have left within `seconds`.
#[pyfunction]
pub(crate) fn wait_for_threads(py: Python<'_>, seconds: f64) -> bool {
    let (started, have_left) = (Instant::now(), || Process::current().inside.load(SeqCst) == 0);
    py.detach(|| {
        while !have_left() && started.elapsed().as_secs_f64() < seconds {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    have_left()
}

/// A value of the core's that Python holds. A forked child can neither use nor drop it: its threads
/// and its shared memory stayed with the parent.
pub(crate) struct Unforked<T>(Option<T>, &'static Process);

impl<T> Unforked<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value), Process::current())
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        self.0.as_ref().filter(|_| !self.1.is_inherited()).ok_or_else(|| {
            PyRuntimeError::new_err(
                "this belongs to the RPC worker of the process that forked this one",
            )
        })
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.1.is_inherited() {
            let _leaked = ManuallyDrop::new(self.0.take());
        }
    }
}

/// A Python object that the core holds. The core drops values on any thread and on stacks of its own,
/// where Python must not run, so this one is handed to the [`Housekeeper`].
pub(crate) struct Object(Option<Py<PyAny>>);

impl Object {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(Some(object.clone().unbind()))
    }

    /// Takes it out, to be dropped here and now.
    pub(crate) fn into_bound(mut self, py: Python<'_>) -> Bound<'_, PyAny> {
        self.0.take().expect(PRESENT).into_bound(py)
    }
}

const PRESENT: &str = "the object is there until its holder ends";

impl Deref for Object {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        self.0.as_ref().expect(PRESENT)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(object) = self.0.take() {
            Process::current().housekeeper().discard(object);
        }
    }
}

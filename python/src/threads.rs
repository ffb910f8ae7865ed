//! Threads that keep one Python thread state for their whole life.
//!
//! Making one for each call would be a fifth of a small call's cost, and would lose `threading.local`s.
//! It is made at the first need, so a thread that never runs Python never waits for the GIL.

#![allow(unsafe_code, reason = "PyO3 has no safe way to keep a thread state without the GIL")]

use std::cell::Cell;
use std::{io, thread};

use pyo3::ffi;

/// What Python's own threads get on Linux.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
enum State {
    NotOurs,
    Unneeded,
    Kept(ffi::PyGILState_STATE, *mut ffi::PyThreadState),
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::NotOurs) };
}

/// Runs `work` on a new thread. The interpreter must last as long as what `enter` gives.
pub(crate) fn spawn<P>(
    name: &str,
    work: impl FnOnce() + Send + 'static,
    enter: impl FnOnce() -> Option<P> + Send + 'static,
) -> io::Result<()> {
    let life = move || {
        STATE.set(State::Unneeded);
        work();
        if let State::Kept(gil, state) = STATE.replace(State::NotOurs)
            && let Some(_pass) = enter()
        {
            // SAFETY: The interpreter is alive, this thread is detached from it, and these undo the
            // two calls in `keep_state`, on their thread and in reverse order.
            unsafe {
                ffi::PyEval_RestoreThread(state);
                ffi::PyGILState_Release(gil);
            }
        }
    };
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(life).map(drop)
}

pub(crate) fn is_ours() -> bool {
    !matches!(STATE.get(), State::NotOurs)
}

/// To be called before attaching, while the interpreter is known to be alive.
pub(crate) fn keep_state() {
    if matches!(STATE.get(), State::Unneeded) {
        // SAFETY: This thread has never attached. The first call attaches it, and the second detaches
        // it again, so PyO3 finds it as it expects.
        STATE.set(unsafe { State::Kept(ffi::PyGILState_Ensure(), ffi::PyEval_SaveThread()) });
    }
}

//! Which context the code on this thread is in, for each worker of the process.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use gradwire_core::{Ambient, Message, Result, WorkerInfo};

use super::headers;
use super::tape::Tape;
use crate::engine::Engine;
use crate::no_grad::{is_grad_enabled, with_grad_enabled};
use crate::parameter::UpdateLog;

struct Entry {
    /// The address of the worker's update log, which is kept alive by whoever made the entry.
    worker: usize,
    tape: Option<Arc<dyn Any + Send + Sync>>,
}

thread_local! {
    static ENTERED: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` with gradients, in the context of `tape` or in none.
pub(crate) fn enter<E: Engine, T>(
    update_log: &Arc<UpdateLog>,
    tape: Option<&Arc<Tape<E>>>,
    work: impl FnOnce() -> T,
) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            drop(ENTERED.with_borrow_mut(Vec::pop));
        }
    }
    let entry =
        Entry { worker: Arc::as_ptr(update_log).addr(), tape: tape.map(|tape| tape.clone() as _) };
    ENTERED.with_borrow_mut(|entered| entered.push(entry));
    let _leave = Leave;
    with_grad_enabled(true, work)
}

/// The state of one request or task: a context, or the absence of one.
pub(crate) struct RequestState<E: Engine> {
    update_log: Arc<UpdateLog>,
    tape: Option<Arc<Tape<E>>>,
    is_grad_enabled: bool,
}

impl<E: Engine> RequestState<E> {
    pub(crate) fn new(update_log: Arc<UpdateLog>, tape: Option<Arc<Tape<E>>>) -> Self {
        Self { update_log, tape, is_grad_enabled: true }
    }

    pub(crate) fn no_grad(update_log: Arc<UpdateLog>) -> Self {
        Self { update_log, tape: None, is_grad_enabled: false }
    }

    pub(crate) fn current(update_log: &Arc<UpdateLog>) -> Option<Arc<Tape<E>>> {
        if !is_grad_enabled() {
            return None;
        }
        let worker = Arc::as_ptr(update_log).addr();
        // A thread that is ending may still make calls, from the destructors of its other locals.
        let tape = ENTERED.try_with(|entered| {
            entered.borrow().iter().rfind(|entry| entry.worker == worker)?.tape.clone()
        });
        tape.ok()??.downcast().ok()
    }
}

impl<E: Engine> Ambient for RequestState<E> {
    fn enter(&self, work: &mut dyn FnMut()) {
        let work = || with_grad_enabled(self.is_grad_enabled, work);
        enter(&self.update_log, self.tape.as_ref(), work);
    }

    fn on_reply(&self, caller: &WorkerInfo, reply: &mut Message) -> Result<()> {
        if let Some(tape) = &self.tape {
            headers::write_edges(tape, caller, reply)?;
        }
        self.update_log.copy_lent_parameters::<E>(reply);
        Ok(())
    }
}

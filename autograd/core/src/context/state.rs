//! All that one worker knows about gradients, and its part in one context.
//!
//! The lock on the table of contexts comes before that of any [`Tape`], and is never taken under one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use gradwire_core::{Error, ErrorKind, Result, Worker};
use parking_lot::Mutex;

use super::current::RequestState;
use super::table::Table;
use super::tape::Tape;
use super::unreleased::Unreleased;
use crate::engine::{Engine, EngineState, LargeStacks};
use crate::ids::ContextId;
use crate::parameter::UpdateLog;

/// The worker's extension for the engine `E`.
pub(crate) struct WorkerState<E: Engine> {
    pub(super) table: Mutex<Table<E>>,
    pub(super) unreleased: Arc<Unreleased>,
    pub(crate) update_log: Arc<UpdateLog>,
    /// The state of every request that is in no context.
    pub(super) outside: Arc<RequestState<E>>,
    /// And of every one without gradients.
    pub(super) no_grad: Arc<RequestState<E>>,
    pub(crate) stacks: Arc<LargeStacks>,
    pub(crate) engine_state: EngineState,
    pub(crate) passes_begun: AtomicU64,
    pub(crate) passes_running: AtomicU64,
}

impl<E: Engine> WorkerState<E> {
    pub(crate) fn new() -> Self {
        let update_log = Arc::new(UpdateLog::default());
        Self {
            table: Mutex::default(),
            unreleased: Arc::default(),
            outside: Arc::new(RequestState::new(update_log.clone(), None)),
            no_grad: Arc::new(RequestState::no_grad(update_log.clone())),
            update_log,
            stacks: Arc::default(),
            engine_state: EngineState::default(),
            passes_begun: AtomicU64::new(0),
            passes_running: AtomicU64::new(0),
        }
    }

    pub(crate) fn of(worker: &Worker) -> Result<Arc<Self>> {
        worker.extension::<Self>().inspect(|state| state.stacks.make_current()).ok_or_else(|| {
            let (worker, engine) = (worker.info(), std::any::type_name::<E>());
            let message = format!(
                "worker {worker} has no gradient contexts for `{engine}`: \
                 pass its builder through `install`"
            );
            Error::new(ErrorKind::Invalid, message)
        })
    }

    /// The context that the running code is in, open or not.
    pub(crate) fn current(&self) -> Option<Arc<Tape<E>>> {
        RequestState::current(&self.update_log)
    }

    pub(super) fn inside(&self, tape: Arc<Tape<E>>) -> RequestState<E> {
        RequestState::new(self.update_log.clone(), Some(tape))
    }
}

/// One worker's part in one context. It keeps neither the worker running nor the context open.
pub(crate) struct LocalContext<E: Engine> {
    pub(crate) worker: Worker,
    pub(crate) state: Arc<WorkerState<E>>,
    pub(crate) tape: Arc<Tape<E>>,
}

impl<E: Engine> LocalContext<E> {
    /// Opens a context of the worker's own, which the caller must release.
    pub(crate) fn open(worker: &Worker) -> Result<Self> {
        let state = WorkerState::<E>::of(worker)?;
        if let Some(outer) = state.current().filter(|outer| outer.is_open()) {
            let message = format!(
                "this task is already in the gradient context {}, and contexts do not nest",
                outer.id
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let tape = state.table.lock().open(worker.info(), &state.update_log)?;
        Ok(Self { worker: worker.non_owning(), state, tape })
    }

    pub(crate) fn current(worker: &Worker) -> Option<Self> {
        let state = worker.extension::<WorkerState<E>>()?;
        let tape = state.current()?;
        Some(Self { worker: worker.non_owning(), state, tape })
    }

    pub(crate) fn find(worker: &Worker, id: ContextId) -> Result<Self> {
        let state = WorkerState::<E>::of(worker)?;
        let tape = state.table.lock().get(id).ok_or_else(|| id.stale())?;
        Ok(Self { worker: worker.non_owning(), state, tape })
    }
}

impl<E: Engine> Clone for LocalContext<E> {
    fn clone(&self) -> Self {
        let Self { worker, state, tape } = self;
        Self { worker: worker.clone(), state: state.clone(), tape: tape.clone() }
    }
}

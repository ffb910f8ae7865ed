//! The owner's side of a reference: a place for a value that may not exist yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use event_listener::Event;
use parking_lot::Mutex;

use super::{RefId, References};
use crate::kernel::activity::ActivityId;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::BoxFuture;
use crate::services::peer_state::PeerState;
use crate::services::wire::coding::Reference;
use crate::services::wire::value::Value;

pub(crate) struct Cell {
    pub(super) references: Arc<References>,
    pub(super) id: RefId,
    outcome: Mutex<Option<Result<Value>>>,
    filled: Event,
    /// Whether the request that creates the value has arrived.
    is_coming: AtomicBool,
}

impl Cell {
    pub(super) fn new(
        references: &Arc<References>,
        id: RefId,
        outcome: Option<Result<Value>>,
    ) -> Arc<Self> {
        let (references, outcome) = (references.clone(), Mutex::new(outcome));
        Arc::new(Self {
            references,
            id,
            outcome,
            filled: Event::new(),
            is_coming: AtomicBool::new(false),
        })
    }

    pub(super) fn outcome(&self) -> Option<Result<Value>> {
        self.outcome.lock().clone()
    }

    pub(super) async fn value(&self) -> Result<Value> {
        self.references.tasks.check_running()?;
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            let filled = self.filled.listen();
            if self.outcome.lock().is_none() {
                filled.await;
            }
        }
    }

    /// The first outcome stands.
    pub(super) fn fill(&self, outcome: Result<Value>) {
        let mut current = self.outcome.lock();
        let unused = if current.is_none() { current.replace(outcome) } else { Some(outcome) };
        drop(current);
        self.filled.notify(usize::MAX);
        self.dispose(unused);
    }

    pub(super) fn evict(&self) {
        let evicted = self.outcome.lock().replace(Err(Error::not_running(&self.references.info)));
        self.filled.notify(usize::MAX);
        self.dispose(evicted);
    }

    fn dispose(&self, outcome: Option<Result<Value>>) {
        if let Some(Ok(value)) = outcome {
            self.references.tasks.dispose(value);
        }
    }
}

impl Reference for Cell {
    fn confirmed(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.references.table.unregister(self.id);
        let outcome = self.outcome.get_mut().take();
        self.dispose(outcome);
    }
}

pub(super) fn creation_failed(id: RefId, cause: Error) -> Error {
    cause.context(format_args!("the creation of reference {id} failed"))
}

/// The cell `id`. Calls are not ordered, so a reference can arrive before the request that creates
/// its value: an empty cell then waits for as long as the creator's call is open.
pub(super) fn find(references: &Arc<References>, id: RefId) -> Arc<Cell> {
    let (cell, is_new) = references.table.find_or(id, || Cell::new(references, id, None));
    if !is_new {
        return cell;
    }
    let cause = "its request never reached the owner, or else its value has been freed";
    let missing = creation_failed(id, Error::new(ErrorKind::Stale, cause));
    let (Some(creator), Some(call)) = (references.peers.known(id.creator()), id.creating_call())
    else {
        let message = format!("reference {id} is stale: its value has been freed");
        cell.fill(Err(Error::new(ErrorKind::Stale, message)));
        return cell;
    };
    let (calls, waiting) = (references.calls.clone(), Arc::downgrade(&cell));
    references.tasks.spawn_internal(async move {
        // If the creator is gone, its request will not come either.
        calls.settled_by(&creator.info, call).await;
        if let Some(cell) = waiting.upgrade().filter(|cell| !cell.is_coming.load(Ordering::SeqCst))
        {
            cell.fill(Err(missing));
        }
    });
    cell
}

/// A running request whose result is to be kept. If it is dropped, so that no value will come, it says so.
pub(crate) struct Creation(Arc<Cell>);

impl Creation {
    pub(crate) fn begin(
        references: &Arc<References>,
        creator: &PeerState,
        call: ActivityId,
    ) -> Self {
        let id = RefId::created_by(creator.info.incarnation(), call);
        let (cell, _) = references.table.find_or(id, || Cell::new(references, id, None));
        cell.is_coming.store(true, Ordering::SeqCst);
        if creator.info != references.info {
            references.table.claim(&cell, creator, id.creators_copy());
        }
        Self(cell)
    }

    pub(crate) fn finish(self, outcome: Result<Value>) {
        self.0.fill(outcome.map_err(|cause| creation_failed(self.0.id, cause)));
    }
}

impl Drop for Creation {
    fn drop(&mut self) {
        if self.0.outcome.lock().is_none() {
            let cause = "its call timed out or lost its link before the function had ended";
            self.0.fill(Err(creation_failed(self.0.id, Error::new(ErrorKind::Timeout, cause))));
        }
    }
}

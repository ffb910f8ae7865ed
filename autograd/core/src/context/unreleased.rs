//! Contexts that have closed here, and whose callees have yet to hear of it.
//!
//! In a training loop the next request follows at once, so the news rides on that. Only what no reply
//! has confirmed a moment later gets a message of its own.

use std::collections::BTreeMap;

use gradwire_core::WorkerInfo;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::ids::ContextSerial;

/// How many ride on one request.
const MOST_RIDING: usize = 64;

pub(super) type Serials = SmallVec<[ContextSerial; 2]>;
type Batch = Vec<(WorkerInfo, ContextSerial)>;

#[derive(Default)]
pub(super) struct Unreleased(Mutex<State>);

#[derive(Default)]
struct State {
    /// With whether a request has taken each along.
    callees: BTreeMap<WorkerInfo, BTreeMap<ContextSerial, bool>>,
    /// Those that the next task is to see to.
    batch: Batch,
    batches_taken: u64,
    /// Whether that task is known to exist, so that `sync` waits for it.
    has_task: bool,
}

impl Unreleased {
    /// Calls `start_task` unless one is on its way to [`take_batch`](Self::take_batch).
    pub(super) fn add(
        &self,
        callee: &WorkerInfo,
        serial: ContextSerial,
        start_task: impl FnOnce(),
    ) {
        let mut state = self.0.lock();
        state.callees.entry(callee.clone()).or_default().insert(serial, false);
        state.batch.push((callee.clone(), serial));
        if !state.has_task {
            let batch = state.batches_taken;
            MutexGuard::unlocked(&mut state, start_task);
            state.has_task |= state.batches_taken == batch;
        }
    }

    /// What is unconfirmed of the batch: those that a request has taken along, and the others.
    pub(super) fn take_batch(&self) -> (Batch, Batch) {
        let State { callees, batch, batches_taken, has_task } = &mut *self.0.lock();
        (*batches_taken, *has_task) = (*batches_taken + 1, false);
        let is_riding = |(callee, serial): &_| callees.get(callee)?.get(serial).copied();
        let unconfirmed = std::mem::take(batch).into_iter().filter(|it| is_riding(it).is_some());
        unconfirmed.partition(|it| is_riding(it) == Some(true))
    }

    /// Those for a request to take along.
    pub(super) fn riders(&self, callee: &WorkerInfo) -> Serials {
        let mut state = self.0.lock();
        let waiting = state.callees.get_mut(callee).into_iter().flatten();
        let waiting = waiting.filter(|(_, is_riding)| !**is_riding).take(MOST_RIDING);
        let board = |(serial, is_riding): (&ContextSerial, &mut bool)| {
            *is_riding = true;
            *serial
        };
        waiting.map(board).collect()
    }

    /// Says whether the callee had yet to confirm it.
    pub(super) fn remove(&self, callee: &WorkerInfo, serial: ContextSerial) -> bool {
        let mut state = self.0.lock();
        let Some(serials) = state.callees.get_mut(callee) else { return false };
        let was_there = serials.remove(&serial).is_some();
        if serials.is_empty() {
            state.callees.remove(callee);
        }
        was_there
    }
}

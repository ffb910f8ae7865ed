//! The contexts that are open on one worker, and the memory of those that have closed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};

use super::closed::{ClosedContexts, OpenContexts};
use super::tape::Tape;
use crate::engine::Engine;
use crate::ids::{ContextId, ContextSerial};
use crate::parameter::UpdateLog;

pub(super) struct Table<E: Engine> {
    open: BTreeMap<ContextId, Entry<E>>,
    /// For other openers. This worker's own contexts are closed if they are not open.
    closed: ClosedContexts,
    opened: u64,
    stopped: bool,
}

struct Entry<E: Engine> {
    tape: Arc<Tape<E>>,
    /// The worker that is sure to tell this one when the context closes.
    sponsor: Incarnation,
}

impl<E: Engine> Default for Table<E> {
    fn default() -> Self {
        Self { open: BTreeMap::new(), closed: ClosedContexts::default(), opened: 0, stopped: false }
    }
}

impl<E: Engine> Table<E> {
    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn get(&self, id: ContextId) -> Option<Arc<Tape<E>>> {
        self.open.get(&id).map(|entry| entry.tape.clone())
    }

    /// Opens a context of this worker's own.
    pub(super) fn open(
        &mut self,
        me: &WorkerInfo,
        update_log: &Arc<UpdateLog>,
    ) -> Result<Arc<Tape<E>>> {
        if self.stopped {
            return Err(Error::new(ErrorKind::NotRunning, format!("worker {me} is not running")));
        }
        let tape = Tape::new(me.clone(), ContextSerial(self.opened), update_log);
        self.opened += 1;
        self.open.insert(tape.id, Entry { tape: tape.clone(), sponsor: me.incarnation() });
        Ok(tape)
    }

    /// Takes in another worker's context, unless it is known to have closed.
    pub(super) fn join(&mut self, tape: Arc<Tape<E>>, sponsor: Incarnation) -> bool {
        if self.stopped || self.closed.contains(tape.id) {
            return false;
        }
        self.open.insert(tape.id, Entry { tape, sponsor });
        true
    }

    pub(super) fn remove(&mut self, id: ContextId) -> Option<Arc<Tape<E>>> {
        self.open.remove(&id).map(|entry| entry.tape)
    }

    /// Remembers that `id` has closed, and says whether to ask its opener which contexts are open.
    pub(super) fn mark_closed(
        &mut self,
        id: ContextId,
        roster: impl FnOnce() -> Vec<WorkerInfo>,
    ) -> bool {
        self.closed.insert(id, roster)
    }

    pub(super) fn own_contexts(&self, me: Incarnation) -> OpenContexts {
        let open = self.open.range(all_of(me)).map(|(id, _)| id.serial).collect();
        OpenContexts { opened: self.opened, open }
    }

    /// Removes the contexts of `opener` that `open` shows to have closed.
    pub(super) fn learn(&mut self, opener: Incarnation, open: &OpenContexts) -> Vec<Arc<Tape<E>>> {
        self.closed.learn(opener, open);
        let ended = self.open.extract_if(all_of(opener), |id, _| self.closed.contains(*id));
        ended.map(|(_, entry)| entry.tape).collect()
    }

    /// Removes all trace of an opener that is gone.
    pub(super) fn forget(&mut self, opener: Incarnation) -> Vec<Arc<Tape<E>>> {
        self.closed.forget(opener);
        self.open.extract_if(all_of(opener), |_, _| true).map(|(_, entry)| entry.tape).collect()
    }

    /// The serials of the contexts that depend on `sponsor`, by opener.
    pub(super) fn sponsored_by(
        &self,
        sponsor: Incarnation,
    ) -> BTreeMap<WorkerInfo, Vec<ContextSerial>> {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        for Entry { tape, .. } in self.open.values().filter(|entry| entry.sponsor == sponsor) {
            orphans.entry(tape.opener.clone()).or_default().push(tape.id.serial);
        }
        orphans
    }

    pub(super) fn stop(&mut self) -> Vec<Arc<Tape<E>>> {
        self.stopped = true;
        std::mem::take(&mut self.open).into_values().map(|entry| entry.tape).collect()
    }
}

fn all_of(opener: Incarnation) -> RangeInclusive<ContextId> {
    ContextId { opener, serial: ContextSerial(0) }..=ContextId {
        opener,
        serial: ContextSerial(u64::MAX),
    }
}

//! The contexts that are open on one worker, and the memory of those that have closed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};
use rustc_hash::{FxHashMap, FxHashSet};

use super::ContextId;
use super::closed::{Census, Closed};
use super::tape::Tape;
use crate::engine::Engine;
use crate::parameter::Ledger;

/// After hearing of this many new openers, a worker looks which of the earlier ones are still members.
const OPENERS_BETWEEN_PRUNINGS: usize = 256;

pub(crate) struct Table<E: Engine> {
    open: BTreeMap<ContextId, Entry<E>>,
    /// For other openers. This worker's own contexts are closed if they are not open.
    closed: FxHashMap<Incarnation, Closed>,
    new_openers: usize,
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
        Self {
            open: BTreeMap::new(),
            closed: FxHashMap::default(),
            new_openers: 0,
            opened: 0,
            stopped: false,
        }
    }
}

impl<E: Engine> Table<E> {
    pub(crate) fn len(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn get(&self, id: ContextId) -> Option<Arc<Tape<E>>> {
        self.open.get(&id).map(|entry| entry.tape.clone())
    }

    /// Opens a context of this worker's own.
    pub(crate) fn open(&mut self, me: &WorkerInfo, ledger: &Arc<Ledger>) -> Result<Arc<Tape<E>>> {
        if self.stopped {
            return Err(Error::new(ErrorKind::NotRunning, format!("worker {me} is not running")));
        }
        let tape = Tape::new(me.clone(), self.opened, ledger);
        self.opened += 1;
        self.open.insert(tape.id, Entry { tape: tape.clone(), sponsor: me.incarnation() });
        Ok(tape)
    }

    /// Takes in another worker's context, unless it is known to have closed.
    pub(super) fn join(&mut self, tape: Arc<Tape<E>>, sponsor: Incarnation) -> bool {
        let closed = self.closed.get(&tape.id.opener);
        if self.stopped || closed.is_some_and(|closed| closed.contains(tape.id.serial)) {
            return false;
        }
        self.open.insert(tape.id, Entry { tape, sponsor });
        true
    }

    pub(super) fn remove(&mut self, id: ContextId) -> Option<Arc<Tape<E>>> {
        self.open.remove(&id).map(|entry| entry.tape)
    }

    /// Remembers that `id` has closed, and says whether to ask its opener for a census.
    pub(super) fn bury(&mut self, id: ContextId, roster: impl FnOnce() -> Vec<WorkerInfo>) -> bool {
        self.new_openers += usize::from(!self.closed.contains_key(&id.opener));
        if self.new_openers == OPENERS_BETWEEN_PRUNINGS {
            self.new_openers = 0;
            // Nobody reports the end of an opener that only ever reached this worker through others.
            // One that has just gone may still have requests under way, so it is kept for a round.
            let members: FxHashSet<_> = roster().iter().map(WorkerInfo::incarnation).collect();
            self.closed.retain(|opener, closed| {
                members.contains(opener) || !std::mem::replace(&mut closed.absent, true)
            });
        }
        self.closed.entry(id.opener).or_default().insert(id.serial)
    }

    pub(super) fn census(&self, me: Incarnation) -> Census {
        let open = self.open.range(all_of(me)).map(|(id, _)| id.serial).collect();
        Census { opened: self.opened, open }
    }

    /// Removes the contexts that `census` shows to have closed.
    pub(super) fn learn(&mut self, opener: Incarnation, census: &Census) -> Vec<Arc<Tape<E>>> {
        let closed = self.closed.entry(opener).or_default();
        closed.learn(census);
        let ended = self.open.extract_if(all_of(opener), |id, _| closed.contains(id.serial));
        ended.map(|(_, entry)| entry.tape).collect()
    }

    /// Removes all trace of an opener that is gone.
    pub(super) fn forget(&mut self, opener: Incarnation) -> Vec<Arc<Tape<E>>> {
        self.closed.remove(&opener);
        self.open.extract_if(all_of(opener), |_, _| true).map(|(_, entry)| entry.tape).collect()
    }

    /// The serials of the contexts that depend on `sponsor`, by opener.
    pub(super) fn sponsored_by(&self, sponsor: Incarnation) -> BTreeMap<WorkerInfo, Vec<u64>> {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        for Entry { tape, .. } in self.open.values().filter(|entry| entry.sponsor == sponsor) {
            orphans.entry(tape.opener.clone()).or_default().push(tape.id.serial);
        }
        orphans
    }

    pub(crate) fn stop(&mut self) -> Vec<Arc<Tape<E>>> {
        self.stopped = true;
        std::mem::take(&mut self.open).into_values().map(|entry| entry.tape).collect()
    }
}

fn all_of(opener: Incarnation) -> RangeInclusive<ContextId> {
    ContextId { opener, serial: 0 }..=ContextId { opener, serial: u64::MAX }
}

#[cfg(all(test, feature = "candle"))]
mod tests {
    use super::*;
    use crate::candle::Candle;

    #[test]
    fn openers_that_have_left_the_group_are_forgotten_in_time() -> Result<()> {
        let (mut table, member) =
            (Table::<Candle>::default(), WorkerInfo::new("a", 0, Incarnation(0))?);
        for opener in 0..10_000 {
            table.bury((Incarnation(opener), 7).into(), || vec![member.clone()]);
            assert!(table.closed.len() <= 2 * OPENERS_BETWEEN_PRUNINGS + 1);
            for kept in [0, opener, opener.saturating_sub(200)] {
                assert!(table.closed[&Incarnation(kept)].contains(7));
            }
        }
        Ok(())
    }
}

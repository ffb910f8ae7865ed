//! Who holds what. This does no I/O: it is told of claims and releases, and keeps values accordingly.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cell::Cell;
use super::claim::Claim;
use super::id::{CopyId, CopyNumber, Ids, RefId};
use crate::kernel::identity::Incarnation;
use crate::services::peer_state::PeerState;

/// How many releases are remembered that may have overtaken their claims.
const TOMBSTONES: usize = 1 << 16;

/// The two locks are never held together. Cells and claims take them when they are dropped, so none
/// is dropped under them.
#[derive(Default)]
pub(crate) struct Table {
    pub(super) ids: Ids,
    owned: Mutex<Owned>,
    held: Mutex<FxHashMap<CopyNumber, Weak<Claim>>>,
}

#[derive(Default)]
struct Owned {
    entries: FxHashMap<RefId, Entry>,
    tombstones: FxHashSet<CopyId>,
    tombstones_by_age: VecDeque<CopyId>,
}

struct Entry {
    cell: Weak<Cell>,
    claims: FxHashSet<CopyId>,
    /// Keeps the cell while there are claims.
    anchor: Option<Arc<Cell>>,
}

impl Entry {
    fn new(cell: &Arc<Cell>) -> Self {
        Self { cell: Arc::downgrade(cell), claims: FxHashSet::default(), anchor: None }
    }

    fn anchor_if_unclaimed(&mut self) -> Option<Arc<Cell>> {
        self.anchor.take_if(|_| self.claims.is_empty())
    }
}

impl Table {
    /// Makes `cell` findable by its id.
    pub(super) fn register(&self, cell: &Arc<Cell>) {
        self.owned.lock().entries.entry(cell.id).or_insert_with(|| Entry::new(cell));
    }

    /// Finds the cell `id`, or registers the one that `make` gives. Says whether it did that.
    pub(super) fn find_or(&self, id: RefId, make: impl FnOnce() -> Arc<Cell>) -> (Arc<Cell>, bool) {
        let entries = &mut self.owned.lock().entries;
        if let Some(cell) = entries.get(&id).and_then(|entry| entry.cell.upgrade()) {
            return (cell, false);
        }
        let cell = make();
        entries.insert(id, Entry::new(&cell));
        (cell, true)
    }

    /// Forgets a cell that has been dropped, unless another has taken its id meanwhile.
    pub(super) fn unregister(&self, id: RefId) {
        let entries = &mut self.owned.lock().entries;
        if entries.get(&id).is_some_and(|entry| entry.cell.strong_count() == 0) {
            entries.remove(&id);
        }
    }

    pub(super) fn claim(&self, cell: &Arc<Cell>, holder: &PeerState, number: CopyNumber) {
        let (copy, mut owned) =
            (CopyId { holder: holder.info.incarnation(), number }, self.owned.lock());
        // Asked under the lock, so that `forget_holder` either sees this claim or came before it.
        if holder.check_present().is_err() || owned.tombstones.contains(&copy) {
            return;
        }
        if let Some(entry) = owned.entries.get_mut(&cell.id) {
            entry.claims.insert(copy);
            entry.anchor.get_or_insert_with(|| cell.clone());
        }
    }

    pub(super) fn release(&self, id: RefId, copy: CopyId, claim_may_follow: bool) {
        let mut owned = self.owned.lock();
        if claim_may_follow && owned.tombstones.insert(copy) {
            owned.tombstones_by_age.push_back(copy);
            if owned.tombstones_by_age.len() > TOMBSTONES
                && let Some(oldest) = owned.tombstones_by_age.pop_front()
            {
                owned.tombstones.remove(&oldest);
            }
        }
        let freed = owned.entries.get_mut(&id).and_then(|entry| {
            entry.claims.remove(&copy);
            entry.anchor_if_unclaimed()
        });
        drop(owned);
        drop(freed);
    }

    pub(crate) fn forget_holder(&self, holder: Incarnation) {
        let forget = |entry: &mut Entry| {
            entry.claims.retain(|copy| copy.holder != holder);
            entry.anchor_if_unclaimed()
        };
        let freed: Vec<_> = self.owned.lock().entries.values_mut().filter_map(forget).collect();
        drop(freed);
    }

    /// Every claim on a value here: the value's id and the holder.
    pub(crate) fn holders(&self) -> Vec<(RefId, Incarnation)> {
        let entries = &self.owned.lock().entries;
        entries
            .iter()
            .flat_map(|(id, entry)| entry.claims.iter().map(|copy| (*id, copy.holder)))
            .collect()
    }

    pub(super) fn hold(&self, claim: &Arc<Claim>) {
        self.held.lock().insert(claim.number, Arc::downgrade(claim));
    }

    /// Says whether the claim was still held, and so is now the caller's to release.
    pub(super) fn let_go(&self, number: CopyNumber) -> bool {
        self.held.lock().remove(&number).is_some()
    }

    pub(super) fn held(&self) -> Vec<Arc<Claim>> {
        self.held.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Drops every shared value, even those that are part of a cycle.
    pub(crate) fn clear(&self) {
        self.held.lock().clear();
        let entries = std::mem::take(&mut self.owned.lock().entries);
        entries.values().filter_map(|entry| entry.cell.upgrade()).for_each(|cell| cell.evict());
    }

    pub(crate) fn counts(&self) -> [(&'static str, u64); 4] {
        let held = self.held();
        let unconfirmed = held.iter().filter(|claim| claim.status.get().is_none()).count();
        let (holders, owned) = (self.holders().len(), self.owned.lock().entries.len());
        [
            ("references.owned", owned as u64),
            ("references.holders", holders as u64),
            ("references.held", held.len() as u64),
            ("references.unconfirmed", unconfirmed as u64),
        ]
    }
}

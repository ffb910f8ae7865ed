//! When a worker's parameters were updated, so that a pass can tell whether its weights have changed.
//!
//! Locks, in the order in which they are taken:
//!
//! 1. `UpdateLog::turn`, which is async and held for a whole step.
//! 2. A parameter's `saved_copy`: written during its update, read while a `Saved` shows its weights.
//!    The engine's own locks on the tensor come under it.
//! 3. `UpdateLog::tracked`, held briefly.
//!
//! None of the engine's methods runs under the last two.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use futures_util::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use gradwire_core::{Buffer, Error, ErrorKind, Message, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::versioned::Parameter;
use crate::engine::{Engine, Outgoing, StorageId, TensorId};
use crate::ids::ContextId;

/// How many updates a worker had made at some time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    /// Later than any update.
    pub(crate) const MAX: Self = Self(u64::MAX);
}

/// One worker's record of which parameters it has updated, and when.
#[derive(Default)]
pub(crate) struct UpdateLog {
    clock: AtomicU64,
    turn: Arc<AsyncMutex<()>>,
    tracked: Mutex<Tracked>,
}

/// The parameters that have been prepared or updated.
#[derive(Default)]
struct Tracked {
    entries: FxHashMap<TensorId, Entry>,
    /// Which of them has each storage. Another tensor may get the address once that has been dropped.
    storages: FxHashMap<StorageId, TensorId>,
    /// At this many entries, those of parameters that have been dropped are removed.
    prune_at: usize,
}

struct Entry {
    parameter: Weak<dyn Any + Send + Sync>,
    /// Whether the messages that borrowed its storage have all given it back.
    prepared: bool,
    /// When the latest update ended; `Moment::MAX` until it has.
    latest: Moment,
    latest_by: Option<ContextId>,
    /// The same for the latest update that was not by `latest_by`.
    latest_by_another: Moment,
}

impl Entry {
    fn begin(&mut self, by: Option<ContextId>) {
        if std::mem::replace(&mut self.latest_by, by) != by {
            self.latest_by_another = self.latest;
        }
        self.latest = Moment::MAX;
    }
}

impl Tracked {
    fn entry<E: Engine>(&mut self, parameter: &Parameter<E>) -> &mut Entry {
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, entry| entry.parameter.strong_count() > 0);
            self.storages.retain(|_, id| self.entries.contains_key(id));
            self.prune_at = 2 * self.entries.len() + 16;
        }
        let handle = Arc::downgrade(&parameter.0);
        let entry = self.entries.entry(parameter.id()).or_insert_with(|| {
            self.storages.extend(parameter.0.storage.map(|storage| (storage, parameter.id())));
            let parameter = handle.clone();
            Entry {
                parameter,
                prepared: false,
                latest: Moment(0),
                latest_by: None,
                latest_by_another: Moment(0),
            }
        });
        entry.parameter = handle;
        entry
    }

    fn has_storage(&self, storage: StorageId) -> bool {
        let entry = self.storages.get(&storage).and_then(|id| self.entries.get(id));
        entry.is_some_and(|entry| entry.parameter.strong_count() > 0)
    }
}

impl UpdateLog {
    pub(crate) fn now(&self) -> Moment {
        Moment(self.clock.load(SeqCst))
    }

    /// Waits until nobody else is updating.
    pub(crate) async fn take_turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }

    /// Whether no message borrows the storage of `parameter`. Those made after this call copy it.
    pub(crate) fn is_prepared<E: Engine>(&self, parameter: &Parameter<E>) -> bool {
        self.tracked.lock().entry(parameter).prepared
    }

    pub(crate) fn mark_prepared<E: Engine>(&self, parameter: &Parameter<E>) {
        self.tracked.lock().entry(parameter).prepared = true;
    }

    /// Calls `change` on `parameter`, as a step of the context `by`. The caller has the turn.
    pub(crate) fn update<E: Engine, T>(
        &self,
        parameter: &Parameter<E>,
        by: Option<ContextId>,
        change: impl FnOnce(&E::Tensor) -> T,
    ) -> Result<T> {
        /// Dates the update when it ends, also by a panic.
        struct Underway<'a, E: Engine>(&'a UpdateLog, &'a Parameter<E>);
        impl<E: Engine> Drop for Underway<'_, E> {
            fn drop(&mut self) {
                let mut tracked = self.0.tracked.lock();
                tracked.entry(self.1).latest = Moment(self.0.clock.fetch_add(1, SeqCst) + 1);
            }
        }
        let is_lock_free = parameter.0.lock_free.load(SeqCst);
        let updating = if is_lock_free { parameter.lock() } else { parameter.lock_and_save()? };
        let underway = (!is_lock_free).then(|| {
            self.tracked.lock().entry(parameter).begin(by);
            Underway(self, parameter)
        });
        parameter.0.version.fetch_add(1, SeqCst);
        let outcome = change(parameter.tensor());
        drop((underway, updating));
        // If it was not prepared, this update has waited for its loans. The next need not.
        E::stop_lending(parameter.tensor());
        Ok(outcome)
    }

    /// Fails if `parameter` may have changed between the forward pass of `context` and now.
    ///
    /// Nobody records when a forward pass reads a variable, so any update since the context came
    /// counts. Its own steps count only after the graph was `sent`, since it may go forward again.
    pub(crate) fn check_unchanged(
        &self,
        parameter: TensorId,
        context: ContextId,
        since: Moment,
        sent: Moment,
    ) -> Result<()> {
        let tracked = self.tracked.lock();
        let Some(entry) = tracked.entries.get(&parameter) else { return Ok(()) };
        let by_another =
            if entry.latest_by == Some(context) { entry.latest_by_another } else { entry.latest };
        if by_another <= since && entry.latest <= sent {
            return Ok(());
        }
        let message = format!(
            "a parameter was updated in place between the forward and the backward pass of the \
             gradient context {context}, so the gradient would be wrong: use layers that save \
             their weights, or choose lock-free updates"
        );
        Err(Error::new(ErrorKind::Stale, message))
    }

    /// Replaces each buffer that locks a parameter's storage, such as a view's, by a copy. That is for
    /// an engine that has not [stopped lending](Engine::stop_lending) it.
    pub(crate) fn copy_lent_parameters<E: Engine>(&self, message: &mut Message) {
        for buffer in &mut message.buffers {
            let lent = buffer.tag::<Outgoing<E>>().and_then(|outgoing| outgoing.lent);
            if lent.is_some_and(|storage| self.tracked.lock().has_storage(storage)) {
                *buffer = Buffer::from_bytes(buffer.as_bytes().to_vec().into(), buffer.width());
            }
        }
    }
}

#[cfg(test)]
mod tests;

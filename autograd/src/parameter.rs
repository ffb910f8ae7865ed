//! Parameters that are updated in place while other contexts are still using them.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use gradwire_core::{Buffer, Error, ErrorKind, Message, Result, Worker};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::context::ContextId;
use crate::engine::{Engine, Outgoing, Role, StorageId, TensorId};
use crate::extension::Autograd;

/// How many updates a worker had made at some time.
pub(crate) type Moment = u64;

/// How often a parameter's first update looks whether a message still borrows its storage.
const LENDING_PAUSE: Duration = Duration::from_millis(1);

/// A trainable tensor with a version. Clones share it.
///
/// Wrap each tensor once, and give the same `Parameter` to the layer and to the optimizer.
pub struct Parameter<E: Engine>(Arc<Versioned<E>>);

struct Versioned<E: Engine> {
    tensor: E::Tensor,
    version: AtomicU64,
    lock_free: AtomicBool,
    /// Written while the tensor is. It gets a copy of this version, if a `Saved` outlives that.
    keepsake: RwLock<Arc<OnceLock<E::Tensor>>>,
}

impl<E: Engine> Parameter<E> {
    /// Wraps `tensor`, which must be a leaf that needs a gradient, such as a candle `Var`.
    pub fn new(tensor: E::Tensor) -> Result<Self> {
        if E::role(&tensor) != Role::Parameter {
            let message = "a parameter must be a variable, not a constant or a computed tensor";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let (version, lock_free) = Default::default();
        Ok(Self(Arc::new(Versioned { tensor, version, lock_free, keepsake: RwLock::default() })))
    }

    /// The id under which contexts store its gradient.
    pub fn id(&self) -> TensorId {
        E::id(&self.0.tensor)
    }

    /// The variable itself.
    pub fn tensor(&self) -> &E::Tensor {
        &self.0.tensor
    }

    /// How many times it has been [updated](Updates::update).
    pub fn version(&self) -> u64 {
        self.0.version.load(SeqCst)
    }

    /// Lets a backward pass use whatever the weights are by then, as Hogwild does.
    ///
    /// An update then neither copies the old weights nor fails the passes that read them.
    pub fn set_lock_free(&self, lock_free: bool) {
        self.0.lock_free.store(lock_free, SeqCst);
    }

    /// Today's weights, for a forward pass and its backward. They are copied only if an update comes
    /// while this is held.
    pub fn save(&self) -> Saved<E> {
        Saved { parameter: self.clone(), keepsake: self.0.keepsake.read_recursive().clone() }
    }
}

impl<E: Engine> Clone for Parameter<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Engine> fmt::Debug for Parameter<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({}, version {})", self.id().0, self.version())
    }
}

/// One version of a [`Parameter`].
#[must_use]
pub struct Saved<E: Engine> {
    parameter: Parameter<E>,
    keepsake: Arc<OnceLock<E::Tensor>>,
}

impl<E: Engine> Saved<E> {
    /// Calls `read` with the weights, which no update changes meanwhile.
    ///
    /// They may be the variable itself, so do not keep them or a view of them.
    pub fn with<T>(&self, read: impl FnOnce(&E::Tensor) -> T) -> T {
        let _unchanging = self.parameter.0.keepsake.read_recursive();
        read(self.keepsake.get().unwrap_or(self.parameter.tensor()))
    }
}

impl<E: Engine> Clone for Saved<E> {
    fn clone(&self) -> Self {
        Self { parameter: self.parameter.clone(), keepsake: self.keepsake.clone() }
    }
}

impl<E: Engine> fmt::Debug for Saved<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").field("parameter", &self.parameter).finish_non_exhaustive()
    }
}

/// The right to update parameters on one worker. Only one exists at a time, so steps never overlap.
#[must_use = "dropping it lets others update"]
pub struct Updates<E: Engine> {
    worker: Worker,
    ledger: Arc<Ledger>,
    _turn: OwnedMutexGuard<()>,
    engine: PhantomData<E>,
}

impl<E: Engine> Updates<E> {
    /// Waits until nobody else is updating. Dropping the future gives up the wait.
    pub async fn lock(worker: &Worker) -> Result<Self> {
        let ledger = Autograd::<E>::of(worker)?.ledger.clone();
        let turn = ledger.turn.clone().lock_owned().await;
        Ok(Self { worker: worker.non_owning(), ledger, _turn: turn, engine: PhantomData })
    }

    /// Makes sure that [`update`](Self::update) will not have to wait for the network.
    ///
    /// A large tensor is sent from where it lies, which locks its storage. The first call waits
    /// until no message borrows that of `parameter`, and from then on this worker's messages copy it.
    /// Dropping the future gives up the wait.
    pub async fn prepare(&self, parameter: &Parameter<E>) -> Result<()> {
        if self.ledger.book.lock().enter(parameter).prepared {
            return Ok(());
        }
        let returned = async {
            while E::is_lent(parameter.tensor()) {
                self.worker.sleep(LENDING_PAUSE).await;
            }
        };
        let expired = async {
            match self.worker.default_timeout() {
                Some(timeout) => self.worker.sleep(timeout).await,
                None => std::future::pending().await,
            }
        };
        if let Either::Right(_) = select(pin!(returned), pin!(expired)).await {
            let message =
                "a parameter cannot be updated while a message or a packed value borrows it";
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        self.ledger.book.lock().enter(parameter).prepared = true;
        Ok(())
    }

    /// Calls `change` to update `parameter` in place, as a step of the context `by`.
    pub fn update<T>(
        &self,
        parameter: &Parameter<E>,
        by: Option<ContextId>,
        change: impl FnOnce(&E::Tensor) -> T,
    ) -> Result<T> {
        /// Dates the update when it ends, also by a panic.
        struct Underway<'a, E: Engine>(&'a Ledger, &'a Parameter<E>);
        impl<E: Engine> Drop for Underway<'_, E> {
            fn drop(&mut self) {
                let mut book = self.0.book.lock();
                book.enter(self.1).latest = self.0.clock.fetch_add(1, SeqCst) + 1;
            }
        }
        let mut keepsake = parameter.0.keepsake.write();
        let mut underway = None;
        if !parameter.0.lock_free.load(SeqCst) {
            if Arc::strong_count(&keepsake) > 1 {
                let copy = E::copy(parameter.tensor())?;
                std::mem::take(&mut *keepsake).get_or_init(|| copy);
            }
            self.ledger.book.lock().enter(parameter).begin(by);
            underway = Some(Underway(&self.ledger, parameter));
        }
        parameter.0.version.fetch_add(1, SeqCst);
        let outcome = change(parameter.tensor());
        drop(underway);
        Ok(outcome)
    }
}

impl<E: Engine> fmt::Debug for Updates<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updates").field("worker", &self.worker).finish_non_exhaustive()
    }
}

/// One worker's record of which parameters it has updated, and when.
#[derive(Default)]
pub(crate) struct Ledger {
    clock: AtomicU64,
    turn: Arc<AsyncMutex<()>>,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    entries: FxHashMap<TensorId, Entry>,
    storages: FxHashSet<StorageId>,
    /// At this many entries, those of parameters that have been dropped are removed.
    prune_at: usize,
}

struct Entry {
    parameter: Weak<dyn Any + Send + Sync>,
    storage: Option<StorageId>,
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

impl Book {
    fn enter<E: Engine>(&mut self, parameter: &Parameter<E>) -> &mut Entry {
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, entry| entry.parameter.strong_count() > 0);
            self.storages = self.entries.values().filter_map(|entry| entry.storage).collect();
            self.prune_at = 2 * self.entries.len() + 16;
        }
        let handle = Arc::downgrade(&parameter.0);
        let entry = self.entries.entry(parameter.id()).or_insert_with(|| {
            let storage = E::storage(parameter.tensor());
            self.storages.extend(storage);
            let parameter = handle.clone();
            Entry {
                parameter,
                storage,
                prepared: false,
                latest: 0,
                latest_by: None,
                latest_by_another: 0,
            }
        });
        entry.parameter = handle;
        entry
    }
}

impl Ledger {
    pub(crate) fn now(&self) -> Moment {
        self.clock.load(SeqCst)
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
        let book = self.book.lock();
        let Some(entry) = book.entries.get(&parameter) else { return Ok(()) };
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

    /// Replaces each buffer that locks a parameter's storage, such as a view's, by a copy.
    pub(crate) fn copy_lent_parameters<E: Engine>(&self, message: &mut Message) {
        for buffer in &mut message.buffers {
            let lent = buffer.tag::<Outgoing<E>>().and_then(|outgoing| outgoing.lent);
            if lent.is_some_and(|storage| self.book.lock().storages.contains(&storage)) {
                *buffer = Buffer::from_bytes(buffer.as_bytes().to_vec().into(), buffer.width());
            }
        }
    }
}

//! A parameter, and the versions of it that forward passes hold.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use gradwire_core::{Error, ErrorKind, Result};
use parking_lot::{RwLock, RwLockWriteGuard};

use crate::engine::{Engine, Role, StorageId, TensorId};

/// A trainable tensor with a version. Clones share it.
///
/// Wrap each tensor once, and give the same `Parameter` to the layer and to the optimizer.
///
/// ```
/// use gradwire_autograd_core::{Engine, Parameter, Saved, Updates};
/// use gradwire_core::{Result, Worker};
///
/// /// Changes the weights in place, and returns what they were.
/// async fn replace<E: Engine>(
///     worker: &Worker,
///     parameter: &Parameter<E>,
///     change: impl FnOnce(&E::Tensor),
/// ) -> Result<Saved<E>> {
///     let before = parameter.save();
///     let updates = Updates::<E>::lock(worker).await?;
///     updates.prepare(parameter).await?;
///     updates.update(parameter, None, change)?;
///     Ok(before)
/// }
/// ```
pub struct Parameter<E: Engine>(pub(super) Arc<Versioned<E>>);

pub(super) struct Versioned<E: Engine> {
    tensor: E::Tensor,
    /// These two are asked once, so that the engine need not be under a lock.
    id: TensorId,
    pub(super) storage: Option<StorageId>,
    pub(super) version: AtomicU64,
    pub(super) lock_free: AtomicBool,
    /// Written while the tensor is. It gets a copy of this version, if a `Saved` outlives that.
    pub(super) saved_copy: RwLock<Arc<OnceLock<E::Tensor>>>,
}

/// Keeps others from reading a parameter. The lock is released before the earlier version is dropped.
pub(super) struct Updating<'a, E: Engine> {
    _lock: RwLockWriteGuard<'a, Arc<OnceLock<E::Tensor>>>,
    _earlier: Option<Arc<OnceLock<E::Tensor>>>,
}

impl<E: Engine> Parameter<E> {
    /// Wraps `tensor`, which must be a leaf that needs a gradient, such as a candle `Var`.
    pub fn new(tensor: E::Tensor) -> Result<Self> {
        if E::role(&tensor) != Role::Parameter {
            let message = "a parameter must be a variable, not a constant or a computed tensor";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let (id, storage) = (E::id(&tensor), E::storage(&tensor));
        let (version, lock_free, saved_copy) = Default::default();
        Ok(Self(Arc::new(Versioned { tensor, id, storage, version, lock_free, saved_copy })))
    }

    /// The id under which contexts store its gradient.
    pub fn id(&self) -> TensorId {
        self.0.id
    }

    /// The variable itself.
    pub fn tensor(&self) -> &E::Tensor {
        &self.0.tensor
    }

    /// How many times it has been [updated](crate::Updates::update).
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
        Saved { parameter: self.clone(), saved_copy: self.0.saved_copy.read_recursive().clone() }
    }

    /// Takes the lock for an update, once the `Saved`s of this version have their copy.
    ///
    /// The engine makes and drops the copy outside the lock. Should another worker's update come in
    /// between, the version tells.
    pub(super) fn lock_and_save(&self) -> Result<Updating<'_, E>> {
        let mut copied = None;
        loop {
            let mut saved_copy = self.0.saved_copy.write();
            let version = self.version();
            if Arc::strong_count(&saved_copy) == 1 {
                let unused = copied.map(|(_, copy)| Arc::new(OnceLock::from(copy)));
                return Ok(Updating { _lock: saved_copy, _earlier: unused });
            }
            if let Some((_, copy)) = copied.take_if(|(copied, _)| *copied == version) {
                let earlier = std::mem::take(&mut *saved_copy);
                earlier.get_or_init(|| copy);
                return Ok(Updating { _lock: saved_copy, _earlier: Some(earlier) });
            }
            drop(saved_copy);
            copied = Some((version, E::copy(self.tensor())?));
        }
    }

    /// Takes the lock for an update that the `Saved`s are to see.
    pub(super) fn lock(&self) -> Updating<'_, E> {
        Updating { _lock: self.0.saved_copy.write(), _earlier: None }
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
    saved_copy: Arc<OnceLock<E::Tensor>>,
}

impl<E: Engine> Saved<E> {
    /// Calls `read` with the weights, which no update changes meanwhile.
    ///
    /// They may be the variable itself, so do not keep them or a view of them.
    pub fn with<T>(&self, read: impl FnOnce(&E::Tensor) -> T) -> T {
        let _unchanging = self.parameter.0.saved_copy.read_recursive();
        read(self.saved_copy.get().unwrap_or(self.parameter.tensor()))
    }
}

impl<E: Engine> Clone for Saved<E> {
    fn clone(&self) -> Self {
        Self { parameter: self.parameter.clone(), saved_copy: self.saved_copy.clone() }
    }
}

impl<E: Engine> fmt::Debug for Saved<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").field("parameter", &self.parameter).finish_non_exhaustive()
    }
}

//! Updating a worker's parameters, one step at a time.

use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::lock::OwnedMutexGuard;
use gradwire_core::{Error, ErrorKind, Result, Worker};

use crate::context::state::WorkerState;
use crate::engine::Engine;
use crate::ids::ContextId;
use crate::parameter::{Parameter, UpdateLog};

/// How often a parameter's first update looks whether a message still borrows its storage.
const LENDING_PAUSE: Duration = Duration::from_millis(1);

/// The right to update parameters on one worker. Only one exists at a time, so steps never overlap.
#[must_use = "dropping it lets others update"]
pub struct Updates<E: Engine> {
    worker: Worker,
    update_log: Arc<UpdateLog>,
    _turn: OwnedMutexGuard<()>,
    engine: PhantomData<E>,
}

impl<E: Engine> Updates<E> {
    /// Waits until nobody else is updating. Dropping the future gives up the wait.
    pub async fn lock(worker: &Worker) -> Result<Self> {
        let update_log = WorkerState::<E>::of(worker)?.update_log.clone();
        let turn = update_log.take_turn().await;
        Ok(Self { worker: worker.non_owning(), update_log, _turn: turn, engine: PhantomData })
    }

    /// Makes sure that [`update`](Self::update) will not have to wait for the network.
    ///
    /// A large tensor is sent from where it lies, which locks its storage. The first call waits
    /// until no message borrows that of `parameter`, and from then on
    /// [messages copy it](Engine::stop_lending).
    /// Dropping the future gives up the wait.
    pub async fn prepare(&self, parameter: &Parameter<E>) -> Result<()> {
        if self.update_log.is_prepared(parameter) {
            return Ok(());
        }
        let returned = async {
            while !E::stop_lending(parameter.tensor()) {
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
        self.update_log.mark_prepared(parameter);
        Ok(())
    }

    /// Calls `change` to update `parameter` in place, as a step of the context `by`.
    pub fn update<T>(
        &self,
        parameter: &Parameter<E>,
        by: Option<ContextId>,
        change: impl FnOnce(&E::Tensor) -> T,
    ) -> Result<T> {
        self.update_log.update(parameter, by, change)
    }
}

impl<E: Engine> fmt::Debug for Updates<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updates").field("worker", &self.worker).finish_non_exhaustive()
    }
}

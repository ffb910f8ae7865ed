//! What a user holds.

mod builder;
mod calls;
mod group;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::{Builder, Defaults};

use crate::kernel::error::{Failure, Result};
use crate::kernel::future::RpcFuture;
use crate::kernel::runtime::{Runtime, deadline_after, until};
use crate::services::calls::destination::Destination;
use crate::services::extension::Extension;
use crate::services::node::{Node, StopOnDrop};
use crate::services::snapshot::{self, SNAPSHOT, Snapshot};

/// A member of a group: it calls functions on the others, and serves their calls.
///
/// Clones share one worker. Dropping the last of them [stops](Self::stop) it abruptly, so end with
/// [`shutdown`](Self::shutdown). Any number of workers can live in one process.
#[derive(Clone)]
#[must_use = "dropping the last clone stops the worker"]
pub struct Worker {
    node: Arc<Node>,
    _keep_running: Option<Arc<StopOnDrop>>,
}

impl Worker {
    /// A handle that does not keep the worker running, as given to handlers and extensions.
    pub(crate) fn borrowed(node: Arc<Node>) -> Self {
        Self { node, _keep_running: None }
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// A handle that does not keep the worker running, for values that the worker itself may own.
    pub fn non_owning(&self) -> Self {
        Self::borrowed(self.node.clone())
    }

    /// Runs `task` in the gradient context and trace of this code. `sync` and shutdown wait for it.
    ///
    /// Dropping the future cancels the task; [`detach`](RpcFuture::detach) lets it run.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> RpcFuture<T> {
        let tasks = &self.node.tasks;
        tasks.spawn(tasks.inherited_scope(), async { Ok(task.await?) })
    }

    /// As [`spawn`](Self::spawn), on the pool for blocking work.
    ///
    /// Dropping the future keeps `job` from starting. Once started, it runs to its end.
    pub fn spawn_blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> RpcFuture<T> {
        let tasks = &self.node.tasks;
        tasks.spawn_blocking(tasks.inherited_scope(), || Ok(job()?))
    }

    /// Waits for `duration` on the worker's runtime. Dropping the future ends the wait.
    pub async fn sleep(&self, duration: Duration) {
        let runtime = self.node.runtime();
        until(runtime, deadline_after(runtime.now(), Some(duration)), std::future::pending::<()>())
            .await;
    }

    /// The runtime that it was built with.
    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.node.tasks.runtime
    }

    /// The extension of type `E` that it was built with, if any.
    pub fn extension<E: Extension>(&self) -> Option<Arc<E>> {
        let found =
            self.node.extensions.iter().find(|extension| (&***extension as &dyn Any).is::<E>())?;
        (found.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// What this worker is doing.
    pub fn snapshot(&self) -> Snapshot {
        snapshot::take(&self.node)
    }

    /// What another worker is doing, with no more than its thousand oldest calls.
    ///
    /// Dropping the future cancels the call.
    pub fn snapshot_of(&self, peer: impl Destination) -> RpcFuture<Snapshot> {
        self.call(peer, SNAPSHOT, ())
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker {}", self.node.info)
    }
}

//! What a user holds.

mod builder;
mod callback;
mod calls;
mod group;
mod network;
mod node;
mod shutdown;
mod snapshot;
mod streams;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use builder::{Builder, Defaults};

use self::node::{Node, StopOnDrop};
use crate::kernel::agent::Priority;
use crate::kernel::error::{Error, Failure, Result};
use crate::kernel::future::RpcFuture;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::runtime::{Runtime, deadline_after, until};
use crate::services::extension::Extension;

/// A member of a group: it calls functions on the others, and serves their calls.
///
/// Clones share one worker. Dropping the last of them [stops](Self::stop) it abruptly, so end with
/// [`shutdown`](Self::shutdown). Any number of workers can live in one process.
///
/// ```
/// # use std::time::Duration;
/// # use gradwire_core::{Destination, RemoteFn, Result, Worker};
/// const ADD: RemoteFn<(i64, i64), i64> = RemoteFn::new("add");
///
/// async fn add_twice(worker: &Worker) -> Result<i64> {
///     let three = worker.call("server", ADD, (1, 2)).await?;
///     let six = worker.call("server".within(Duration::from_secs(5)), ADD, (three, 3)).await?;
///     worker.shutdown().await?;
///     Ok(six)
/// }
/// ```
#[derive(Clone)]
#[must_use = "dropping the last clone stops the worker"]
pub struct Worker {
    node: Arc<Node>,
    _keep_running: Option<Arc<StopOnDrop>>,
}

/// For what the worker itself owns, and must hand it to handlers or extensions.
pub(crate) struct WeakWorker {
    node: Weak<Node>,
    info: WorkerInfo,
}

impl WeakWorker {
    pub(crate) fn upgrade(&self) -> Result<Worker> {
        self.node.upgrade().map(Worker::borrowed).ok_or_else(|| Error::not_running(&self.info))
    }
}

impl Worker {
    /// A handle that does not keep the worker running, as given to handlers and extensions.
    fn borrowed(node: Arc<Node>) -> Self {
        Self { node, _keep_running: None }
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
        let scope = tasks.inherited_scope();
        let priority = scope.request.thread_priority();
        tasks.spawn_blocking(scope, priority, || Ok(job()?))
    }

    /// As [`spawn_blocking`](Self::spawn_blocking), for a job that running handlers may be waiting for,
    /// such as a call's callback. It counts as nested, so it never waits for them to end.
    pub fn spawn_blocking_nested<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> RpcFuture<T> {
        let mut scope = self.node.tasks.inherited_scope();
        scope.request.nested = true;
        self.node.tasks.spawn_blocking(scope, Priority::Nested, || Ok(job()?))
    }

    /// Waits for `duration` on the worker's runtime. Dropping the future ends the wait.
    pub async fn sleep(&self, duration: Duration) {
        let runtime = &**self.runtime();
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
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker {}", self.node.info)
    }
}

//! A worker's calls and references.

use std::time::Duration;

use super::Worker;
use crate::kernel::error::{Error, Result};
use crate::kernel::future::RpcFuture;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::scope::{RequestState, Scope};
use crate::services::calls::destination::Destination;
use crate::services::calls::function::RemoteFn;
use crate::services::extension::CallForm;
use crate::services::references::RRef;
use crate::services::wire::{Wire, cbor};

/// Calls and references.
impl Worker {
    /// Starts `function` on the worker `to`, which may be this one.
    ///
    /// It never blocks. If too much is queued for that worker already, the call fails as
    /// [overloaded](crate::ErrorKind::Overloaded): await [`ready`](Self::ready) between calls to avoid
    /// that. Separate calls are not ordered, and none is ever sent twice.
    ///
    /// Dropping the future cancels the call; [`detach`](RpcFuture::detach) lets it run.
    pub fn call<A, R: Send + 'static>(
        &self,
        to: impl Destination,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> RpcFuture<R> {
        self.node.calls.call(to.target(), function, &arguments, CallForm::Future)
    }

    /// Calls `function` and blocks until it has ended. It waits for its turn rather than be overloaded.
    ///
    /// This is for plain threads and blocking handlers. In an async handler or task it is an error.
    pub fn call_blocking<A, R: Send + 'static>(
        &self,
        to: impl Destination,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> Result<R> {
        if RequestState::current().on_executor {
            return Err(Error::would_stall_executor());
        }
        self.node.calls.call(to.target(), function, &arguments, CallForm::Blocking).wait()
    }

    /// Starts `function` on `to`, and has that worker keep the result.
    ///
    /// The reference can be used and passed on at once. Only what can be told here is an error now; any
    /// later failure is reported when the reference is used. Dropping the reference does not cancel the call.
    pub fn remote<A, R>(
        &self,
        to: impl Destination,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> Result<RRef<R>> {
        self.node.references.create(to.target(), function, &arguments)
    }

    /// Calls an idempotent [control](RemoteFn::control) function, and again with growing pauses
    /// whenever the link breaks, until `to` answers or is gone. It has no timeout, and no gradient
    /// context or trace.
    ///
    /// Dropping the future cancels the call, and makes no more attempts.
    pub fn deliver<A: Send + 'static, R: Send + 'static>(
        &self,
        to: &WorkerInfo,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> RpcFuture<R> {
        let (calls, to, tasks) = (self.node.calls.clone(), to.clone(), &self.node.tasks);
        let scope = Scope { request: tasks.request_state(), ..Scope::default() };
        tasks.spawn(scope, async move { calls.deliver(&to, function, arguments).await })
    }

    /// Waits until little is queued for `to`, so that a producer goes at its consumer's pace.
    ///
    /// Dropping the future ends only the wait.
    pub async fn ready(&self, to: impl Destination) -> Result<()> {
        let peer = to.target().resolve(&self.node.peers)?;
        self.node.agent.ready(&peer.info).await;
        self.node.tasks.check_running().and_then(|()| peer.check_present())
    }

    /// Wraps `value` in a reference that this worker owns and that others can fetch.
    pub fn share<T: Wire<M> + Sync, M>(&self, value: T) -> RRef<T> {
        self.node.references.wrap(value, Some(cbor::write::<T, M>))
    }

    /// Wraps any `value` in a reference that this worker owns. Others can pass the reference back
    /// in calls, but cannot fetch the value.
    pub fn keep<T: Send + Sync + 'static>(&self, value: T) -> RRef<T> {
        self.node.references.wrap(value, None)
    }

    /// The timeout of calls that name none.
    pub fn default_timeout(&self) -> Option<Duration> {
        self.node.calls.default_timeout()
    }

    /// Changes the default timeout. Calls in flight keep their deadlines.
    pub fn set_default_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.node.calls.set_default_timeout(timeout.into());
    }
}

//! The typed reference that programs hold.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cell::{Cell, creation_failed};
use super::claim::Claim;
use super::handle::Handle;
use super::id::CopyId;
use super::{CREATED, FETCH, RefId, References};
use crate::kernel::error::Result;
use crate::kernel::future::RpcFuture;
use crate::kernel::identity::WorkerInfo;
use crate::services::calls::destination::{Destination, Target};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::outgoing::Prepared;
use crate::services::extension::CallForm;
use crate::services::wire::Wire;
use crate::services::wire::cbor::WriteFn;
use crate::services::wire::value::Value;

/// A reference to a value that stays on one worker, its *owner*.
///
/// Make one with [`remote`](crate::Worker::remote), [`share`](crate::Worker::share) or
/// [`keep`](crate::Worker::keep), and pass it anywhere inside arguments and results. The owner frees the
/// value once every copy has been dropped, or its holder has died. As with `Arc`, values in a cycle
/// are not freed until the worker stops. A reference cannot be serialized outside a call.
///
/// ```
/// # use gradwire_core::{RRef, RemoteFn, Result, Worker};
/// const LOAD: RemoteFn<String, Vec<String>> = RemoteFn::new("load");
/// const COUNT: RemoteFn<(RRef<Vec<String>>, ()), usize> = RemoteFn::new("count");
///
/// async fn count_lines(worker: &Worker) -> Result<usize> {
///     // The lines stay on the reader, and are freed when `lines` is dropped.
///     let lines = worker.remote("reader", LOAD, "corpus.txt".to_owned())?;
///     lines.call(COUNT, ()).await
/// }
/// ```
pub struct RRef<T> {
    handle: Handle,
    value_type: PhantomData<fn() -> T>,
}

impl<T> RRef<T> {
    fn new(handle: Handle) -> Self {
        Self { handle, value_type: PhantomData }
    }

    /// Those of the worker that has this copy.
    pub(crate) fn references(&self) -> &Arc<References> {
        self.handle.references()
    }

    /// The worker that stores the value.
    pub fn owner(&self) -> &WorkerInfo {
        self.handle.owner()
    }

    /// Whether that is the worker that has this copy.
    pub fn is_owner(&self) -> bool {
        matches!(self.handle, Handle::Owned(_))
    }

    /// Identifies the value. All copies of the reference agree on it.
    pub fn id(&self) -> RefId {
        self.handle.id()
    }

    /// Whether the owner has acknowledged this copy. The creator's is acknowledged when the value exists.
    pub fn is_confirmed(&self) -> bool {
        matches!(self.handle.status(), Some(Ok(())))
    }

    /// Waits until the value exists, without moving it, or gives the reason why it never will.
    ///
    /// Dropping the future ends only the wait.
    pub async fn created(&self) -> Result<()> {
        match &self.handle {
            Handle::Owned(cell) => cell.value().await.map(drop),
            Handle::Claimed(claim) if claim.number == claim.id.creators_copy() => {
                claim.status.wait().await.clone()
            }
            Handle::Claimed(claim) => {
                claim
                    .references
                    .calls
                    .call(self.target(), CREATED, &self.handle, CallForm::Future)
                    .await
            }
        }
    }
}

impl<T: Send + Sync + 'static> RRef<T> {
    /// The value itself, once it exists. It is an error anywhere but on the owner.
    ///
    /// Dropping the future ends only the wait.
    pub async fn local(&self) -> Result<Arc<T>> {
        self.handle.value().await?.object()
    }

    /// A copy of the value, once it exists. In a gradient context it is recorded like any reply.
    pub fn fetch<M>(&self) -> RpcFuture<T>
    where
        T: Wire<M>,
    {
        self.fetch_from(self.target())
    }

    /// As [`fetch`](Self::fetch), with `timeout`, or none, in place of the worker's default.
    pub fn fetch_within<M>(&self, timeout: impl Into<Option<Duration>>) -> RpcFuture<T>
    where
        T: Wire<M>,
    {
        self.fetch_from(self.target().with_timeout(timeout.into()))
    }

    fn fetch_from<M>(&self, owner: Target<'_>) -> RpcFuture<T>
    where
        T: Wire<M>,
    {
        let arguments = (self.handle.clone(), type_name::<T>().to_owned());
        self.handle.references().calls.call(
            owner,
            RemoteFn::new(FETCH),
            &arguments,
            CallForm::Future,
        )
    }

    /// Calls `method` on the owner, with this reference as its first argument.
    pub fn call<A, R: Send + 'static>(
        &self,
        method: RemoteFn<(Self, A), R>,
        argument: A,
    ) -> RpcFuture<R> {
        let arguments = (self.clone(), argument);
        self.handle.references().calls.call(self.target(), method, &arguments, CallForm::Future)
    }

    /// As [`call`](Self::call), but leaves the result on the owner.
    pub fn remote<A, R>(&self, method: RemoteFn<(Self, A), R>, argument: A) -> Result<RRef<R>> {
        self.handle.references().create(self.target(), method, &(self.clone(), argument))
    }
}

impl References {
    /// Wraps a value of this worker's. Nothing is registered until the reference is sent.
    pub(crate) fn wrap<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        value: T,
        write: Option<WriteFn<T>>,
    ) -> RRef<T> {
        let id = self.table.ids.next_value(self.info.incarnation());
        RRef::new(Handle::Owned(Cell::new(self, id, Some(Ok(Value::new(value, write))))))
    }

    /// Starts a call whose result stays with the callee.
    pub(crate) fn create<A, R>(
        self: &Arc<Self>,
        to: Target<'_>,
        function: RemoteFn<A, R>,
        arguments: &A,
    ) -> Result<RRef<R>> {
        let prepared = Prepared::new(&self.calls, to, function, arguments, CallForm::Reference)?;
        let id =
            RefId::created_by(self.info.incarnation(), prepared.pending.id().unwrap_or_default());
        let owner = &prepared.pending.callee.info;
        let handle = if *owner == self.info {
            Handle::Owned(self.table.find_or(id, || Cell::new(self, id, None)).0)
        } else {
            Handle::Claimed(Claim::new(self, id, owner.clone(), id.creators_copy()))
        };
        // The call keeps a copy, so that the claim is not released before it has been made.
        let creators = handle.clone();
        prepared.send(move |pending, reply| {
            pending.record_stats(reply.is_err());
            let was_answered = reply.as_ref().err().is_none_or(|error| error.origin().is_some());
            match (&creators, reply.map(drop).map_err(|cause| creation_failed(id, cause))) {
                (Handle::Claimed(claim), status) => {
                    if was_answered {
                        claim.mark_delivered();
                    }
                    claim.status.set(status);
                }
                (Handle::Owned(cell), Err(error)) => cell.fill(Err(error)),
                (Handle::Owned(_), Ok(())) => {}
            }
            pending.settle();
        });
        Ok(RRef::new(handle))
    }
}

impl<T> Destination for RRef<T> {
    fn target(&self) -> Target<'_> {
        self.owner().target()
    }
}

impl<T> Clone for RRef<T> {
    fn clone(&self) -> Self {
        Self::new(self.handle.clone())
    }
}

impl<T> fmt::Display for RRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Clones share a copy's id, and on the owner it is the value's own.
        let copy: &dyn fmt::Display = match &self.handle {
            Handle::Owned(cell) => &cell.id,
            Handle::Claimed(claim) => {
                &CopyId { holder: claim.references.info.incarnation(), number: claim.number }
            }
        };
        write!(f, "reference {} (copy {copy}) owned by {}", self.id(), self.owner())
    }
}

impl<T> fmt::Debug for RRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<T> Serialize for RRef<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.handle.serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for RRef<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Handle::deserialize(deserializer).map(Self::new)
    }
}

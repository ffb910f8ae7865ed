//! A worker's view of its group, and how it stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Worker, shutdown};
use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::runtime::deadline_after;
use crate::services::calls::destination::Destination;
use crate::services::group::collective::{Entry, Purpose};
use crate::services::group::events::GroupEvents;
use crate::services::group::sync;
use crate::services::group::view::View;
use crate::services::peer_state::PeerState;
use crate::services::wire::Wire;

/// The group.
///
/// The members of a barrier, an all-gather or a `sync` must each enter the same number of them. One
/// fails for all of them when the first timeout ends, or when one of them is gone, and the error says
/// who is missing.
///
/// In an open or elastic group, one of the whole group belongs to a [`View`]. If members come or go when
/// some have entered it and others have not, it fails for all of them, those who enter it later included.
///
/// One counts as entered from the first poll of its future, and goes on if that is dropped. While
/// 1,024 such wait for other members, or their values fill [`queue_bytes`](crate::Limits::queue_bytes),
/// a further one fails as [overloaded](crate::ErrorKind::Overloaded) and does not count.
impl Worker {
    /// Describes this worker.
    pub fn info(&self) -> &WorkerInfo {
        &self.node.info
    }

    /// Describes the member of that name or rank.
    pub fn peer(&self, who: impl Destination) -> Result<WorkerInfo> {
        Ok(who.target().resolve(&self.node.peers)?.info.clone())
    }

    /// The members, by rank, this one included. A fixed group goes on listing those that are gone.
    pub fn roster(&self) -> Vec<WorkerInfo> {
        self.node.peers.members().iter().map(|member| member.info.clone()).collect()
    }

    /// The members that the group has agreed on. While they are agreeing on others, it waits for that.
    ///
    /// It fails if this worker has lost a member and no further view will come: in a fixed group, or
    /// without a [quorum](crate::ErrorKind::NoQuorum). Dropping the future ends only the wait.
    pub async fn view(&self) -> Result<View> {
        self.node.group.view().await
    }

    /// Whether this worker began the group with its other founders, and did not come to a running one.
    pub fn is_founder(&self) -> bool {
        self.node.is_founder.load(Relaxed)
    }

    /// Whether this worker knows `peer` to have left or died. That never changes back.
    pub fn is_gone(&self, peer: &WorkerInfo) -> bool {
        self.node.peers.is_gone(peer.incarnation())
    }

    /// Subscribes to joins, departures and deaths from now on.
    pub fn events(&self) -> GroupEvents {
        self.node.group.events.subscribe()
    }

    /// Waits until every member has entered this barrier.
    ///
    /// Dropping the future ends only this worker's wait: it still counts as having arrived.
    pub async fn barrier(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        Entry::new(&self.node.group, Purpose::Barrier, None, self.deadline(timeout))?
            .barrier()
            .await
    }

    /// A barrier for some `members`, this worker among them. The others need do nothing.
    ///
    /// Dropping the future ends only this worker's wait: it still counts as having arrived.
    pub async fn barrier_among(
        &self,
        members: &[WorkerInfo],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        let (members, deadline) = (Some(self.described(members)?), self.deadline(timeout));
        Entry::new(&self.node.group, Purpose::Barrier, members, deadline)?.barrier().await
    }

    /// Contributes `value`, and gives every member's, by name.
    ///
    /// The value may hold tensors, which arrive as constants, but no references. If one member's
    /// cannot be sent, all get the error.
    ///
    /// Dropping the future ends only this worker's wait: it still counts as having arrived.
    pub async fn all_gather<T: Wire<M>, M>(
        &self,
        value: T,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<BTreeMap<String, T>> {
        self.gather(None, value, self.deadline(timeout)).await
    }

    /// An [all-gather](Self::all_gather) for some `members`, this worker among them.
    ///
    /// Dropping the future ends only this worker's wait: it still counts as having arrived.
    pub async fn all_gather_among<T: Wire<M>, M>(
        &self,
        members: &[WorkerInfo],
        value: T,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<BTreeMap<String, T>> {
        self.gather(Some(self.described(members)?), value, self.deadline(timeout)).await
    }

    async fn gather<T: Wire<M>, M>(
        &self,
        members: Option<Vec<Arc<PeerState>>>,
        value: T,
        deadline: Option<Instant>,
    ) -> Result<BTreeMap<String, T>> {
        let values = Entry::new(&self.node.group, Purpose::AllGather, members, deadline)?
            .exchange(value)
            .await?;
        Ok(values.into_iter().map(|(member, value)| (member.name().to_owned(), value)).collect())
    }

    /// Waits until every member has called this and all work in the group has ended: calls, detached
    /// or not, their handlers, continuations, spawned tasks and the library's own clean-up.
    ///
    /// It is an error inside a handler or a task of this worker's, which it would wait for.
    ///
    /// Dropping the future ends only this worker's wait: it still counts as having arrived.
    pub async fn sync(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        sync::sync(&self.node.group, self.deadline(timeout)).await
    }

    /// Stops in good order. The worker serves calls until then, and is stopped whatever the outcome.
    ///
    /// In a fixed group it waits until all members have asked to stop and all work has ended, then
    /// releases every reference. It fails, naming it, if a member is dead. In any other group it waits
    /// only for this worker's own work, and refuses calls once that which it had at first has ended.
    /// Replies that are on their way are delivered. A second call returns at once. Dropping the future stops the
    /// worker abruptly.
    pub async fn shutdown(&self) -> Result<()> {
        shutdown::shutdown(&self.node, None).await
    }

    /// As [`shutdown`](Self::shutdown), but gives up waiting after `timeout`.
    ///
    /// Dropping the future stops the worker abruptly.
    pub async fn shutdown_within(&self, timeout: Duration) -> Result<()> {
        shutdown::shutdown(&self.node, self.deadline(timeout)).await
    }

    /// Serves calls until this worker is stopped, and then [shuts down](Self::shutdown).
    ///
    /// In a fixed group that is when the others have shut down. In any other it is when a member
    /// [asks it to stop](Self::ask_to_stop), when a clone of it stops, or when it is left alone in a
    /// group that nobody can join any more or has no quorum. Dropping the future stops the worker abruptly.
    pub async fn serve_until_stopped(&self) -> Result<()> {
        shutdown::serve_until_stopped(&self.node).await
    }

    /// Ends the [`serve_until_stopped`](Self::serve_until_stopped) of a member of an open or elastic group, which
    /// may be this worker. It does not wait for that member to leave.
    ///
    /// Dropping the future cancels the request.
    pub async fn ask_to_stop(&self, who: impl Destination) -> Result<()> {
        self.node.group.ask_to_stop(&self.peer(who)?).await
    }

    /// Stops over an error, without waiting for the group's work, and tells the peers why.
    ///
    /// Their calls to this worker, and their own shutdown, then fail with `cause` in the message.
    /// Dropping the future stops the worker abruptly.
    pub async fn abandon(&self, cause: &Error) {
        shutdown::leave(&self.node, Some(cause.clone())).await;
    }

    /// Stops at once, without waiting for peers. To them it is a death.
    pub fn stop(&self) {
        self.node.stop();
    }

    fn described(&self, members: &[WorkerInfo]) -> Result<Vec<Arc<PeerState>>> {
        members.iter().map(|member| self.node.peers.described(member)).collect()
    }

    fn deadline(&self, timeout: impl Into<Option<Duration>>) -> Option<Instant> {
        deadline_after(self.runtime().now(), timeout.into())
    }
}

//! Forming a group, keeping its roster, meeting at barriers, and stopping together.

pub(crate) mod collective;
pub(crate) mod description;
pub(crate) mod events;
mod host;
pub(crate) mod joining;
mod launch;
mod roster;
pub(crate) mod shutdown;
pub(crate) mod sync;
mod tickets;

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::collective::Collectives;
use self::description::Membership;
use self::events::Announcer;
use self::host::Host;
use super::calls::handler::Functions;
use super::ledger::Ledger;
use super::node::Node;
use crate::kernel::agent::Departure;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::oneshot;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;

pub(crate) struct GroupState {
    membership: Membership,
    check_leaks: bool,
    joined: Latch<Result<()>>,
    host: Host,
    collectives: Collectives,
    pub(crate) events: Announcer,
    shutting_down: AtomicBool,
    closed: AtomicBool,
}

impl GroupState {
    pub(crate) fn new(membership: Membership, check_leaks: bool) -> Self {
        Self {
            membership,
            check_leaks,
            joined: Latch::default(),
            host: Host::default(),
            collectives: Collectives::default(),
            events: Announcer::default(),
            shutting_down: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    /// Waits until this worker has its roster. A peer that got its own first may be calling already.
    pub(crate) async fn joined(&self) -> Result<()> {
        self.joined.wait().await.clone()
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::SeqCst)
    }

    /// Ends every wait of the group's, this worker's own and its peers', since `worker` is stopping.
    fn end_waits(&self, worker: &WorkerInfo, cause: Option<&Error>) {
        let because = cause.map(|cause| format!(" after an error: {cause}")).unwrap_or_default();
        let error = Error::new(ErrorKind::Connection, format!("{worker} has stopped{because}"));
        self.joined.set(Err(Error::not_running(worker)));
        self.host.close(&error);
        self.collectives.close(&error);
    }

    /// Says whether this was the first call.
    pub(crate) fn close(&self, worker: &WorkerInfo) -> bool {
        self.end_waits(worker, None);
        self.events.close();
        !self.closed.swap(true, Ordering::SeqCst)
    }
}

pub(crate) fn serve(functions: &mut Functions) {
    host::serve(functions);
    roster::serve(functions);
    collective::serve(functions);
    sync::serve(functions);
}

pub(crate) fn on_peer_gone(node: &Arc<Node>, ledger: &Arc<Ledger>, how: &Departure) {
    roster::on_peer_gone(node, ledger, how);
    // Others may not take it for dead. While it is on the roster, counting afresh would mix rounds.
    if !node.peers.is_member(&ledger.peer) {
        node.group.collectives.forget(ledger.peer.incarnation());
    }
    node.group.collectives.fail_all_with(ledger.peer.incarnation(), how.error());
    node.peers.note_someone_gone();
}

/// Runs work that `sync` does not wait for. It must consist of calls, so that stopping ends it.
fn spawn_quietly<F>(node: &Arc<Node>, work: impl FnOnce(Arc<Node>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    node.runtime().spawn(Box::pin(work(node.clone())));
}

/// Runs `work` to its end even if nobody waits for it any more.
async fn uninterrupted<F>(node: &Arc<Node>, work: impl FnOnce(Arc<Node>) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (promise, outcome) = oneshot();
    spawn_quietly(node, |node| {
        let work = work(node);
        async move { promise.complete(work.await) }
    });
    outcome.await
}

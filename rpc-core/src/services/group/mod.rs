//! Forming a group, keeping its roster, meeting at barriers, and stopping together.

mod agreement;
mod changes;
pub(crate) mod collective;
mod coordinator;
pub(crate) mod description;
pub(crate) mod events;
mod host;
pub(crate) mod joining;
mod launch;
mod listening;
pub(crate) mod meeting_point;
mod progress;
mod rejoining;
mod relay;
mod roster;
mod serving;
mod set;
mod suspicion;
pub(crate) mod sync;
mod tickets;
mod tree;
mod unattended;
pub(crate) mod view;
mod views;
mod welcome;

use std::fmt::Display;
use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::changes::Changes;
use self::collective::Collectives;
use self::description::Membership;
use self::events::Announcer;
use self::host::Host;
use self::view::View;
use self::views::Views;
use super::calls::Calls;
use super::calls::handler::Functions;
use super::peer_state::PeerState;
use super::peers::Peers;
use crate::kernel::agent::{Departure, RpcAgent};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::oneshot;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;
use crate::kernel::runtime::Runtime;
use crate::kernel::tasks::Tasks;

/// How many items an error lists.
const LISTED: usize = 64;

/// A worker's part in its group. Its locks are taken in the order of its fields.
pub(crate) struct GroupState {
    info: WorkerInfo,
    /// For joining, and to tell it where members listen.
    agent: Arc<dyn RpcAgent>,
    tasks: Arc<Tasks>,
    peers: Arc<Peers>,
    calls: Arc<Calls>,
    pub(crate) membership: Membership,
    joined: Latch<Result<()>>,
    changes: Changes,
    host: Host,
    views: Views,
    collectives: Collectives,
    pub(crate) events: Announcer,
    asked_to_stop: Latch<()>,
    shutting_down: AtomicBool,
    closed: AtomicBool,
}

impl GroupState {
    pub(crate) fn new(
        info: WorkerInfo,
        agent: Arc<dyn RpcAgent>,
        tasks: Arc<Tasks>,
        peers: Arc<Peers>,
        calls: Arc<Calls>,
        membership: Membership,
    ) -> Self {
        Self {
            changes: Changes::new(&info, membership),
            info,
            agent,
            tasks,
            peers,
            calls,
            membership,
            joined: Latch::default(),
            views: Views::default(),
            host: Host::default(),
            collectives: Collectives::default(),
            events: Announcer::default(),
            asked_to_stop: Latch::default(),
            shutting_down: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    fn runtime(&self) -> &dyn Runtime {
        &*self.tasks.runtime
    }

    /// Waits until this worker has its roster. A peer that got its own first may be calling already.
    pub(crate) async fn joined(&self) -> Result<()> {
        self.joined.wait().await.clone()
    }

    pub(crate) async fn view(&self) -> Result<View> {
        self.tasks.check_running()?;
        self.views.current().await
    }

    /// Says whether this was the first call.
    pub(crate) fn begin_shutdown(&self) -> bool {
        !self.shutting_down.swap(true, Ordering::SeqCst)
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::SeqCst)
    }

    /// Ends every wait of the group's, this worker's own and its peers', since this worker is stopping.
    pub(crate) fn end_waits(&self, cause: Option<&Error>) {
        let worker = &self.info;
        let because = cause.map(|cause| format!(" after an error: {cause}")).unwrap_or_default();
        let error = Error::new(ErrorKind::Connection, format!("{worker} has stopped{because}"));
        self.joined.set(Err(Error::not_running(worker)));
        self.views.close(&Error::not_running(worker), false);
        self.changes.close(&error);
        self.host.close(&error);
        self.collectives.coordinator.close(&error);
    }

    /// Says whether this was the first call.
    pub(crate) fn close(&self) -> bool {
        self.end_waits(None);
        self.collectives.coordinator.clear();
        self.events.close();
        !self.closed.swap(true, Ordering::SeqCst)
    }
}

pub(crate) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    host::serve(group, functions);
    roster::serve(group, functions);
    serving::serve(group, functions);
    welcome::serve(group, functions);
    changes::serve(group, functions);
    rejoining::serve(group, functions);
    relay::serve(group, functions);
    sync::serve(group, functions);
}

pub(crate) fn on_peer_gone(group: &Arc<GroupState>, peer: &Arc<PeerState>, how: &Departure) {
    // First, so that whoever hears of it from the others finds a change called for.
    if group.membership.changes() {
        group.suspect(peer);
    }
    group.views.lose(&peer.info, matches!(how, Departure::Left(_)), how.error());
    roster::on_peer_gone(group, peer, how);
    // Others may not take it for dead. While it is on the roster, counting afresh would mix rounds.
    if !group.peers.is_member(&peer.info) {
        group.collectives.sets.forget(&peer.info);
    }
    relay::check_all(group, Some(&peer.info));
    group.peers.note_someone_gone();
}

/// Runs work that `sync` does not wait for. It must consist of calls, so that stopping ends it.
fn spawn_quietly<F>(group: &Arc<GroupState>, work: impl FnOnce(Arc<GroupState>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    group.runtime().spawn(Box::pin(work(group.clone())));
}

/// Starts `work`, which runs to its end even if nobody waits for it any more.
fn uninterrupted<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    group: &Arc<GroupState>,
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (promise, outcome) = oneshot();
    spawn_quietly(group, |_| async move { _ = promise.complete(work.await) });
    outcome
}

/// The first of `items`, for an error.
fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter().map(|item| item.to_string());
    let first = Vec::from_iter(items.by_ref().take(LISTED)).join(", ");
    if items.next().is_some() { first + ", …" } else { first }
}

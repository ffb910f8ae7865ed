//! Forming a group, keeping its roster, meeting at barriers, and stopping together.

pub(crate) mod collective;
mod coordinator;
pub(crate) mod description;
pub(crate) mod events;
mod host;
pub(crate) mod joining;
mod launch;
mod leaving;
mod roster;
mod serving;
pub(crate) mod sync;
mod tickets;
mod unattended;
pub(crate) mod view;

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::collective::Collectives;
use self::description::Membership;
use self::events::Announcer;
use self::host::Host;
use self::view::View;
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

/// A worker's part in its group. Of its locks only `Host::turn`, which is async, is held while another is taken.
pub(crate) struct GroupState {
    info: WorkerInfo,
    /// For joining, and to tell it where members listen.
    agent: Arc<dyn RpcAgent>,
    tasks: Arc<Tasks>,
    peers: Arc<Peers>,
    calls: Arc<Calls>,
    pub(crate) membership: Membership,
    joined: Latch<Result<()>>,
    view: Latch<View>,
    host: Host,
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
            info,
            agent,
            tasks,
            peers,
            calls,
            membership,
            joined: Latch::default(),
            view: Latch::default(),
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
        self.joined().await?;
        self.tasks.check_running()?;
        Ok(self.view.wait().await.clone())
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
        self.view.get().inspect(|view| view.break_off(&Error::not_running(worker)));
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
    collective::serve(group, functions);
    sync::serve(group, functions);
}

pub(crate) fn on_peer_gone(group: &Arc<GroupState>, peer: &Arc<PeerState>, how: &Departure) {
    roster::on_peer_gone(group, peer, how);
    // Others may not take it for dead. While it is on the roster, counting afresh would mix rounds.
    if !group.peers.is_member(&peer.info) {
        group.collectives.forget(peer.info.incarnation());
    }
    group.collectives.coordinator.fail_all_with(peer.info.incarnation(), how.error());
    if let (Some(view), Departure::Died(error)) = (group.view.get(), how)
        && view.members().contains(&peer.info)
    {
        view.break_off(error);
    }
    group.peers.note_someone_gone();
}

/// Runs work that `sync` does not wait for. It must consist of calls, so that stopping ends it.
fn spawn_quietly<F>(group: &Arc<GroupState>, work: impl FnOnce(Arc<GroupState>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    group.runtime().spawn(Box::pin(work(group.clone())));
}

/// Runs `work` to its end even if nobody waits for it any more.
async fn uninterrupted<F>(
    group: &Arc<GroupState>,
    work: impl FnOnce(Arc<GroupState>) -> F,
) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (promise, outcome) = oneshot();
    spawn_quietly(group, |group| {
        let work = work(group);
        async move { _ = promise.complete(work.await) }
    });
    outcome.await
}

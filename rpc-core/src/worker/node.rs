//! A worker's services, put together, and the events that concern all of them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{WeakWorker, Worker, snapshot};
use crate::kernel::agent::{Departure, RpcAgent};
use crate::kernel::deferral::Deferral;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::scope::guarded;
use crate::kernel::tasks::Tasks;
use crate::services::calls::handler::Functions;
use crate::services::calls::{Calls, CallsConfig, settling};
use crate::services::extension::Extensions;
use crate::services::group::description::Membership;
use crate::services::group::{self, GroupState};
use crate::services::peers::Peers;
use crate::services::references::{self, References};
use crate::services::streams::{self, Streams};

/// Only `worker` sees this. The services hold each other, and never it.
pub(super) struct Node {
    pub(super) info: WorkerInfo,
    pub(super) agent: Arc<dyn RpcAgent>,
    pub(super) tasks: Arc<Tasks>,
    pub(super) peers: Arc<Peers>,
    pub(super) extensions: Extensions,
    pub(super) calls: Arc<Calls>,
    pub(super) references: Arc<References>,
    pub(super) streams: Arc<Streams>,
    pub(super) group: Arc<GroupState>,
    pub(super) functions: Functions,
    pub(super) check_leaks: bool,
    /// Set as joining ends.
    pub(super) is_founder: AtomicBool,
}

/// What a [`Node`] is made from.
pub(super) struct NodeConfig {
    pub(super) info: WorkerInfo,
    pub(super) calls: CallsConfig,
    pub(super) membership: Membership,
    /// The program's own.
    pub(super) functions: Functions,
    pub(super) check_leaks: bool,
}

impl Node {
    pub(super) fn new(config: NodeConfig) -> Arc<Self> {
        let NodeConfig { info, calls, membership, mut functions, check_leaks } = config;
        let (agent, extensions) = (calls.agent.clone(), calls.extensions.clone());
        let (tasks, peers) = (calls.tasks.clone(), calls.peers.clone());
        Arc::new_cyclic(|node| {
            let worker = WeakWorker { node: node.clone(), info: info.clone() };
            let references = Arc::<References>::new_cyclic(|registry| {
                let calls = Calls::new(calls, registry.clone(), worker);
                References::new(info.clone(), tasks.clone(), peers.clone(), calls)
            });
            let calls = references.calls().clone();
            let group = Arc::new(GroupState::new(
                info.clone(),
                agent.clone(),
                tasks.clone(),
                peers.clone(),
                calls.clone(),
                membership,
            ));
            let streams = Streams::new(references.clone());
            streams::serve(&streams, &mut functions);
            settling::serve(&calls, &mut functions);
            references::serve(&references, &mut functions);
            group::serve(&group, &mut functions);
            snapshot::serve(&mut functions);
            Self {
                info,
                agent,
                tasks,
                peers,
                extensions,
                calls,
                references,
                streams,
                group,
                functions,
                check_leaks,
                is_founder: AtomicBool::new(false),
            }
        })
    }

    pub(super) fn on_peer_gone(self: &Arc<Self>, peer: &WorkerInfo, how: &Departure) {
        if self.tasks.check_running().is_err() {
            return;
        }
        // What is dropped below may send messages, and `sync` must not slip in between. The
        // goodbyes at a shutdown are no work, and may still be coming in when that has returned.
        let _activity = (!self.group.is_shutting_down()).then(|| self.tasks.begin());
        let state = self.peers.get_or_insert(peer);
        if state.departure.set(how.clone()).is_err() {
            return;
        }
        // Those who wait for the peer are not to wait for the destructors of what it held.
        let deferral = Deferral::begin();
        self.references.table.forget_holder(peer.incarnation());
        drop(deferral);
        let worker = Worker::borrowed(self.clone());
        for extension in self.extensions.iter() {
            drop(guarded(|| extension.on_peer_gone(&worker, peer)));
        }
        group::on_peer_gone(&self.group, &state, how);
    }

    /// Stops at once. It may be called more than once.
    pub(super) fn stop(&self) {
        self.tasks.stop();
        self.agent.stop();
        if self.group.close() {
            self.extensions.iter().for_each(|extension| drop(guarded(|| extension.on_stop())));
        }
        self.streams.stop();
        self.references.table.clear();
        self.tasks.free_stacks();
    }
}

pub(super) struct StopOnDrop(pub(super) Arc<Node>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

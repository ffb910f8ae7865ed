//! The state that a worker's services share, and its face towards the agent.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::RwLock;

use super::calls::{self, handler::Functions};
use super::extension::Extension;
use super::group::{self, GroupState};
use super::peers::Peers;
use super::references::References;
use crate::kernel::agent::{Departure, RequestCallback, RpcAgent};
use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::Runtime;
use crate::kernel::scope::guarded;
use crate::kernel::settings::Limits;
use crate::kernel::tasks::Tasks;
use crate::worker::Worker;

pub(crate) struct Node {
    pub(crate) info: WorkerInfo,
    pub(crate) agent: Box<dyn RpcAgent>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) functions: Functions,
    pub(crate) extensions: Arc<[Arc<dyn Extension>]>,
    pub(crate) limits: Limits,
    pub(crate) default_timeout: RwLock<Option<Duration>>,
    pub(crate) peers: Peers,
    pub(crate) references: References,
    pub(crate) group: GroupState,
}

impl Node {
    pub(crate) fn runtime(&self) -> &dyn Runtime {
        &*self.tasks.runtime
    }

    /// Stops at once. It may be called more than once.
    pub(crate) fn stop(&self) {
        self.tasks.stop();
        self.agent.stop();
        if self.group.close(&self.info) {
            self.extensions.iter().for_each(|extension| drop(guarded(|| extension.on_stop())));
        }
        self.references.clear();
    }
}

pub(crate) struct StopOnDrop(pub(crate) Arc<Node>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Weak, because the node owns the agent that holds this.
pub(crate) struct Callback(pub(crate) Weak<Node>, pub(crate) WorkerInfo);

#[async_trait]
impl RequestCallback for Callback {
    async fn process(&self, from: &WorkerInfo, request: Message) -> Result<Message> {
        let node = self.0.upgrade().ok_or_else(|| Error::not_running(&self.1))?;
        let worker = Worker::borrowed(node);
        calls::incoming::serve(&worker, from, request)
            .await
            .map_err(|error| error.raised_on(&self.1))
    }

    fn peer_gone(&self, peer: &WorkerInfo, how: Departure) {
        let Some(node) = self.0.upgrade().filter(|node| node.tasks.check_running().is_ok()) else {
            return;
        };
        // What is dropped below may send messages, and `sync` must not slip in between. The
        // goodbyes at a shutdown are no work, and may still be coming in when that has returned.
        let _activity = (!node.group.is_shutting_down()).then(|| node.tasks.begin());
        let ledger = node.peers.get_to_know(peer);
        if ledger.departure.set(how.clone()).is_err() {
            return;
        }
        node.references.forget_holder(peer.incarnation());
        let worker = Worker::borrowed(node.clone());
        for extension in node.extensions.iter() {
            drop(guarded(|| extension.on_peer_gone(&worker, peer)));
        }
        group::on_peer_gone(&node, &ledger, &how);
    }
}

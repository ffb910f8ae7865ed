//! Gathers a snapshot from all the services.

use super::Worker;
use crate::kernel::future::RpcFuture;
use crate::services::calls::destination::Destination;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::snapshot::Snapshot;

/// How many of the oldest calls are listed to a peer.
const CALLS_SHOWN_TO_PEERS: usize = 1000;

const SNAPSHOT: RemoteFn<(), Snapshot> = RemoteFn::new("gradwire.snapshot").quiet();

pub(super) fn serve(functions: &mut Functions) {
    functions.add(SNAPSHOT, |call, ()| async move {
        let mut snapshot = call.worker().snapshot();
        snapshot.calls.truncate(CALLS_SHOWN_TO_PEERS);
        Ok(snapshot)
    });
}

/// Diagnostics.
impl Worker {
    /// What this worker is doing.
    pub fn snapshot(&self) -> Snapshot {
        let node = &self.node;
        let (mut snapshot, now) = (Snapshot::default(), self.runtime().now());
        node.peers.all_known().iter().for_each(|peer| peer.report(now, &mut snapshot));
        snapshot.calls.sort_by_key(|call| std::cmp::Reverse(call.age));
        snapshot.traffic.sort_by(|a, b| (&a.peer, &a.function).cmp(&(&b.peer, &b.function)));
        let own = [
            ("calls.open", snapshot.calls.len() as u64),
            ("work.active", node.tasks.activities.active()),
            ("tasks.running", node.tasks.running() as u64),
        ];
        let own = own.into_iter().chain(node.references.table.counts()).chain(node.group.counts());
        let own = own.chain(node.streams.counts());
        let added = node.extensions.iter().flat_map(|extension| extension.counts());
        for (name, count) in own.chain(added) {
            *snapshot.counts.entry(name.to_owned()).or_default() += count;
        }
        snapshot
    }

    /// What another worker is doing, with no more than its thousand oldest calls.
    ///
    /// Dropping the future cancels the call.
    pub fn snapshot_of(&self, peer: impl Destination) -> RpcFuture<Snapshot> {
        self.call(peer, SNAPSHOT, ())
    }
}

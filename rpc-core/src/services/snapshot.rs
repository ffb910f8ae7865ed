//! What a worker is doing, for people and for tests.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls::function::RemoteFn;
use super::calls::handler::Functions;
use super::node::Node;
use crate::kernel::identity::WorkerInfo;

/// How many of the oldest calls are listed to a peer.
const CALLS_SHOWN_TO_PEERS: usize = 1000;

pub(crate) const SNAPSHOT: RemoteFn<(), Snapshot> = RemoteFn::new("gradwire.snapshot").quiet();

/// A worker's diagnostic state. Its parts are read one after another, not at one instant.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Counts by name. All are zero after a `sync` at which no reference or context is held.
    ///
    /// | name | counts |
    /// |---|---|
    /// | `calls.open` | calls made here that have not ended |
    /// | `work.active` | those, running handlers and tasks: all that `sync` waits for |
    /// | `tasks.running` | async tasks and continuations, the library's own included |
    /// | `references.owned` | values here whose references have been shared |
    /// | `references.holders` | copies of those references on other workers |
    /// | `references.held` | references here to values elsewhere |
    /// | `references.unconfirmed` | those of them that their owners have yet to acknowledge |
    ///
    /// Extensions add their own.
    pub counts: BTreeMap<String, u64>,
    /// The calls made here that have not ended, oldest first.
    pub calls: Vec<OpenCall>,
    /// Totals of the calls made here that have ended, by peer and function.
    pub traffic: Vec<Traffic>,
}

/// A call that has not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenCall {
    /// The callee.
    pub peer: WorkerInfo,
    /// The function's name.
    pub function: String,
    /// How long ago it was made.
    pub age: Duration,
}

/// Totals of the calls to one function on one peer. Percentiles are exact to 1%.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// The callee.
    pub peer: WorkerInfo,
    /// The function's name.
    pub function: String,
    /// How many calls have ended.
    pub calls: u64,
    /// How many of those failed.
    pub errors: u64,
    /// The bytes in their requests' payloads and buffers.
    pub bytes_sent: u64,
    /// The bytes in their replies' payloads and buffers.
    pub bytes_received: u64,
    /// The median time that a call took.
    pub p50: Duration,
    /// The time within which nine in ten ended.
    pub p90: Duration,
    /// The time within which 99 in 100 ended.
    pub p99: Duration,
}

pub(crate) fn serve(functions: &mut Functions) {
    functions.add(SNAPSHOT, |call, ()| async move {
        let mut snapshot = take(call.node());
        snapshot.calls.truncate(CALLS_SHOWN_TO_PEERS);
        Ok(snapshot)
    });
}

pub(crate) fn take(node: &Node) -> Snapshot {
    let (mut snapshot, now) = (Snapshot::default(), node.runtime().now());
    node.peers.all_known().iter().for_each(|ledger| ledger.report(now, &mut snapshot));
    snapshot.calls.sort_by_key(|call| std::cmp::Reverse(call.age));
    snapshot.traffic.sort_by(|a, b| (&a.peer, &a.function).cmp(&(&b.peer, &b.function)));
    let own = [
        ("calls.open", snapshot.calls.len() as u64),
        ("work.active", node.tasks.active()),
        ("tasks.running", node.tasks.running() as u64),
    ];
    let added = node.extensions.iter().flat_map(|extension| extension.counts());
    for (name, count) in own.into_iter().chain(node.references.counts()).chain(added) {
        *snapshot.counts.entry(name.to_owned()).or_default() += count;
    }
    snapshot
}

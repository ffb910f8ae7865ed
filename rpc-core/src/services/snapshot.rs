//! What a worker is doing, for people and for tests.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kernel::identity::WorkerInfo;

/// A worker's diagnostic state. Its parts are read one after another, not at one instant.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Counts by name. All are zero after a `sync` at which no reference, stream or context is held.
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
    /// | `streams.open` | streams made here that have been neither read to their end nor dropped |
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

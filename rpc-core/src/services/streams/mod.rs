//! Streams: a producer's items, in order, for one reader on any worker.
//!
//! A stream is a reference to its producer, and a position. So the producer lasts as long as the
//! stream does, wherever that has been sent, and references see to drops, losses and deaths.
//!
//! The reader *pulls* with quiet calls, and says in each how many items its program has taken. The
//! producer's worker keeps the others, even those that it has sent. So a pull can be repeated after a
//! broken link, and a stream can move to another reader without the items that had been pulled ahead.

mod item;
mod producer;
mod reader;
mod running;
mod stream;
mod window;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use stream::RemoteStream;

use self::producer::{Kind, Producer, Start};
use self::window::{Batch, Pull};
use super::calls::function::RemoteFn;
use super::calls::handler::Functions;
use super::references::{RRef, References};
use crate::kernel::error::{Error, ErrorKind};

const PULL: RemoteFn<(StreamId, Pull), Batch> = RemoteFn::new("gradwire.stream.pull").quiet();

/// Identifies a stream among those that one worker produces.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct StreamId(u64);

/// The streams that a worker produces.
pub(crate) struct Streams {
    references: Arc<References>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    last_id: StreamId,
    open: BTreeMap<StreamId, Arc<Producer>>,
}

/// The value behind a stream's reference. When it is freed, the producer stops.
struct Lease {
    streams: Arc<Streams>,
    id: StreamId,
}

impl Streams {
    pub(crate) fn new(references: Arc<References>) -> Arc<Self> {
        Arc::new(Self { references, table: Mutex::default() })
    }

    fn open(self: &Arc<Self>, kind: Kind, start: Start) -> (RRef<Lease>, StreamId) {
        let producer = Producer::new(self.references.clone(), kind, start);
        let mut table = self.table.lock();
        table.last_id.0 += 1;
        let id = table.last_id;
        table.open.insert(id, producer);
        drop(table);
        (self.references.wrap(Lease { streams: self.clone(), id }, None), id)
    }

    /// Stops every producer, and answers the pulls that wait for them.
    pub(crate) fn stop(&self) {
        let open = std::mem::take(&mut self.table.lock().open);
        open.values().for_each(|producer| producer.close());
    }

    pub(crate) fn counts(&self) -> [(&'static str, u64); 1] {
        [("streams.open", self.table.lock().open.len() as u64)]
    }

    /// Why a stream that is pulled is not open.
    fn closed(&self) -> Error {
        if self.references.tasks().check_running().is_err() {
            return Error::new(ErrorKind::Connection, "its producer has shut down");
        }
        let cause = "its producer was stopped, because its reader was shutting down or the worker \
                     that handed it on was lost";
        Error::new(ErrorKind::Stale, cause)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let producer = self.streams.table.lock().open.remove(&self.id);
        producer.inspect(|producer| producer.close());
    }
}

pub(crate) fn serve(streams: &Arc<Streams>, functions: &mut Functions) {
    functions.add_with(streams, PULL, |streams, _, (id, pull)| async move {
        let producer = streams.table.lock().open.get(&id).cloned();
        let batch = producer.ok_or_else(|| streams.closed())?.answer(pull).await?;
        Ok(batch.ok_or_else(|| streams.closed())?)
    });
}

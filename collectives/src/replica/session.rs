//! The replicas of one view.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use gradwire_core::{Error, ErrorKind, Result, View, Worker, WorkerInfo, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::options::Options;
use crate::communicator::Communicator;

/// The most that one replica's status or error takes.
const MOST_NOTE_BYTES: u64 = 16 << 20;

/// Why work in a view was not completed.
pub(super) enum Stop {
    /// It goes on in the next.
    ViewEnded,
    /// This replica cannot go on.
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(cause: Error) -> Self {
        Self::Failed(cause)
    }
}

pub(super) struct Session {
    worker: Worker,
    pub(super) view: View,
    pub(super) all: Communicator,
    timeout: Option<Duration>,
}

impl Session {
    /// Waits until the group has a view after the `last`, which has ended.
    pub(super) async fn open(
        worker: &Worker,
        options: &Options,
        last: Option<u64>,
    ) -> Result<Self> {
        let view = worker.view().await?;
        // A fixed group has no other.
        if last == Some(view.number()) {
            view.check()?;
        }
        let replicas = view.members().iter().filter(|member| (options.is_replica)(member));
        let name = format!("gradwire.replica/{}", options.name);
        let all =
            Communicator::for_view(worker, &view)?.among(&Vec::from_iter(replicas.cloned()))?;
        let all = all.named(&name).with_timeout(options.timeout);
        Ok(Self { worker: worker.clone(), view, all, timeout: options.timeout })
    }

    pub(super) fn members(&self) -> &[WorkerInfo] {
        self.all.members()
    }

    /// Has an order of operations of its own, so replicas may start their buckets in any order.
    pub(super) fn for_bucket(&self, bucket: usize) -> Communicator {
        self.all.named(&format!("bucket {bucket}"))
    }

    pub(super) fn for_copy(&self, members: &[WorkerInfo]) -> Result<Communicator> {
        Ok(self.all.among(members)?.named("copy"))
    }

    pub(super) fn check(&self) -> Result<(), Stop> {
        self.view.check().map_err(|_| Stop::ViewEnded)
    }

    /// Runs `work` until the view ends, since the others may then have given it up.
    pub(super) async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T, Stop> {
        let cause = match select(pin!(work), pin!(self.view.ended())).await {
            Either::Left((Ok(done), _)) => return Ok(done),
            Either::Left((Err(cause), _)) => cause,
            Either::Right(_) => return Err(Stop::ViewEnded),
        };
        self.check()?;
        Err(match cause.kind() {
            ErrorKind::Invalid
            | ErrorKind::Decode
            | ErrorKind::LimitExceeded
            | ErrorKind::Timeout => Stop::Failed(cause),
            // A death may be known here, or the next view elsewhere, before this worker has that view.
            _ => self.next_view_or(cause).await,
        })
    }

    /// Waits for the view to end, which it should because of `cause`.
    pub(super) async fn next_view_or(&self, cause: Error) -> Stop {
        let late = self.worker.sleep(self.timeout.unwrap_or(Duration::MAX));
        match select(pin!(self.view.ended()), pin!(late)).await {
            Either::Left(_) => Stop::ViewEnded,
            Either::Right(_) => Stop::Failed(cause),
        }
    }

    /// Every replica's `note`, by position.
    pub(super) async fn gather<T: Serialize + DeserializeOwned>(&self, note: &T) -> Result<Vec<T>> {
        let (mut own, size) = (wire::to_bytes(note)?, self.all.size());
        let mut lengths = vec![0; size];
        self.all.all_gather(&[own.len() as u64], &mut lengths).await?;
        let longest = lengths.iter().copied().fold(1, u64::max);
        if longest > MOST_NOTE_BYTES {
            let message = format!("a replica's status has {longest} bytes: use fewer shards");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        own.resize(longest as usize, 0);
        let mut all = vec![0; own.len() * size];
        self.all.all_gather(&own, &mut all).await?;
        let notes = all.chunks(own.len()).zip(lengths);
        notes.map(|(padded, length)| wire::from_bytes(&padded[..length as usize])).collect()
    }
}

//! Joins, departures and deaths, for programs that want to know.

use std::pin::Pin;
use std::task::{Context, Poll};

use async_broadcast::{InactiveReceiver, Receiver, RecvError, Sender};
use futures_util::Stream;

use crate::kernel::identity::WorkerInfo;

/// How many events a subscriber may fall behind.
const BACKLOG: usize = 1024;

/// A change in the group, as this worker saw it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupEvent {
    /// A worker joined an open or elastic group.
    Joined(WorkerInfo),
    /// A member shut down.
    Left(WorkerInfo),
    /// A member crashed, stopped abruptly, froze or was cut off.
    Died(WorkerInfo),
    /// The subscriber fell behind and lost this many events. The roster is still right.
    Missed(u64),
}

/// The events since [`Worker::events`](crate::Worker::events) was called. It ends when the worker stops.
#[derive(Debug)]
#[must_use]
pub struct GroupEvents(Receiver<GroupEvent>);

impl GroupEvents {
    /// Waits for the next event. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<GroupEvent> {
        futures_util::StreamExt::next(self).await
    }
}

impl Stream for GroupEvents {
    type Item = GroupEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<GroupEvent>> {
        Pin::new(&mut self.0).poll_recv(cx).map(|received| match received? {
            Ok(event) => Some(event),
            Err(RecvError::Overflowed(count)) => Some(GroupEvent::Missed(count)),
            Err(RecvError::Closed) => None,
        })
    }
}

pub(crate) struct Announcer {
    sender: Sender<GroupEvent>,
    /// The channel closes when it has no receiver at all.
    _keep_open: InactiveReceiver<GroupEvent>,
}

impl Default for Announcer {
    fn default() -> Self {
        let (mut sender, receiver) = async_broadcast::broadcast(BACKLOG);
        sender.set_overflow(true);
        Self { sender, _keep_open: receiver.deactivate() }
    }
}

impl Announcer {
    pub(crate) fn subscribe(&self) -> GroupEvents {
        GroupEvents(self.sender.new_receiver())
    }

    pub(super) fn announce(&self, event: GroupEvent) {
        // It fails only when nobody is listening.
        let _ = self.sender.try_broadcast(event);
    }

    pub(super) fn close(&self) {
        self.sender.close();
    }
}

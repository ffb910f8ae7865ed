//! One member's end of one operation.

use std::collections::{BTreeSet, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, View, Worker, WorkerInfo};
use rustc_hash::FxHashMap;

use super::protocol::{Body, Message, OperationId, Segment, WINDOW};
use super::sending::{given_up, send};
use super::service::{Service, abort};
use super::topology::Butterfly;
use crate::signature::{Kind, Signature};

/// A timeout this long is as good as none, and a longer one might not fit in an `Instant`.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The members of a sequence of operations, as one of them sees them.
#[derive(Clone)]
pub(crate) struct Team {
    pub(crate) worker: Worker,
    pub(crate) service: Arc<Service>,
    pub(crate) view: View,
    pub(crate) members: Arc<[WorkerInfo]>,
    pub(crate) position: usize,
    /// Tells this sequence from the view's others.
    pub(crate) channel: u64,
}

/// An operation that has begun. Dropping it before it has [ended](Self::end) fails it on all members.
pub(crate) struct Session {
    team: Arc<Team>,
    id: OperationId,
    pub(crate) signature: Signature,
    deadline: Option<(Instant, Duration)>,
    timer: Option<BoxFuture<'static, ()>>,
    /// Made once the view has ended, before which it cannot break.
    broken: Option<BoxFuture<'static, Error>>,
    /// How many messages have gone to each position.
    sent: FxHashMap<usize, u64>,
    /// From the oldest message that has no receipt yet, each with its addressee.
    unconfirmed: VecDeque<(usize, Option<BoxFuture<'static, Result<()>>>)>,
    has_ended: bool,
}

impl Session {
    pub(crate) fn begin(
        team: &Arc<Team>,
        signature: Signature,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let timeout = timeout.filter(|timeout| *timeout < CENTURY);
        Ok(Self {
            id: team.service.begin(&team.worker, &team.view, team.channel)?,
            team: team.clone(),
            signature,
            deadline: timeout.map(|timeout| (team.worker.runtime().now() + timeout, timeout)),
            timer: None,
            broken: None,
            sent: FxHashMap::default(),
            unconfirmed: VecDeque::new(),
            has_ended: false,
        })
    }

    pub(crate) fn position(&self) -> usize {
        self.team.position
    }

    pub(crate) fn size(&self) -> usize {
        self.team.members.len()
    }

    pub(crate) fn member(&self, position: usize) -> &WorkerInfo {
        &self.team.members[position]
    }

    /// The position that lies `steps` further round the ring.
    pub(crate) fn ahead(&self, steps: usize) -> usize {
        (self.position() + steps) % self.size()
    }

    pub(crate) fn behind(&self, steps: usize) -> usize {
        self.ahead(self.size() - steps % self.size())
    }

    /// Sends `body` once the window has room.
    pub(crate) async fn send(&mut self, to: usize, body: Body) -> Result<()> {
        self.confirm_all_but(WINDOW as usize - 1).await?;
        let sent = self.sent.entry(to).or_default();
        let message = Message(self.id, std::mem::replace(sent, *sent + 1), body);
        let receipt = send(&self.team.worker, &self.team.members[to], message);
        self.unconfirmed.push_back((to, Some(receipt)));
        Ok(())
    }

    pub(crate) async fn send_data(&mut self, to: usize, data: impl Into<Segment>) -> Result<()> {
        self.send(to, Body(None, Some(data.into()))).await
    }

    /// Waits for the next message of the member at `from`.
    pub(crate) async fn receive(&mut self, from: usize) -> Result<Body> {
        poll_fn(|cx| {
            let Team { worker, service, members, .. } = &*self.team;
            // Asked first: one that has left in good order had delivered all its messages before.
            let (id, is_gone) = (self.id, worker.is_gone(&members[from]));
            let taken = service.update(worker, |mailboxes, effects| {
                match mailboxes.take(id, &members[from], effects) {
                    Some(body) => Ok(Some(body)),
                    None => mailboxes.watch(id, cx.waker()).map(|()| None),
                }
            });
            if let Some(body) = taken? {
                return Poll::Ready(Ok(body));
            }
            self.poll_receipts(cx)?;
            self.check_view_and_deadline(cx, from)?;
            if is_gone { Poll::Ready(Err(self.departure(from))) } else { Poll::Pending }
        })
        .await
    }

    /// Waits for the next message of the member at `from`, which is to have `bytes` of data.
    pub(crate) async fn receive_data(&mut self, from: usize, bytes: usize) -> Result<Segment> {
        let Body(_, data) = self.receive(from).await?;
        data.filter(|data| data.len() == bytes).ok_or_else(|| self.malformed(from))
    }

    pub(crate) fn malformed(&self, from: usize) -> Error {
        let (member, signature) = (self.member(from), self.signature);
        Error::new(ErrorKind::Decode, format!("{member} sent what does not fit {signature}"))
    }

    /// Waits until no more than `allowed` messages lack their receipts.
    pub(crate) async fn confirm_all_but(&mut self, allowed: usize) -> Result<()> {
        poll_fn(|cx| {
            if self.unconfirmed.len() > allowed {
                self.poll_receipts(cx)?;
            }
            if self.unconfirmed.len() <= allowed {
                return Poll::Ready(Ok(()));
            }
            let Team { worker, service, .. } = &*self.team;
            service.update(worker, |mailboxes, _| mailboxes.watch(self.id, cx.waker()))?;
            self.check_view_and_deadline(cx, self.unconfirmed[0].0)?;
            Poll::Pending
        })
        .await
    }

    fn poll_receipts(&mut self, cx: &mut Context<'_>) -> Result<()> {
        for (to, receipt) in &mut self.unconfirmed {
            if let Some(Poll::Ready(outcome)) = receipt.as_mut().map(|due| due.poll_unpin(cx)) {
                *receipt = None;
                // The view's error tells more of a death than a broken link does.
                let is_gone = || self.team.worker.is_gone(&self.team.members[*to]);
                outcome.map_err(|error| match self.team.view.check() {
                    Err(ended) if error.kind() == ErrorKind::Connection && is_gone() => ended,
                    _ => error,
                })?;
            }
        }
        while self.unconfirmed.pop_front_if(|(_, receipt)| receipt.is_none()).is_some() {}
        Ok(())
    }

    fn check_view_and_deadline(&mut self, cx: &mut Context<'_>, awaited: usize) -> Result<()> {
        let Team { worker, view, members, .. } = &*self.team;
        if self.broken.is_none() && view.check().is_err() {
            let view = view.clone();
            self.broken = Some(Box::pin(async move { view.broken().await }));
        }
        if let Some(Poll::Ready(cause)) = self.broken.as_mut().map(|broken| broken.poll_unpin(cx)) {
            return Err(cause);
        }
        let Some((deadline, timeout)) = self.deadline else { return Ok(()) };
        let timer = self.timer.get_or_insert_with(|| worker.runtime().sleep_until(deadline));
        // The clock is asked too, because a busy runtime fires no timers.
        if timer.poll_unpin(cx).is_pending() && worker.runtime().now() < deadline {
            return Ok(());
        }
        let (signature, name, awaited) = (self.signature, worker.info(), &members[awaited]);
        let message =
            format!("{signature} timed out after {timeout:?}: {name} waited for {awaited}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    fn departure(&self, member: usize) -> Error {
        self.team.view.check().err().unwrap_or_else(|| {
            Error::new(ErrorKind::Connection, format!("{} has left or died", self.member(member)))
        })
    }

    /// Ends the operation here. A failure is passed on to the other members.
    pub(crate) fn end<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.has_ended = true;
        let Team { worker, service, members, .. } = &*self.team;
        let failure = outcome.as_ref().err();
        service.update(worker, |mailboxes, effects| mailboxes.end(self.id, failure, effects));
        let unconfirmed = self.unconfirmed.drain(..).filter_map(|(_, receipt)| receipt);
        let unconfirmed = Vec::from_iter(unconfirmed);
        if let Some(cause) = failure {
            for neighbour in self.neighbours() {
                abort(worker, &members[neighbour], self.id, cause.clone());
            }
        } else if !unconfirmed.is_empty() {
            // Should a link break, the others still need these.
            worker.spawn(join_all(unconfirmed).map(|_| Ok(()))).detach();
        }
        outcome
    }

    /// The positions of all that may wait for this member.
    fn neighbours(&self) -> BTreeSet<usize> {
        let mut neighbours = BTreeSet::from([self.ahead(1), self.behind(1)]);
        neighbours.extend(Butterfly::new(self.position(), self.size()).partners());
        if self.signature.0 == Kind::AllToAll {
            neighbours.extend(0..self.size());
        }
        neighbours.remove(&self.position());
        neighbours
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.has_ended {
            drop(self.end::<()>(Err(given_up(self.team.worker.info()))));
        }
    }
}

//! The calls that this end has made: their deadlines, and the credit that they wait for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Violation;
use super::frame::{self, FrameType, Lane};
use super::outbox::{Outbox, Progress};
use super::window::Window;
use crate::kernel::agent::{Completion, Request};
use crate::kernel::message::Message;

#[derive(Default)]
pub(super) struct Calls {
    last_id: u64,
    pending: FxHashMap<u64, PendingCall>,
    /// How many of those are awaited.
    awaited: usize,
    /// Those of calls that have ended stay until they are due, or are the greater part.
    deadlines: BinaryHeap<Reverse<(Instant, u64)>>,
    lanes: [LaneQueue; Lane::ALL.len()],
    /// How many bytes the peer lets each lane have outstanding. Unknown until the handshake.
    credit: Option<Window>,
}

struct PendingCall {
    completion: Completion,
    lane: Lane,
    cost: usize,
    is_awaited: bool,
}

#[derive(Default)]
struct LaneQueue {
    waiting: BTreeMap<u64, (Message, usize)>,
    waiting_bytes: usize,
    outstanding: usize,
}

impl LaneQueue {
    /// Takes credit for a request, if there is enough. One that is larger than all of it passes alone.
    fn spend(&mut self, lane: Lane, cost: usize, credit: Option<Window>) -> bool {
        let Some(credit) = credit else { return false };
        if lane == Lane::Control {
            return true;
        }
        let fits = self.outstanding == 0
            || self.outstanding.saturating_add(cost) <= credit.bytes(lane.is_large());
        self.outstanding += if fits { cost } else { 0 };
        fits
    }
}

impl Calls {
    pub(super) fn len(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn latest_if_open(&self) -> Option<u64> {
        Some(self.last_id).filter(|id| self.pending.contains_key(id))
    }

    pub(super) fn any_awaited(&self) -> bool {
        self.awaited > 0
    }

    pub(super) fn last_id(&self) -> u64 {
        self.last_id
    }

    pub(super) fn ids(&self) -> Vec<u64> {
        self.pending.keys().copied().collect()
    }

    pub(super) fn waiting_bytes(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].waiting_bytes
    }

    /// No call's deadline is earlier.
    pub(super) fn first_deadline(&self) -> Option<Instant> {
        self.deadlines.peek().map(|Reverse((deadline, _))| *deadline)
    }

    /// A call whose deadline has come. It may have ended already.
    pub(super) fn next_due(&mut self, now: Instant) -> Option<u64> {
        self.first_deadline().filter(|deadline| *deadline <= now)?;
        self.deadlines.pop().map(|Reverse((_, id))| id)
    }

    #[inline]
    pub(super) fn start(
        &mut self,
        request: Request,
        lane: Lane,
        completion: Completion,
        outbox: &mut Outbox,
    ) -> u64 {
        let Request { message, deadline, is_awaited, .. } = request;
        self.last_id += 1;
        let (id, cost, queue) =
            (self.last_id, frame::cost(frame::wire_size(&message)), &mut self.lanes[lane as usize]);
        self.pending.insert(id, PendingCall { completion, lane, cost, is_awaited });
        self.awaited += usize::from(is_awaited);
        self.deadlines.extend(deadline.map(|deadline| Reverse((deadline, id))));
        if queue.waiting.is_empty() && queue.spend(lane, cost, self.credit) {
            outbox.message(FrameType::Request, id, lane, message);
        } else {
            queue.waiting.insert(id, (message, cost));
            queue.waiting_bytes += cost;
        }
        id
    }

    /// Says whether to measure the round trip again.
    pub(super) fn fit_window(&mut self, elapsed: Duration, outbox: &mut Outbox) -> bool {
        let is_full = Lane::ALL.into_iter().any(|it| it.is_large() && self.waiting_bytes(it) > 0);
        let wants_ping = self.credit.as_mut().is_some_and(|window| window.fit(elapsed, is_full));
        Lane::ALL.into_iter().for_each(|lane| self.send_waiting(lane, outbox));
        wants_ping
    }

    pub(super) fn note_round_trip(&mut self, round_trip: Duration) {
        self.credit.iter_mut().for_each(|window| window.note_round_trip(round_trip));
    }

    pub(super) fn open(&mut self, window: Window, outbox: &mut Outbox) {
        self.credit = Some(window);
        Lane::ALL.into_iter().for_each(|lane| self.send_waiting(lane, outbox));
    }

    pub(super) fn refund(
        &mut self,
        lane: Lane,
        bytes: u64,
        outbox: &mut Outbox,
    ) -> Result<(), Violation> {
        let queue = &mut self.lanes[lane as usize];
        let left =
            usize::try_from(bytes).ok().and_then(|bytes| queue.outstanding.checked_sub(bytes));
        queue.outstanding = left.ok_or("more credit came back than was spent")?;
        if let Some(window) = self.credit.as_mut().filter(|_| lane.is_large()) {
            window.count_return(bytes as usize);
        }
        self.send_waiting(lane, outbox);
        Ok(())
    }

    fn send_waiting(&mut self, lane: Lane, outbox: &mut Outbox) {
        let queue = &mut self.lanes[lane as usize];
        while let Some(cost) = queue.waiting.first_key_value().map(|(_, (_, cost))| *cost)
            && queue.spend(lane, cost, self.credit)
            && let Some((id, (message, _))) = queue.waiting.pop_first()
        {
            queue.waiting_bytes -= cost;
            outbox.message(FrameType::Request, id, lane, message);
        }
    }

    /// Ends a call that has been answered. There is none if it was given up meanwhile.
    pub(super) fn complete(&mut self, id: u64) -> Option<Completion> {
        self.remove(id).map(|pending| pending.completion)
    }

    /// Ends a call unanswered, tells the callee if need be, and says whether it may have run.
    pub(super) fn give_up(&mut self, id: u64, outbox: &mut Outbox) -> Option<(Completion, bool)> {
        let PendingCall { completion, lane, cost, .. } = self.remove(id)?;
        let queue = &mut self.lanes[lane as usize];
        let progress = if queue.waiting.remove(&id).is_some() {
            queue.waiting_bytes -= cost;
            Progress::Unsent
        } else {
            let progress = outbox.withdraw_request(id, lane);
            if progress == Progress::Unsent {
                queue.outstanding = queue.outstanding.saturating_sub(cost);
            }
            progress
        };
        match progress {
            Progress::Unsent => self.send_waiting(lane, outbox),
            Progress::PartlySent | Progress::Sent => {
                outbox.empty_frame(FrameType::Cancel, id, lane)
            }
        }
        Some((completion, progress == Progress::Sent))
    }

    /// Lets nothing more leave the queues.
    pub(super) fn stop_sending(&mut self) {
        self.credit = None;
    }

    fn remove(&mut self, id: u64) -> Option<PendingCall> {
        let pending = self.pending.remove(&id)?;
        self.awaited -= usize::from(pending.is_awaited);
        if self.deadlines.len() > 2 * self.pending.len() {
            self.deadlines.retain(|Reverse((_, id))| self.pending.contains_key(id));
        }
        Some(pending)
    }
}

//! Both directions of one link, from before its handshake until it has closed.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_util::future::AbortHandle;

use super::Violation;
use super::batch::Batch;
use super::budget::Budgets;
use super::calls::Calls;
use super::decoder::Inbound;
use super::frame::{self, FrameType, Lane};
use super::outbox::Outbox;
use super::serving::Serving;
use super::streak::Streak;
use super::window::Window;
use crate::kernel::agent::{Completion, Request};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::Message;
use crate::kernel::settings::Limits;

/// With more calls than this under way, more will follow, and writes are left to be coalesced.
const MAX_CALLS_TO_WRITE_AT_ONCE: usize = 4;
/// So many messages are worth a write. Holding more back would leave the peer idle meanwhile.
const MESSAGES_PER_WRITE: usize = 96;

/// Behind more than this, neither a ping nor its answer is queued.
const MOST_BYTES_BEFORE_A_PING: usize = 4 << 10;

/// Something to do once the session's lock has been released.
pub(in crate::link) enum Effect {
    Start {
        id: u64,
        request: Box<Message>,
    },
    Complete(Completion, Result<Box<Message>>),
    Abort(AbortHandle),
    /// There may be room in the queues again.
    Relieve,
    /// The peer has answered the ping that was sent at this age of the link.
    Pong(Duration),
    PeerLeaves(Option<Error>),
}

pub(in crate::link) struct Session {
    limits: Limits,
    calls: Calls,
    serving: Serving,
    outbox: Outbox,
    phase: Phase,
    streak: Streak,
}

enum Phase {
    Working,
    /// Waiting for control requests to be answered and for the outbox to empty.
    Draining(Option<Error>),
    SaidGoodbye,
    Closed(Error),
}

impl Session {
    pub(in crate::link) fn new(budgets: Arc<Budgets>) -> Self {
        let (limits, serving) = (budgets.limits, Serving::new(budgets));
        Self {
            limits,
            calls: Calls::default(),
            serving,
            outbox: Outbox::default(),
            phase: Phase::Working,
            streak: Streak::default(),
        }
    }

    pub(in crate::link) fn open(&mut self, peers_credit: usize, round_trip: Duration) {
        if !matches!(self.phase, Phase::Closed(_)) {
            self.calls.open(Window::new(peers_credit, round_trip), &mut self.outbox);
        }
    }

    /// Hears that time has passed, and says whether that has let requests go.
    pub(in crate::link) fn fit_window(&mut self, elapsed: Duration, age: Duration) -> bool {
        let was_empty = self.outbox.is_empty();
        let wants_ping = self.calls.fit_window(elapsed, &mut self.outbox);
        if wants_ping && self.outbox.frame_bytes() < MOST_BYTES_BEFORE_A_PING {
            let id = 2 * age.as_micros() as u64 + 1;
            self.outbox.empty_frame(FrameType::Heartbeat, id, Lane::Control);
        }
        was_empty && !self.outbox.is_empty()
    }

    pub(in crate::link) fn note_round_trip(&mut self, round_trip: Duration) {
        self.calls.note_round_trip(round_trip);
    }

    /// The callers' lease has run out. If that has kept a reply waiting, they are not to get another soon.
    pub(in crate::link) fn note_callers_absence(&mut self) {
        if self.latest_open_call().is_some() {
            self.streak.interrupt();
        }
    }

    /// Whether `id` is the latest of a streak of calls.
    pub(in crate::link) fn is_for_its_caller(&self, id: u64) -> bool {
        self.streak.is_on() && self.calls.last_id() == id
    }

    pub(in crate::link) fn end_streak(&mut self) {
        self.streak.end();
    }

    /// Whether what is queued should be written at once, rather than with what follows.
    pub(in crate::link) fn should_write(&self) -> bool {
        self.is_calm() || self.has_full_write()
    }

    pub(in crate::link) fn has_full_write(&self) -> bool {
        self.outbox.small_messages() == MESSAGES_PER_WRITE
    }

    pub(in crate::link) fn is_calm(&self) -> bool {
        self.calls.len() + self.serving.len() <= MAX_CALLS_TO_WRITE_AT_ONCE
    }

    /// Whether no handler is running, which might need this core, and few calls are open.
    pub(in crate::link) fn only_awaits_few(&self) -> bool {
        self.serving.len() == 0 && self.is_calm()
    }

    pub(in crate::link) fn is_idle(&self) -> bool {
        self.calls.len() + self.serving.len() == 0
    }

    pub(in crate::link) fn latest_open_call(&self) -> Option<u64> {
        self.calls.latest_if_open()
    }

    pub(in crate::link) fn has_output(&self) -> bool {
        !self.outbox.is_empty() || matches!(self.phase, Phase::Draining(_))
    }

    pub(in crate::link) fn has_waiting_requests(&self) -> bool {
        self.serving.has_waiting()
    }

    /// The requests other than control ones whose handlers have started, and that are yet to be answered.
    pub(in crate::link) fn unanswered(&self) -> Vec<u64> {
        self.serving.running_ordinary()
    }

    /// How many bytes have been given out to be written.
    pub(in crate::link) fn sent_bytes(&self) -> u64 {
        self.outbox.sent_bytes()
    }

    pub(in crate::link) fn unsent_bytes(&self) -> u64 {
        self.outbox.unsent_bytes()
    }

    pub(in crate::link) fn has_said_goodbye(&self) -> bool {
        matches!(self.phase, Phase::SaidGoodbye)
    }

    pub(in crate::link) fn has_room(&self) -> bool {
        let mark = self.limits.base_credit().min(self.limits.queue_bytes / 2);
        Lane::ALL.into_iter().all(|lane| self.calls.waiting_bytes(lane) <= mark)
    }

    pub(in crate::link) fn first_deadline(&self) -> Option<Instant> {
        self.calls.first_deadline()
    }

    /// Queues a request that is within the limits, and gives its id.
    #[inline]
    pub(in crate::link) fn call(
        &mut self,
        request: Request,
        completion: Completion,
    ) -> Result<u64, (Completion, Error)> {
        if let Phase::Closed(error) = &self.phase {
            return Err((completion, error.clone()));
        }
        let lane = Lane::of(request.priority, frame::wire_size(&request.message));
        let limit = self.limits.queue_bytes;
        if self.calls.waiting_bytes(lane) >= limit && lane != Lane::Control && !request.patient {
            let message = format!(
                "overloaded: `Limits::queue_bytes` ({limit}) are queued; await `ready` between calls"
            );
            return Err((completion, Error::new(ErrorKind::Overloaded, message)));
        }
        if request.is_awaited && !self.calls.any_awaited() {
            self.streak.count()
        } else {
            self.streak.end()
        }
        Ok(self.calls.start(request, lane, completion, &mut self.outbox))
    }

    pub(in crate::link) fn give_up(&mut self, id: u64, why: &Error, effects: &mut Vec<Effect>) {
        if let Some((completion, may_have_run)) = self.calls.give_up(id, &mut self.outbox) {
            effects.push(Effect::Complete(
                completion,
                Err(why.clone().with_may_have_run(may_have_run)),
            ));
        }
    }

    pub(in crate::link) fn expire(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        while let Some(id) = self.calls.next_due(now) {
            self.give_up(id, &Error::new(ErrorKind::Timeout, "timed out"), effects);
            effects.push(Effect::Relieve);
        }
    }

    pub(in crate::link) fn receive(
        &mut self,
        inbound: Inbound,
        effects: &mut Vec<Effect>,
    ) -> Result<(), Violation> {
        if matches!(self.phase, Phase::Closed(_)) {
            return Ok(());
        }
        let outbox = &mut self.outbox;
        match inbound {
            Inbound::Announced { lane, cost } => self.serving.charge(lane, cost)?,
            Inbound::Abandoned { lane, cost } => self.serving.refund(lane, cost, outbox),
            Inbound::Request { id, lane, cost, was_announced, message } => {
                self.streak.interrupt();
                if !was_announced {
                    self.serving.charge(lane, cost)?;
                }
                effects.extend(self.serving.receive((id, lane, cost), message, outbox));
            }
            Inbound::Reply { id, outcome } => {
                effects.extend(
                    self.calls.complete(id).map(|completion| Effect::Complete(completion, outcome)),
                );
            }
            Inbound::Cancel { id } => match self.serving.end(id, outbox) {
                Some((_, handler)) => effects.extend(handler.map(Effect::Abort)),
                None => outbox.withdraw_reply(id),
            },
            Inbound::Credit { lane, bytes } => {
                self.calls.refund(lane, bytes, outbox)?;
                effects.push(Effect::Relieve);
            }
            Inbound::Ping { id } if outbox.frame_bytes() < MOST_BYTES_BEFORE_A_PING => {
                outbox.empty_frame(FrameType::Heartbeat, id - 1, Lane::Control);
            }
            Inbound::Ping { .. } => {}
            Inbound::Pong { sent } => effects.push(Effect::Pong(sent)),
            Inbound::Goodbye { cause } => effects.push(Effect::PeerLeaves(cause)),
        }
        Ok(())
    }

    pub(in crate::link) fn start_waiting(&mut self, waker: &Waker, effects: &mut Vec<Effect>) {
        if self.serving.has_waiting() {
            self.serving.start_waiting(waker, &mut self.outbox, effects);
        }
    }

    pub(in crate::link) fn attach(&mut self, id: u64, handler: AbortHandle) -> bool {
        self.serving.attach(id, handler)
    }

    /// Queues a reply that is within the limits, unless its request has been cancelled.
    pub(in crate::link) fn reply(&mut self, id: u64, outcome: Result<Message>) {
        match (self.serving.end(id, &mut self.outbox), outcome) {
            (Some((lane, _)), Ok(reply)) => self.outbox.message(FrameType::Reply, id, lane, reply),
            (Some(_), Err(error)) => self.outbox.error_frame(FrameType::Failure, id, &error),
            (None, _) => {}
        }
    }

    pub(in crate::link) fn heartbeat(&mut self) {
        if self.outbox.is_empty() {
            self.outbox.empty_frame(FrameType::Heartbeat, 0, Lane::Control);
        }
    }

    pub(in crate::link) fn drain(&mut self, cause: Option<Error>) {
        if matches!(self.phase, Phase::Working) {
            self.phase = Phase::Draining(cause);
        }
    }

    /// Fills an empty batch. Says whether the goodbye has gone out, after which nothing does.
    pub(in crate::link) fn fill(&mut self, batch: &mut Batch) -> bool {
        match &self.phase {
            Phase::SaidGoodbye => {
                self.outbox.discard_all();
                return true;
            }
            Phase::Draining(cause)
                if self.outbox.is_empty() && !self.serving.is_running_control() =>
            {
                match cause {
                    Some(cause) => self.outbox.error_frame(FrameType::Goodbye, 0, cause),
                    None => self.outbox.empty_frame(FrameType::Goodbye, 0, Lane::Control),
                }
                self.phase = Phase::SaidGoodbye;
            }
            _ if self.outbox.is_empty() => return false,
            _ => {}
        }
        self.outbox.fill(batch);
        false
    }

    /// Fails every call with `why`, and stops every handler.
    pub(in crate::link) fn close(&mut self, why: &Error, effects: &mut Vec<Effect>) {
        self.phase = Phase::Closed(why.clone());
        self.calls.stop_sending();
        for id in self.serving.ids() {
            effects.extend(
                self.serving
                    .end(id, &mut self.outbox)
                    .and_then(|(_, handler)| handler)
                    .map(Effect::Abort),
            );
        }
        self.calls.ids().into_iter().for_each(|id| self.give_up(id, why, effects));
        self.outbox.discard_all();
        effects.push(Effect::Relieve);
    }
}

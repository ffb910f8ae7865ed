//! The requests that this end has received: when their handlers may start, and the credit that it owes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use futures_util::future::AbortHandle;
use rustc_hash::FxHashMap;

use super::Violation;
use super::budget::Budgets;
use super::frame::{FrameType, Lane};
use super::outbox::Outbox;
use super::session::Effect;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::Message;

/// Unsent replies are a backlog once they hold this many times the credit.
const BACKLOG_IN_CREDITS: usize = 4;
/// Small requests go on past a few large replies, however large, so that a fetch holds no call up.
const REPLIES_AHEAD_OF_SMALL_REQUESTS: usize = 16;

pub(super) struct Serving {
    budgets: Arc<Budgets>,
    requests: FxHashMap<u64, OpenRequest>,
    lanes: [LaneState; Lane::ALL.len()],
}

struct OpenRequest {
    lane: Lane,
    cost: usize,
    handler: Option<AbortHandle>,
}

#[derive(Default)]
struct LaneState {
    waiting: BTreeMap<u64, Box<Message>>,
    running: usize,
    /// The credit that the peer has spent, and the part of it that is ready to go back.
    spent: usize,
    owed: usize,
}

impl Serving {
    pub(super) fn new(budgets: Arc<Budgets>) -> Self {
        Self { budgets, requests: FxHashMap::default(), lanes: Default::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn ids(&self) -> Vec<u64> {
        self.requests.keys().copied().collect()
    }

    pub(super) fn running_ordinary(&self) -> Vec<u64> {
        let is_running =
            |id, lane| lane != Lane::Control && !self.lanes[lane as usize].waiting.contains_key(id);
        self.requests
            .iter()
            .filter(|(id, entry)| is_running(*id, entry.lane))
            .map(|(id, _)| *id)
            .collect()
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.waiting.is_empty())
    }

    pub(super) fn is_running_control(&self) -> bool {
        self.lanes[Lane::Control as usize].running > 0
    }

    pub(super) fn charge(&mut self, lane: Lane, cost: usize) -> Result<(), Violation> {
        let spent = &mut self.lanes[lane as usize].spent;
        if lane != Lane::Control {
            if *spent > 0 && spent.saturating_add(cost) > self.budgets.limits.credit_bytes {
                return Err("it sent more than its credit");
            }
            *spent += cost;
        }
        Ok(())
    }

    pub(super) fn refund(&mut self, lane: Lane, cost: usize, outbox: &mut Outbox) {
        if lane == Lane::Control {
            return;
        }
        let state = &mut self.lanes[lane as usize];
        state.owed += cost;
        // A large request may need all the credit. A small one always fits in the other three quarters.
        if lane.is_large() || state.owed >= self.budgets.limits.base_credit() / 4 {
            outbox.empty_frame(FrameType::Credit, state.owed as u64, lane);
            state.spent -= std::mem::take(&mut state.owed);
        }
    }

    /// Takes a request that has been [charged](Self::charge) for.
    pub(super) fn receive(
        &mut self,
        (id, lane, cost): (u64, Lane, usize),
        message: Result<Box<Message>>,
        outbox: &mut Outbox,
    ) -> Option<Effect> {
        if self.requests.contains_key(&id) {
            self.refund(lane, cost, outbox);
            return None;
        }
        let may_start =
            self.lanes[lane as usize].waiting.is_empty() && self.may_start(lane, outbox);
        let message = message.and_then(|message| match may_start || lane.is_top_level() {
            true => Ok(message),
            false => Err(Error::new(
                ErrorKind::Overloaded,
                "the callee's handlers hold `Limits::nested_bytes` already, and a nested call cannot wait",
            )),
        });
        match message {
            Ok(message) => {
                self.requests.insert(id, OpenRequest { lane, cost, handler: None });
                if may_start {
                    return Some(self.start(id, lane, cost, message, outbox));
                }
                self.lanes[lane as usize].waiting.insert(id, message);
            }
            Err(refusal) => {
                outbox.error_frame(FrameType::Failure, id, &refusal);
                self.refund(lane, cost, outbox);
            }
        }
        None
    }

    /// Starts those that have been waiting and now may. `waker` is woken when that is worth trying again.
    pub(super) fn start_waiting(
        &mut self,
        waker: &Waker,
        outbox: &mut Outbox,
        effects: &mut Vec<Effect>,
    ) {
        self.budgets.wake_when_freed(waker);
        for lane in [Lane::TopLevelSmall, Lane::TopLevelLarge] {
            while self.may_start(lane, outbox)
                && let Some((id, message)) = self.lanes[lane as usize].waiting.pop_first()
            {
                let cost = self.requests.get(&id).map_or(0, |entry| entry.cost);
                effects.push(self.start(id, lane, cost, message, outbox));
            }
        }
    }

    fn may_start(&self, lane: Lane, outbox: &Outbox) -> bool {
        // A peer that does not read its replies gets no more of them. The services see to that for
        // most replies, function by function, and this is for the rest.
        let backlog = self.budgets.limits.base_credit().saturating_mul(BACKLOG_IN_CREDITS);
        let tolerated = if lane.is_large() { 1 } else { REPLIES_AHEAD_OF_SMALL_REQUESTS };
        let replies = outbox.replies(lane);
        let is_backed_up = outbox.frame_bytes() > backlog
            || (replies.messages > tolerated && replies.bytes > backlog);
        // Requests that are held back must not use up the budget that all peers share.
        let holds_too_much = outbox.held_bytes() > self.budgets.limits.handler_bytes / 4;
        if (is_backed_up || holds_too_much) && lane.is_top_level() {
            return false;
        }
        self.lanes[lane as usize].running == 0 || self.budgets.has_room(lane)
    }

    fn start(
        &mut self,
        id: u64,
        lane: Lane,
        cost: usize,
        request: Box<Message>,
        outbox: &mut Outbox,
    ) -> Effect {
        self.budgets.take(lane, cost);
        self.lanes[lane as usize].running += 1;
        self.refund(lane, cost, outbox);
        Effect::Start { id, request }
    }

    /// Notes how to stop a handler, unless its request has been cancelled meanwhile.
    pub(super) fn attach(&mut self, id: u64, handler: AbortHandle) -> bool {
        self.requests.get_mut(&id).map(|entry| entry.handler = Some(handler)).is_some()
    }

    /// Forgets a request, and gives its lane and its handler.
    pub(super) fn end(
        &mut self,
        id: u64,
        outbox: &mut Outbox,
    ) -> Option<(Lane, Option<AbortHandle>)> {
        let OpenRequest { lane, cost, handler } = self.requests.remove(&id)?;
        if self.lanes[lane as usize].waiting.remove(&id).is_some() {
            self.refund(lane, cost, outbox);
        } else {
            self.lanes[lane as usize].running -= 1;
            self.budgets.give_back(lane, cost);
        }
        Some((lane, handler))
    }
}

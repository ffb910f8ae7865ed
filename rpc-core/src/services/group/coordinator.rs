//! The state of a collective at a worker that others arrive at: the root of its tree, or an inner node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::set::{Purpose, RoundId, Set};
use super::tickets::{Answers, Ticket};
use crate::kernel::deferral::DeferringMutex;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::services::wire::Packed;

/// How many failed rounds are kept to tell their latecomers.
const FAILED_ROUNDS_KEPT: usize = 1024;

/// The values of a subtree, by rank, or why the round fails. A member need not have one.
pub(super) type Values = Result<Vec<Packed>>;

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) values: Latch<Values>,
    /// Whether some member's timeout has been acted on.
    pub(super) has_expired: AtomicBool,
}

/// What the rest of the tree must hear of a round. There is one for each, when it is complete or fails.
pub(super) struct Relay {
    pub(super) set: Arc<Set>,
    pub(super) id: RoundId,
    pub(super) values: Values,
    /// The positions that have not arrived.
    pub(super) absent: Vec<usize>,
}

struct Round {
    set: Arc<Set>,
    arrived: BTreeMap<usize, Vec<Packed>>,
    is_relayed: bool,
    outcome: Arc<Outcome>,
}

impl Round {
    fn absent(&self) -> Vec<usize> {
        self.set.arrivals().filter(|position| !self.arrived.contains_key(position)).collect()
    }

    fn has_ended(&self) -> bool {
        self.outcome.values.get().is_some()
    }
}

pub(super) struct Coordinator(DeferringMutex<State>);

#[derive(Default)]
struct State {
    rounds: BTreeMap<RoundId, Round>,
    answers: BTreeMap<Incarnation, Answers<(Purpose, Arc<Outcome>)>>,
    closed: Option<Error>,
}

impl Default for Coordinator {
    fn default() -> Self {
        Self(DeferringMutex::new(State::default()))
    }
}

impl Coordinator {
    /// Counts an arrival, once however often it comes.
    pub(super) fn arrive(
        &self,
        set: &Arc<Set>,
        id: RoundId,
        who: &WorkerInfo,
        ticket: &Ticket,
        values: Values,
    ) -> Result<(Arc<Outcome>, Option<Relay>)> {
        let position = set.arrivals().find(|position| set.at(*position) == who);
        let position =
            position.ok_or_else(|| Error::invalid(format!("{who} is not to arrive here")))?;
        let state = &mut *self.0.lock();
        if let Some(answers) = state.answers.get(&who.incarnation()) {
            if let Some((_, outcome)) = answers.given(ticket) {
                return Ok((outcome, None));
            }
            if answers.has_ended(ticket) {
                return Err(Error::new(ErrorKind::Cancelled, "this arrival has been answered"));
            }
        }
        // Asked under the lock, so that `check_all` either sees this round or came before it.
        let prospect = set.check(&id);
        if set.is_star() {
            prospect.clone()?;
        }
        let round = state.round(set, id)?;
        let (outcome, failure) = (round.outcome.clone(), prospect.and(values.clone()).err());
        let kept = values.ok().filter(|_| !round.is_relayed);
        round.arrived.insert(position, kept.unwrap_or_default());
        let is_complete = round.absent().is_empty();
        if set.members[position].check_present().is_ok() {
            let answers = state.answers.entry(who.incarnation()).or_default();
            answers.learn(ticket);
            answers.give(ticket, (id.purpose, outcome.clone()));
        }
        let relay = match failure {
            Some(error) => state.fail(id, error),
            None if is_complete => state.complete(id),
            None => None,
        };
        if is_complete && outcome.values.get().is_some() {
            state.rounds.remove(&id);
        }
        Ok((outcome, relay))
    }

    /// Ends a round that was complete here, with the parent's answer.
    pub(super) fn conclude(&self, id: RoundId, values: Values) {
        if let Some(round) = self.0.lock().rounds.remove(&id) {
            round.outcome.values.set(values);
        }
    }

    /// Forgets the outcomes that `who` has, by its `receipt`.
    pub(super) fn note_receipt(&self, who: Incarnation, receipt: &Ticket) {
        if let Some(answers) = self.0.lock().answers.get_mut(&who) {
            answers.learn(receipt);
        }
    }

    /// The outcome of a round at which nobody need have arrived yet.
    pub(super) fn outcome(&self, set: &Arc<Set>, id: RoundId) -> Result<Arc<Outcome>> {
        Ok(self.0.lock().round(set, id)?.outcome.clone())
    }

    pub(super) fn absent(&self, set: &Set, id: RoundId) -> Vec<usize> {
        self.0.lock().rounds.get(&id).map_or_else(|| set.arrivals().collect(), Round::absent)
    }

    /// Fails a round, unless it is complete.
    pub(super) fn fail(&self, id: RoundId, error: Error) -> Option<Relay> {
        self.0.lock().fail(id, error)
    }

    /// Fails each round that can no longer finish, since a member is `gone` or a view has ended.
    pub(super) fn check_all(&self, gone: Option<Incarnation>) -> Vec<Relay> {
        let state = &mut *self.0.lock();
        gone.map(|member| state.answers.remove(&member));
        let doomed = state
            .rounds
            .iter()
            .filter_map(|(id, round)| Some((*id, round.set.check(id).err()?, round.set.is_star())));
        let mut relays = Vec::new();
        for (id, error, is_star) in Vec::from_iter(doomed) {
            relays.extend(state.fail(id, error));
            // Its latecomers fail the same check. In a tree it stays, so that it is relayed only once.
            if is_star {
                state.rounds.remove(&id);
            }
        }
        relays
    }

    pub(super) fn close(&self, error: &Error) {
        let mut state = self.0.lock();
        state.closed.get_or_insert_with(|| error.clone());
        for round in std::mem::take(&mut state.rounds).into_values() {
            round.outcome.values.set(Err(error.clone()));
        }
    }

    /// Forgets every outcome, once nobody can ask for one again.
    pub(super) fn clear(&self) {
        self.0.lock().answers.clear();
    }

    /// How many values of finished all-gathers some member has yet to confirm.
    pub(super) fn values_kept(&self) -> usize {
        let (state, mut seen) = (self.0.lock(), BTreeSet::new());
        (state.answers.values().flat_map(Answers::all))
            .filter(|(purpose, _)| *purpose == Purpose::AllGather)
            .filter(|(_, outcome)| seen.insert(Arc::as_ptr(outcome)))
            .filter_map(|(_, outcome)| Some(outcome.values.get()?.as_ref().ok()?.len()))
            .sum()
    }
}

impl State {
    fn round(&mut self, set: &Arc<Set>, id: RoundId) -> Result<&mut Round> {
        self.closed.clone().map_or(Ok(()), Err)?;
        Ok(self.rounds.entry(id).or_insert_with(|| Round {
            set: set.clone(),
            arrived: BTreeMap::new(),
            is_relayed: false,
            outcome: Arc::default(),
        }))
    }

    fn complete(&mut self, id: RoundId) -> Option<Relay> {
        let round = self.rounds.get_mut(&id).filter(|round| !round.is_relayed)?;
        round.is_relayed = true;
        let values = Ok(round.arrived.values_mut().flat_map(std::mem::take).collect());
        if round.set.branch.parent.is_none() {
            round.outcome.values.set(values);
            return None;
        }
        Some(Relay { set: round.set.clone(), id, values, absent: Vec::new() })
    }

    /// Fails a round for all its participants, those yet to come included.
    fn fail(&mut self, id: RoundId, error: Error) -> Option<Relay> {
        let rounds = &mut self.rounds;
        let round = rounds.get_mut(&id).filter(|round| !round.is_relayed)?;
        round.is_relayed = true;
        round.outcome.values.set(Err(error.clone()));
        round.arrived.values_mut().for_each(Vec::clear);
        let relay =
            Relay { set: round.set.clone(), id, values: Err(error), absent: round.absent() };
        if rounds.values().filter(|round| round.has_ended()).count() > FAILED_ROUNDS_KEPT {
            rounds.extract_if(.., |other, round| *other != id && round.has_ended()).next();
        }
        Some(relay).filter(|relay| !relay.set.is_star())
    }
}

//! The coordinator's side of a collective: it gathers the arrivals of each round, and answers them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::tickets::{Answers, Ticket};
use crate::kernel::deferral::DeferringMutex;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::services::peer_state::PeerState;
use crate::services::wire::Packed;

/// How many failed rounds are kept to tell their latecomers.
const FAILED_ROUNDS_KEPT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Barrier,
    AllGather,
    Sync,
    Shutdown,
}

/// Every member counts the rounds of each purpose and set, so their numbers agree.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RoundId {
    pub(super) number: u64,
    pub(super) step: u8,
    pub(super) purpose: Purpose,
    pub(super) members: Vec<Incarnation>,
}

type Outcome = Arc<Latch<Result<Vec<Packed>>>>;

#[derive(Default)]
struct Round {
    arrived: BTreeMap<Incarnation, Option<Packed>>,
    outcome: Outcome,
}

pub(super) struct Coordinator(DeferringMutex<State>);

#[derive(Default)]
struct State {
    rounds: BTreeMap<RoundId, Round>,
    answers: BTreeMap<Incarnation, Answers<(Purpose, Outcome)>>,
    closed: Option<Error>,
}

impl Default for Coordinator {
    fn default() -> Self {
        Self(DeferringMutex::new(State::default()))
    }
}

impl Coordinator {
    /// Counts an arrival, once however often it comes. One without a value fails the round.
    pub(super) fn arrive(
        &self,
        id: &RoundId,
        members: &[Arc<PeerState>],
        who: &WorkerInfo,
        ticket: &Ticket,
        value: Result<Packed>,
    ) -> Result<Outcome> {
        let state = &mut *self.0.lock();
        if let Some(answers) = state.answers.get(&who.incarnation()) {
            if let Some((_, outcome)) = answers.given(ticket) {
                return Ok(outcome);
            }
            if answers.has_ended(ticket) {
                return Err(Error::new(ErrorKind::Cancelled, "this arrival has been answered"));
            }
        }
        // Asked under the lock, so that `fail_all_with` either sees this round or came before it.
        members.iter().try_for_each(|member| member.check_present())?;
        state.closed.clone().map_or(Ok(()), Err)?;
        let round = state.rounds.entry(id.clone()).or_default();
        let outcome = round.outcome.clone();
        let answers = state.answers.entry(who.incarnation()).or_default();
        answers.learn(ticket);
        answers.give(ticket, (id.purpose, outcome.clone()));

        let failure = value.as_ref().err().cloned();
        round.arrived.insert(who.incarnation(), value.ok().filter(|_| outcome.get().is_none()));
        let is_complete = id.members.iter().all(|member| round.arrived.contains_key(member));
        if let Some(cause) = failure {
            state.fail(id, cause.context(format_args!("{who} cannot send its value")));
        }
        if is_complete && let Some(mut round) = state.rounds.remove(id) {
            let values = id.members.iter().filter_map(|member| round.arrived.remove(member)?);
            outcome.set(Ok(values.collect()));
        }
        Ok(outcome)
    }

    /// Forgets the outcomes that `who` has, by its `receipt`.
    pub(super) fn note_receipt(&self, who: Incarnation, receipt: &Ticket) {
        if let Some(answers) = self.0.lock().answers.get_mut(&who) {
            answers.learn(receipt);
        }
    }

    /// Waits until the round `id`, at which this worker has yet to arrive, has failed.
    pub(super) async fn failure_of(&self, id: RoundId) {
        let outcome = {
            let State { rounds, closed, .. } = &mut *self.0.lock();
            closed.is_none().then(|| rounds.entry(id).or_default().outcome.clone())
        };
        if let Some(outcome) = outcome {
            outcome.wait().await;
        }
    }

    pub(super) fn expire(&self, id: &RoundId, members: &[Arc<PeerState>]) {
        let mut state = self.0.lock();
        let Some(round) = state.rounds.get(id) else { return };
        let missing =
            members.iter().filter(|member| !round.arrived.contains_key(&member.info.incarnation()));
        let missing: Vec<_> = missing.map(|member| member.info.to_string()).collect();
        let message = format!("timed out waiting for {}", missing.join(", "));
        state.fail(id, Error::new(ErrorKind::Timeout, message));
    }

    pub(super) fn fail_all_with(&self, member: Incarnation, error: &Error) {
        let State { rounds, answers, .. } = &mut *self.0.lock();
        answers.remove(&member);
        for (_, round) in rounds.extract_if(.., |id, _| id.members.contains(&member)) {
            round.outcome.set(Err(error.clone()));
        }
    }

    pub(super) fn close(&self, error: &Error) {
        let mut state = self.0.lock();
        state.closed.get_or_insert_with(|| error.clone());
        for round in std::mem::take(&mut state.rounds).into_values() {
            round.outcome.set(Err(error.clone()));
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
            .filter_map(|(_, outcome)| Some(outcome.get()?.as_ref().ok()?.len()))
            .sum()
    }
}

impl State {
    /// Fails a round for all its participants, those yet to come included.
    fn fail(&mut self, id: &RoundId, error: Error) {
        let rounds = &mut self.rounds;
        let Some(round) = rounds.get_mut(id) else { return };
        round.outcome.set(Err(error));
        round.arrived.values_mut().for_each(|value| *value = None);
        let has_failed = |round: &Round| round.outcome.get().is_some();
        if rounds.values().filter(|round| has_failed(round)).count() > FAILED_ROUNDS_KEPT {
            rounds.extract_if(.., |_, round| has_failed(round)).next();
        }
    }
}

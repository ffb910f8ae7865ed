//! The one collective, on which barriers, all-gathers and `sync` are built: each member of a set
//! hands a value to the lowest-ranked of them, and gets all the values back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tickets::{Answers, Ticket, Tickets};
use super::{GroupState, roster};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{deadline_after, until};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::peer_state::PeerState;
use crate::services::wire::{Packed, Wire};

/// How long past its timeout a participant waits for the coordinator to say who is missing.
const VERDICT_GRACE: Duration = Duration::from_secs(2);
/// How many failed rounds are kept to tell their latecomers.
const FAILED_ROUNDS_KEPT: usize = 1024;

const MEET: RemoteFn<(RoundId, Ticket, Option<Duration>, Packed), Vec<Packed>> =
    RemoteFn::new("gradwire.group.meet").quiet();

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Barrier,
    AllGather,
    Sync,
    Shutdown,
}

/// Every member counts the rounds of each purpose and set, so their numbers agree.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct RoundId {
    number: u64,
    step: u8,
    purpose: Purpose,
    members: Vec<Incarnation>,
}

type Outcome = Arc<Latch<Result<Vec<Packed>>>>;

#[derive(Default)]
struct Round {
    arrived: BTreeMap<Incarnation, Option<Packed>>,
    outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Collectives {
    begun: Mutex<BTreeMap<(Purpose, Vec<Incarnation>), u64>>,
    tickets: Tickets,
    coordinated: Mutex<Coordinated>,
}

#[derive(Default)]
struct Coordinated {
    rounds: BTreeMap<RoundId, Round>,
    answers: BTreeMap<Incarnation, Answers<Outcome>>,
    closed: Option<Error>,
}

/// This worker's part in one round, which may have several steps.
pub(crate) struct Meeting<'a> {
    group: &'a Arc<GroupState>,
    pub(super) members: Vec<Arc<PeerState>>,
    round: RoundId,
    pub(super) deadline: Option<Instant>,
}

impl<'a> Meeting<'a> {
    pub(crate) fn begin(
        group: &'a Arc<GroupState>,
        purpose: Purpose,
        mut members: Vec<Arc<PeerState>>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        group.tasks.check_running()?;
        members.sort_by(|a, b| a.info.cmp(&b.info));
        members.dedup_by(|a, b| a.info == b.info);
        if members.iter().all(|member| member.info != group.info) {
            return Err(Error::invalid(format!(
                "{} is not among the workers that are to meet",
                group.info
            )));
        }
        let ids: Vec<_> = members.iter().map(|member| member.info.incarnation()).collect();
        let mut begun = group.collectives.begun.lock();
        let number = begun.entry((purpose, ids.clone())).or_default();
        *number += 1;
        Ok(Self {
            group,
            members,
            round: RoundId { number: *number, step: 0, purpose, members: ids },
            deadline,
        })
    }

    pub(super) fn coordinator(&self) -> &WorkerInfo {
        self.members.first().map_or(&self.group.info, |first| &first.info)
    }

    /// On the coordinator, waits until the next step has failed without it, as when another's timeout ends.
    pub(super) async fn next_step_fails(&self) {
        let next = RoundId { step: self.round.step + 1, ..self.round.clone() };
        let collectives = &self.group.collectives;
        let outcome =
            collectives.coordinated.lock().rounds.entry(next).or_default().outcome.clone();
        outcome.wait().await;
    }

    /// Takes the next step: contributes `value`, and gives everyone's, by rank.
    pub(crate) async fn exchange<T: Wire<M>, M>(
        &mut self,
        value: T,
    ) -> Result<Vec<(WorkerInfo, T)>> {
        self.round.step += 1;
        let now = self.group.runtime().now();
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(now));
        let (ticket, coordinator) = (self.group.collectives.tickets.draw(), self.coordinator());
        let arguments = (self.round.clone(), ticket.0, time_left, Packed::new(&value)?);
        drop(value);
        let answer = self.group.calls.deliver(coordinator, MEET, arguments);
        let cut_off = self.deadline.map(|deadline| deadline.max(now) + VERDICT_GRACE);
        let late =
            || Err(Error::new(ErrorKind::Timeout, format!("timed out waiting for {coordinator}")));
        let values = until(self.group.runtime(), cut_off, answer).await.unwrap_or_else(late)?;
        let members = self.members.iter().map(|member| member.info.clone());
        members.zip(values).map(|(member, value)| Ok((member, value.unpack()?))).collect()
    }
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, MEET, |group, call, (id, ticket, time_left, value)| async move {
        group.joined().await?;
        let stranger = || {
            Error::new(ErrorKind::UnknownWorker, "one of the workers that are to meet is unknown")
        };
        let members =
            id.members.iter().map(|member| group.peers.known(*member).ok_or_else(stranger));
        let members: Vec<_> = members.collect::<Result<_>>()?;
        members.iter().for_each(|member| roster::watch(&group, member));

        let collectives = &group.collectives;
        let outcome = collectives.arrive(&id, &members, call.caller(), ticket, value)?;
        let deadline = deadline_after(group.runtime().now(), time_left);
        if until(group.runtime(), deadline, outcome.wait()).await.is_none() {
            collectives.expire(&id, &members);
        }
        Ok(outcome.wait().await.clone()?)
    });
}

impl Collectives {
    fn arrive(
        &self,
        id: &RoundId,
        members: &[Arc<PeerState>],
        who: &WorkerInfo,
        ticket: Ticket,
        value: Packed,
    ) -> Result<Outcome> {
        let mut coordinated = self.coordinated.lock();
        let earlier = coordinated.answers.get(&who.incarnation());
        if let Some(outcome) = earlier.and_then(|answers| answers.given(ticket)) {
            return Ok(outcome);
        }
        // Asked under the lock, so that `fail_all_with` either sees this round or came before it.
        members.iter().try_for_each(|member| member.check_present())?;
        coordinated.closed.clone().map_or(Ok(()), Err)?;
        let round = coordinated.rounds.entry(id.clone()).or_default();
        let outcome = round.outcome.clone();
        round.arrived.insert(who.incarnation(), outcome.get().is_none().then_some(value));
        if id.members.iter().all(|member| round.arrived.contains_key(member)) {
            outcome.set(Ok(id
                .members
                .iter()
                .filter_map(|member| round.arrived.remove(member)?)
                .collect()));
            coordinated.rounds.remove(id);
        }
        coordinated.answers.entry(who.incarnation()).or_default().give(ticket, outcome.clone());
        Ok(outcome)
    }

    /// Fails a round for all its participants, those yet to come included.
    fn expire(&self, id: &RoundId, members: &[Arc<PeerState>]) {
        let rounds = &mut self.coordinated.lock().rounds;
        let Some(round) = rounds.get_mut(id) else { return };
        let missing =
            members.iter().filter(|member| !round.arrived.contains_key(&member.info.incarnation()));
        let missing: Vec<_> = missing.map(|member| member.info.to_string()).collect();
        let message = format!("timed out waiting for {}", missing.join(", "));
        round.outcome.set(Err(Error::new(ErrorKind::Timeout, message)));
        round.arrived.values_mut().for_each(|value| *value = None);
        let has_failed = |round: &Round| round.outcome.get().is_some();
        if rounds.values().filter(|round| has_failed(round)).count() > FAILED_ROUNDS_KEPT {
            rounds.extract_if(.., |_, round| has_failed(round)).next();
        }
    }

    /// Forgets the count of rounds of each set that has `former` in it.
    pub(super) fn forget(&self, former: Incarnation) {
        self.begun.lock().retain(|(_, members), _| !members.contains(&former));
    }

    pub(super) fn fail_all_with(&self, member: Incarnation, error: &Error) {
        let Coordinated { rounds, answers, .. } = &mut *self.coordinated.lock();
        answers.remove(&member);
        for (_, round) in rounds.extract_if(.., |id, _| id.members.contains(&member)) {
            round.outcome.set(Err(error.clone()));
        }
    }

    pub(super) fn close(&self, error: &Error) {
        let mut coordinated = self.coordinated.lock();
        coordinated.closed.get_or_insert_with(|| error.clone());
        for round in std::mem::take(&mut coordinated.rounds).into_values() {
            round.outcome.set(Err(error.clone()));
        }
    }
}

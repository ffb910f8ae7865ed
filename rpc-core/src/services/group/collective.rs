//! The one collective, on which barriers, all-gathers and `sync` are built: each member of a set
//! hands a value to the lowest-ranked of them, and gets all the values back.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select;
use parking_lot::Mutex;

pub(crate) use super::coordinator::Purpose;
use super::coordinator::{Coordinator, RoundId};
use super::tickets::{Ticket, Tickets};
use super::unattended::{Attended, Unattended};
use super::{GroupState, roster, spawn_quietly};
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

/// The round, the ticket, the time left, and the value or why it cannot be sent.
type Arrival = (RoundId, Ticket, Option<Duration>, Result<Packed>);

const MEET: RemoteFn<Arrival, Vec<Packed>> = RemoteFn::new("gradwire.group.meet").quiet();
/// Lets the coordinator free the values of an all-gather.
const RECEIVED: RemoteFn<Ticket, ()> = RemoteFn::new("gradwire.group.received").quiet();

#[derive(Default)]
pub(super) struct Collectives {
    begun: Mutex<BTreeMap<(Purpose, Vec<Incarnation>), u64>>,
    tickets: Tickets,
    unattended: Arc<Unattended>,
    pub(super) coordinator: Coordinator,
}

impl Collectives {
    /// Forgets the count of rounds of each set that has `former` in it.
    pub(super) fn forget(&self, former: Incarnation) {
        self.begun.lock().retain(|(_, members), _| !members.contains(&former));
    }
}

impl GroupState {
    pub(crate) fn counts(&self) -> [(&'static str, u64); 2] {
        [
            ("collectives.unattended", self.collectives.unattended.count() as u64),
            ("collectives.values_kept", self.collectives.coordinator.values_kept() as u64),
        ]
    }
}

/// This worker's part in one round, which may have several steps.
pub(crate) struct Meeting {
    pub(super) group: Arc<GroupState>,
    pub(super) members: Vec<Arc<PeerState>>,
    round: RoundId,
    pub(super) deadline: Option<Instant>,
    /// Set if the coordinator lives, but no connection to it can be made for now.
    shortage: Arc<Latch<Error>>,
}

impl Meeting {
    pub(crate) fn begin(
        group: &Arc<GroupState>,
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
        if purpose != Purpose::Shutdown {
            group.collectives.unattended.check_room(group.calls.limits())?;
        }
        let ids: Vec<_> = members.iter().map(|member| member.info.incarnation()).collect();
        let mut begun = group.collectives.begun.lock();
        let number = begun.entry((purpose, ids.clone())).or_default();
        *number += 1;
        let round = RoundId { number: *number, step: 0, purpose, members: ids };
        Ok(Self { group: group.clone(), members, round, deadline, shortage: Arc::default() })
    }

    /// A round of one step: contributes `value`, and gives everyone's, by rank.
    pub(crate) async fn exchange<T: Wire<M>, M>(self, value: T) -> Result<Vec<(WorkerInfo, T)>> {
        let packed = Packed::new(&value);
        drop(value);
        let members: Vec<_> = self.members.iter().map(|member| member.info.clone()).collect();
        let size = packed.as_ref().map_or(0, Packed::size);
        let values = self.attend(size, |mut meeting| async move { meeting.step(packed).await });
        let values = members.into_iter().zip(values.await?);
        values.map(|(member, value)| Ok((member, value.unpack()?))).collect()
    }

    /// Waits for `steps`, which keep `size` bytes. The other members wait for them too, so they go on
    /// however this wait ends.
    pub(super) async fn attend<T: 'static, F>(
        self,
        size: usize,
        steps: impl FnOnce(Self) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (group, shortage) = (self.group.clone(), self.shortage.clone());
        let (coordinator, now) = (self.coordinator().clone(), group.runtime().now());
        let cut_off = self.deadline.map(|deadline| deadline.max(now) + VERDICT_GRACE);
        let (tasks, unattended) = (&*group.tasks, &group.collectives.unattended);
        let steps = Attended { tasks, unattended, size, work: Some(Box::pin(steps(self))) };
        let short = pin!(async {
            Err(shortage.wait().await.clone().context("this arrival counts, but cannot leave yet"))
        });
        let Some(first) = until(group.runtime(), cut_off, select(steps, short)).await else {
            let message = format!("timed out waiting for {coordinator}");
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        first.factor_first().0
    }

    pub(super) fn coordinator(&self) -> &WorkerInfo {
        self.members.first().map_or(&self.group.info, |first| &first.info)
    }

    /// On the coordinator, waits until the next step has failed without it, as when another's timeout ends.
    pub(super) async fn next_step_fails(&self) {
        let next = RoundId { step: self.round.step + 1, ..self.round.clone() };
        self.group.collectives.coordinator.failure_of(next).await;
    }

    /// Takes the next step: contributes `value`, and gives everyone's, by rank.
    pub(super) async fn step(&mut self, value: Result<Packed>) -> Result<Vec<Packed>> {
        self.round.step += 1;
        let ticket = self.group.collectives.tickets.draw();
        let mut values = self.arrive(&ticket.0, value).await;
        // A value that is too large has not left, and the others must not wait for it.
        if let Err(error) = &values
            && error.kind() == ErrorKind::LimitExceeded
            && !error.may_have_run()
        {
            values = self.arrive(&ticket.0, Err(error.clone())).await;
        }
        drop(ticket);
        // Other outcomes are small, and the next arrival serves as their receipt.
        if self.round.purpose == Purpose::AllGather {
            let coordinator = self.coordinator().clone();
            let receipt = self.group.collectives.tickets.receipt();
            spawn_quietly(&self.group, |group| async move {
                _ = group.calls.deliver(&coordinator, RECEIVED, receipt).await;
            });
        }
        values
    }

    async fn arrive(&self, ticket: &Ticket, value: Result<Packed>) -> Result<Vec<Packed>> {
        let now = self.group.runtime().now();
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(now));
        let arrival = (self.round.clone(), ticket.clone(), time_left, value);
        let go_on = |error: &Error| {
            if error.kind() == ErrorKind::Overloaded {
                self.shortage.set(error.clone());
            }
            true
        };
        self.group.calls.deliver_while(self.coordinator(), MEET, arrival, go_on).await.outcome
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

        let coordinator = &group.collectives.coordinator;
        let outcome = coordinator.arrive(&id, &members, call.caller(), &ticket, value)?;
        let deadline = deadline_after(group.runtime().now(), time_left);
        if until(group.runtime(), deadline, outcome.wait()).await.is_none() {
            coordinator.expire(&id, &members);
        }
        Ok(outcome.wait().await.clone()?)
    });
    functions.add_with(group, RECEIVED, |group, call, receipt| async move {
        group.collectives.coordinator.note_receipt(call.caller().incarnation(), &receipt);
        Ok(())
    });
}

//! The one collective, on which barriers, all-gathers and `sync` are built: each member of a set
//! may hand in a value, and gets all the values back.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select;

use super::coordinator::{Coordinator, Values};
use super::relay::{Trip, unsendable};
pub(crate) use super::set::Purpose;
use super::set::{RoundId, Set, Sets};
use super::tickets::Tickets;
use super::unattended::{Attended, Unattended};
use super::views::Placement;
use super::{GroupState, uninterrupted};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{BoxFuture, until};
use crate::services::peer_state::PeerState;
use crate::services::wire::{Packed, Wire};

/// How long past its timeout a participant waits for the coordinator to say who is missing.
const VERDICT_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Collectives {
    pub(super) sets: Sets,
    pub(super) tickets: Tickets,
    unattended: Arc<Unattended>,
    pub(super) coordinator: Coordinator,
}

impl GroupState {
    pub(crate) fn counts(&self) -> [(&'static str, u64); 2] {
        [
            ("collectives.unattended", self.collectives.unattended.count() as u64),
            ("collectives.values_kept", self.collectives.coordinator.values_kept() as u64),
        ]
    }
}

/// A round that this worker has entered. While the view is changing, its members are not known yet.
pub(crate) struct Entry {
    group: Arc<GroupState>,
    purpose: Purpose,
    number: u64,
    placement: Placement,
    deadline: Option<Instant>,
}

impl Entry {
    /// Enters the next round of some `members`, or else of the whole group.
    pub(crate) fn new(
        group: &Arc<GroupState>,
        purpose: Purpose,
        members: Option<Vec<Arc<PeerState>>>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        group.tasks.check_running()?;
        let Collectives { sets, unattended, .. } = &group.collectives;
        let members =
            members.or_else(|| (!group.membership.changes()).then(|| group.peers.members()));
        let set = members.map(|members| sets.of(members, &group.info)).transpose()?;
        if purpose != Purpose::Shutdown {
            unattended.check_room(group.calls.limits())?;
        }
        let (number, placement) = match set {
            Some(set) => (sets.begin(&set, purpose), Placement::among(set)),
            None => group.views.enter(purpose)?,
        };
        Ok(Self { group: group.clone(), purpose, number, placement, deadline })
    }

    pub(crate) async fn barrier(self) -> Result<()> {
        self.attend(0, false, |mut meeting| async move { meeting.step(Ok(None)).await.map(drop) })
            .await
    }

    /// Contributes `value`, and gives everyone's, by rank.
    pub(crate) async fn exchange<T: Wire<M>, M>(self, value: T) -> Result<Vec<(WorkerInfo, T)>> {
        let packed = Packed::new(&value);
        drop(value);
        let size = packed.as_ref().map_or(0, Packed::size);
        let steps = |mut meeting: Meeting| async move {
            Ok((meeting.step(packed.map(Some)).await?, meeting.set))
        };
        let (values, set) = self.attend(size, false, steps).await?;
        let values = set.members.iter().zip(values);
        values.map(|(member, value)| Ok((member.info.clone(), value.unpack()?))).collect()
    }

    /// Waits for `steps`, which keep `size` bytes. The other members wait for them too, so they go on
    /// however this wait ends. `is_long` makes them go on even while it is not polled.
    pub(super) async fn attend<T: Send + 'static, F>(
        self,
        size: usize,
        is_long: bool,
        steps: impl FnOnce(Meeting) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let Self { group, purpose, number, placement, deadline } = self;
        let shortage = Arc::<Latch<Error>>::default();
        let work = {
            let (group, placement, shortage) = (group.clone(), placement.clone(), shortage.clone());
            async move {
                let set = placement.set_for(purpose, number).await?;
                let round = RoundId { number, step: 0, purpose, set: set.name };
                steps(Meeting { group, set, round, deadline, shortage }).await
            }
        };
        let work: BoxFuture<'static, _> = if is_long || placement.root().is_none() {
            Box::pin(uninterrupted(&group, work))
        } else {
            Box::pin(work)
        };
        let now = group.runtime().now();
        let cut_off = deadline.map(|deadline| deadline.max(now) + VERDICT_GRACE);
        let (tasks, unattended) = (&*group.tasks, &group.collectives.unattended);
        let steps = Attended { tasks, unattended, size, work: Some(work) };
        let short = pin!(async {
            Err(shortage.wait().await.clone().context("this arrival counts, but cannot leave yet"))
        });
        let Some(first) = until(group.runtime(), cut_off, select(steps, short)).await else {
            let awaited = placement.root().map(WorkerInfo::to_string);
            let awaited = awaited.as_deref().unwrap_or("the group to agree on its members");
            return Err(Error::new(ErrorKind::Timeout, format!("timed out waiting for {awaited}")));
        };
        first.factor_first().0
    }
}

/// This worker's part in one round, which may have several steps.
pub(super) struct Meeting {
    pub(super) group: Arc<GroupState>,
    pub(super) set: Arc<Set>,
    round: RoundId,
    pub(super) deadline: Option<Instant>,
    shortage: Arc<Latch<Error>>,
}

impl Meeting {
    /// On the root, waits until the next step has failed without it, as when another's timeout ends.
    pub(super) async fn next_step_fails(&self) {
        let next = RoundId { step: self.round.step + 1, ..self.round };
        if let Ok(outcome) = self.group.collectives.coordinator.outcome(&self.set, next) {
            outcome.values.wait().await;
        }
    }

    /// Takes the next step: contributes a value or none, and gives all that there are, by rank.
    pub(super) async fn step(&mut self, value: Result<Option<Packed>>) -> Values {
        self.round.step += 1;
        let Self { group, set, round, deadline, shortage } = &*self;
        let branch = &set.branch;
        let to = branch.parent.filter(|_| branch.children.is_empty()).unwrap_or(branch.position);
        let values = value.map(Vec::from_iter).map_err(|error| unsendable(group, error));
        Trip { group, set, id: *round, to, deadline: *deadline, shortage }.make(values).await
    }
}

//! The calls of a collective along its tree: arrivals go up, and their answers bring the outcome down.
//!
//! A failure goes up as an early arrival, and down to the inner nodes that have not arrived. Only the
//! root can tell whether a timeout has come too late to count, so it is asked to end the round.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::coordinator::{Outcome, Relay, Values};
use super::set::{Listing, Purpose, RoundId, Set};
use super::tickets::Ticket;
use super::{GroupState, list, roster, spawn_quietly};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{deadline_after, until};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::wire::Packed;

/// How long the root waits for inner nodes to say who is missing below them.
const INQUIRY: Duration = Duration::from_secs(1);

type Arrival = (RoundId, Listing, Ticket, Option<Duration>, Values);

/// It gives `None` if the set has to be listed.
const MEET: RemoteFn<Arrival, Option<Vec<Packed>>> = RemoteFn::new("gradwire.group.meet").quiet();
/// Lets the parent free the values of an all-gather.
const RECEIVED: RemoteFn<Ticket, ()> = RemoteFn::new("gradwire.group.received").quiet();
const FAIL: RemoteFn<(RoundId, Listing, Error), ()> = RemoteFn::new("gradwire.group.fail").quiet();
const EXPIRE: RemoteFn<(RoundId, Listing), ()> = RemoteFn::new("gradwire.group.expire").quiet();
const MISSING: RemoteFn<(RoundId, Listing, Duration), Vec<WorkerInfo>> =
    RemoteFn::new("gradwire.group.missing").quiet();

/// An arrival that is to be made.
pub(super) struct Trip<'a> {
    pub(super) group: &'a Arc<GroupState>,
    pub(super) set: &'a Set,
    pub(super) id: RoundId,
    pub(super) to: usize,
    pub(super) deadline: Option<Instant>,
    /// Is set if the callee lives, but no connection to it can be made for now.
    pub(super) shortage: &'a Latch<Error>,
}

impl Trip<'_> {
    /// Brings `values`, and gives those of the whole set.
    pub(super) async fn make(&self, values: Values) -> Values {
        let Self { group, set, id, to, .. } = *self;
        let ticket = group.collectives.tickets.draw();
        let mut outcome = self.arrive(&ticket.0, values).await;
        // Values that are too large have not left, and the others must not wait for them.
        if let Err(error) = &outcome
            && error.kind() == ErrorKind::LimitExceeded
            && !error.may_have_run()
        {
            outcome = self.arrive(&ticket.0, Err(unsendable(group, error.clone()))).await;
        }
        drop(ticket);
        // Other outcomes are small, and the next arrival serves as their receipt.
        if id.purpose == Purpose::AllGather {
            let (callee, receipt) = (set.at(to).clone(), group.collectives.tickets.receipt());
            spawn_quietly(group, |group| async move {
                _ = group.calls.deliver(&callee, RECEIVED, receipt).await;
            });
        }
        outcome
    }

    async fn arrive(&self, ticket: &Ticket, values: Values) -> Values {
        let Self { group, set, id, to, deadline, shortage } = *self;
        let go_on = |error: &Error| {
            if error.kind() == ErrorKind::Overloaded {
                shortage.set(error.clone());
            }
            true
        };
        // A short list costs less than being asked for it.
        for is_listed in [set.is_star(), true] {
            let now = group.runtime().now();
            let time_left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            let listing = is_listed.then(|| set.listing()).flatten();
            let arrival = (id, listing, ticket.clone(), time_left, values.clone());
            let delivery = group.calls.deliver_while(set.at(to), MEET, arrival, go_on).await;
            if let Some(values) = delivery.outcome? {
                return Ok(values);
            }
        }
        Err(unknown_set())
    }
}

pub(super) fn unsendable(group: &GroupState, cause: Error) -> Error {
    cause.context(format_args!("{} cannot send its value", group.info))
}

pub(super) fn unknown_set() -> Error {
    Error::new(ErrorKind::UnknownWorker, "the workers that are to meet are unknown")
}

/// Fails each round that can no longer finish.
pub(super) fn check_all(group: &Arc<GroupState>, gone: Option<&WorkerInfo>) {
    let relays = group.collectives.coordinator.check_all(gone.map(WorkerInfo::incarnation));
    pass_on(group, relays);
}

fn pass_on(group: &Arc<GroupState>, relays: impl IntoIterator<Item = Relay>) {
    for Relay { set, id, values, absent } in relays {
        let is_inner_and_absent = |subtree: &&std::ops::Range<usize>| {
            subtree.len() > 1 && absent.contains(&subtree.start)
        };
        for subtree in set.branch.children.iter().filter(is_inner_and_absent) {
            let Err(error) = values.clone() else { break };
            let (child, news) = (set.at(subtree.start).clone(), (id, set.listing(), error));
            spawn_quietly(group, |group| async move {
                _ = group.calls.deliver(&child, FAIL, news).await;
            });
        }
        let Some(to) = set.branch.parent else { continue };
        spawn_quietly(group, |group| async move {
            let (is_complete, shortage) = (values.is_ok(), &Latch::default());
            let trip = Trip { group: &group, set: &set, id, to, deadline: None, shortage };
            let outcome = trip.make(values).await;
            if is_complete {
                group.collectives.coordinator.conclude(id, outcome);
            }
        });
    }
}

fn expire(group: &Arc<GroupState>, set: Arc<Set>, id: RoundId, outcome: &Outcome) {
    if outcome.has_expired.swap(true, Ordering::Relaxed) {
        return;
    }
    spawn_quietly(group, |group| async move {
        if set.branch.parent.is_some() {
            _ = group.calls.deliver(set.at(0), EXPIRE, (id, set.listing())).await;
            return;
        }
        let missing = list(missing(&group, &set, id, INQUIRY).await);
        let error = Error::new(ErrorKind::Timeout, format!("timed out waiting for {missing}"));
        pass_on(&group, group.collectives.coordinator.fail(id, error));
    });
}

/// Who has not arrived in this worker's subtree. An inner node that does not say in time is missing itself.
async fn missing(
    group: &Arc<GroupState>,
    set: &Set,
    id: RoundId,
    time: Duration,
) -> Vec<WorkerInfo> {
    let deadline = deadline_after(group.runtime().now(), Some(time));
    let below = async |position| {
        let (who, mut subtrees) = (set.at(position), set.branch.children.iter());
        if subtrees.any(|subtree| subtree.start == position && subtree.len() > 1) {
            let answer = group.calls.deliver(who, MISSING, (id, set.listing(), time / 4 * 3));
            if let Some(Ok(missing)) = until(group.runtime(), deadline, answer).await
                && !missing.is_empty()
            {
                return missing;
            }
        }
        vec![who.clone()]
    };
    let absent = group.collectives.coordinator.absent(set, id);
    join_all(absent.into_iter().map(below)).await.concat()
}

async fn listed_set(group: &GroupState, id: RoundId, listing: Listing) -> Result<Arc<Set>> {
    group.find_set(id.set, listing).await?.ok_or_else(unknown_set)
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, MEET, |group, call, arrival| async move {
        let (id, listing, ticket, time_left, values) = arrival;
        let Some(set) = group.find_set(id.set, listing).await? else { return Ok(None) };
        set.neighbours().for_each(|member| roster::watch(&group, member));
        let coordinator = &group.collectives.coordinator;
        let (outcome, relay) = coordinator.arrive(&set, id, call.caller(), &ticket, values)?;
        pass_on(&group, relay);
        let deadline = deadline_after(group.runtime().now(), time_left);
        if until(group.runtime(), deadline, outcome.values.wait()).await.is_none() {
            expire(&group, set, id, &outcome);
        }
        Ok(Some(outcome.values.wait().await.clone()?))
    });
    functions.add_with(group, RECEIVED, |group, call, receipt| async move {
        group.collectives.coordinator.note_receipt(call.caller().incarnation(), &receipt);
        Ok(())
    });
    functions.add_with(group, FAIL, |group, _, (id, listing, error)| async move {
        let coordinator = &group.collectives.coordinator;
        coordinator.outcome(&listed_set(&group, id, listing).await?, id)?;
        pass_on(&group, coordinator.fail(id, error));
        Ok(())
    });
    functions.add_with(group, EXPIRE, |group, _, (id, listing)| async move {
        let set = listed_set(&group, id, listing).await?;
        let outcome = group.collectives.coordinator.outcome(&set, id)?;
        expire(&group, set, id, &outcome);
        Ok(())
    });
    functions.add_with(group, MISSING, |group, _, (id, listing, time)| async move {
        let set = listed_set(&group, id, listing).await?;
        Ok(missing(&group, &set, id, time).await)
    });
}

//! The host's side of the meeting point.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::agreement::message::Member;
use super::description::Membership;
use super::{GroupState, LISTED, list, welcome};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{deadline_after, until};
use crate::kernel::shortage::{check_descriptors, explain};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;

/// The roster comes in a call of its own, since it need not come from the host.
pub(super) const JOIN: RemoteFn<Application, ()> = RemoteFn::new("gradwire.group.join").quiet();
/// Gives the first of the ranks that the host is waiting for.
pub(super) const ABSENT: RemoteFn<(), Vec<u32>> = RemoteFn::new("gradwire.group.absent").quiet();

#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    pub(super) member: Member,
    pub(super) membership: Membership,
    #[serde(rename = "patience")]
    pub(super) time_left: Duration,
}

#[derive(Default)]
pub(super) struct Host {
    /// Whether newcomers may join through this worker.
    admits: AtomicBool,
    /// Held while a fixed group's roster is filled, which must happen once.
    pub(super) welcoming: Mutex<()>,
    applicants: Mutex<BTreeMap<Incarnation, Member>>,
    /// All who found the group, by rank, or why they will not. Set under the lock above.
    gathered: Latch<Result<Arc<[Member]>>>,
    /// While rank 0 of an elastic group is joining, what it applies with if it is invited.
    pub(super) own: Mutex<Option<Member>>,
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, JOIN, |group, _, application| async move {
        Ok(consider(&group, application).await?)
    });
    functions.add_with(group, ABSENT, |group, _, ()| async move {
        Ok(group.host.absent(group.membership))
    });
}

/// Starts a group with this worker as its host.
pub(super) async fn found(
    group: &Arc<GroupState>,
    own: Member,
    deadline: Option<Instant>,
) -> Result<()> {
    let members = match group.membership {
        Membership::Fixed { size } | Membership::Elastic { size } => {
            gather(group, own, size, deadline).await?
        }
        Membership::Open | Membership::Visitor => [own].into(),
    };
    welcome::found(group, members).await;
    Ok(())
}

async fn consider(group: &Arc<GroupState>, application: Application) -> Result<()> {
    let Application { member, membership, time_left } = application;
    let (me, deadline) = (&group.info, deadline_after(group.runtime().now(), Some(time_left)));
    if !group.host.admits() {
        return Err(Error::invalid(format!("{me} is not rank 0, which hosts the meeting point")));
    }
    if membership == Membership::Visitor {
        group.joined().await?;
        welcome::show(group, member.info()).await;
        return Ok(());
    }
    group.membership.check_same(membership)?;
    let is_founding = group.joined.get().is_none();
    match membership {
        Membership::Fixed { size } => gather(group, member, size, deadline).await.map(drop),
        Membership::Elastic { .. } if is_founding && me.rank() != 0 => {
            Err(Error::new(ErrorKind::Connection, format!("{me} has not joined the group itself")))
        }
        Membership::Elastic { size } if is_founding && member.info().rank() < size => {
            gather(group, member, size, deadline).await.map(drop)
        }
        _ => {
            group.joined().await?;
            if group.is_shutting_down() {
                return Err(Error::new(ErrorKind::Connection, "the group's host is shutting down"));
            }
            group.sponsor(member).await
        }
    }
}

/// Waits with `member` for the rest of the founders. The first timeout to end fails them all.
async fn gather(
    group: &GroupState,
    member: Member,
    size: u32,
    deadline: Option<Instant>,
) -> Result<Arc<[Member]>> {
    /// An applicant that goes away meanwhile leaves its place free.
    struct Waiting<'a>(&'a Host, Incarnation);
    impl Drop for Waiting<'_> {
        fn drop(&mut self) {
            self.0.applicants.lock().remove(&self.1);
        }
    }
    let host = &group.host;
    let _waiting = Waiting(host, member.info().incarnation());
    host.enter(member, size)?;
    if until(group.runtime(), deadline, host.gathered.wait()).await.is_none() {
        let shortage = check_descriptors().err().map(|cause| {
            format!(
                "its host {} cannot take more connections ({}), and ",
                group.info,
                explain(&cause)
            )
        });
        let applicants = host.applicants.lock();
        let (shortage, missing) = (shortage.unwrap_or_default(), missing_ranks(&applicants, size));
        let message = format!("timed out waiting for the group: {shortage}{missing}");
        host.gathered.set(Err(Error::new(ErrorKind::Timeout, message)));
    }
    host.gathered.wait().await.clone()
}

impl Host {
    pub(super) fn admits(&self) -> bool {
        self.admits.load(Ordering::SeqCst)
    }

    pub(super) fn admit(&self) {
        self.admits.store(true, Ordering::SeqCst);
    }

    pub(super) fn absent(&self, membership: Membership) -> Vec<u32> {
        match (membership, self.gathered.get()) {
            (Membership::Fixed { size } | Membership::Elastic { size }, None) => {
                absent(&self.applicants.lock(), size)
            }
            _ => Vec::new(),
        }
    }

    fn enter(&self, member: Member, size: u32) -> Result<()> {
        let mut applicants = self.applicants.lock();
        match self.gathered.get() {
            // The applicant may be early for the next group at this address, so it is to try again.
            Some(Ok(members)) if !members.contains(&member) => {
                return Err(Error::new(
                    ErrorKind::Connection,
                    "the group there is complete already",
                ));
            }
            Some(_) => return Ok(()),
            None => applicants.insert(member.info().incarnation(), member),
        };
        if applicants.len() == size as usize {
            let mut members = Vec::from_iter(applicants.values().cloned());
            members.sort_by_key(|member| member.info().rank());
            self.gathered.set(check_unique(&applicants, size).map(|()| members.into()));
        }
        Ok(())
    }

    pub(super) fn close(&self, error: &Error) {
        self.gathered.set(Err(error.clone()));
    }
}

fn check_unique(applicants: &BTreeMap<Incarnation, Member>, size: u32) -> Result<()> {
    let mut workers: Vec<&WorkerInfo> = applicants.values().map(Member::info).collect();
    workers.sort();
    if let Some([a, b]) = workers.array_windows().find(|[a, b]| a.rank() == b.rank()) {
        let missing = missing_ranks(applicants, size);
        return Err(Error::invalid(format!("{a} and {b} have the same rank, and {missing}")));
    }
    workers.sort_by_key(|worker| worker.name());
    match workers.array_windows().find(|[a, b]| a.name() == b.name()) {
        Some([a, b]) => {
            Err(Error::invalid(format!("{a} and {b} have the same name; names must be unique")))
        }
        None => Ok(()),
    }
}

fn absent(applicants: &BTreeMap<Incarnation, Member>, size: u32) -> Vec<u32> {
    let present = BTreeSet::from_iter(applicants.values().map(|member| member.info().rank()));
    (0..size).filter(|rank| !present.contains(rank)).take(LISTED + 1).collect()
}

fn missing_ranks(applicants: &BTreeMap<Incarnation, Member>, size: u32) -> String {
    describe_missing(absent(applicants, size))
}

pub(super) fn describe_missing(ranks: Vec<u32>) -> String {
    format!("missing are {}", list(ranks.iter().map(|rank| format!("rank {rank}"))))
}

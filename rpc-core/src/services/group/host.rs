//! The host's side of the meeting point.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::description::Membership;
use super::roster::{self, Change, PING};
use super::{GroupState, uninterrupted};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{deadline_after, until};
use crate::kernel::shortage::{check_descriptors, explain};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;

/// How many ranks an error lists.
const RANKS_LISTED: usize = 64;

/// The roster comes in a call of its own, so that the host knows when each member has it.
pub(super) const JOIN: RemoteFn<Application, ()> = RemoteFn::new("gradwire.group.join").quiet();
pub(super) const LEAVE: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.leave").quiet();

#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    pub(super) contact: Contact,
    pub(super) membership: Membership,
    #[serde(rename = "patience")]
    pub(super) time_left: Duration,
}

#[derive(Default)]
pub(super) struct Host {
    /// Whether newcomers may join through this worker.
    pub(super) admits: AtomicBool,
    applicants: Mutex<BTreeMap<Incarnation, Contact>>,
    /// All the members of a fixed group, or why it will not form. Set under the lock above.
    gathered: Latch<Result<Vec<Contact>>>,
    /// Held while the roster changes, so that changes take effect one at a time.
    pub(super) turn: futures_util::lock::Mutex<()>,
}

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, JOIN, |group, _, application| async move {
        Ok(consider(&group, application).await?)
    });
    functions.add_with(group, LEAVE, |group, call, ()| async move {
        let leaver = call.caller().clone();
        let announce = |group: Arc<GroupState>| async move {
            let _turn = group.host.turn.lock().await;
            change_everywhere(&group, Change::Left(leaver)).await;
            Ok(())
        };
        Ok(uninterrupted(&group, announce).await?)
    });
}

/// Starts a group with this worker as its host.
pub(super) async fn found(
    group: &Arc<GroupState>,
    contact: Contact,
    deadline: Option<Instant>,
) -> Result<()> {
    let contacts = match group.membership {
        Membership::Fixed { size } => gather(group, contact, size, deadline).await?,
        Membership::Open | Membership::Visitor => vec![contact],
    };
    let _turn = group.host.turn.lock().await;
    change_everywhere(group, Change::Welcome(contacts)).await;
    Ok(())
}

async fn consider(group: &Arc<GroupState>, application: Application) -> Result<()> {
    let Application { contact, membership, time_left } = application;
    if !group.host.admits.load(Ordering::SeqCst) {
        return Err(Error::invalid(format!(
            "{} is not rank 0, which hosts the meeting point",
            group.info
        )));
    }
    match (group.membership, membership) {
        (_, Membership::Visitor) => {
            group.joined().await?;
            let visitor = [group.peers.get_or_insert(&contact.worker)];
            roster::tell(group, &visitor, &Change::Welcome(group.peers.contacts())).await;
            Ok(())
        }
        (Membership::Open, Membership::Open) => {
            group.joined().await?;
            uninterrupted(group, |group| async move { admit(&group, contact).await }).await
        }
        (Membership::Fixed { size }, _) if membership == group.membership => {
            gather(group, contact, size, deadline_after(group.runtime().now(), Some(time_left)))
                .await
                .map(drop)
        }
        (Membership::Fixed { size: ours }, Membership::Fixed { size }) => {
            Err(Error::invalid(format!("the group has size {ours}, not {size}")))
        }
        (ours, _) => {
            let kind = if ours == Membership::Open { "is open" } else { "has a fixed size" };
            Err(Error::invalid(format!(
                "cannot mix open and fixed-size groups, and this one {kind}"
            )))
        }
    }
}

/// Waits with `contact` for the rest of a fixed group. The first timeout to end fails them all.
async fn gather(
    group: &GroupState,
    contact: Contact,
    size: u32,
    deadline: Option<Instant>,
) -> Result<Vec<Contact>> {
    /// An applicant that goes away meanwhile leaves its place free.
    struct Waiting<'a>(&'a Host, Incarnation);
    impl Drop for Waiting<'_> {
        fn drop(&mut self) {
            self.0.applicants.lock().remove(&self.1);
        }
    }
    let host = &group.host;
    let _waiting = Waiting(host, contact.worker.incarnation());
    host.enter(contact, size)?;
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
    fn enter(&self, contact: Contact, size: u32) -> Result<()> {
        let mut applicants = self.applicants.lock();
        match self.gathered.get() {
            // The applicant may be early for the next group at this address, so it is to try again.
            Some(Ok(members)) if !members.contains(&contact) => {
                return Err(Error::new(
                    ErrorKind::Connection,
                    "the group there is complete already",
                ));
            }
            Some(_) => return Ok(()),
            None => applicants.insert(contact.worker.incarnation(), contact),
        };
        if applicants.len() == size as usize {
            self.gathered.set(
                check_unique(&applicants, size).map(|()| applicants.values().cloned().collect()),
            );
        }
        Ok(())
    }

    pub(super) fn close(&self, error: &Error) {
        self.gathered.set(Err(error.clone()));
    }
}

fn check_unique(applicants: &BTreeMap<Incarnation, Contact>, size: u32) -> Result<()> {
    let mut workers: Vec<&WorkerInfo> =
        applicants.values().map(|contact| &contact.worker).collect();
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

fn missing_ranks(applicants: &BTreeMap<Incarnation, Contact>, size: u32) -> String {
    let is_missing = |rank: &u32| applicants.values().all(|contact| contact.worker.rank() != *rank);
    let missing: Vec<_> = (0..size)
        .filter(is_missing)
        .take(RANKS_LISTED)
        .map(|rank| format!("rank {rank}"))
        .collect();
    let more = if missing.len() == RANKS_LISTED { ", …" } else { "" };
    format!("missing are {}{more}", missing.join(", "))
}

/// Adds a member to an open group. All the others know of it before it learns of them.
async fn admit(group: &Arc<GroupState>, contact: Contact) -> Result<()> {
    let _turn = group.host.turn.lock().await;
    if group.is_shutting_down() {
        return Err(Error::new(ErrorKind::Connection, "the group's host is shutting down"));
    }
    let newcomer = &contact.worker;
    let clashes = |member: &WorkerInfo| {
        member != newcomer && (member.name() == newcomer.name() || member.rank() == newcomer.rank())
    };
    for rival in group.peers.contacts().into_iter().map(|contact| contact.worker).filter(clashes) {
        // It may be the newcomer's predecessor, whose death has not been noticed yet.
        if group.calls.deliver(&rival, PING, ()).await.is_ok() {
            return Err(Error::invalid(format!(
                "{newcomer} cannot join: {rival} has that name or rank"
            )));
        }
        change_everywhere(group, Change::Died(rival)).await;
    }
    let peer = group.peers.get_or_insert(newcomer);
    peer.check_present()?;
    let (members, joined) = (group.peers.members(), Change::Joined(contact.clone()));
    roster::tell(group, &members, &joined).await;
    roster::apply(group, joined);
    roster::tell(group, std::slice::from_ref(&peer), &Change::Welcome(group.peers.contacts()))
        .await;
    if peer.check_present().is_err() {
        // It died before it was on the roster here, so `on_peer_gone` told nobody.
        group.peers.remove_member(newcomer);
        roster::tell(group, &members, &Change::Died(newcomer.clone())).await;
    }
    Ok(())
}

async fn change_everywhere(group: &Arc<GroupState>, change: Change) {
    roster::apply(group, change.clone());
    roster::tell(group, &group.peers.members(), &change).await;
}

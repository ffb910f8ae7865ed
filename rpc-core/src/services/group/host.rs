//! Rank 0's side of the meeting point.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::description::Membership;
use super::roster::{self, Change, PING};
use super::uninterrupted;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};
use crate::kernel::latch::Latch;
use crate::kernel::runtime::{deadline_after, until};
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;
use crate::services::calls::outgoing::deliver;
use crate::services::node::Node;

/// How many ranks an error lists.
const RANKS_LISTED: usize = 64;

/// The roster comes in a call of its own, so that the host knows when each member has it.
pub(super) const JOIN: RemoteFn<Application, ()> = RemoteFn::new("gradwire.group.join").quiet();
pub(super) const LEAVE: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.leave").quiet();

#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    pub(super) contact: Contact,
    pub(super) membership: Membership,
    pub(super) patience: Duration,
}

#[derive(Default)]
pub(super) struct Host {
    applicants: Mutex<BTreeMap<Incarnation, Contact>>,
    /// All the members of a fixed group, or why it will not form. Set under the lock above.
    gathered: Latch<Result<Vec<Contact>>>,
    /// Held while the roster changes, so that changes take effect one at a time.
    pub(super) turn: futures_util::lock::Mutex<()>,
}

pub(super) fn serve(functions: &mut Functions) {
    functions.add(JOIN, |call, application| async move {
        Ok(consider(call.node(), application).await?)
    });
    functions.add(LEAVE, |call, ()| async move {
        let leaver = call.caller().clone();
        let see_off = |node: Arc<Node>| async move {
            let _turn = node.group.host.turn.lock().await;
            change_everywhere(&node, Change::Left(leaver)).await;
            Ok(())
        };
        Ok(uninterrupted(call.node(), see_off).await?)
    });
}

/// Starts a group with this worker as its rank 0.
pub(super) async fn found(
    node: &Arc<Node>,
    contact: Contact,
    deadline: Option<Instant>,
) -> Result<()> {
    let contacts = match node.group.membership {
        Membership::Fixed { size } => gather(node, contact, size, deadline).await?,
        Membership::Open | Membership::Visitor => vec![contact],
    };
    let _turn = node.group.host.turn.lock().await;
    change_everywhere(node, Change::Welcome(contacts)).await;
    Ok(())
}

async fn consider(node: &Arc<Node>, application: Application) -> Result<()> {
    let Application { contact, membership, patience } = application;
    if node.info.rank() != 0 {
        return Err(Error::invalid(format!(
            "{} is not rank 0, which hosts the meeting point",
            node.info
        )));
    }
    match (node.group.membership, membership) {
        (_, Membership::Visitor) => {
            node.group.joined().await?;
            let visitor = [node.peers.get_to_know(&contact.worker)];
            roster::tell(node, &visitor, &Change::Welcome(node.peers.contacts())).await;
            Ok(())
        }
        (Membership::Open, Membership::Open) => {
            node.group.joined().await?;
            uninterrupted(node, |node| async move { admit(&node, contact).await }).await
        }
        (Membership::Fixed { size }, _) if membership == node.group.membership => {
            gather(node, contact, size, deadline_after(node.runtime().now(), Some(patience)))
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
    node: &Node,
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
    let host = &node.group.host;
    let _waiting = Waiting(host, contact.worker.incarnation());
    host.enter(contact, size)?;
    if until(node.runtime(), deadline, host.gathered.wait()).await.is_none() {
        let applicants = host.applicants.lock();
        let message =
            format!("timed out waiting for the group: {}", missing_ranks(&applicants, size));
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
async fn admit(node: &Arc<Node>, contact: Contact) -> Result<()> {
    let _turn = node.group.host.turn.lock().await;
    if node.group.is_shutting_down() {
        return Err(Error::new(ErrorKind::Connection, "the group's host is shutting down"));
    }
    let newcomer = &contact.worker;
    let clashes = |member: &WorkerInfo| {
        member != newcomer && (member.name() == newcomer.name() || member.rank() == newcomer.rank())
    };
    for rival in node.peers.contacts().into_iter().map(|contact| contact.worker).filter(clashes) {
        // It may be the newcomer's predecessor, whose death has not been noticed yet.
        if deliver(node, &rival, PING, ()).await.0.is_ok() {
            return Err(Error::invalid(format!(
                "{newcomer} cannot join: {rival} has that name or rank"
            )));
        }
        change_everywhere(node, Change::Died(rival)).await;
    }
    let ledger = node.peers.get_to_know(newcomer);
    ledger.check_present()?;
    let (members, joined) = (node.peers.members(), Change::Joined(contact.clone()));
    roster::tell(node, &members, &joined).await;
    roster::apply(node, joined);
    roster::tell(node, std::slice::from_ref(&ledger), &Change::Welcome(node.peers.contacts()))
        .await;
    if ledger.check_present().is_err() {
        // It died before it was on the roster here, when its death was nobody's business.
        node.peers.retire(newcomer);
        roster::tell(node, &members, &Change::Died(newcomer.clone())).await;
    }
    Ok(())
}

async fn change_everywhere(node: &Arc<Node>, change: Change) {
    roster::apply(node, change.clone());
    roster::tell(node, &node.peers.members(), &change).await;
}

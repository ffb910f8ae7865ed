//! The workers that meet in a collective, and the short name by which messages refer to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::GroupState;
use super::agreement::message::{Rounds, ViewId};
use super::tree::{self, Branch};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::services::peer_state::PeerState;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Barrier,
    AllGather,
    Sync,
    Shutdown,
}

impl Purpose {
    /// Its place in [`Rounds`]. Only a fixed group, which has no changes, shuts down together.
    pub(super) fn index(self) -> usize {
        (self as usize).min(2)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum SetName {
    /// All the members of a view of a changing group.
    View(ViewId),
    Digest([u64; 2]),
}

/// Every member counts the rounds of each purpose, so their numbers agree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RoundId {
    pub(super) number: u64,
    pub(super) step: u8,
    pub(super) purpose: Purpose,
    pub(super) set: SetName,
}

/// The members of a set, for a receiver that may not know it by its digest.
pub(super) type Listing = Option<Vec<Incarnation>>;

pub(super) struct Set {
    pub(super) name: SetName,
    /// By rank.
    pub(super) members: Vec<Arc<PeerState>>,
    /// This worker's place.
    pub(super) branch: Branch,
    is_star: bool,
    /// Why its members can never meet.
    defect: Option<Error>,
    /// Once its view has ended: the rounds that may still finish, and why the others may not.
    end: Mutex<Option<(Rounds, Error)>>,
}

impl Set {
    /// If some members `are_parted` from each other, all meet at the first, which reaches them all.
    /// So they do if two only dial.
    pub(super) fn new(
        name: SetName,
        members: Vec<Arc<PeerState>>,
        me: &WorkerInfo,
        are_parted: bool,
    ) -> Result<Arc<Self>> {
        let position = members.iter().position(|member| member.info == *me).ok_or_else(|| {
            Error::invalid(format!("{me} is not among the workers that are to meet"))
        })?;
        let mut diallers = members.iter().filter(|it| it.dial_only.load(SeqCst)).map(|it| &it.info);
        let two_diallers = diallers.next().zip(diallers.next());
        let defect = two_diallers.filter(|(first, _)| **first == members[0].info).map(|(a, b)| {
            Error::invalid(format!(
                "{a} and {b} both only dial, and workers meet at the lowest of their ranks"
            ))
        });
        let is_star = are_parted || two_diallers.is_some() || tree::is_star(members.len());
        let place = if is_star { Branch::of_star } else { Branch::new };
        let branch = place(position, members.len());
        Ok(Arc::new(Self { name, members, branch, is_star, defect, end: Mutex::default() }))
    }

    pub(super) fn at(&self, position: usize) -> &WorkerInfo {
        &self.members[position].info
    }

    pub(super) fn is_star(&self) -> bool {
        self.is_star
    }

    pub(super) fn listing(&self) -> Listing {
        let members = self.members.iter().map(|member| member.info.incarnation());
        matches!(self.name, SetName::Digest(_)).then(|| members.collect())
    }

    /// This worker's own position and its children's: those that arrive here.
    pub(super) fn arrivals(&self) -> impl Iterator<Item = usize> {
        let children = self.branch.children.iter().map(|subtree| subtree.start);
        [self.branch.position].into_iter().chain(children)
    }

    /// Those whose end this worker must notice.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = &Arc<PeerState>> {
        self.arrivals().chain(self.branch.parent).map(|position| &self.members[position])
    }

    /// Fails if the round can never finish.
    pub(super) fn check(&self, round: &RoundId) -> Result<()> {
        self.defect.clone().map_or(Ok(()), Err)?;
        // Only the root's opinion of distant members counts, as in a star.
        match self.branch.parent {
            None => self.members.iter().try_for_each(|member| member.check_present())?,
            Some(_) => (self.neighbours().chain(self.members.first()))
                .try_for_each(|member| member.check_present())?,
        }
        match &*self.end.lock() {
            Some((through, cause)) if round.number > through[round.purpose.index()] => {
                Err(cause.clone())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn end(&self, finish_through: Rounds, cause: &Error) {
        *self.end.lock() = Some((finish_through, cause.clone()));
    }
}

/// The sets that go by a digest, each with how many rounds of each purpose this worker has begun in it.
#[derive(Default)]
pub(super) struct Sets(Mutex<BTreeMap<SetName, Counted>>);

type Counted = (Arc<Set>, BTreeMap<Purpose, u64>);

impl Sets {
    /// The set of `members`, in any order.
    pub(super) fn of(&self, mut members: Vec<Arc<PeerState>>, me: &WorkerInfo) -> Result<Arc<Set>> {
        members.sort_by(|a, b| a.info.cmp(&b.info));
        members.dedup_by(|a, b| a.info == b.info);
        let ids = members.iter().map(|member| member.info.incarnation().0.to_le_bytes());
        let digest: [u8; 32] = ids.fold(Sha256::new(), Sha256::chain_update).finalize().into();
        let words = digest.as_chunks().0;
        let name = SetName::Digest([words[0], words[1]].map(u64::from_le_bytes));
        let mut sets = self.0.lock();
        if let Some((set, _)) = sets.get(&name) {
            return Ok(set.clone());
        }
        let set = Set::new(name, members, me, false)?;
        sets.insert(name, (set.clone(), BTreeMap::new()));
        Ok(set)
    }

    /// Counts one more round, and gives its number.
    pub(super) fn begin(&self, set: &Arc<Set>, purpose: Purpose) -> u64 {
        let mut sets = self.0.lock();
        let (_, begun) = sets.entry(set.name).or_insert_with(|| (set.clone(), BTreeMap::new()));
        let number = begun.entry(purpose).or_default();
        *number += 1;
        *number
    }

    /// Forgets each set that has `former` in it.
    pub(super) fn forget(&self, former: &WorkerInfo) {
        self.0.lock().retain(|_, (set, _)| set.members.iter().all(|it| it.info != *former));
    }
}

impl GroupState {
    /// The set that a peer means, or `None` if it has to list the members.
    pub(super) async fn find_set(
        &self,
        name: SetName,
        listing: Listing,
    ) -> Result<Option<Arc<Set>>> {
        self.joined().await?;
        if let SetName::View(view) = name {
            return self.views.set_of(view).await.map(Some);
        }
        let known = self.collectives.sets.0.lock().get(&name).map(|(set, _)| set.clone());
        let (None, Some(listing)) = (&known, listing) else { return Ok(known) };
        let stranger = || {
            Error::new(ErrorKind::UnknownWorker, "one of the workers that are to meet is unknown")
        };
        let members = listing.iter().map(|member| self.peers.known(*member).ok_or_else(stranger));
        self.collectives.sets.of(members.collect::<Result<_>>()?, &self.info).map(Some)
    }
}

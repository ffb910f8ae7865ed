//! Every worker that this one knows, and which of them are members of the group.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use event_listener::Event;
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

use super::peer_state::PeerState;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};

/// How many former peers are remembered, so that calls to them can say how they ended.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(crate) struct Peers {
    directory: RwLock<Directory>,
    someone_gone: Event,
}

#[derive(Default)]
struct Directory {
    known: FxHashMap<Incarnation, Arc<PeerState>>,
    members_by_rank: BTreeMap<u32, (Arc<PeerState>, Contact)>,
    members_by_name: FxHashMap<String, Arc<PeerState>>,
    former: VecDeque<Incarnation>,
    /// The former peers before those. That one is gone never changes back.
    forgotten: FxHashSet<Incarnation>,
}

impl Peers {
    pub(crate) fn known(&self, incarnation: Incarnation) -> Option<Arc<PeerState>> {
        self.directory.read().known.get(&incarnation).cloned()
    }

    pub(crate) fn get_or_insert(&self, peer: &WorkerInfo) -> Arc<PeerState> {
        self.known(peer.incarnation()).unwrap_or_else(|| {
            let Directory { known, forgotten, .. } = &mut *self.directory.write();
            if forgotten.contains(&peer.incarnation()) {
                return PeerState::long_gone(peer);
            }
            known.entry(peer.incarnation()).or_insert_with(|| PeerState::new(peer.clone())).clone()
        })
    }

    pub(crate) fn is_gone(&self, peer: Incarnation) -> bool {
        let directory = self.directory.read();
        let state = directory.known.get(&peer);
        state.map_or_else(
            || directory.forgotten.contains(&peer),
            |state| state.check_present().is_err(),
        )
    }

    pub(crate) fn all_known(&self) -> Vec<Arc<PeerState>> {
        self.directory.read().known.values().cloned().collect()
    }

    pub(crate) fn named(&self, name: &str) -> Result<Arc<PeerState>> {
        let found = self.directory.read().members_by_name.get(name).cloned();
        found.ok_or_else(|| unknown(format!("no member of the group is named {name:?}")))
    }

    pub(crate) fn ranked(&self, rank: u32) -> Result<Arc<PeerState>> {
        let found = self.directory.read().members_by_rank.get(&rank).map(|member| member.0.clone());
        found.ok_or_else(|| unknown(format!("no member of the group has rank {rank}")))
    }

    pub(crate) fn described(&self, peer: &WorkerInfo) -> Result<Arc<PeerState>> {
        match self.known(peer.incarnation()) {
            Some(state) if !state.superseded.load(Ordering::Relaxed) => Ok(state),
            None if self.named(peer.name()).is_err() => {
                Err(unknown(format!("{peer} is not a member of this group")))
            }
            _ => {
                let message = format!("{peer} is stale: another worker has that name now");
                Err(Error::new(ErrorKind::Stale, message))
            }
        }
    }

    /// The members, by rank.
    pub(crate) fn members(&self) -> Vec<Arc<PeerState>> {
        self.directory.read().members_by_rank.values().map(|member| member.0.clone()).collect()
    }

    pub(crate) fn contacts(&self) -> Vec<Contact> {
        self.directory.read().members_by_rank.values().map(|member| member.1.clone()).collect()
    }

    pub(crate) fn add_members(&self, contacts: Vec<Contact>) {
        let states = Vec::from_iter(contacts.iter().map(|it| self.get_or_insert(&it.worker)));
        let Directory { known, members_by_rank, members_by_name, .. } =
            &mut *self.directory.write();
        let added = FxHashMap::from_iter(states.iter().map(|it| (it.info.name(), &it.info)));
        for other in known.values() {
            if let Some(&added) = added.get(other.info.name()) {
                other.superseded.store(other.info != *added, Ordering::Relaxed);
            }
        }
        for (state, contact) in states.iter().zip(contacts) {
            members_by_name.insert(state.info.name().to_owned(), state.clone());
            members_by_rank.insert(state.info.rank(), (state.clone(), contact));
        }
    }

    pub(crate) fn is_member(&self, peer: &WorkerInfo) -> bool {
        self.ranked(peer.rank()).is_ok_and(|member| member.info == *peer)
    }

    /// Takes `peer` off the roster if it is there, and lets it be forgotten in time.
    pub(crate) fn remove_member(&self, peer: &WorkerInfo) {
        let mut directory = self.directory.write();
        if directory.members_by_rank.get(&peer.rank()).is_some_and(|member| member.0.info == *peer)
        {
            directory.members_by_rank.remove(&peer.rank());
            directory.members_by_name.remove(peer.name());
        }
        directory.former.push_back(peer.incarnation());
        if directory.former.len() > REMEMBERED
            && let Some(oldest) = directory.former.pop_front()
        {
            directory.known.remove(&oldest);
            directory.forgotten.insert(oldest);
        }
    }

    pub(crate) fn note_someone_gone(&self) {
        self.someone_gone.notify(usize::MAX);
    }

    /// Waits until one of `peers` is gone, and says how.
    pub(crate) async fn first_gone(&self, peers: &[Arc<PeerState>]) -> Error {
        loop {
            let someone_gone = self.someone_gone.listen();
            if let Err(error) = peers.iter().try_for_each(|peer| peer.check_present()) {
                return error;
            }
            someone_gone.await;
        }
    }
}

fn unknown(message: String) -> Error {
    Error::new(ErrorKind::UnknownWorker, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_stays_gone_however_many_go_after_it() {
        let worker = |number| WorkerInfo::new("w", 1, Incarnation(number)).unwrap();
        let peers = Peers::default();
        for gone in (0..=REMEMBERED as u64).map(worker) {
            peers.get_or_insert(&gone);
            peers.remove_member(&gone);
        }
        assert!(peers.is_gone(Incarnation(0)) && !peers.is_gone(Incarnation(u64::MAX)));
        assert!(peers.get_or_insert(&worker(0)).check_present().is_err());
        assert_eq!(peers.all_known().len(), REMEMBERED);
    }
}

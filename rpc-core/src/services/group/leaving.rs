//! Leaving an open group.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::GroupState;
use super::host::LEAVE;
use super::roster::{self, Change};

impl GroupState {
    /// Has every member take this worker off its roster: through rank 0, or else directly.
    pub(crate) async fn leave_roster(self: &Arc<Self>) {
        let host = self.peers.ranked(0).ok().filter(|host| host.info != self.info);
        match host {
            Some(host) if self.calls.deliver(&host.info, LEAVE, ()).await.is_ok() => {}
            _ => self.tell_of_leaving().await,
        }
        // Where any member admits, one may have put this worker on a newcomer's roster meanwhile. It
        // told this worker of that newcomer first, and from now on it does so no more.
        if self.host.admits.load(Ordering::SeqCst) {
            self.tell_of_leaving().await;
        }
    }

    async fn tell_of_leaving(self: &Arc<Self>) {
        let _turn = self.host.turn.lock().await;
        roster::tell(self, &self.peers.members(), &Change::Left(self.info.clone())).await;
    }
}

//! Leaving an open group.

use std::sync::Arc;

use super::GroupState;
use super::host::LEAVE;
use super::roster::{self, Change};

impl GroupState {
    /// Has every member take this worker off its roster: through rank 0, or else directly.
    pub(crate) async fn leave_roster(self: &Arc<Self>) {
        if let Some(host) = self.peers.ranked(0).ok().filter(|host| host.info != self.info)
            && self.calls.deliver(&host.info, LEAVE, ()).await.is_ok()
        {
            return;
        }
        let _turn = self.host.turn.lock().await;
        roster::tell(self, &self.peers.members(), &Change::Left(self.info.clone())).await;
    }
}

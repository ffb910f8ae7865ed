//! A member of a changing group that only serves, and how it is told to stop.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::select;

use super::description::Membership;
use super::{GroupState, roster};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::Functions;

const STOP: RemoteFn<(), ()> = RemoteFn::new("gradwire.group.stop").quiet();

pub(super) fn serve(group: &Arc<GroupState>, functions: &mut Functions) {
    functions.add_with(group, STOP, |group, _, ()| async move {
        group.asked_to_stop.set(());
        Ok(())
    });
}

impl GroupState {
    pub(crate) async fn ask_to_stop(&self, member: &WorkerInfo) -> Result<()> {
        if !self.membership.changes() {
            let message = "only a member of an open group, or an elastic one, can ask another to stop: \
                           a fixed group stops when all its members shut down";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        // A call to itself could be cut short by the stop that it asks for.
        if *member == self.info {
            self.tasks.check_running()?;
            self.asked_to_stop.set(());
            return Ok(());
        }
        match self.calls.deliver(member, STOP, ()).await {
            // It may be quicker to go than to answer.
            Err(error) if matches!(error.kind(), ErrorKind::Connection | ErrorKind::NotRunning) => {
                self.tasks.check_running()
            }
            outcome => outcome,
        }
    }

    pub(crate) async fn stopped(&self) {
        let mut events = self.events.subscribe();
        while events.next().await.is_some() {}
    }

    /// Waits until this worker is asked to stop, has stopped, or can never be called again.
    pub(crate) async fn end_of_service(self: &Arc<Self>) {
        let mut events = self.events.subscribe();
        let admits = self.host.admits();
        let deserted = async {
            while admits || self.peers.members().iter().any(|member| member.info != self.info) {
                // Once it is out of the view, nobody tells this worker of the others' deaths.
                if self.peers.ranked(0).is_err() && !admits {
                    self.peers.members().iter().for_each(|member| roster::watch(self, member));
                }
                if events.next().await.is_none() {
                    break;
                }
            }
        };
        let (asked, deserted) = (pin!(self.asked_to_stop.wait()), pin!(deserted));
        let ended = select(asked, deserted);
        match self.membership {
            Membership::Elastic { .. } => _ = select(ended, pin!(self.views.closed())).await,
            _ => _ = ended.await,
        }
    }
}

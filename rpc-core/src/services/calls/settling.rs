//! A call is *settled* once it has ended and the references in its reply have been claimed.
//!
//! Only the caller knows when that is, and others ask it.

use std::sync::Arc;

use super::Calls;
use super::function::RemoteFn;
use super::handler::Functions;
use crate::kernel::activity::ActivityId;
use crate::kernel::identity::WorkerInfo;
use crate::services::peer_state::PeerState;
use crate::services::wire::coding::Reference;

/// Answered once the callee's call of that id to the caller is settled.
const SETTLED: RemoteFn<ActivityId, ()> = RemoteFn::new("gradwire.ref.settled").control();

pub(crate) fn serve(calls: &Arc<Calls>, functions: &mut Functions) {
    functions.add_with(calls, SETTLED, |calls, call, id| async move {
        Ok(calls.peers.get_or_insert(call.caller()).settled(id).await?)
    });
}

/// Waits until the owners have answered the claims of references that have just arrived.
pub(crate) async fn all_confirmed(received: Vec<Arc<dyn Reference>>) {
    for reference in received {
        reference.confirmed().await;
    }
}

impl Calls {
    /// Waits until `caller` has settled its `call` to this worker, or is gone.
    pub(crate) async fn settled_by(self: &Arc<Self>, caller: &WorkerInfo, call: ActivityId) {
        let _ = self.deliver(caller, SETTLED, call).await;
    }

    /// Keeps the references in the reply to `caller`'s `call` until it has claimed its own.
    pub(crate) fn lend(
        self: &Arc<Self>,
        caller: &WorkerInfo,
        call: ActivityId,
        lent: Vec<Arc<dyn Reference>>,
    ) {
        if lent.is_empty() {
            return;
        }
        let (calls, caller) = (self.clone(), caller.clone());
        self.tasks.spawn_internal(async move {
            calls.settled_by(&caller, call).await;
            drop(lent);
        });
    }

    /// Settles a call once the references in its reply are confirmed, or this worker stops.
    pub(super) fn settle_after(
        &self,
        callee: &Arc<PeerState>,
        call: ActivityId,
        received: Vec<Arc<dyn Reference>>,
    ) {
        if received.is_empty() {
            return callee.settle(call);
        }
        let settle = SettleOnDrop(callee.clone(), call);
        self.tasks.spawn_internal(async move {
            all_confirmed(received).await;
            drop(settle);
        });
    }
}

struct SettleOnDrop(Arc<PeerState>, ActivityId);

impl Drop for SettleOnDrop {
    fn drop(&mut self) {
        self.0.settle(self.1);
    }
}

//! A holder's side of a reference: one copy, which the owner counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::{CLAIM, RefId, release};
use crate::kernel::error::Result;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;
use crate::services::calls::outgoing::deliver;
use crate::services::node::Node;

pub(crate) struct Claim {
    pub(super) node: Arc<Node>,
    pub(super) id: RefId,
    pub(super) owner: WorkerInfo,
    pub(super) serial: u64,
    /// The owner's answer: to the request that creates the value, or else to [`CLAIM`].
    pub(super) status: Latch<Result<()>>,
    /// Whether a message that makes this claim may still be on its way.
    in_transit: AtomicBool,
}

impl Claim {
    /// A claim that the caller is about to make, and [`conclude`](Self::conclude).
    pub(super) fn new(node: &Arc<Node>, id: RefId, owner: WorkerInfo, serial: u64) -> Arc<Self> {
        let (status, in_transit) = (Latch::default(), AtomicBool::new(true));
        let claim = Arc::new(Self { node: node.clone(), id, owner, serial, status, in_transit });
        node.references.hold(&claim);
        claim
    }

    /// Claims a reference that has just arrived. It can be used at once, since the sender keeps its own.
    pub(super) fn make(node: &Arc<Node>, id: RefId, owner: WorkerInfo) -> Arc<Self> {
        struct Unanswered(Arc<Claim>);
        impl Drop for Unanswered {
            fn drop(&mut self) {
                self.0.status.set(self.0.node.tasks.check_running());
            }
        }
        let claim = Self::new(node, id, owner, node.references.next_serial());
        let unanswered = Unanswered(claim.clone());
        node.tasks.spawn_chore(async move {
            let claim = &unanswered.0;
            let (answer, repeated) =
                deliver(&claim.node, &claim.owner, CLAIM, (id, claim.serial)).await;
            claim.conclude(repeated || answer.is_err(), answer);
            drop(unanswered);
        });
        claim
    }

    pub(super) fn conclude(&self, in_transit: bool, status: Result<()>) {
        self.in_transit.store(in_transit, SeqCst);
        self.status.set(status);
    }

    fn release(&self) {
        if !self.node.references.let_go(self.serial) || self.node.tasks.check_running().is_err() {
            return;
        }
        let notice = (self.id, self.serial, self.in_transit.load(SeqCst));
        release::send(&self.node, &self.owner, notice);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

/// Releases every reference that the program still holds, as part of shutting down.
pub(crate) fn release_all(node: &Node) {
    node.references.held().iter().for_each(|claim| claim.release());
}

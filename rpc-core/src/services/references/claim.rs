//! A holder's side of a reference: one copy, which the owner counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::id::CopyNumber;
use super::{CLAIM, RefId, References, release};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;
use crate::kernel::runtime::BoxFuture;
use crate::services::wire::coding::Reference;

/// How often a claim is sent. Unlike a release it can be given up: its copy then fails when it is
/// used, and a handler that waits for it can start.
const CLAIM_ATTEMPTS: usize = 16;

pub(crate) struct Claim {
    pub(super) references: Arc<References>,
    pub(super) id: RefId,
    pub(super) owner: WorkerInfo,
    pub(super) number: CopyNumber,
    /// The owner's answer: to the request that creates the value, or else to [`CLAIM`].
    pub(super) status: Latch<Result<()>>,
    /// Whether a message that makes this claim may still be on its way.
    in_transit: AtomicBool,
}

impl Claim {
    /// A claim that the caller is about to make. It sets the status when that is known.
    pub(super) fn new(
        references: &Arc<References>,
        id: RefId,
        owner: WorkerInfo,
        number: CopyNumber,
    ) -> Arc<Self> {
        let (status, in_transit) = (Latch::default(), AtomicBool::new(true));
        let claim = Arc::new(Self {
            references: references.clone(),
            id,
            owner,
            number,
            status,
            in_transit,
        });
        references.table.hold(&claim);
        claim
    }

    /// Claims a reference that has just arrived. It can be used at once, since the sender keeps its own.
    pub(super) fn make(references: &Arc<References>, id: RefId, owner: WorkerInfo) -> Arc<Self> {
        struct Unanswered(Arc<Claim>);
        impl Drop for Unanswered {
            fn drop(&mut self) {
                self.0.status.set(self.0.references.tasks.check_running());
            }
        }
        let claim = Self::new(references, id, owner, references.table.ids.next_copy());
        let unanswered = Unanswered(claim.clone());
        references.tasks.spawn_internal(async move {
            let claim = &unanswered.0;
            let calls = &claim.references.calls;
            let mut attempts = 0;
            let go_on = |error: &Error| {
                attempts += 1;
                // A shortage has been waited out for long already.
                attempts < CLAIM_ATTEMPTS && error.kind() != ErrorKind::Overloaded
            };
            let delivery =
                calls.deliver_while(&claim.owner, CLAIM, (id, claim.number), go_on).await;
            if !delivery.was_repeated && delivery.outcome.is_ok() {
                claim.mark_delivered();
            }
            claim.status.set(delivery.outcome);
            drop(unanswered);
        });
        claim
    }

    /// Notes that no message that makes this claim is on its way any more.
    pub(super) fn mark_delivered(&self) {
        self.in_transit.store(false, SeqCst);
    }

    fn release(&self) {
        if !self.references.table.let_go(self.number)
            || self.references.tasks.check_running().is_err()
        {
            return;
        }
        let notice = (self.id, self.number, self.in_transit.load(SeqCst));
        release::send(&self.references, &self.owner, notice);
    }
}

impl Reference for Claim {
    fn confirmed(&self) -> BoxFuture<'_, ()> {
        // A claim that failed says so when the reference is used.
        Box::pin(async { _ = self.status.wait().await })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

impl References {
    /// Releases every reference that the program still holds, as part of shutting down.
    pub(crate) fn release_all(&self) {
        self.table.held().iter().for_each(|claim| claim.release());
    }
}

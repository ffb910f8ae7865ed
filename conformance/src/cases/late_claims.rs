//! A claim that its owner is still handling when its holder dies.

use std::sync::Arc;

use gradwire_core::{Ambient, CallInfo, Extension, Message, Result, Worker, WorkerInfo, block_on};

use super::probe::*;
use crate::harness::{Case, Gate, Outcome, Rig, case, eventually, family};

pub(super) fn cases() -> Vec<Case> {
    // An outside agent need not notice a death while a thread of the executor is blocked.
    family("deaths", [case!(claim_of_a_dead_holder_is_ignored, "REF-28").needs_transport()])
}

/// Stalls a claim after its admission, as a thread that is descheduled would, until a peer is gone.
#[derive(Default)]
struct StallClaim {
    admitted: Gate,
    gone: Gate,
}

impl Extension for StallClaim {
    fn on_request(&self, call: &CallInfo<'_>, _: &mut Message) -> Result<Option<Arc<dyn Ambient>>> {
        if call.function == "gradwire.ref.claim" {
            self.admitted.open();
            block_on(self.gone.opened());
        }
        Ok(None)
    }

    fn on_peer_gone(&self, _: &Worker, _: &WorkerInfo) {
        self.gone.open();
    }
}

async fn claim_of_a_dead_holder_is_ignored(rig: &Rig) -> Outcome {
    let stall = Arc::new(StallClaim::default());
    let (probe, [a, b]) = probed_with(rig, |builder| builder.extension(stall.clone())).await?;
    let reference = a.share(probe.track(1));
    let call = a.call("b", READ, reference.clone());
    stall.admitted.opened().await;
    b.stop();
    assert!(call.await.is_err(), "a stopped worker has fetched the value");
    eventually("the claim has been handled", || count(&a, ACTIVE) == 0).await?;
    assert_eq!(count(&a, HOLDERS), 0, "a dead worker is counted as a holder");
    drop(reference);
    probe.freed.reached(1).await;
    Ok(())
}

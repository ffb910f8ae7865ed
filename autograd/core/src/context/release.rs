//! How a context comes to a worker, and how it is sure to leave again.
//!
//! Each worker tells those to which it carried a context when that closes. The worker whose request
//! first brought it here is therefore its *sponsor*. If the sponsor is lost, this worker reports to
//! the opener instead; if the opener is lost, the context ends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::{Builder, Error, ErrorKind, RemoteFn, Result, Worker, WorkerInfo};

use super::closed::OpenContexts;
use super::headers::Origin;
use super::record::Recorded;
use super::state::WorkerState;
use super::tape::{Closing, Tape};
use super::unreleased::Unreleased;
use crate::engine::{Engine, on_large_stack};
use crate::ids::{ContextId, ContextSerial};

/// "This context has closed."
const RELEASE: RemoteFn<Origin, ()> = RemoteFn::new("gradwire.grad.release").control();
/// To an opener: "tell me yourself when these close. Which of your contexts are open?"
const ENROL: RemoteFn<Vec<ContextSerial>, OpenContexts> =
    RemoteFn::new("gradwire.grad.enrol").control();
/// "I have lost the opener of these contexts, so do not rely on me."
const RESIGN: RemoteFn<(WorkerInfo, Vec<ContextSerial>), ()> =
    RemoteFn::new("gradwire.grad.resign").control();

/// A release waits for a request to ride on, and then for its reply, for up to this long each.
const RIDE_PAUSE: Duration = Duration::from_millis(2);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) fn serve<E: Engine>(builder: Builder) -> Builder {
    builder
        .serve(RELEASE, |cx, (opener, serial)| async move {
            // Only the end of its body closes one of this worker's own.
            if opener != *cx.worker().info() {
                WorkerState::<E>::of(cx.worker())?.release(
                    cx.worker(),
                    &opener,
                    serial,
                    Some(cx.caller()),
                );
            }
            Ok(())
        })
        .serve(ENROL, |cx, serials| async move {
            let (state, me) =
                (WorkerState::<E>::of(cx.worker())?, cx.worker().info().incarnation());
            // Under one lock, so a context is either closed in the answer or will tell the caller.
            let table = state.table.lock();
            for tape in
                serials.into_iter().filter_map(|serial| table.get(ContextId { opener: me, serial }))
            {
                tape.with(|recorded| recorded.add_callee(cx.caller()))?;
            }
            Ok(table.own_contexts(me))
        })
        .serve(RESIGN, |cx, (opener, serials)| async move {
            if opener != *cx.worker().info() {
                enrol::<E>(cx.worker(), opener, serials);
            }
            Ok(())
        })
}

impl<E: Engine> WorkerState<E> {
    /// The context that a request from `caller` runs in: none, if that has closed.
    pub(super) fn admit(
        &self,
        worker: &Worker,
        (opener, serial): Origin,
        caller: &WorkerInfo,
    ) -> Result<Option<Arc<Tape<E>>>> {
        let id = ContextId { opener: opener.incarnation(), serial };
        let mut table = self.table.lock();
        let known = table.get(id);
        if known.is_some() || opener == *worker.info() {
            return Ok(known);
        }
        let tape = Tape::new(opener, serial, &self.update_log);
        let joined = table.join(tape.clone(), caller.incarnation());
        drop(table);
        // Asked after joining, so that a departure is noticed either here or by `peer_gone`.
        if worker.is_gone(&tape.opener) {
            self.peer_gone(worker, &tape.opener);
            // Others may still reach the opener. Running the call would lose its gradients silently.
            let message = format!("the gradient context {id} has lost its opener {}", tape.opener);
            return Err(Error::new(ErrorKind::Stale, message));
        }
        if *caller != tape.opener && worker.is_gone(caller) {
            self.peer_gone(worker, caller);
        }
        Ok(joined.then_some(tape))
    }

    /// Closes a context here, and tells the workers that this one carried it to.
    pub(crate) fn release(
        &self,
        worker: &Worker,
        opener: &WorkerInfo,
        serial: ContextSerial,
        told_by: Option<&WorkerInfo>,
    ) {
        let id = ContextId { opener: opener.incarnation(), serial };
        let could_return = opener != worker.info() && !worker.is_gone(opener);
        let mut table = self.table.lock();
        let tape = table.remove(id);
        // Even if it has not come yet: a release can overtake the request that brings its context.
        let too_many_gaps = could_return && table.mark_closed(id, || worker.roster());
        drop(table);
        if too_many_gaps {
            enrol::<E>(worker, opener.clone(), Vec::new());
        }
        self.stacks.make_current();
        if let Some(recorded) = tape.and_then(|tape| self.close(worker, &tape, told_by)) {
            // Otherwise each of its tensors would change stacks for itself.
            on_large_stack(|| drop(recorded));
        }
    }

    pub(super) fn peer_gone(&self, worker: &Worker, peer: &WorkerInfo) {
        let mut table = self.table.lock();
        let abandoned = table.forget(peer.incarnation());
        let orphans = table.sponsored_by(peer.incarnation());
        drop(table);
        // Each worker decides for itself who is dead, so those further on are not told to release.
        let mut dependants = BTreeMap::<_, Vec<_>>::new();
        let mut records = Vec::new();
        for tape in abandoned {
            let Some(recorded) = tape.close(Closing::OpenerLost) else { continue };
            for callee in &recorded.callees {
                dependants.entry(callee.clone()).or_default().push(tape.id.serial);
            }
            records.push(recorded);
        }
        if !records.is_empty() {
            // Others have yet to hear of the death, and are not to wait for destructors.
            let stacks = self.stacks.clone();
            let task = worker.spawn(async move {
                stacks.make_current();
                drop(records);
                Ok(())
            });
            task.detach();
        }
        for (callee, serials) in dependants {
            if callee != *peer && callee != *worker.info() {
                worker.deliver(&callee, RESIGN, (peer.clone(), serials)).detach();
            }
        }
        for (opener, serials) in orphans {
            enrol::<E>(worker, opener, serials);
        }
    }

    /// Closes a context whose body has ended, and gives what is left to drop.
    fn close(
        &self,
        worker: &Worker,
        tape: &Tape<E>,
        told_by: Option<&WorkerInfo>,
    ) -> Option<Recorded<E>> {
        let recorded = tape.close(Closing::BodyEnded)?;
        let informed = [Some(worker.info()), Some(&tape.opener), told_by];
        for callee in recorded.callees.iter().filter(|callee| !informed.contains(&Some(callee))) {
            if tape.opener != *worker.info() {
                worker.deliver(callee, RELEASE, (tape.opener.clone(), tape.id.serial)).detach();
            } else {
                self.unreleased
                    .add(callee, tape.id.serial, || release_later(worker, &self.unreleased));
            }
        }
        Some(recorded)
    }
}

/// Each such task sees to one batch, so that none outlasts the work that it belongs to.
fn release_later(worker: &Worker, unreleased: &Arc<Unreleased>) {
    let (handle, unreleased) = (worker.non_owning(), unreleased.clone());
    let task = worker.spawn(async move {
        handle.sleep(RIDE_PAUSE).await;
        let send = |(callee, serial): &(WorkerInfo, ContextSerial)| {
            if unreleased.remove(callee, *serial) {
                handle.deliver(callee, RELEASE, (handle.info().clone(), *serial)).detach();
            }
        };
        let (riding, waiting) = unreleased.take_batch();
        waiting.iter().for_each(send);
        if !riding.is_empty() {
            handle.sleep(RIDE_PAUSE).await;
            riding.iter().for_each(send);
        }
        Ok(())
    });
    task.detach();
}

/// Asks `opener` to sponsor `serials`, and closes what it says has closed.
fn enrol<E: Engine>(worker: &Worker, opener: WorkerInfo, serials: Vec<ContextSerial>) {
    let handle = worker.non_owning();
    let task = worker.spawn(async move {
        let (worker, state) = (&handle, WorkerState::<E>::of(&handle)?);
        let open = loop {
            match worker.deliver(&opener, ENROL, serials.clone()).await {
                _ if worker.is_gone(&opener) => {
                    state.peer_gone(worker, &opener);
                    return Ok(());
                }
                Ok(open) => break open,
                // Its links keep breaking. Either one holds, or it is found dead.
                Err(error) if error.kind() == ErrorKind::Connection => {
                    worker.sleep(RETRY_PAUSE).await
                }
                // It is no member that this worker knows, so nobody will ever say when these close.
                Err(_) => {
                    serials.iter().for_each(|&serial| state.release(worker, &opener, serial, None));
                    break OpenContexts::default();
                }
            }
        };
        let ended = state.table.lock().learn(opener.incarnation(), &open);
        drop(Vec::from_iter(ended.iter().map(|tape| state.close(worker, tape, None))));
        Ok(())
    });
    task.detach();
}

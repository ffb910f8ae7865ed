//! A member leaves an open group while the others never stop calling it.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use gradwire_core::{Builder, RemoteFn, Worker, WorkerInfo};

use crate::faults::Weather;
use crate::witness::Witness;
use crate::workload::Cargo;

/// Takes the call's id, and how many more calls back and forth it is to make.
const BOUNCE: RemoteFn<(u64, u8), Cargo> = RemoteFn::new("bounce");

pub(crate) fn serve(builder: Builder, witness: &Arc<Witness>) -> Builder {
    let witness = witness.clone();
    builder.serve(BOUNCE, move |call, (id, bounces)| {
        let (witness, mut rng) = (witness.clone(), witness.executor.rng());
        async move {
            let _running = witness.start(id, 1);
            call.worker().sleep(Duration::from_micros(rng.u64(..80_000))).await;
            if let Some(left) = bounces.checked_sub(1) {
                drop(call.worker().call(call.caller(), BOUNCE, (witness.next_id(), left)).await);
            }
            witness.succeeded(id);
            Ok(Cargo::new(id, &mut rng))
        }
    })
}

/// The part of `worker`, which may be the one that leaves.
pub(crate) async fn program(
    witness: Arc<Witness>,
    worker: Worker,
    leaver: WorkerInfo,
    weather: Weather,
) {
    let mut rng = witness.executor.rng();
    if *worker.info() != leaver {
        let callers = (0..rng.u8(2..6))
            .map(|_| keep_calling(&witness, &worker, &leaver, weather, rng.fork()));
        join_all(Vec::from_iter(callers)).await;
        return;
    }
    let pause = worker.sleep(Duration::from_micros(rng.u64(..400_000)));
    let own_call = worker.call(0u32, BOUNCE, (witness.next_id(), rng.u8(..4)));
    let (own_call, left) = join(own_call, async {
        pause.await;
        worker.shutdown().await
    })
    .await;
    witness.require(weather == Weather::Deadly || left.is_ok(), || {
        format!("leaving failed: {left:?}")
    });
    witness.require(weather != Weather::Calm || own_call.is_ok(), || {
        "the leaver's own call failed".to_owned()
    });
    witness.record.lock().summary.departures += 1;
}

async fn keep_calling(
    witness: &Witness,
    worker: &Worker,
    leaver: &WorkerInfo,
    weather: Weather,
    mut rng: Rng,
) {
    while worker.ready(leaver).await.is_ok() {
        let id = witness.next_id();
        match worker.call(leaver, BOUNCE, (id, rng.u8(..3))).await {
            Ok(cargo) => {
                witness.require(cargo.is_from(id), || format!("the cargo of call {id} was damaged"))
            }
            Err(error) => {
                let is_lost = weather == Weather::Calm && witness.has_succeeded(id);
                witness.require(!is_lost, || format!("the reply to call {id} was lost: {error}"));
                witness.require(error.may_have_run() || !witness.has_run(id), || {
                    format!("call {id} ran, although its error says that it did not: {error}")
                });
                worker.sleep(Duration::from_millis(5)).await;
            }
        }
    }
}

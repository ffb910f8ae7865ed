//! Streams in the workload: read in part, handed on, dropped, or ended by their producers.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use futures_util::stream;
use gradwire_core::{Builder, Destination, ErrorKind, RRef, RemoteFn, RemoteStream, Worker};
use serde::{Deserialize, Serialize};

use crate::witness::{Tracked, Witness};
use crate::workload::{Actor, Cargo};

const PRODUCE: RemoteFn<Plan, RemoteStream<Item>> = RemoteFn::new("produce");
/// Reads on, and gives back what is left.
const READ: RemoteFn<Reading, Option<Reading>> = RemoteFn::new("read");
const FAILURE: &str = "a producer fails on purpose";

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Plan {
    length: u64,
    fails: bool,
}

#[derive(Serialize, Deserialize)]
struct Item {
    number: u64,
    #[serde(with = "gradwire_core::wire")]
    cargo: Cargo,
    reference: Option<RRef<Tracked>>,
}

#[derive(Serialize, Deserialize)]
struct Reading {
    items: RemoteStream<Item>,
    plan: Plan,
    taken: u64,
}

pub(crate) fn serve(builder: Builder, witness: &Arc<Witness>) -> Builder {
    let actor = |witness: Arc<Witness>| {
        move |worker: &Worker| {
            let (witness, worker, rng) = (witness.clone(), worker.clone(), witness.executor.rng());
            Actor { witness, worker, rng, phase: 0, depth: 1 }
        }
    };
    let (producer, reader) = (actor(witness.clone()), actor(witness.clone()));
    builder
        .serve(PRODUCE, move |call, plan| {
            let items = produce(producer(call.worker()), plan);
            async move { Ok(items) }
        })
        .serve(READ, move |call, reading| {
            let mut actor = reader(call.worker());
            async move { Ok(read(&mut actor, reading).await) }
        })
}

fn produce(actor: Actor, plan: Plan) -> RemoteStream<Item> {
    let worker = actor.worker.clone();
    worker.stream(stream::unfold((actor, 0), move |(mut actor, number)| async move {
        if actor.rng.bool() {
            actor.pause().await;
        }
        if number == plan.length {
            return plan.fails.then(|| (Err(FAILURE.into()), (actor, number)));
        }
        let (witness, worker) = (&actor.witness, &actor.worker);
        let reference =
            (actor.rng.u8(..3) == 0).then(|| worker.keep(witness.track(witness.next_id(), worker)));
        let item = Item { number, cargo: Cargo::new(number, &mut actor.rng), reference };
        Some((Ok(item), (actor, number + 1)))
    }))
}

/// Has someone produce a stream, and takes turns with others at reading it.
pub(crate) async fn consume(actor: &mut Actor) {
    let plan = Plan { length: actor.rng.u64(..10), fails: actor.rng.u8(..4) == 0 };
    let producer = actor.anyone();
    let Ok(items) = actor.worker.call(producer, PRODUCE, plan).await else { return };
    let items = items.with_window(actor.rng.usize(1..6));
    let mut reading = Some(Reading { items, plan, taken: 0 });
    while let Some(rest) = reading.filter(|_| actor.rng.u8(..8) > 0) {
        reading = if actor.rng.bool() {
            read(actor, rest).await
        } else {
            let (to, timeout) = (actor.anyone(), actor.timeout());
            let call = actor.worker.call(to.target().with_timeout(timeout), READ, rest);
            call.await.ok().flatten()
        };
    }
}

/// Takes a few items, and gives the stream back unless it has ended.
async fn read(actor: &mut Actor, mut reading: Reading) -> Option<Reading> {
    let (witness, Plan { length, fails }) = (actor.witness.clone(), reading.plan);
    for _ in 0..actor.rng.u8(..6) {
        let Either::Left((next, _)) = select(reading.items.next(), pin!(actor.pause())).await
        else {
            continue;
        };
        let taken = reading.taken;
        match next {
            Some(Ok(Item { number, cargo, reference })) => {
                witness.require(number == taken && cargo.is_from(taken), || {
                    format!("a stream gave item {number} in place of {taken}, or damaged it")
                });
                witness.record.lock().summary.streamed_items += 1;
                reading.taken += 1;
                check_alive(actor, reference).await;
            }
            Some(Err(error)) if error.message() != FAILURE => {
                // A handler may outlast its call, whose caller has then let go of the stream.
                let may_be_stale = actor.depth > 0 && error.kind() == ErrorKind::Stale;
                let is_excused = may_be_stale || witness.is_anyone_dead();
                witness.require(is_excused, || format!("a stream broke off: {error}"));
                return None;
            }
            end => {
                witness.require((taken, end.is_some()) == (length, fails), || {
                    format!("a stream of {length} items ended wrongly after {taken}")
                });
                return None;
            }
        }
    }
    Some(reading)
}

/// The producer has let go of the item, or soon will.
async fn check_alive(actor: &mut Actor, reference: Option<RRef<Tracked>>) {
    let Some(reference) = reference else { return };
    actor.pause().await;
    let is_stale = reference.created().await.is_err_and(|error| error.kind() == ErrorKind::Stale);
    actor.witness.require(!is_stale || actor.witness.is_anyone_dead(), || {
        format!("{reference} was freed on its way through a stream")
    });
}

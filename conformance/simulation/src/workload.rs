//! What the workers do: calls that nest, fan out, time out, are cancelled or detached, and pass references around.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::select;
use gradwire_core::wire::{self, Foreign};
use gradwire_core::{Buffer, Builder, Destination, ErrorKind, RRef, RemoteFn, Worker};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::executor::Host;
use crate::witness::{Held, Tracked, Witness};
use crate::{gradients, streams};

const MAX_DEPTH: u32 = 3;
const MAX_STASH: usize = 4;

type References = Vec<Held>;

const WORK: RemoteFn<(Order, References, Cargo), (References, Cargo)> = RemoteFn::new("work");
const MAKE: RemoteFn<Order, Tracked> = RemoteFn::opaque("make");
/// Replies at once, and at length.
const HAUL: RemoteFn<Order, Cargo> = RemoteFn::new("haul");
const PEEK: RemoteFn<(RRef<Tracked>, ()), u64> = RemoteFn::new("peek");

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Order {
    id: u64,
    phase: u32,
    depth: u32,
}

/// One piece of a worker's program, or one of its handlers.
#[derive(Clone)]
pub(crate) struct Actor {
    pub(crate) witness: Arc<Witness>,
    pub(crate) worker: Worker,
    pub(crate) rng: Rng,
    pub(crate) phase: u32,
    pub(crate) depth: u32,
}

pub(crate) fn serve(builder: Builder, witness: &Arc<Witness>) -> Builder {
    let actor = |witness: &Arc<Witness>| {
        let witness = witness.clone();
        move |worker: &Worker, Order { phase, depth, .. }| Actor {
            witness: witness.clone(),
            worker: worker.clone(),
            rng: witness.executor.rng(),
            phase,
            depth,
        }
    };
    let (working, making, hauling) = (actor(witness), actor(witness), actor(witness));
    streams::serve(builder, witness)
        .serve(WORK, move |call, (order, given, cargo)| {
            let mut actor = working(call.worker(), order);
            async move {
                let _running = actor.witness.start(order.id, order.phase);
                actor.receive(order.id, given, &cargo);
                // It goes off only if the handler is cancelled.
                let mut fuse = actor.witness.fuse(order.id);
                for _ in 0..actor.rng.u32(..=MAX_DEPTH - order.depth) {
                    Box::pin(actor.act()).await;
                }
                fuse.defuse();
                if actor.rng.u8(..12) == 0 {
                    return Err("a failure on purpose".into());
                }
                Ok((actor.pick_references(), Cargo::new(order.id, &mut actor.rng)))
            }
        })
        .serve(MAKE, move |call, order| {
            let mut actor = making(call.worker(), order);
            async move {
                let _running = actor.witness.start(order.id, order.phase);
                actor.pause().await;
                Ok(actor.witness.track(order.id, &actor.worker))
            }
        })
        .serve(HAUL, move |call, order| {
            let mut actor = hauling(call.worker(), order);
            drop(actor.witness.start(order.id, order.phase));
            async move { Ok(Cargo::of_length(order.id, actor.rng.usize(70_000..800_000))) }
        })
        .serve(PEEK, |_, (reference, ())| async move { Ok(reference.local().await?.id) })
}

impl Actor {
    /// Does one thing. Most can fail, and the witness judges whether they may.
    pub(crate) async fn act(&mut self) {
        match self.rng.u8(..17) {
            0..6 => self.call().await,
            6..8 => self.create(),
            8..11 => self.peek().await,
            11 => drop(self.take_reference()),
            12 | 13 if self.depth == 0 => gradients::train(self).await,
            14 => {
                let (mut task, order) =
                    (Self { rng: self.rng.fork(), ..self.clone() }, self.order());
                let running = self.witness.start(order.id, order.phase);
                let work = async move {
                    let _running = running;
                    task.pause().await;
                    task.create();
                    Ok(())
                };
                self.worker.spawn(work).detach();
            }
            15 if self.rng.u8(..6) == 0 => self.haul().await,
            16 => streams::consume(self).await,
            _ => self.pause().await,
        }
    }

    pub(crate) fn anyone(&mut self) -> u32 {
        self.rng.u32(..self.witness.workers().len() as u32)
    }

    /// Mostly ample, and sometimes about as long as the work takes.
    pub(crate) fn timeout(&mut self) -> Option<Duration> {
        let micros = self.rng.u64(..30_000);
        (self.rng.u8(..6) == 0).then_some(Duration::from_micros(micros))
    }

    pub(crate) async fn pause(&mut self) {
        self.worker.sleep(Duration::from_millis(20).mul_f64(self.rng.f64().powi(3))).await;
    }

    fn order(&self) -> Order {
        Order {
            id: self.witness.next_id(),
            phase: self.phase,
            depth: (self.depth + 1).min(MAX_DEPTH),
        }
    }

    async fn call(&mut self) {
        let (order, to, timeout) = (self.order(), self.anyone(), self.timeout());
        let arguments = (order, self.pick_references(), Cargo::new(order.id, &mut self.rng));
        let mut caller = Self { rng: self.rng.fork(), ..self.clone() };
        let call = self.worker.call(to.target().with_timeout(timeout), WORK, arguments);
        let call = call.continue_with(move |outcome| async move {
            let (given, cargo) = outcome?;
            caller.witness.succeeded(order.id);
            caller.receive(order.id, given, &cargo);
            Ok(())
        });
        match self.rng.u8(..6) {
            0 | 1 => call.detach(),
            2 => drop(select(call, pin!(self.pause())).await),
            _ => drop(call.await),
        }
    }

    /// Asks for enough large replies to make a backlog, and gives most of them up on their way.
    async fn haul(&mut self) {
        let (to, orders) =
            (self.anyone(), Vec::from_iter((0..self.rng.u8(1..8)).map(|_| self.order())));
        let calls = Vec::from_iter(orders.iter().map(|order| self.worker.call(to, HAUL, *order)));
        for (Order { id, .. }, call) in orders.into_iter().zip(calls) {
            self.pause().await;
            if self.rng.u8(..4) > 0 && !call.is_finished() {
                let has_run = self.witness.has_run(id);
                self.witness.record.lock().summary.cancelled_replies += u64::from(has_run);
            } else if let Ok(cargo) = call.await {
                self.receive(id, Vec::new(), &cargo);
            }
        }
    }

    fn create(&mut self) {
        let (order, to, timeout) = (self.order(), self.anyone(), self.timeout());
        let witness = self.witness.clone();
        let reference = if self.rng.u8(..4) == 0 {
            self.worker.keep(witness.track(order.id, &self.worker))
        } else {
            let Ok(reference) = self.worker.remote(to.target().with_timeout(timeout), MAKE, order)
            else {
                return;
            };
            reference
        };
        self.stash(Held { reference: reference.clone(), value: order.id, lineage: vec![order.id] });
        let note_creation = async move {
            match reference.created().await {
                Ok(()) => witness.succeeded(order.id),
                Err(_) => _ = witness.record.lock().given_up.insert(order.id),
            }
            Ok(())
        };
        self.worker.spawn(note_creation).detach();
    }

    async fn peek(&mut self) {
        let Some(held) = self.take_reference() else { return };
        self.stash(held.clone());
        match held.reference.call(PEEK, ()).await {
            Ok(value) => self
                .witness
                .require(value == held.value, || format!("{} gave value {value}", held.reference)),
            Err(error) if error.kind() == ErrorKind::Stale => self.witness.found_stale(&held),
            Err(_) => {}
        }
    }

    fn receive(&mut self, call: u64, given: Vec<Held>, cargo: &Cargo) {
        self.witness
            .require(cargo.is_from(call), || format!("the cargo of call {call} was damaged"));
        for mut held in given {
            held.lineage.push(call);
            self.stash(held);
        }
    }

    /// References to pass on. Some are the only copies here, and are dropped as soon as they are sent.
    fn pick_references(&mut self) -> Vec<Held> {
        let picked: Vec<_> = (0..self.rng.u8(..3)).filter_map(|_| self.take_reference()).collect();
        if self.rng.bool() {
            picked.iter().for_each(|held| self.stash(held.clone()));
        }
        picked
    }

    fn take_reference(&mut self) -> Option<Held> {
        let mut stashes = self.witness.stashes.lock();
        let stash = stashes
            .get_mut(&(self.worker.info().rank() as Host))
            .filter(|stash| !stash.is_empty())?;
        Some(stash.swap_remove(self.rng.usize(..stash.len())))
    }

    fn stash(&mut self, held: Held) {
        let mut stashes = self.witness.stashes.lock();
        let stash = stashes.entry(self.worker.info().rank() as Host).or_default();
        stash.push(held);
        let evicted = (stash.len() > MAX_STASH).then(|| stash.remove(0));
        drop(stashes);
        drop(evicted);
    }
}

/// Bytes that travel as a buffer. Some are large enough to need chunks, and to use the credit up.
#[derive(Clone)]
pub(crate) struct Cargo(Vec<u8>);

impl Cargo {
    pub(crate) fn new(call: u64, rng: &mut Rng) -> Self {
        let length = if rng.u8(..12) == 0 { rng.usize(60_000..700_000) } else { rng.usize(..100) };
        Self::of_length(call, length)
    }

    fn of_length(call: u64, length: usize) -> Self {
        let mut bytes = Self::pattern(call).repeat(length / 251 + 1);
        bytes.truncate(length);
        Self(bytes)
    }

    fn pattern(call: u64) -> [u8; 251] {
        std::array::from_fn(|place| place as u8 ^ call as u8)
    }

    pub(crate) fn is_from(&self, call: u64) -> bool {
        let pattern = Self::pattern(call);
        self.0.chunks(pattern.len()).all(|chunk| pattern.starts_with(chunk))
    }
}

impl Foreign<Self> for Cargo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = wire::attach(None, || Ok(Buffer::from_vec(self.0.clone())));
        serializer.serialize_u32(index.map_err(ser::Error::custom)?)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = Deserialize::deserialize(deserializer)?;
        wire::adopt(index, |buffer| buffer.into_vec().map(Self)).map_err(de::Error::custom)
    }
}

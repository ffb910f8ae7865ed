//! Users' destructors, decoders and handlers that recurse deeply, panic or take long.

use std::panic::resume_unwind;

use gradwire_core::{
    Buffer, Builder, Bytes, Destination, ErrorKind, RRef, RemoteFn, Width, Worker, block_on, wire,
};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::blob::MIB;
use super::probe::*;
use crate::harness::{
    Case, Counter, DropGuard, Fault, Frames, Gate, Jam, Outcome, Rig, case, eventually, fails_with,
    family,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(destructors_that_panic_hide_no_death, "FAULT-19").with_faults(),
        case!(slow_destructor_stops_no_deadline, "FAULT-19").with_faults(),
        case!(slow_destructor_of_an_argument_delays_no_other_call, "FAULT-19").with_faults(),
        case!(destructor_that_panics_fails_only_its_call, "FAULT-19"),
        case!(deep_results_are_dropped, "FAULT-18"),
        case!(deep_values_behind_references_are_dropped, "FAULT-18"),
        case!(deep_values_of_cancelled_work_are_dropped, "FAULT-18"),
        case!(slow_decoder_stops_no_deadline, "FAULT-20").needs_transport(),
        case!(owner_of_lent_bytes_may_call, "FAULT-20").needs_transport(),
        case!(heavy_call_holds_up_nothing_that_came_with_it, "CALL-35").with_faults(),
    ];
    family("foreign", cases)
}

/// Needs 32 MiB of stack to be dropped, as a long chain of operations does.
#[derive(Serialize, Deserialize)]
struct Deep(#[serde(skip)] Option<DropGuard>, ());

impl Deep {
    fn new(dropped: &Counter) -> Self {
        Self(Some(dropped.on_drop()), ())
    }
}

impl Drop for Deep {
    fn drop(&mut self) {
        fn descend(levels: usize) {
            let mut frame = [0u8; 64 << 10];
            std::hint::black_box(&mut frame);
            if levels > 0 {
                descend(levels - 1);
            }
            std::hint::black_box(&mut frame);
        }
        descend(if self.0.is_some() { 512 } else { 0 });
    }
}

const DEEP: RemoteFn<(), Deep> = RemoteFn::new("deep");
/// These make the value, and then wait at the gate.
const DEEP_HELD: RemoteFn<(), Deep> = RemoteFn::new("deep_held");
const DEEP_BLOCKED: RemoteFn<(), Deep> = RemoteFn::new("deep_blocked");

async fn with_deep_values(rig: &Rig) -> Outcome<(Probe, [Worker; 2])> {
    let probe = Probe::default();
    let serve = |builder| {
        let blocking = probe.clone();
        (probe.serve(builder))
            .serve_with(DEEP, &probe, |probe, _, ()| async move { Ok(Deep::new(&probe.freed)) })
            .serve_with(DEEP_HELD, &probe, |probe, _, ()| async move {
                Ok(probe.hold(Deep::new(&probe.freed)).await)
            })
            .serve_blocking(DEEP_BLOCKED, move |_, ()| {
                Ok(block_on(blocking.hold(Deep::new(&blocking.freed))))
            })
    };
    let workers = rig.workers(serve).await?;
    Ok((probe, workers))
}

async fn deep_results_are_dropped(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = with_deep_values(rig).await?;
    probe.gate.open();
    a.call("b", DEEP, ()).await?;
    a.call("b", DEEP_BLOCKED, ()).await?;
    assert_eq!(probe.freed.get(), 2);
    Ok(())
}

async fn deep_values_behind_references_are_dropped(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = with_deep_values(rig).await?;
    let [released, orphaned] = [a.remote("b", DEEP, ())?, a.remote("b", DEEP, ())?];
    released.created().await?;
    orphaned.created().await?;
    drop(released);
    probe.freed.reached(1).await;
    a.stop();
    probe.freed.reached(2).await;
    drop(b.keep(Deep::new(&probe.freed)));
    assert_eq!(probe.freed.get(), 3);
    Ok(())
}

async fn deep_values_of_cancelled_work_are_dropped(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = with_deep_values(rig).await?;
    let (value, held) = (Deep::new(&probe.freed), probe.clone());
    let task = b.spawn(async move { Ok(held.hold(value).await) });
    let (value, held) = (Deep::new(&probe.freed), probe.clone());
    b.spawn(async move { Ok(held.hold(value).await) }).detach();
    let cancelled = (task, a.call("b", DEEP_HELD, ()), a.call("b", DEEP_BLOCKED, ()));
    probe.started.reached(4).await;
    drop(cancelled);
    probe.freed.reached(2).await;
    // Left are the detached task and the blocking job, whose results nobody will take.
    eventually("the calls have been cancelled", || count(&b, ACTIVE) == 2).await?;
    probe.gate.open();
    sync_all(&[&a, &b]).await?;
    assert_eq!(probe.freed.get(), 4);
    Ok(())
}

/// Its destructor counts, waits for the gate, and then panics.
#[derive(Serialize, Deserialize)]
struct Bomb(#[serde(skip)] Option<Probe>, ());

impl Drop for Bomb {
    fn drop(&mut self) {
        if let Some(probe) = &self.0 {
            probe.freed.add();
            probe.gate.occupy();
            // It passes the hook by, which would fail the case.
            resume_unwind(Box::new("the destructor failed"));
        }
    }
}

const BOMB: RemoteFn<(), Bomb> = RemoteFn::new("bomb");

fn with_bombs(probe: &Probe, builder: Builder) -> Builder {
    let builder = probe.serve(builder).silence_limit(SILENCE);
    builder.serve_with(BOMB, probe, |probe, _, ()| async { Ok(Bomb(Some(probe), ())) })
}

/// Has `c` hold three of `a`'s bombs, and fall silent while `a` and `b` wait for it at a barrier.
async fn lose_a_holder(rig: &Rig, probe: &Probe) -> Outcome<[Worker; 2]> {
    let [a, b, c] = rig.workers(|builder| with_bombs(probe, builder)).await?;
    let mut bombs: Vec<RRef<Bomb>> = Vec::new();
    for made in 0..3 {
        bombs.push(c.remote("a", BOMB, ())?);
        bombs[made].created().await?;
    }
    let _silent = rig.faults().on("c", Frames::All, Fault::Stall, usize::MAX);
    for outcome in futures_util::future::join_all([a.barrier(None), b.barrier(None)]).await {
        fails_with(outcome, ErrorKind::Connection, &["`c`"]);
    }
    c.stop();
    Ok([a, b])
}

async fn destructors_that_panic_hide_no_death(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    probe.gate.open();
    let [a, b] = lose_a_holder(rig, &probe).await?;
    probe.freed.reached(3).await;
    // Only the watchdog notices silence.
    let _silent = rig.faults().on("b", Frames::All, Fault::Stall, usize::MAX);
    fails_with(a.call("b".without_timeout(), ECHO, 1).await, ErrorKind::Connection, &["`b`"]);
    b.stop();
    Ok(())
}

async fn slow_destructor_stops_no_deadline(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let [a, b] = lose_a_holder(rig, &probe).await?;
    probe.freed.reached(1).await;
    fails_with(a.call("b".within(SILENCE * 3 / 2), HOLD, 1).await, ErrorKind::Timeout, &[]);
    assert_eq!(b.call("a", ECHO, 2).await?, 2);
    probe.gate.open();
    probe.freed.reached(3).await;
    Ok(())
}

async fn slow_destructor_of_an_argument_delays_no_other_call(rig: &Rig) -> Outcome {
    const TAKE: RemoteFn<RRef<Bomb>, ()> = RemoteFn::new("take");
    let (probe, [a, b]) = probed(rig).await?;
    let _unsent = rig.faults().on_request("a", "take", Fault::Stall, 1);
    let calls = [(); 8].map(|()| a.call("b", TAKE, a.keep(Bomb(Some(probe.clone()), ()))));
    b.stop();
    for call in calls {
        fails_with(call.await, ErrorKind::Connection, &["`b`"]);
    }
    probe.gate.open();
    probe.freed.reached(8).await;
    Ok(())
}

async fn destructor_that_panics_fails_only_its_call(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    probe.gate.open();
    let [a, _b] = rig.workers(|builder| with_bombs(&probe, builder).silence_limit(AMPLE)).await?;
    let error =
        fails_with(a.call("b", BOMB, ()).await, ErrorKind::Panic, &["the destructor failed"]);
    assert!(error.may_have_run());
    assert_eq!(a.call("b", ECHO, 1).await?, 1);
    Ok(())
}

/// Each case has a process of its own.
static DECODING: Mutex<Option<Probe>> = Mutex::new(None);

/// Its decoder occupies its thread until the gate is open.
#[derive(Serialize)]
struct Laborious(());

impl<'de> Deserialize<'de> for Laborious {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let probe = DECODING.lock().clone().expect("the case has set it");
        probe.made.add();
        probe.gate.occupy();
        Deserialize::deserialize(deserializer).map(Self)
    }
}

async fn slow_decoder_stops_no_deadline(rig: &Rig) -> Outcome {
    const FETCH: RemoteFn<(), Laborious> = RemoteFn::new("fetch");
    let (probe, jam) = (Probe::default(), Jam::default());
    *DECODING.lock() = Some(probe.clone());
    let configure = |rank, builder: Builder| {
        let builder = if rank == 0 { builder.runtime(jam.wrap(rig.runtime())) } else { builder };
        probe
            .serve(builder)
            .silence_limit(SILENCE)
            .serve(FETCH, |_, ()| async { Ok(Laborious(())) })
    };
    let [a, b] = &rig.group(2, configure).await?[..] else { unreachable!() };
    jam.begin();
    let replies = [(); 8].map(|()| a.call("b", FETCH, ()));
    probe.made.reached(2).await;
    // This one is answered at once, and its reply finds no thread.
    fails_with(a.call("b".within(BRIEF), ECHO, 1).await, ErrorKind::Timeout, &[]);
    fails_with(a.call("b".within(SILENCE * 3 / 2), HOLD, 1).await, ErrorKind::Timeout, &[]);
    assert!(!b.is_gone(a.info()));
    probe.gate.open();
    gradwire_core::join_all(replies).await?;
    jam.end();
    Ok(())
}

/// Bytes that are lent to a message. Their owner makes a call when it gets them back.
#[derive(Deserialize)]
struct Lent(usize, #[serde(skip)] Option<Worker>);

struct Owner(Vec<u8>, Worker);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.call("b", HOLD, 1).detach();
    }
}

impl Serialize for Lent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let owner = Owner(vec![0; self.0], self.1.clone().expect("only the original is sent"));
        let lend = || Ok(Buffer::from_bytes(Bytes::from_owner(owner), Width::One));
        [wire::attach(None, lend).map_err(ser::Error::custom)?].serialize(serializer)
    }
}

async fn owner_of_lent_bytes_may_call(rig: &Rig) -> Outcome {
    const TAKE: RemoteFn<Lent, ()> = RemoteFn::new("take");
    let (probe, [a, _b]) =
        probed_with(rig, |builder| builder.serve(TAKE, |_, _| async { Ok(()) })).await?;
    probe.gate.open();
    for (sent, size) in [100, 2 * MIB].into_iter().enumerate() {
        a.call("b", TAKE, Lent(size, Some(a.non_owning()))).await?;
        probe.passed.reached(sent + 1).await;
    }
    Ok(())
}

async fn heavy_call_holds_up_nothing_that_came_with_it(rig: &Rig) -> Outcome {
    /// A control function is trusted to be quick from the start, as any other is once it has been.
    const HEAVY: RemoteFn<(), ()> = RemoteFn::new("heavy").control();
    let (probe, jam, finished) = (Probe::default(), Jam::default(), Gate::new());
    let configure = |rank, builder: Builder| {
        let builder = if rank == 1 { builder.runtime(jam.wrap(rig.runtime())) } else { builder };
        probe.serve(builder).serve_with(HEAVY, &finished, |finished, _, ()| async move {
            finished.occupy();
            Ok(())
        })
    };
    let [a, b] = &rig.group(2, configure).await?[..] else { unreachable!() };
    let answered_later = b.call("a", HOLD, 1);
    probe.started.reached(1).await;
    // So that the request and the reply are read together.
    jam.begin();
    let replies = rig.faults().on("a", Frames::RepliesTo("hold"), Fault::Count, 1);
    let requests = rig.faults().on_request("a", "heavy", Fault::Count, 1);
    let heavy = a.call("b", HEAVY, ());
    requests.hits().reached(1).await;
    probe.gate.open();
    replies.hits().reached(1).await;
    // The reply has been written once a later frame is about to be.
    let later = rig.faults().on_request("a", "echo", Fault::Count, 1);
    let echo = a.call("b", ECHO, 2);
    later.hits().reached(1).await;
    jam.end();
    assert_eq!(answered_later.await?, 1);
    finished.open();
    heavy.await?;
    assert_eq!((echo.await?, a.call("b", ECHO, 3).await?), (2, 3));
    Ok(())
}

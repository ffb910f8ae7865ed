//! Flow control: senders that outrun their callees, and small calls among large ones.

use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all as all_outcomes;
use gradwire_core::{
    Builder, Destination, ErrorKind, Limits, RemoteFn, Result, RpcFuture, Worker, join_all,
};

use super::blob::{Blob, KIB, MIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Outcome, Rig, Seat, case, fails_with, family, usage, within,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(sender_is_slowed_down, "CALL-29"),
        case!(flood_between_processes, "CALL-29").with_process(slow_callee).measures_memory(),
        case!(caller_that_never_waits_is_overloaded, "CALL-29"),
        case!(blocking_callers_wait_their_turn, "CALL-29"),
        case!(many_senders_share_one_limit, "CALL-29"),
        case!(peer_that_stops_reading, "CALL-29").with_process(frozen_callee),
        case!(caller_that_stops_reading_gets_no_more_replies, "CALL-29").with_faults(),
        case!(request_waiting_for_credit_never_starts, "CALL-25"),
        case!(small_call_overtakes_a_transfer, "CALL-31").with_faults(),
        case!(flood_holds_up_no_small_call_or_heartbeat, "CALL-31"),
        case!(nested_calls_both_ways_at_the_limits, "CALL-32", "A4"),
        case!(nested_calls_are_refused_rather_than_stuck, "CALL-32"),
    ];
    family("flow", cases.map(Case::needs_transport))
}

/// The size of most requests here.
const LOAD: usize = 128 * KIB;

/// How many of them fit into each of the [`tight`] limits.
const ROOM: usize = 4;

/// Those in the queue, on credit and with handlers, and one over for each.
const MOST_ACCEPTED: usize = 3 * (ROOM + 1);

fn tight_limits() -> Limits {
    let mut limits = Limits::default();
    (limits.credit_bytes, limits.queue_bytes, limits.handler_bytes) =
        (ROOM * LOAD, ROOM * LOAD, ROOM * LOAD);
    limits
}

fn tight(builder: Builder) -> Builder {
    builder.limits(tight_limits())
}

/// Calls [`SINK`] on `to` for as long as the sender is not told to wait.
async fn fill(sender: &Worker, to: &str) -> Vec<RpcFuture<usize>> {
    let (blob, mut calls) = (Blob::new(LOAD, 0), Vec::new());
    while within(BRIEF, sender.ready(to)).await.is_some() {
        assert!(calls.len() < MOST_ACCEPTED, "the sender is not slowed down");
        calls.push(sender.call(to, SINK, blob.clone()));
    }
    calls
}

async fn sender_is_slowed_down(rig: &Rig) -> Outcome {
    for to in ["b", "a"] {
        let (probe, [a, _b]) = probed_with(rig, tight).await?;
        let calls = fill(&a, to).await;
        probe.gate.open();
        a.ready(to).await?;
        assert!(join_all(calls).await?.iter().all(|size| *size == LOAD));
    }
    Ok(())
}

/// Takes a while over each mebibyte, one at a time.
const DIGEST: RemoteFn<Blob, ()> = RemoteFn::new("digest");

/// Only `--full` has the defaults, which a short flood would not fill.
fn flood_limits(rig: &Rig) -> Limits {
    let mut small = Limits::default();
    (small.credit_bytes, small.handler_bytes) = (2 * MIB, 4 * MIB);
    rig.size(small, Limits::default())
}

async fn slow_callee(rig: &Rig, seat: Seat) -> Outcome {
    let each = Duration::from_millis(rig.size(2, 10));
    let digest = move |_, _| {
        thread::sleep(each);
        Ok(())
    };
    let serve = |builder| {
        let builder = Probe::default().serve(builder).limits(flood_limits(rig));
        builder.blocking_threads(1).serve_blocking(DIGEST, digest)
    };
    rig.join(&seat, serve).await.map(drop)
}

async fn flood_between_processes(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats();
    let _b = rig.process(&b)?;
    let a = rig.join(&a, |builder| builder.limits(flood_limits(rig))).await?;
    let (calls, memory) = rig.size((96, usage::peak_memory()? + 32 * MIB), (2000, 256 * MIB));
    let (mut flood, mut slowest) = (Vec::new(), Duration::ZERO);
    for sent in 1..=calls {
        a.ready("b").await?;
        flood.push(a.call("b", DIGEST, Blob::new(MIB, sent)));
        if sent % (calls / 4) == 0 {
            let start = Instant::now();
            a.call("b", ECHO, sent).await?;
            slowest = slowest.max(start.elapsed());
        }
    }
    join_all(flood).await?;
    let peaks = [usage::peak_memory()?, a.call("b", PEAK_MEMORY, ()).await?];
    let [sender, callee] = peaks.map(|peak| peak / MIB);
    rig.report(format!(
        "{calls} calls of 1 MiB: peak resident {sender} MiB sending and {callee} MiB receiving; \
         the slowest of four small calls took {slowest:.1?}"
    ));
    assert!(peaks.iter().all(|peak| *peak < memory), "{sender} and {callee} MiB were resident");
    Ok(())
}

/// Makes far more calls than fit. Gives those that were accepted.
fn overload(sender: &Worker, to: &str, most: usize) -> Vec<RpcFuture<usize>> {
    let blob = Blob::new(LOAD, 0);
    let calls = (0..10 * most).map(|_| sender.call(to, SINK, blob.clone()));
    let (refused, accepted): (Vec<_>, Vec<_>) = calls.partition(RpcFuture::is_finished);
    for call in refused {
        assert!(!fails_with(call.wait(), ErrorKind::Overloaded, &["queue_bytes"]).may_have_run());
    }
    assert!((1..=most).contains(&accepted.len()), "{} calls were accepted", accepted.len());
    accepted
}

async fn caller_that_never_waits_is_overloaded(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed_with(rig, tight).await?;
    let accepted = overload(&a, "b", MOST_ACCEPTED);
    probe.gate.open();
    let completed = join_all(accepted).await?.len();
    sync_all(&[&a, &b]).await?;
    assert_eq!(probe.started.get(), completed);
    Ok(())
}

async fn blocking_callers_wait_their_turn(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed_with(rig, tight).await?;
    let accepted = overload(&a, "b", MOST_ACCEPTED);
    let callers = [(); 2 * ROOM].map(|()| {
        let caller = a.clone();
        a.spawn_blocking(move || Ok(caller.call_blocking("b", SINK, Blob::new(LOAD, 1))?))
    });
    let mut callers = Box::pin(join_all(callers));
    assert!(within(BRIEF, &mut callers).await.is_none(), "a blocking call has not waited");
    probe.gate.open();
    assert_eq!(callers.await?, [LOAD; 2 * ROOM]);
    Ok(join_all(accepted).await.map(drop)?)
}

async fn many_senders_share_one_limit(rig: &Rig) -> Outcome {
    let (probe, [a, senders @ ..]) = probed_with::<7>(rig, tight).await?;
    let calls = all_outcomes(senders.iter().map(|sender| fill(sender, "a"))).await;
    // No sender is shut out by the others.
    probe.started.reached(senders.len()).await;
    join_all(senders.iter().map(|sender| sender.call("a", ECHO, 1))).await?;
    assert!(probe.started.get() <= ROOM + senders.len(), "{} handlers run", probe.started.get());
    probe.gate.open();
    let completed = join_all(calls.into_iter().flatten()).await?.len();
    sync_all(&Vec::from_iter(senders.iter().chain([&a]))).await?;
    assert_eq!(probe.passed.get(), completed);
    Ok(())
}

async fn frozen_callee(rig: &Rig, seat: Seat) -> Outcome {
    let probe = Probe::default();
    probe.gate.open();
    rig.join(&seat, |builder| tight(probe.serve(builder))).await.map(drop)
}

async fn peer_that_stops_reading(rig: &Rig) -> Outcome {
    let ([a, b], probe) = (rig.seats(), Probe::default());
    let b = rig.process(&b)?;
    let silence = rig.silence_for_deaths().unwrap_or(AMPLE);
    let a = rig.join(&a, |builder| tight(probe.serve(builder)).silence_limit(silence)).await?;
    a.call("b", ECHO, 1).await?;
    b.freeze();
    let accepted = overload(&a, "b", MOST_ACCEPTED);
    fails_with(a.call("b".within(BRIEF), ECHO, 1).await, ErrorKind::Timeout, &[]);
    assert_eq!(a.call("a", ECHO, 2).await?, 2);
    b.thaw();
    Ok(join_all(accepted).await.map(drop)?)
}

async fn caller_that_stops_reading_gets_no_more_replies(rig: &Rig) -> Outcome {
    const LARGE_REPLY: RemoteFn<(), Blob> = RemoteFn::new("large_reply");
    /// Shows that the request before it has arrived, since nothing holds it back.
    const MARK: RemoteFn<(), usize> = RemoteFn::new("mark").control();
    let (replies, marks) = (Counter::new(), Counter::new());
    let [a, _b] = rig
        .workers(|builder| {
            tight(builder)
                .serve_with(MARK, &marks, |marks, _, ()| async move { Ok(marks.add()) })
                .serve_with(LARGE_REPLY, &replies, |replies, _, ()| async move {
                    Ok(Blob::new(LOAD, replies.add() as u64))
                })
        })
        .await?;
    let (full, mut calls) = (rig.faults().on("b", Frames::Chunks, Fault::Stall, 1), Vec::new());
    for sent in 1..=100 {
        calls.push(a.call("b", LARGE_REPLY, ()));
        a.call("b", MARK, ()).detach();
        marks.reached(sent).await;
    }
    assert!(replies.get() < calls.len() / 2, "{} replies have piled up", replies.get());
    drop(full);
    Ok(join_all(calls).await.map(drop)?)
}

async fn request_waiting_for_credit_never_starts(rig: &Rig) -> Outcome {
    const LARGE: RemoteFn<(u64, Blob), ()> = RemoteFn::new("large");
    let (runs, mut limits) = (Counter::new(), tight_limits());
    limits.queue_bytes = usize::MAX;
    let (probe, [a, b]) = probed_with(rig, |builder| {
        builder.limits(limits).serve_with(LARGE, &runs, |runs, _, _| async move {
            runs.add();
            Ok(())
        })
    })
    .await?;
    let blob = Blob::new(LOAD, 0);
    let flood = [(); MOST_ACCEPTED].map(|()| a.call("b", SINK, blob.clone()));
    drop(a.call("b", LARGE, (0, blob.clone())));
    let expired = a.call("b".within(BRIEF), LARGE, (1, blob)).await;
    assert!(!fails_with(expired, ErrorKind::Timeout, &[]).may_have_run());
    probe.gate.open();
    join_all(flood).await?;
    sync_all(&[&a, &b]).await?;
    assert_eq!(runs.get(), 0);
    Ok(())
}

async fn small_call_overtakes_a_transfer(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    probe.gate.open();
    let size = rig.size(16 * MIB, 256 * MIB);
    // The link stalls in mid-transfer, so that the small call is certain to come second.
    let stall = rig.faults().on("a", Frames::Chunks, Fault::Stall, 1);
    let all = rig.faults().on("a", Frames::All, Fault::Count, usize::MAX);
    let before_small = rig.faults().on_request("a", "echo", Fault::Stall, 1);
    let large = a.call("b", SINK, Blob::new(size, 0));
    stall.hits().reached(1).await;
    let small = a.call("b", ECHO, 1);
    drop(stall);
    before_small.hits().reached(1).await;
    assert!(all.bytes() < size / 4, "{} bytes went ahead of the small call", all.bytes());
    drop(before_small);
    assert_eq!((small.await?, large.await?), (1, size));
    Ok(())
}

async fn flood_holds_up_no_small_call_or_heartbeat(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed_with(rig, |builder| tight(builder).silence_limit(SILENCE)).await?;
    let floods = [overload(&a, "b", MOST_ACCEPTED), overload(&b, "a", MOST_ACCEPTED)];
    assert_eq!((a.call("b", ECHO, 1).await?, b.call("a", ECHO, 2).await?), (1, 2));
    a.sleep(SILENCE * 3 / 2).await;
    assert!(!a.is_gone(b.info()) && !b.is_gone(a.info()));
    probe.gate.open();
    Ok(join_all(floods.into_iter().flatten()).await.map(drop)?)
}

/// Sends its load back to its caller that many times, each level waiting for the next.
const RALLY: RemoteFn<(u32, Blob), Blob> = RemoteFn::new("rally");

/// Starts rallies both ways, far more than the limits hold, whose first levels wait at the gate.
async fn start_rallies(rig: &Rig, limits: Limits) -> Outcome<Vec<Result<Blob>>> {
    let probe = Probe::default();
    let workers: [_; 2] = rig
        .workers(|builder| {
            probe.serve(builder).limits(limits).serve_with(
                RALLY,
                &probe,
                |probe, cx, (left, load)| async move {
                    let load = probe.hold(load).await;
                    Ok(if left == 0 {
                        load
                    } else {
                        cx.worker().call(cx.caller(), RALLY, (left - 1, load)).await?
                    })
                },
            )
        })
        .await?;
    let (load, [a, b]) = (Blob::new(LOAD, 0), &workers);
    let rallies = (0..2 * MOST_ACCEPTED as u32)
        .map(|n| workers[n as usize % 2].call(1 - n % 2, RALLY, (6, load.clone())));
    let rallies = Vec::from_iter(rallies);
    probe.started.reached(2).await;

    // The library's own messages pass the queues.
    join_all([a.barrier(None), b.barrier(None)]).await?;
    a.call("b", READ, a.share(probe.track(1))).await?;
    probe.freed.reached(1).await;
    probe.gate.open();
    Ok(all_outcomes(rallies).await)
}

async fn nested_calls_both_ways_at_the_limits(rig: &Rig) -> Outcome {
    let mut limits = tight_limits();
    limits.queue_bytes = usize::MAX;
    for outcome in start_rallies(rig, limits).await? {
        assert_eq!(outcome?, Blob::new(LOAD, 0));
    }
    Ok(())
}

async fn nested_calls_are_refused_rather_than_stuck(rig: &Rig) -> Outcome {
    let mut limits = tight_limits();
    limits.nested_bytes = LOAD + KIB;
    let outcomes = start_rallies(rig, limits).await?;
    let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Overloaded), "{errors:?}");
    assert!(errors.iter().any(|error| error.message().contains("nested_bytes")), "{errors:?}");
    Ok(())
}

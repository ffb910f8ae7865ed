//! Failures, drops, deaths and shutdowns.

use std::pin::pin;

use futures_util::future::{Either, join, select};
use futures_util::{FutureExt, StreamExt, stream};
use gradwire_core::{Destination, ErrorKind, Limits, RemoteFn, RemoteStream};

use super::*;
use crate::cases::blob::{Blob, KIB};
use crate::cases::probe::*;
use crate::harness::{Seat, case, eventually, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(the_producer_is_killed, "STREAM-6").with_process(member),
        case!(the_reader_is_killed, "STREAM-6").with_process(member),
        case!(a_failure_comes_after_the_items_before_it, "STREAM-4"),
        case!(an_item_that_cannot_travel_ends_the_stream, "STREAM-4"),
        case!(dropping_the_stream_stops_the_producer, "STREAM-5"),
        case!(a_stream_that_nobody_reads_is_dropped, "STREAM-5"),
        case!(sync_and_shutdown_wait_for_no_stream, "STREAM-7"),
        case!(a_producer_leaves_an_open_group, "STREAM-7"),
    ]
}

/// As `a` it reads from `b`, and as `b` it serves. It says when its producer or its stream waits.
async fn member(rig: &Rig, seat: Seat) -> Outcome {
    let probe = Probe::default();
    let worker = rig.join(&seat, |builder| serve(&probe, builder)).await?;
    if seat.rank == 1 {
        return rig.parent().send_when(probe.started.reached(1)).await;
    }
    let mut flowing = worker.call("b", COUNT, Plan::endless(Kind::Blocking)).await?;
    let mut held = worker.call("b", COUNT, Plan(Kind::Async, 2, Then::Hold)).await?;
    expect(&mut flowing, 0..2).await?;
    expect(&mut held, 0..2).await?;
    rig.parent().send(&())?;
    Ok(next(&mut held).await.map(drop)?)
}

async fn the_producer_is_killed(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats();
    let (process, a) = (rig.process(&b)?, rig.join(&a, |builder| builder).await?);
    let mut unread = a.call("b", COUNT, Plan::endless(Kind::Async)).await?;
    let mut numbers = a.call("b", COUNT, Plan(Kind::Async, 3, Then::Hold)).await?;
    expect(&mut numbers, 0..3).await?;
    process.receive::<()>().await?;
    process.kill();
    fails_with(next(&mut numbers).await, ErrorKind::Connection, &["stream from `b`", "at item 3"]);
    fails_with(next(&mut unread).await, ErrorKind::Connection, &["stream from `b`", "at item 0"]);
    assert!(numbers.next().await.is_none());
    Ok(())
}

async fn the_reader_is_killed(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = (Probe::default(), rig.seats());
    let (process, b) = (rig.process(&a)?, rig.join(&b, |builder| serve(&probe, builder)).await?);
    process.receive::<()>().await?;
    assert_eq!((open_streams(&b), probe.freed.get()), (2, 0));
    process.kill();
    probe.freed.reached(2).await;
    assert_eq!(open_streams(&b), 0);
    Ok(())
}

async fn a_failure_comes_after_the_items_before_it(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = start(rig).await?;
    for kind in KINDS {
        for (then, expected) in [(Then::Fail, ErrorKind::Failed), (Then::Panic, ErrorKind::Panic)] {
            let mut numbers = a.call("b", COUNT, Plan(kind, 20, then)).await?;
            expect(&mut numbers, 0..20).await?;
            let error = fails_with(next(&mut numbers).await, expected, &["the data ran out"]);
            assert_eq!(error.origin(), Some(b.info()));
            assert!(numbers.next().await.is_none());
        }
    }
    assert_eq!(probe.freed.get(), 4, "a producer outlives its failure");
    Ok(())
}

async fn an_item_that_cannot_travel_ends_the_stream(rig: &Rig) -> Outcome {
    const COUNT_WORDS: RemoteFn<Plan, RemoteStream<String>> = RemoteFn::new("count");
    let mut limits = Limits::default();
    limits.message_bytes = 64 * KIB;
    let (probe, [a, _b]) = start_with(rig, |builder| builder.limits(limits)).await?;
    let mut blobs =
        a.stream(stream::iter([40, 40, 80, 1]).map(|size| Ok(Blob::new(size * KIB, 0))));
    assert_eq!([next(&mut blobs).await?.len(), next(&mut blobs).await?.len()], [40 * KIB; 2]);
    fails_with(next(&mut blobs).await, ErrorKind::LimitExceeded, &["message_bytes"]);
    assert!(blobs.next().await.is_none());

    let mut words = a.call("b", COUNT_WORDS, Plan::endless(Kind::Async)).await?;
    fails_with(next(&mut words).await, ErrorKind::Decode, &["String", "at item 0"]);
    probe.freed.reached(1).await;
    Ok(())
}

async fn dropping_the_stream_stops_the_producer(rig: &Rig) -> Outcome {
    let (probe, workers @ [a, b]) = &start(rig).await?;
    let mut held = a.call("b", COUNT, Plan(Kind::Async, 1, Then::Hold)).await?;
    expect(&mut held, 0..1).await?;
    probe.started.reached(1).await;
    drop(held);
    sync_all(workers).await?;
    assert_eq!((probe.freed.get(), probe.ended.get(), open_streams(b)), (1, 1, 0));

    // A thread cannot be interrupted, so that one finishes its item first.
    let mut held = a.call("b", COUNT, Plan(Kind::Blocking, 1, Then::Hold)).await?;
    expect(&mut held, 0..1).await?;
    probe.started.reached(2).await;
    drop(held);
    sync_all(workers).await?;
    probe.gate.open();
    probe.freed.reached(2).await;
    assert_eq!(probe.passed.get(), 1);

    for kind in KINDS {
        let mut flowing = a.call("b", COUNT, Plan::endless(kind)).await?;
        expect(&mut flowing, 0..40).await?;
    }
    probe.freed.reached(4).await;
    Ok(())
}

async fn a_stream_that_nobody_reads_is_dropped(rig: &Rig) -> Outcome {
    const UNKNOWN: RemoteFn<RemoteStream<u64>, ()> = RemoteFn::new("unknown");
    let (probe, workers @ [a, _]) = &start(rig).await?;
    for kind in KINDS {
        let plan = Plan::endless(kind);
        drop(plan.start(a, probe));
        drop(a.call("b", COUNT, plan).await?);
        a.call("b", COUNT, plan).detach();
        fails_with(
            a.call("b", UNKNOWN, plan.start(a, probe)).await,
            ErrorKind::UnknownFunction,
            &[],
        );
    }
    sync_all(workers).await?;
    assert_eq!((probe.freed.get(), probe.made.get()), (8, 0));

    let late = a.call("b".within(BRIEF), COLLECT, Plan(Kind::Async, 1, Then::Hold).start(a, probe));
    fails_with(late.await, ErrorKind::Timeout, &[]);
    probe.freed.reached(9).await;
    Ok(())
}

/// Streams of both kinds from `b`, whose readers and producers all wait.
async fn stalled(probe: &Probe, reader: &Worker) -> Outcome<Vec<RemoteStream<u64>>> {
    let mut streams = Vec::new();
    for kind in KINDS {
        let mut numbers = reader.call("b", COUNT, Plan(kind, 1, Then::Hold)).await?;
        expect(&mut numbers, 0..1).await?;
        assert!(numbers.next().now_or_never().is_none());
        streams.push(numbers);
    }
    probe.started.reached(2).await;
    Ok(streams)
}

async fn sync_and_shutdown_wait_for_no_stream(rig: &Rig) -> Outcome {
    let (probe, workers @ [a, b]) = &start_with(rig, |builder| builder.check_leaks(true)).await?;
    let streams = stalled(probe, a).await?;
    let mut flowing = a.call("b", COUNT, Plan::endless(Kind::Async)).await?;
    expect(&mut flowing, 0..1).await?;
    sync_all(workers).await?;

    // A worker that waits for the others to shut down goes on producing.
    let mut early = pin!(b.shutdown());
    match select(&mut early, pin!(expect(&mut flowing, 1..50))).await {
        Either::Left(_) => return Err("`b` has shut down alone".into()),
        Either::Right((read, _)) => read?,
    }
    let (first, second) = join(early, a.shutdown()).await;
    first.and(second)?;
    for mut numbers in streams {
        assert!(next(&mut numbers).await.is_err());
    }
    probe.gate.open();
    probe.freed.reached(3).await;
    Ok(())
}

async fn a_producer_leaves_an_open_group(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = (Probe::default(), rig.seats().map(|seat| seat.open()));
    let a = rig.join(&a, |builder| builder).await?;
    let b = rig.join(&b, |builder| serve(&probe, builder)).await?;
    eventually("`a` knows `b`", || a.roster().len() == 2).await?;
    let streams = stalled(&probe, &a).await?;
    b.shutdown().await?;
    for mut numbers in streams {
        fails_with(next(&mut numbers).await, ErrorKind::Connection, &["stream from `b`"]);
    }
    probe.gate.open();
    probe.freed.reached(2).await;
    Ok(())
}

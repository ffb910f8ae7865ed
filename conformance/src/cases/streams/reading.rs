//! Order, backpressure, and what items may hold.

use std::pin::pin;
use std::thread;

use futures_util::future::{Either, select, try_join3};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use gradwire_core::{Destination, ErrorKind, Limits, RRef, RemoteFn, RemoteStream};

use super::*;
use crate::cases::blob::{Blob, KIB};
use crate::cases::probe::*;
use crate::harness::{Counter, Fault, Frames, case, eventually, fails_with, within};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(items_come_in_order_in_results_and_arguments, "STREAM-1"),
        case!(an_item_does_not_wait_for_the_next, "STREAM-1"),
        case!(the_producer_stays_a_window_ahead, "STREAM-2"),
        case!(bytes_bound_the_window_too, "STREAM-2"),
        case!(items_hold_references_and_streams, "STREAM-3"),
        case!(a_reference_outlasts_its_stream, "STREAM-3").with_faults(),
        case!(a_broken_link_loses_and_repeats_nothing, "STREAM-10").with_faults(),
        case!(blocking_producers_keep_their_threads_and_stall_no_handler, "STREAM-11"),
        case!(a_blocking_reader_waits_as_for_a_call, "STREAM-11"),
    ]
}

async fn items_come_in_order_in_results_and_arguments(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = start(rig).await?;
    for (kind, length) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 1), (kind, 100)]) {
        let (plan, expected) = (Plan(kind, length, Then::End), Vec::from_iter(0..length));
        for peer in ["a", "b"] {
            let mut numbers = a.call(peer, COUNT, plan).await?;
            assert_eq!(numbers.by_ref().try_collect::<Vec<_>>().await?, expected);
            assert!(numbers.next().await.is_none());
            assert_eq!(a.call(peer, COLLECT, plan.start(&a, &probe)).await?, expected);
        }
    }
    Ok(())
}

async fn an_item_does_not_wait_for_the_next(rig: &Rig) -> Outcome {
    for kind in KINDS {
        let (probe, [a, _b]) = start(rig).await?;
        let mut numbers = a.call("b", COUNT, Plan(kind, 3, Then::Hold)).await?;
        expect(&mut numbers, 0..3).await?;
        assert!(numbers.next().now_or_never().is_none(), "an item has passed the gate");
        probe.gate.open();
        expect(&mut numbers, 3..6).await?;
    }
    Ok(())
}

async fn the_producer_stays_a_window_ahead(rig: &Rig) -> Outcome {
    for (kind, window) in [(Kind::Async, 1), (Kind::Async, 6), (Kind::Blocking, 5)] {
        let (probe, [a, _b]) = start(rig).await?;
        let mut numbers = a.call("b", COUNT, Plan::endless(kind)).await?.with_window(window);
        a.call("b", ECHO, 0).await?;
        assert_eq!(probe.made.get(), 0, "it has started before the first read");
        for taken in 1..=20 {
            next(&mut numbers).await?;
            // It gets ahead without being asked, and then has a call's time to go too far.
            probe.made.reached(window.max(taken + 1)).await;
            a.call("b", ECHO, 0).await?;
            assert!(probe.made.get() <= taken + window, "{} at {taken}", probe.made.get());
        }
    }
    Ok(())
}

async fn bytes_bound_the_window_too(rig: &Rig) -> Outcome {
    const SUM: RemoteFn<RemoteStream<Blob>, ()> = RemoteFn::new("sum");
    let (mut limits, made) = (Limits::default(), Counter::new());
    (limits.credit_bytes, limits.message_bytes) = (256 * KIB, 256 * KIB);
    let [a, _b] = rig
        .workers(|builder| {
            builder.limits(limits).serve_with(SUM, &made, |made, cx, mut blobs| async move {
                for seed in 0..12 {
                    assert_eq!(next(&mut blobs).await?, Blob::new(100 * KIB, seed));
                    cx.worker().snapshot_of("a").await?;
                    assert!(made.get() as u64 <= seed + 4, "{} at {seed}", made.get());
                }
                Ok(())
            })
        })
        .await?;
    let blobs = stream::repeat_with(move || Ok(Blob::new(100 * KIB, made.add() as u64 - 1)));
    Ok(a.call("b", SUM, a.stream(blobs).with_window(usize::MAX)).await?)
}

type Parts = (RRef<Tracked>, RRef<Tracked>, RemoteStream<u64>);
const PARTS: RemoteFn<(), RemoteStream<Parts>> = RemoteFn::new("parts");

/// Each item has a value of the producer's, one of `c`'s, and a stream as long as its number.
fn serve_parts(probe: &Probe, builder: Builder) -> Builder {
    serve(probe, builder).serve_with(PARTS, probe, |probe, cx, ()| async move {
        let worker = cx.worker().clone();
        Ok(cx.worker().stream(stream::iter(0..).map(move |number| {
            let (own, far) = (worker.share(probe.track(number)), worker.remote("c", MAKE, number)?);
            Ok((own, far, worker.stream(stream::iter(0..number).map(Ok))))
        })))
    })
}

async fn items_hold_references_and_streams(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let workers @ [a, b, _] = &rig.workers(|builder| serve_parts(&probe, builder)).await?;
    let parts = a.call("b", PARTS, ()).await?.with_window(4);
    let parts: Vec<Parts> = parts.take(6).try_collect().await?;
    sync_all(workers).await?;
    assert_eq!((probe.made.get() - probe.freed.get(), open_streams(b)), (12, 6));
    for (number, (own, far, inner)) in (0..).zip(parts) {
        assert_eq!([own.fetch().await?.value, far.fetch().await?.value], [number; 2]);
        assert_eq!(inner.try_collect::<Vec<_>>().await?, Vec::from_iter(0..number));
    }
    sync_all(workers).await?;
    assert_eq!(probe.made.get(), probe.freed.get());
    Ok(())
}

async fn a_reference_outlasts_its_stream(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let [a, b, _c] = rig.workers(|builder| serve_parts(&probe, builder)).await?;
    let mut parts = a.call("b", PARTS, ()).await?.with_window(1);
    eventually("the stream has been claimed", || count(&a, ACTIVE) == 0).await?;
    let claims = rig.faults().on_request("a", "gradwire.ref.claim", Fault::Hold, 3);
    let early =
        matches!(select(parts.next(), pin!(claims.hits().reached(3))).await, Either::Left(_))
            || within(BRIEF, parts.next()).await.is_some();
    assert!(!early, "an item was taken while its references could still be freed");
    drop(claims);
    let (own, far, _inner) = next(&mut parts).await?;
    drop(parts);
    eventually("the stream has been closed", || open_streams(&b) == 1).await?;
    assert_eq!([own.fetch().await?.value, far.fetch().await?.value], [0; 2]);
    Ok(())
}

async fn a_broken_link_loses_and_repeats_nothing(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = start(rig).await?;
    let mut numbers = a.call("b", COUNT, Plan(Kind::Async, 60, Then::End)).await?.with_window(4);
    expect(&mut numbers, 0..10).await?;
    let replies = rig.faults().on("b", Frames::RepliesTo(PULL), Fault::Break, 2);
    expect(&mut numbers, 10..30).await?;
    let requests = rig.faults().on_request("a", PULL, Fault::Break, 2);
    expect(&mut numbers, 30..60).await?;
    assert!(numbers.next().await.is_none());
    assert_eq!((replies.hits().get(), requests.hits().get(), probe.made.get()), (2, 2, 60));
    Ok(())
}

async fn blocking_producers_keep_their_threads_and_stall_no_handler(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = start_with(rig, |builder| builder.blocking_threads(1)).await?;
    let produce = || {
        let probe = probe.clone();
        let name_thread = move |number| {
            if number == 10 {
                probe.started.add();
                probe.gate.occupy();
            }
            Ok(format!("{:?}", thread::current().id()))
        };
        b.stream_blocking((0..20).map(name_thread)).with_window(2).try_collect::<Vec<_>>()
    };
    let meanwhile = async {
        probe.started.reached(2).await;
        b.spawn_blocking(|| Ok(())).await?;
        a.call("b", ECHO, 0).await?;
        probe.gate.open();
        Ok(())
    };
    let (one, other, ()) = try_join3(produce(), produce(), meanwhile).await?;
    assert!([one, other].iter().all(|threads| *threads == [threads[0].as_str(); 20]));
    Ok(())
}

async fn a_blocking_reader_waits_as_for_a_call(rig: &Rig) -> Outcome {
    const SUM: RemoteFn<RemoteStream<u64>, u64> = RemoteFn::new("sum");
    const SUM_ON_EXECUTOR: RemoteFn<RemoteStream<u64>, u64> = RemoteFn::new("sum_on_executor");
    fn sum(mut numbers: RemoteStream<u64>) -> Outcome<u64> {
        Ok(std::iter::from_fn(|| numbers.next_blocking()).sum::<Result<u64>>()?)
    }
    let (probe, workers) = start_with::<2>(rig, |builder| {
        (builder.serve_blocking(SUM, |_, numbers| sum(numbers)))
            .serve(SUM_ON_EXECUTOR, |_, numbers| async move { sum(numbers) })
    })
    .await?;
    let (a, counting) = (&workers[0], |then| Plan(Kind::Async, 5, then).start(&workers[0], &probe));
    assert_eq!(a.call("b", SUM, counting(Then::End)).await?, 10);
    let stalled = a.call("b", SUM_ON_EXECUTOR, counting(Then::End)).await;
    fails_with(stalled, ErrorKind::Invalid, &["would stall"]);
    for timeout in growing_timeouts() {
        let late = a.call("b".within(timeout), SUM, counting(Then::Hold)).await;
        fails_with(late, ErrorKind::Timeout, &[]);
        if probe.started.get() > 0 {
            break;
        }
    }
    sync_all(&workers).await
}

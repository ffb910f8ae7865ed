//! Streams that are handed on.

use futures_util::{StreamExt, TryStreamExt};
use gradwire_core::wire::Packed;
use gradwire_core::{ErrorKind, RemoteFn, RemoteStream};

use super::*;
use crate::cases::probe::*;
use crate::harness::{case, fails_with};

/// Some items, and the stream of the rest.
type Split = (Vec<u64>, RemoteStream<u64>);

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(each_reader_goes_on_where_the_last_stopped, "STREAM-8"),
        case!(the_worker_that_handed_it_on_is_not_needed, "STREAM-8"),
        case!(stages_form_a_chain, "STREAM-1", "STREAM-5"),
        case!(a_stream_has_one_reader, "STREAM-9"),
    ]
}

/// Takes that many items, and gives them back with the rest of the stream.
const TAKE: RemoteFn<(RemoteStream<u64>, usize), Split> = RemoteFn::new("take");
/// Gives the stream in its place.
const FETCH_FROM: RemoteFn<(String, Plan), RemoteStream<u64>> = RemoteFn::new("fetch_from");
const DOUBLE: RemoteFn<RemoteStream<u64>, RemoteStream<u64>> = RemoteFn::new("double");

fn serve_stages(builder: Builder) -> Builder {
    builder
        .serve(TAKE, |_, (mut numbers, count)| async move {
            Ok((numbers.by_ref().take(count).try_collect().await?, numbers))
        })
        .serve(FETCH_FROM, |cx, (producer, plan)| async move {
            let mut numbers = cx.worker().call(producer, COUNT, plan).await?;
            expect(&mut numbers, 0..1).await?;
            Ok(numbers)
        })
        .serve(DOUBLE, |cx, numbers| async move {
            Ok(cx.worker().stream(numbers.map(|number| Ok(2 * number?))))
        })
}

async fn each_reader_goes_on_where_the_last_stopped(rig: &Rig) -> Outcome {
    for kind in KINDS {
        let (probe, [a, _b, _c]) = start_with(rig, serve_stages).await?;
        let mut numbers = a.call("b", COUNT, Plan(kind, 60, Then::End)).await?;
        let mut all = Vec::new();
        for (reader, count) in [("c", 3), ("b", 0), ("a", 20), ("b", 1), ("c", 99), ("a", 1)] {
            all.extend(numbers.next().await.transpose()?);
            let (taken, rest) = a.call(reader, TAKE, (numbers, count)).await?;
            all.extend(taken);
            numbers = rest;
        }
        assert_eq!((all, probe.made.get()), (Vec::from_iter(0..60), 60));
    }
    Ok(())
}

async fn the_worker_that_handed_it_on_is_not_needed(rig: &Rig) -> Outcome {
    let (_, workers @ [a, _, c]) = &start_with(rig, serve_stages).await?;
    let plan = Plan(Kind::Async, 50, Then::End);
    let mut numbers = a.call("c", FETCH_FROM, ("b".into(), plan)).await?;
    sync_all(workers).await?;
    c.stop();
    expect(&mut numbers, 1..50).await
}

async fn stages_form_a_chain(rig: &Rig) -> Outcome {
    let (probe, workers @ [a, ..]) = &start_with::<3>(rig, serve_stages).await?;
    let numbers = Plan::endless(Kind::Async).start(a, probe);
    let numbers = a.call("c", DOUBLE, a.call("b", DOUBLE, numbers).await?).await?;
    let numbers: Vec<_> = numbers.take(100).try_collect().await?;
    assert_eq!(numbers, Vec::from_iter((0..400).step_by(4)));
    sync_all(workers).await?;
    assert_eq!(probe.freed.get(), 1);
    assert!(workers.iter().all(|worker| open_streams(worker) == 0));
    Ok(())
}

async fn a_stream_has_one_reader(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = start(rig).await?;
    let kept = a.remote("b", COUNT, Plan(Kind::Async, 3, Then::Fail))?;
    let mut numbers = kept.fetch().await?;
    fails_with(kept.fetch().await, ErrorKind::Encode, &["has been sent"]);

    fails_with(Packed::new(&numbers), ErrorKind::Encode, &["only be serialized"]);
    expect(&mut numbers, 0..3).await?;
    assert!(next(&mut numbers).await.is_err());
    fails_with(a.call("b", COLLECT, numbers).await, ErrorKind::Encode, &["the data ran out"]);
    assert_eq!(probe.made.get(), 3);
    Ok(())
}

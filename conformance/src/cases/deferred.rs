//! Handlers that begin on the pool and end as futures.

use gradwire_core::{Builder, ErrorKind, RemoteFn, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(deferred_handlers_wait_without_a_thread, "CALL-41"),
        case!(deferred_handler_fails_in_either_part, "CALL-41"),
        case!(deferred_handler_is_dropped_with_its_call, "CALL-41"),
    ];
    family("calls", cases)
}

/// Has "a" echo the value in a blocking call, and then holds it at the gate.
const LATER: RemoteFn<u64, u64> = RemoteFn::new("later");
/// Goes wrong in the way that is named.
const SPOIL: RemoteFn<String, u64> = RemoteFn::new("spoil");

async fn start(rig: &Rig) -> Outcome<(Probe, [Worker; 2])> {
    let probe = Probe::default();
    let serve = |builder: Builder| {
        let own = probe.clone();
        (probe.serve(builder).blocking_threads(1))
            .serve_deferred(LATER, move |cx, value| {
                let (probe, value) = (own.clone(), cx.worker().call_blocking("a", ECHO, value)?);
                Ok(async move { Ok(probe.hold(value).await) })
            })
            .serve_deferred(SPOIL, |_, how| match how.as_str() {
                "fail early" => Err(how.into()),
                "panic early" => panic!("on purpose: {how}"),
                _ => Ok(async move {
                    if how == "fail late" { Err(how.into()) } else { panic!("on purpose: {how}") }
                }),
            })
    };
    let workers = rig.workers(serve).await?;
    Ok((probe, workers))
}

async fn deferred_handlers_wait_without_a_thread(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = start(rig).await?;
    // More than may hold threads, even waiting ones.
    let many = gradwire_core::Limits::default().waiting_threads + 2;
    let calls = Vec::from_iter((0..many as u64).map(|value| a.call("b", LATER, value)));
    probe.started.reached(many).await;
    b.spawn_blocking(|| Ok(())).await?;
    probe.gate.open();
    assert_eq!(join_all(calls).await?, Vec::from_iter(0..many as u64));
    for outcome in every_form(&a, "b", LATER, 7).await {
        assert_eq!(outcome?, 7);
    }
    Ok(())
}

async fn deferred_handler_fails_in_either_part(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = start(rig).await?;
    for (how, kind) in [
        ("fail early", ErrorKind::Failed),
        ("fail late", ErrorKind::Failed),
        ("panic early", ErrorKind::Panic),
        ("panic late", ErrorKind::Panic),
    ] {
        assert!(fails_with(a.call("b", SPOIL, how.into()).await, kind, &[how]).may_have_run());
    }
    Ok(())
}

async fn deferred_handler_is_dropped_with_its_call(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = start(rig).await?;
    let call = a.call("b", LATER, 1);
    probe.started.reached(1).await;
    drop(call);
    probe.ended.reached(1).await;
    assert_eq!(probe.passed.get(), 0);
    Ok(())
}

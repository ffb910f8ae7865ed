//! Handlers that make calls of their own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradwire_core::{Builder, Destination, ErrorKind, RemoteFn, Worker, block_on, join_all};
use parking_lot::Mutex;

use super::probe::*;
use crate::harness::{Case, Counter, Outcome, Rig, Seat, case, fails_with, family, usage};

pub(super) fn cases() -> Vec<Case> {
    family(
        "nested",
        [
            case!(handlers_call_onward_and_back, "CALL-11"),
            case!(processes_call_onward_and_back, "CALL-11", "CALL-28").with_process(bouncer),
            case!(inner_failure_names_its_origin, "CALL-11", "CALL-12"),
            case!(dropping_cancels_the_whole_chain, "CALL-25"),
            case!(timeout_cancels_the_whole_chain, "CALL-25"),
            case!(inner_call_gets_the_earlier_deadline, "CALL-25"),
            case!(blocking_wait_ends_with_its_request_unless_detached, "CALL-25"),
            case!(async_handlers_in_every_shape, "CALL-26"),
            case!(waiting_handlers_hold_no_thread, "CALL-26"),
            case!(server_averages_in_rounds, "CALL-27"),
            case!(deep_async_chain, "CALL-28"),
            case!(deep_blocking_chain, "CALL-28"),
        ],
    )
}

/// Each calls its caller back with one less, waits at the gate at zero, and counts the levels.
const BOUNCE: RemoteFn<u64, u64> = RemoteFn::new("bounce");
const BOUNCE_BLOCKING: RemoteFn<u64, u64> = RemoteFn::new("bounce_blocking");

fn serve_bounces(probe: &Probe, builder: Builder) -> Builder {
    let shared = probe.clone();
    (probe.serve(builder).blocking_threads(2))
        .serve_with(BOUNCE, probe, |probe, cx, depth| async move {
            Ok(match depth {
                0 => probe.hold(0).await,
                _ => cx.worker().call(cx.caller(), BOUNCE, depth - 1).await? + 1,
            })
        })
        .serve_blocking(BOUNCE_BLOCKING, move |cx, depth| {
            Ok(match depth {
                0 => block_on(shared.hold(0)),
                _ => cx.worker().call_blocking(cx.caller(), BOUNCE_BLOCKING, depth - 1)? + 1,
            })
        })
}

fn serve_with_open_gate(builder: Builder) -> Builder {
    let probe = Probe::default();
    probe.gate.open();
    serve_bounces(&probe, builder)
}

async fn call_onward_and_back(a: &Worker) -> Outcome {
    for route in [vec![2], vec![0], vec![1], vec![2, 0, 1, 2, 1, 0]] {
        for outcome in every_form(a, "b", RELAY, (route, 7)).await {
            assert_eq!(outcome?, 7);
        }
    }
    assert_eq!(a.call_blocking("b", BOUNCE_BLOCKING, 9)?, 9);
    Ok(())
}

async fn handlers_call_onward_and_back(rig: &Rig) -> Outcome {
    let [a, _b, _c] = rig.workers(serve_with_open_gate).await?;
    call_onward_and_back(&a).await
}

async fn bouncer(rig: &Rig, seat: Seat) -> Outcome {
    rig.join(&seat, serve_with_open_gate).await.map(drop)
}

async fn processes_call_onward_and_back(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let _others = (rig.process(&b)?, rig.process(&c)?);
    let a = rig.join(&a, serve_with_open_gate).await?;
    call_onward_and_back(&a).await?;
    assert_eq!(a.call("c", BOUNCE, 100).await?, 100);
    Ok(())
}

async fn inner_failure_names_its_origin(rig: &Rig) -> Outcome {
    const ASK_C: RemoteFn<(), u64> = RemoteFn::new("ask_c");
    let (_, [a, b, c]) = probed_with(rig, |builder| {
        builder.serve(ASK_C, |cx, ()| async move {
            Ok(cx.worker().call("c", FAIL, "deep down".into()).await?)
        })
    })
    .await?;
    let error = fails_with(a.call("b", ASK_C, ()).await, ErrorKind::Failed, &["deep down", "`c`"]);
    assert_eq!((error.peer(), error.origin()), (Some(b.info()), Some(c.info())));
    Ok(())
}

async fn dropping_cancels_the_whole_chain(rig: &Rig) -> Outcome {
    let (probe, [a, _b, _c]) = probed(rig).await?;
    let call = a.call("b", RELAY, (vec![2, 2, 0], 1));
    probe.started.reached(4).await;
    drop(call);
    probe.ended.reached(4).await;
    assert_eq!(probe.passed.get(), 0);
    Ok(())
}

async fn timeout_cancels_the_whole_chain(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed_with(rig, |builder| builder.timeout(None)).await?;
    for timeout in growing_timeouts() {
        let before = probe.started.get();
        fails_with(a.call("b".within(timeout), RELAY, (vec![2], 1)).await, ErrorKind::Timeout, &[]);
        sync_all(&[&a, &b, &c]).await?;
        assert_eq!((probe.ended.get(), probe.passed.get()), (probe.started.get(), 0));
        if probe.started.get() == before + 2 {
            break;
        }
    }
    Ok(())
}

async fn inner_call_gets_the_earlier_deadline(rig: &Rig) -> Outcome {
    /// Goes on with each of the timeouts in turn, and gives the time that is left at the end.
    const TIME_LEFT: RemoteFn<Vec<Option<Duration>>, Option<Duration>> = RemoteFn::new("time_left");
    let [a, _b] = rig
        .workers(|builder| {
            builder.serve(TIME_LEFT, |cx, mut timeouts| async move {
                let Some(timeout) = timeouts.pop() else {
                    return Ok(cx.deadline().map(|deadline| deadline - Instant::now()));
                };
                Ok(cx
                    .worker()
                    .call(cx.caller().target().with_timeout(timeout), TIME_LEFT, timeouts)
                    .await?)
            })
        })
        .await?;
    let (short, long) = (Some(AMPLE), Some(10 * AMPLE));
    for timeouts in [[short, long], [long, short], [short, None], [None, short]] {
        let left = a.call("b".without_timeout(), TIME_LEFT, timeouts.to_vec()).await?;
        assert!(left.is_some_and(|left| (AMPLE / 2..=AMPLE).contains(&left)), "{left:?}");
    }
    assert_eq!(a.call("b".without_timeout(), TIME_LEFT, vec![None]).await?, None);
    Ok(())
}

async fn blocking_wait_ends_with_its_request_unless_detached(rig: &Rig) -> Outcome {
    /// Calls `WAIT`, detached or not, and never ends.
    const PARENT: RemoteFn<bool, ()> = RemoteFn::new("parent");
    const WAIT: RemoteFn<(), ()> = RemoteFn::new("wait");
    for detached in [false, true] {
        let (waits, outcomes) = (Counter::new(), Arc::new(Mutex::new(Vec::new())));
        let (probe, [a, b, c]) = probed_with(rig, |builder| {
            let (waits, outcomes) = (waits.clone(), outcomes.clone());
            builder
                .serve(PARENT, |cx, detached| async move {
                    let call = cx.worker().call("c", WAIT, ());
                    if detached {
                        call.detach()
                    } else {
                        call.await?
                    }
                    std::future::pending().await
                })
                .serve_blocking(WAIT, move |cx, ()| {
                    let held = cx.worker().call("a", HOLD, 1);
                    waits.add();
                    let outcome = held.wait().map_err(|error| error.kind());
                    outcomes.lock().push(outcome);
                    Ok(())
                })
        })
        .await?;
        for timeout in growing_timeouts() {
            let parent = a.call("b".within(timeout), PARENT, detached).await;
            fails_with(parent, ErrorKind::Timeout, &[]);
            // Each worker counts the time from when the request reached it.
            a.sleep(timeout).await;
            if waits.get() > 0 {
                break;
            }
        }
        if detached {
            probe.gate.open();
        }
        sync_all(&[a, b, c]).await?;
        let (expected, outcomes) =
            (detached.then_some(1).ok_or(ErrorKind::Timeout), outcomes.lock());
        assert!(
            !outcomes.is_empty() && outcomes.iter().all(|one| *one == expected),
            "{outcomes:?}"
        );
    }
    Ok(())
}

async fn async_handlers_in_every_shape(rig: &Rig) -> Outcome {
    const CHAIN: RemoteFn<u64, u64> = RemoteFn::new("chain");
    const FAN_OUT: RemoteFn<u64, u64> = RemoteFn::new("fan_out");
    const FAIL_LATE: RemoteFn<(), u64> = RemoteFn::new("fail_late");
    let (_, [a, _b, _c]) = probed_with(rig, |builder| {
        builder
            .serve(CHAIN, |cx, mut value| async move {
                for rank in 0..3 {
                    value = cx.worker().call(rank, ECHO, value).await? + 1;
                }
                Ok(value)
            })
            .serve(FAN_OUT, |cx, value| async move {
                let calls = (0..3).map(|rank| cx.worker().call(rank, CHAIN, value));
                Ok(join_all(Vec::from_iter(calls)).await?.into_iter().sum())
            })
            .serve(FAIL_LATE, |cx, ()| async move {
                Err(format!("after {}", cx.worker().call("c", CHAIN, 0).await?).into())
            })
    })
    .await?;
    for (function, expected) in [(CHAIN, 13), (FAN_OUT, 39)] {
        for outcome in every_form(&a, "b", function, 10).await {
            assert_eq!(outcome?, expected);
        }
    }
    for outcome in every_form(&a, "b", FAIL_LATE, ()).await {
        fails_with(outcome, ErrorKind::Failed, &["after 3"]);
    }
    Ok(())
}

async fn waiting_handlers_hold_no_thread(rig: &Rig) -> Outcome {
    let (probe, [a, _b, _c]) = probed(rig).await?;
    let (before, count) = (usage::threads()?, rig.size(200, 5000));
    let calls = Vec::from_iter((0..count).map(|value| a.call("b", RELAY, (vec![2], value))));
    probe.started.reached(2 * count as usize).await;
    // A new link may have threads, but they do not grow with the handlers.
    let more = usage::threads()?.saturating_sub(before);
    assert!(more < count as usize / 4, "{more} more threads for {count} calls");
    probe.gate.open();
    assert_eq!(join_all(calls).await?, Vec::from_iter(0..count));
    Ok(())
}

async fn server_averages_in_rounds(rig: &Rig) -> Outcome {
    const AVERAGE: RemoteFn<u64, u64> = RemoteFn::new("average");
    const CALLERS: usize = 4;
    let state = (Arc::new(Mutex::new(Vec::new())), Counter::new());
    let workers: [_; CALLERS] = rig
        .workers(|builder| {
            builder.serve_with(AVERAGE, &state, |(values, arrived), _, value| async move {
                let round = {
                    let mut values = values.lock();
                    values.push(value);
                    (arrived.add() - 1) / CALLERS
                };
                arrived.reached((round + 1) * CALLERS).await;
                let sum: u64 = values.lock()[round * CALLERS..][..CALLERS].iter().sum();
                Ok(sum / CALLERS as u64)
            })
        })
        .await?;
    let callers = workers.iter().zip(0..).map(|(worker, rank)| async move {
        for round in 0..5 {
            assert_eq!(worker.call("a", AVERAGE, 100 * round + 2 * rank).await?, 100 * round + 3);
        }
        Ok(())
    });
    join_all(callers).await?;
    Ok(())
}

async fn deep_async_chain(rig: &Rig) -> Outcome {
    deep_chain(rig, BOUNCE, rig.size(300, 20_000)).await
}

async fn deep_blocking_chain(rig: &Rig) -> Outcome {
    deep_chain(rig, BOUNCE_BLOCKING, rig.size(40, 1500)).await
}

async fn deep_chain(rig: &Rig, function: RemoteFn<u64, u64>, depth: u64) -> Outcome {
    let probe = Probe::default();
    // The early links last as long as the whole chain does.
    let [a, b] = rig.workers(|builder| serve_bounces(&probe, builder).timeout(None)).await?;
    let chain = a.call("b", function, depth);
    probe.started.reached(1).await;
    assert_eq!((a.call("b", ECHO, 1).await?, b.call("a", ECHO, 2).await?), (1, 2));
    fails_with(a.call("b".within(BRIEF), HOLD, 0).await, ErrorKind::Timeout, &[]);
    probe.gate.open();
    assert_eq!(chain.await?, depth);
    Ok(())
}

//! What can be done with a call that is in flight: sharing, chaining, timing out and dropping.

use std::thread;
use std::time::Duration;

use futures_util::future::poll_immediate;
use gradwire_core::{
    Destination, ErrorKind, Priority, RRef, RemoteFn, Worker, block_on, block_within, join_all,
};

use super::blob::{Blob, KIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Gate, Outcome, Rig, case, eventually, fails_with, family,
};

pub(super) fn cases() -> Vec<Case> {
    family(
        "calls",
        [
            case!(readers_share_one_outcome, "CALL-16"),
            case!(default_timeout_applies, "CALL-17"),
            case!(own_timeout_wins, "CALL-18"),
            case!(new_default_is_for_later_calls, "CALL-19"),
            case!(function_runs_on_after_its_timeout, "CALL-20"),
            case!(late_reply_is_dropped, "CALL-20").with_faults(),
            case!(continuations_run_once_each, "CALL-22"),
            case!(continuations_and_failures, "CALL-23"),
            case!(work_that_a_handler_starts_makes_nested_calls, "CALL-33").with_tap(),
            case!(batch_ends_at_its_first_failure, "CALL-24"),
            case!(dropped_call_never_leaves_the_queue, "CALL-25"),
            case!(detached_call_runs_to_its_end, "CALL-25"),
            case!(calls_are_dropped_at_every_stage, "CALL-25"),
            case!(limited_wait_can_be_taken_up_again, "CALL-40"),
        ],
    )
}

async fn readers_share_one_outcome(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let (value, error) = (a.call("b", HOLD, 7).shared(), a.call("b", FAIL, "no".into()).shared());
    drop(value.clone());
    let readers = [(); 4].map(|()| {
        let (value, error) = (value.clone(), error.clone());
        thread::spawn(move || (block_on(value), block_on(error)))
    });
    probe.gate.open();
    let text = fails_with(error.await, ErrorKind::Failed, &["no"]).to_string();
    for reader in readers {
        let (value, error) = reader.join().expect("a reader has panicked");
        assert_eq!(value?, 7);
        fails_with(error, ErrorKind::Failed, &[&text]);
    }
    assert_eq!((value.await?, probe.started.get()), (7, 1));
    Ok(())
}

async fn default_timeout_applies(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed_with(rig, |builder| builder.timeout(Some(BRIEF))).await?;
    assert_eq!(a.default_timeout(), Some(BRIEF));
    for to in ["a", "b"] {
        fails_with(a.call_blocking(to, HOLD, 1), ErrorKind::Timeout, &["hold"]);
        fails_with(a.call(to, HOLD, 1).await, ErrorKind::Timeout, &["hold"]);
    }
    Ok(())
}

async fn own_timeout_wins(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    a.set_default_timeout(Some(BRIEF));
    b.set_default_timeout(Some(AMPLE));
    let longer = a.call("b".within(AMPLE), HOLD, 1);
    let endless = a.call("b".without_timeout(), HOLD, 2);
    let beyond_any_clock = a.call("b".within(Duration::MAX), HOLD, 3);
    fails_with(a.call("b", HOLD, 0).await, ErrorKind::Timeout, &[]);
    fails_with(b.call("a".within(BRIEF), HOLD, 0).await, ErrorKind::Timeout, &[]);
    fails_with(b.call_blocking("a".within(Duration::ZERO), HOLD, 0), ErrorKind::Timeout, &[]);
    probe.gate.open();
    assert_eq!(join_all([longer, endless, beyond_any_clock]).await?, [1, 2, 3]);
    Ok(())
}

async fn new_default_is_for_later_calls(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed_with(rig, |builder| builder.timeout(Some(AMPLE))).await?;
    let patient = a.call("b", HOLD, 1);
    a.set_default_timeout(Some(BRIEF));
    let hasty = a.call("b", HOLD, 2);
    a.set_default_timeout(None);
    let endless = a.call("b", HOLD, 3);
    fails_with(hasty.await, ErrorKind::Timeout, &[]);
    probe.gate.open();
    assert_eq!((patient.await?, endless.await?, a.default_timeout()), (1, 3, None));
    Ok(())
}

async fn function_runs_on_after_its_timeout(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    for timeout in growing_timeouts() {
        let error =
            fails_with(a.call("b".within(timeout), BLOCK, 1).await, ErrorKind::Timeout, &[]);
        if probe.started.get() > 0 && error.may_have_run() {
            break;
        }
    }
    probe.gate.open();
    probe.passed.reached(1).await;
    assert_eq!(a.call("b", BLOCK, 2).await?, 2);
    Ok(())
}

async fn late_reply_is_dropped(rig: &Rig) -> Outcome {
    const LEND: RemoteFn<(), RRef<u64>> = RemoteFn::new("lend");
    let (_, [a, _b]) = probed_with(rig, |builder| {
        builder.serve(LEND, |cx, ()| async move { Ok(cx.worker().share(1)) })
    })
    .await?;
    let late = rig.faults().on("b", Frames::RepliesTo("lend"), Fault::Hold, usize::MAX);
    for timeout in growing_timeouts() {
        fails_with(a.call("b".within(timeout), LEND, ()).await, ErrorKind::Timeout, &[]);
        if late.hits().get() > 0 {
            break;
        }
    }
    drop(late);
    // The reference in the reply that nobody read must be freed too.
    for value in 2..10 {
        assert_eq!(a.call("b", ECHO, value).await?, value);
    }
    Ok(())
}

async fn continuations_run_once_each(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let (original, runs) = (a.call("b", HOLD, 10).shared(), Counter::new());
    let side_by_side = [1, 2, 3].map(|factor| {
        let runs = runs.clone();
        original.continue_with(move |value| async move {
            runs.add();
            Ok(value? * factor)
        })
    });
    let length = rig.size(200, 10_000);
    let chain = (0..length)
        .fold(original.continue_with(|value| async { Ok(value?) }), |chain, _| {
            chain.continue_with(|value| async { Ok(value? + 1) })
        });
    let worker = a.clone();
    let calling = original
        .continue_with(|value| async move { Ok(worker.call("b", ECHO, value? + 5).await?) });
    assert_eq!(runs.get(), 0);
    probe.gate.open();
    assert_eq!(join_all(side_by_side).await?, [10, 20, 30]);
    assert_eq!((chain.await?, calling.await?, original.await?), (10 + length, 15, 10));
    assert_eq!((runs.get(), probe.started.get()), (3, 1));
    Ok(())
}

async fn continuations_and_failures(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let seen =
        a.call("b", FAIL, "first".into()).continue_with(|outcome| async { Ok(outcome.err()) });
    assert_eq!(seen.await?.as_ref().map(|error| error.message()), Some("first"));

    let original = a.call("b", ECHO, 1).shared();
    let failing = original.continue_with::<(), _>(|_| async { Err("second".into()) });
    let panicking = original.continue_with::<(), _>(|_| async { panic!("on purpose") });
    fails_with(
        failing.continue_with(|outcome| async { Ok(outcome?) }).await,
        ErrorKind::Failed,
        &["second"],
    );
    fails_with(panicking.await, ErrorKind::Panic, &["on purpose"]);
    assert_eq!(original.continue_with(|value| async { Ok(value? + 1) }).await?, 2);
    assert_eq!(original.await?, 1);
    Ok(())
}

/// Calls [`WHO`] from a task, a task's task, a blocking section, and continuations of both kinds.
async fn call_from_background_work(worker: &Worker) -> Outcome {
    let call = || {
        let worker = worker.clone();
        async move { Ok(worker.call("a", WHO, ()).await?) }
    };
    let (finished, spawner) = (|| worker.spawn(async { Ok(()) }), worker.clone());
    let [task, inner, blocking, continuation, shared] = [(); 5].map(|()| call());
    let work = [
        worker.spawn(task),
        worker.spawn(async move { Ok(spawner.spawn(inner).await?) }),
        worker.spawn_blocking(|| block_on(blocking)),
        finished().continue_with(|_| continuation),
        finished().shared().continue_with(|_| shared),
    ];
    Ok(join_all(work).await.map(drop)?)
}

/// The handler may be waiting for that work, so its calls must not wait for handlers in turn.
async fn work_that_a_handler_starts_makes_nested_calls(rig: &Rig) -> Outcome {
    const START: RemoteFn<(), ()> = RemoteFn::new("start");
    let (_, [a, b]) = probed_with(rig, |builder| {
        builder.serve(START, |cx, ()| async move { call_from_background_work(cx.worker()).await })
    })
    .await?;
    a.call("b", START, ()).await?;
    assert_eq!(rig.tap().take_priorities(WHO.name()), [Priority::Nested; 5]);
    call_from_background_work(&b).await?;
    assert_eq!(rig.tap().take_priorities(WHO.name()), [Priority::TopLevel; 5]);
    Ok(())
}

async fn batch_ends_at_its_first_failure(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let batch = [a.call("b", HOLD, 1), a.call("b", FAIL, "the second".into())];
    fails_with(join_all(batch).await, ErrorKind::Failed, &["the second"]);

    let batch = [a.call("b", HOLD, 1), a.call("b", ECHO, 2), a.call("a", ECHO, 3)];
    eventually("the later calls have ended", || batch[1..].iter().all(|call| call.is_finished()))
        .await?;
    probe.gate.open();
    assert_eq!(join_all(batch).await?, [1, 2, 3]);
    Ok(())
}

async fn dropped_call_never_leaves_the_queue(rig: &Rig) -> Outcome {
    const OCCUPY: RemoteFn<(), ()> = RemoteFn::new("occupy");
    let (occupied, leave) = (Gate::new(), Gate::new());
    let (probe, [a, b]) = probed_with(rig, |builder| {
        let (occupied, leave) = (occupied.clone(), leave.clone());
        builder.blocking_threads(1).serve_blocking(OCCUPY, move |_, ()| {
            occupied.open();
            // `block_on` would give the pool's only place away.
            while !leave.is_open() {
                thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        })
    })
    .await?;
    let occupying = a.call("b", OCCUPY, ());
    occupied.opened().await;
    let one_request = count(&b, ACTIVE);
    let queued = a.call("b", BLOCK, 1);
    eventually("the second request has arrived", || count(&b, ACTIVE) == 2 * one_request).await?;
    drop(queued);
    eventually("its cancellation has arrived", || count(&b, ACTIVE) < 2 * one_request).await?;
    probe.gate.open();
    leave.open();
    occupying.await?;
    sync_all(&[&a, &b]).await?;
    assert_eq!(probe.started.get(), 0);
    Ok(())
}

async fn detached_call_runs_to_its_end(rig: &Rig) -> Outcome {
    const DETACH_AND_WAIT: RemoteFn<(), ()> = RemoteFn::new("detach_and_wait");
    let parent_dropped = Counter::new();
    let (probe, [a, b, _c]) = probed_with(rig, |builder| {
        builder.serve_with(DETACH_AND_WAIT, &parent_dropped, |dropped, cx, ()| async move {
            let _guard = dropped.on_drop();
            cx.worker().call("c", HOLD, 1).detach();
            std::future::pending().await
        })
    })
    .await?;
    a.call("b", HOLD, 1).detach();
    let parent = a.call("b", DETACH_AND_WAIT, ());
    probe.started.reached(2).await;
    drop(parent);
    parent_dropped.reached(1).await;
    // A cancellation would have gone this way before it.
    b.call("c", ECHO, 0).await?;
    probe.gate.open();
    probe.ended.reached(2).await;
    assert_eq!(probe.passed.get(), 2);
    Ok(())
}

/// Whatever a call had got to when it was dropped, the next one works and nothing is left.
async fn calls_are_dropped_at_every_stage(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let blob = Blob::new(600 * KIB, 1);
    for polls in 0..rig.size(20, 500) {
        let mut large = a.call("b", MIRROR, blob.clone());
        let mut small = a.call("b", MAKE, polls);
        for _ in 0..polls % 20 {
            let _ = (poll_immediate(&mut large).await, poll_immediate(&mut small).await);
            thread::yield_now();
        }
        drop((large, small));
        assert_eq!(a.call("b", ECHO, polls).await?, polls);
    }
    assert_eq!(a.call("b", MIRROR, blob.clone()).await?, blob);
    Ok(())
}

async fn limited_wait_can_be_taken_up_again(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let mut held = a.call("b", HOLD, 7);
    probe.started.reached(1).await;
    for limit in [Duration::ZERO, BRIEF] {
        assert!(block_within(limit, &mut held).is_none());
    }
    assert!(block_within(BRIEF, a.call("b", HOLD, 8)).is_none());
    eventually("only the call that was given away has ended", || count(&a, "calls.open") == 1)
        .await?;
    probe.gate.open();
    assert_eq!(block_within(Duration::MAX, &mut held).transpose()?, Some(7));
    assert_eq!(block_within(Duration::ZERO, async { 9 }), Some(9));
    Ok(())
}

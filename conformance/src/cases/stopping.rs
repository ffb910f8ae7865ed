//! Shutting down, in good order or not.

use std::sync::Arc;

use futures_util::future::{FutureExt, join, join3};
use gradwire_core::{Builder, ErrorKind, RRef, RemoteFn, join_all};
use parking_lot::Mutex;

use super::probe::*;
use crate::harness::{Case, Counter, Outcome, Rig, Seat, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "stop",
        [
            case!(idle_workers_keep_serving, "STOP-1"),
            case!(detached_chain_runs_first, "STOP-2"),
            case!(abrupt_stop_waits_for_nobody, "STOP-4"),
            case!(timeout_stops_the_worker_anyway, "STOP-5"),
            case!(failure_on_one_reaches_all, "STOP-6"),
            case!(nothing_works_afterwards, "STOP-7", "STOP-13"),
            case!(held_references_and_cycles_are_released, "STOP-8"),
            case!(leaks_are_listed_on_request, "STOP-9"),
            case!(dropping_a_worker_stops_it, "STOP-13"),
        ],
    )
}

/// Counts a link, and starts the next on the next rank with nobody waiting for it.
pub(super) const LINK: RemoteFn<u64, ()> = RemoteFn::new("link");

pub(super) fn serve_links(builder: Builder, links: &Counter) -> Builder {
    builder.serve_with(LINK, links, |links, cx, left| async move {
        let worker = cx.worker();
        links.add();
        if left > 1 {
            let next = (worker.info().rank() + 1) % worker.roster().len() as u32;
            worker.call(next, LINK, left - 1).detach();
        }
        Ok(())
    })
}

async fn idle_workers_keep_serving(rig: &Rig) -> Outcome {
    let (_, [a, b, c]) = probed(rig).await?;
    let stopped = Counter::new();
    let idle =
        join_all([&a, &c].map(async |worker| worker.shutdown().await.map(|()| stopped.add())));
    let busy = async {
        for value in 0..rig.size(50, 2000) {
            assert_eq!(join_all(["a", "c"].map(|to| b.call(to, ECHO, value))).await?, [value; 2]);
        }
        assert_eq!(stopped.get(), 0);
        b.shutdown().await
    };
    let (idle, busy) = join(idle, busy).await;
    Ok(idle.and(busy)?)
}

async fn detached_chain_runs_first(rig: &Rig) -> Outcome {
    let (links, length) = (Counter::new(), rig.size(200, 10_000));
    let workers = rig.workers::<3>(|builder| serve_links(builder, &links)).await?;
    workers[0].call("b", LINK, length).detach();
    let stops = workers.iter().map(async |worker| worker.shutdown().await.map(|()| links.get()));
    assert_eq!(join_all(stops).await?, [length as usize; 3]);
    Ok(())
}

async fn abrupt_stop_waits_for_nobody(rig: &Rig) -> Outcome {
    let (_, [a, b, c]) = probed(rig).await?;
    c.stop();
    for peer in [&a, &b] {
        fails_with(peer.call("c", ECHO, 1).await, ErrorKind::Connection, &["`c`"]);
    }

    let (probe, [a, b]) = probed(rig).await?;
    let (incoming, outgoing) = (a.call("b", HOLD, 1), b.call("a", HOLD, 2));
    probe.started.reached(2).await;
    b.stop();
    assert!(fails_with(incoming.await, ErrorKind::Connection, &["`b`"]).may_have_run());
    fails_with(outgoing.await, ErrorKind::NotRunning, &[]);
    fails_with(a.call("b", ECHO, 1).await, ErrorKind::Connection, &["`b`"]);
    probe.ended.reached(2).await;
    Ok(())
}

async fn timeout_stops_the_worker_anyway(rig: &Rig) -> Outcome {
    for (hasty, slow) in [(0, 1), (1, 0)] {
        let (_, workers) = probed::<2>(rig).await?;
        let (hasty, slow) = (&workers[hasty], &workers[slow]);
        fails_with(
            hasty.shutdown_within(BRIEF).await,
            ErrorKind::Timeout,
            &[&slow.info().to_string()],
        );
        fails_with(hasty.call(hasty.info(), ECHO, 1).await, ErrorKind::NotRunning, &[]);
        fails_with(slow.call(hasty.info(), ECHO, 1).await, ErrorKind::Connection, &[]);
    }
    Ok(())
}

async fn failure_on_one_reaches_all(rig: &Rig) -> Outcome {
    for hasty in 0..3 {
        let (probe, mut workers) = probed::<3>(rig).await?;
        workers[1].call("c", HOLD, 1).detach();
        probe.started.reached(1).await;
        workers.swap(0, hasty);
        let [hasty, one, other] = &workers;
        let outcomes =
            join3(hasty.shutdown_within(2 * BRIEF), one.shutdown(), other.shutdown()).await;
        for outcome in <[_; 3]>::from(outcomes) {
            let error = outcome.expect_err("the work has not ended");
            assert!(error.message().contains("timed out"), "{error}");
        }
        for worker in &workers {
            fails_with(worker.call(worker.info(), ECHO, 1).await, ErrorKind::NotRunning, &[]);
        }
        probe.ended.reached(1).await;
    }
    Ok(())
}

async fn nothing_works_afterwards(rig: &Rig) -> Outcome {
    let (_, [a, b]) = probed(rig).await?;
    join_all([a.shutdown(), b.shutdown()]).await?;
    assert!(a.call("b", ECHO, 1).is_finished());
    for to in ["a", "b"] {
        for outcome in every_form(&a, to, ECHO, 1).await {
            fails_with(outcome, ErrorKind::NotRunning, &["not running"]);
        }
    }
    let others = [a.barrier(None).await, a.sync(None).await, a.spawn(async { Ok(()) }).await];
    for outcome in others.into_iter().chain([a.spawn_blocking(|| Ok(())).await]) {
        fails_with(outcome, ErrorKind::NotRunning, &["not running"]);
    }
    a.shutdown().now_or_never().expect("a second shutdown has waited")?;
    a.stop();
    Ok(())
}

async fn held_references_and_cycles_are_released(rig: &Rig) -> Outcome {
    struct Ring {
        _value: Tracked,
        next: Mutex<Option<RRef<Ring>>>,
    }
    const NEW_RING: RemoteFn<(), Ring> = RemoteFn::opaque("new_ring");
    const POINT: RemoteFn<(RRef<Ring>, RRef<Ring>), ()> = RemoteFn::new("point");
    let probe = Probe::default();
    let [a, b, c] = rig
        .workers(|builder| {
            (probe.serve(builder).check_leaks(true))
                .serve_with(NEW_RING, &probe, |probe, _, ()| async move {
                    Ok(Ring { _value: probe.track(0), next: Mutex::default() })
                })
                .serve(POINT, |_, (from, to)| async move {
                    let from: Arc<Ring> = from.local().await?;
                    *from.next.lock() = Some(to);
                    Ok(())
                })
        })
        .await?;
    for owners in [["b", "c"], ["b", "b"], ["a", "c"]] {
        let (one, other) = (a.remote(owners[0], NEW_RING, ())?, a.remote(owners[1], NEW_RING, ())?);
        join_all([one.call(POINT, other.clone()), other.call(POINT, one.clone())]).await?;
    }
    let held = a.remote("b", MAKE, 1)?;
    join_all([a.shutdown(), b.shutdown(), c.shutdown()]).await?;
    assert_eq!((probe.made.get(), probe.freed.get()), (7, 7));
    fails_with(held.fetch().await, ErrorKind::NotRunning, &[]);
    fails_with(a.call("b", READ, held.clone()).await, ErrorKind::NotRunning, &[]);
    let (_, [later]) = probed(rig).await?;
    fails_with(later.call("a", READ, held).await, ErrorKind::NotRunning, &[]);
    Ok(())
}

/// A member of an open group leaves alone, so the others' references outlast its release.
async fn leaks_are_listed_on_request(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats().map(Seat::open);
    let probe = Probe::default();
    let holder = rig.join(&a, |builder| builder).await?;
    let strict = rig.join(&b, |builder| probe.serve(builder).check_leaks(true)).await?;
    let lenient = rig.join(&c, |builder| probe.serve(builder)).await?;
    let held = [holder.remote("b", MAKE, 1)?, holder.remote("c", MAKE, 2)?];
    join_all(held.iter().map(RRef::created)).await?;
    fails_with(strict.shutdown().await, ErrorKind::Leak, &[&held[0].id().to_string(), "`a`"]);
    lenient.shutdown().await?;
    probe.freed.reached(2).await;
    Ok(())
}

async fn dropping_a_worker_stops_it(rig: &Rig) -> Outcome {
    let ([a, b, c], probe) = (rig.seats(), Probe::default());
    // The rig keeps no clone of these.
    let unlisted = |seat: &Seat| probe.serve(rig.builder(&seat.name())).join(seat.group());
    let (a, b, c) =
        join3(rig.join(&a, |builder| probe.serve(builder)), unlisted(&b), unlisted(&c)).await;
    let (a, b, c) = (a?, b?, c?);
    let (held, blocked, kept) =
        (a.call("b", HOLD, 1), a.call("b", BLOCK, 2), b.remote("a", MAKE, 3)?);
    kept.created().await?;
    probe.started.reached(2).await;
    drop(b);
    for call in [held, blocked] {
        fails_with(call.await, ErrorKind::Connection, &["`b`"]);
    }
    probe.freed.reached(1).await;
    probe.gate.open();

    // The last clone goes on one of the runtime's own threads.
    let info = c.info().clone();
    let dropping = a.spawn(async move {
        drop(c);
        Ok(())
    });
    dropping.await?;
    eventually("`c` is known to be gone", || a.is_gone(&info)).await?;
    a.stop();
    Ok(())
}

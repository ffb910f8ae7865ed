//! Knowing that all work has ended.

use std::pin::pin;

use futures_util::future::{Either, join, select, select_all};
use gradwire_autograd::Context;
use gradwire_core::{Destination, ErrorKind, RemoteFn, RpcFuture, Worker, block_on, join_all};

use super::probe::*;
use super::stopping::{LINK, serve_links};
use super::training;
use crate::harness::{
    Case, Counter, Fault, Outcome, Rig, Seat, case, eventually, fails_with, family, within,
};
use crate::tiny::Tiny;

pub(super) fn cases() -> Vec<Case> {
    family(
        "sync",
        [
            case!(twice_in_a_row, "STOP-3"),
            case!(waits_for_detached_chains, "STOP-12"),
            case!(waits_for_every_kind_of_work, "STOP-12").with_tap(),
            case!(waits_for_continuations_that_call_again, "STOP-12"),
            case!(waits_for_the_librarys_own_messages, "STOP-12").with_tap().with_faults(),
            case!(nothing_starts_after_it, "STOP-12").with_faults(),
            case!(goes_on_for_the_others_if_one_stops_waiting, "STOP-12"),
            case!(times_out_and_can_be_repeated, "STOP-12").with_tap(),
            case!(is_refused_inside_what_it_would_wait_for, "STOP-12"),
            case!(between_processes, "STOP-3", "STOP-12").with_process(chain_and_count),
        ],
    )
}

/// The coordinator's question to a member, which is answered once that member is idle.
const PROBE: &str = "gradwire.group.probe";

/// Asserts that `sync` waits for work that gets `stuck`, and returns everywhere after `end_the_work`.
async fn assert_waits(
    rig: &Rig,
    workers: &[Worker],
    stuck: &Counter,
    end_the_work: impl FnOnce(),
) -> Outcome {
    let mut syncs = Vec::from_iter(workers.iter().map(|worker| Box::pin(worker.sync(None))));
    let is_waiting = || rig.tap().waiting(PROBE) > 0;
    let seen_waiting = async {
        stuck.reached(1).await;
        // A member may also be busy for a moment with the tail of earlier work. That does not last a barrier.
        loop {
            eventually("a member holds `sync` up", is_waiting).await?;
            join_all(workers.iter().map(|worker| worker.barrier(None))).await?;
            if is_waiting() {
                return Outcome::Ok(());
            }
        }
    };
    match select(select_all(&mut syncs), pin!(seen_waiting)).await {
        Either::Left(((outcome, ..), _)) => panic!("`sync` has returned early, with {outcome:?}"),
        Either::Right((seen, _)) => seen?,
    }
    end_the_work();
    Ok(join_all(syncs).await.map(drop)?)
}

async fn twice_in_a_row(rig: &Rig) -> Outcome {
    let (_, workers) = probed::<3>(rig).await?;
    let members = workers.iter().map(async |worker| {
        worker.sync(None).await?;
        worker.sync(None).await?;
        worker.call("a", ECHO, 1).await
    });
    assert_eq!(join_all(members).await?, [1; 3]);
    Ok(())
}

async fn waits_for_detached_chains(rig: &Rig) -> Outcome {
    let (links, length) = (Counter::new(), rig.size(40, 2000));
    let workers = rig.workers::<3>(|builder| serve_links(builder, &links)).await?;
    for round in 1..=3 {
        let members = workers.iter().map(async |worker| {
            worker.call(worker.info(), LINK, length).detach();
            worker.sync(None).await.map(|()| links.get())
        });
        assert_eq!(join_all(members).await?, [round * 3 * length as usize; 3]);
    }
    Ok(())
}

async fn waits_for_every_kind_of_work(rig: &Rig) -> Outcome {
    let kinds: [fn(&Worker, Probe) -> RpcFuture<u64>; 5] = [
        |b, _| b.call("c", HOLD, 0),
        |b, _| b.call("b", BLOCK, 0),
        |b, probe| b.spawn(async move { Ok(probe.hold(0).await) }),
        |b, probe| b.spawn_blocking(move || Ok(block_on(probe.hold(0)))),
        |b, probe| b.call("a", ECHO, 0).continue_with(|_| async move { Ok(probe.hold(0).await) }),
    ];
    for start in kinds {
        let (probe, workers) = probed::<3>(rig).await?;
        start(&workers[1], probe.clone()).detach();
        assert_waits(rig, &workers, &probe.started, || probe.gate.open()).await?;
        assert_eq!(probe.ended.get(), 1);
    }

    // A blocking handler runs on when its call has been dropped.
    let (probe, workers) = probed::<2>(rig).await?;
    let call = workers[0].call("b", BLOCK, 0);
    probe.started.reached(1).await;
    drop(call);
    assert_waits(rig, &workers, &probe.started, || probe.gate.open()).await
}

async fn waits_for_continuations_that_call_again(rig: &Rig) -> Outcome {
    fn again(worker: Worker, left: u32) {
        let call = worker.call(left % 3, MAKE, 0);
        let continuation = move |_| async move {
            if left > 1 {
                again(worker, left - 1);
            }
            Ok(())
        };
        call.continue_with(continuation).detach();
    }
    let ((probe, [a, b, c]), length) = (probed(rig).await?, rig.size(100, 5000));
    again(b.clone(), length);
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!(probe.made.get(), length as usize);
    Ok(())
}

async fn waits_for_the_librarys_own_messages(rig: &Rig) -> Outcome {
    let (probe, workers) = probed_with::<3>(rig, training::serve).await?;
    let late = rig.faults().on_request("b", "gradwire.ref.release", Fault::Hold, 1);
    workers[1].remote("c", MAKE, 1)?.created().await?;
    assert_waits(rig, &workers, &late.hits().clone(), || drop(late)).await?;
    assert_eq!(probe.freed.get(), 1);

    let late = rig.faults().on_request("b", training::CONTEXT_RELEASE, Fault::Hold, 1);
    // No request follows, for the news of its end to ride on.
    Context::<Tiny>::open(&workers[1], async |_| Ok(workers[1].call("c", ECHO, 1).await?)).await?;
    assert_waits(rig, &workers, &late.hits().clone(), || drop(late)).await?;
    assert!(
        workers.iter().all(|worker| worker.snapshot().counts.values().all(|count| *count == 0))
    );
    Ok(())
}

/// A request whose caller has given it up may still be on its way when all are idle.
async fn nothing_starts_after_it(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let late = rig.faults().on_request("b", "make", Fault::Hold, 1);
    let call = b.call("c".without_timeout(), MAKE, 1);
    late.hits().reached(1).await;
    drop(call);
    sync_all(&[&a, &b, &c]).await?;
    drop(late);
    b.call("c", ECHO, 0).await?;
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!(probe.made.get(), 0);
    Ok(())
}

async fn goes_on_for_the_others_if_one_stops_waiting(rig: &Rig) -> Outcome {
    let (_, [a, b]) = probed::<2>(rig).await?;
    for (impatient, other) in [(&a, &b), (&b, &a)] {
        assert!(within(BRIEF, impatient.sync(None)).await.is_none());
        other.sync(None).await?;
    }
    Ok(())
}

async fn times_out_and_can_be_repeated(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    a.call("b", HOLD, 1).detach();
    for timeouts in [[Some(BRIEF), None], [None, Some(BRIEF)]] {
        for outcome in <[_; 2]>::from(join(a.sync(timeouts[0]), b.sync(timeouts[1])).await) {
            fails_with(outcome, ErrorKind::Timeout, &[]);
        }
    }
    assert_waits(rig, &[a, b], &probe.started, || probe.gate.open()).await
}

async fn is_refused_inside_what_it_would_wait_for(rig: &Rig) -> Outcome {
    const SYNC: RemoteFn<(), ()> = RemoteFn::new("sync");
    const SHUT_DOWN: RemoteFn<(), ()> = RemoteFn::new("shut_down");
    let [a, b] = rig
        .workers(|builder| {
            builder
                .serve(SYNC, |cx, ()| async move { Ok(cx.worker().sync(None).await?) })
                .serve_blocking(SHUT_DOWN, |cx, ()| Ok(block_on(cx.worker().shutdown())?))
        })
        .await?;
    let inner = a.clone();
    let task = a.spawn(async move { Ok(inner.sync(None).await?) });
    for work in [a.call("b", SYNC, ()), a.call("b", SHUT_DOWN, ()), task] {
        fails_with(work.await, ErrorKind::Invalid, &["would wait for"]);
    }
    sync_all(&[&a, &b]).await
}

async fn chain_and_count(rig: &Rig, seat: Seat) -> Outcome {
    let links = Counter::new();
    let worker = rig.join(&seat, |builder| training::serve(serve_links(builder, &links))).await?;
    for round in 1..=2 {
        // Three chains of 30 links go round three workers.
        worker.call(worker.info(), LINK, 30).detach();
        training::step(&worker, (seat.rank + 1) % 3).await?;
        worker.sync(None).await?;
        let left = worker.snapshot().counts;
        assert!(links.get() == 30 * round && left.values().all(|count| *count == 0), "{left:?}");
        worker.barrier(None).await?;
    }
    Ok(())
}

async fn between_processes(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let _others = (rig.process(&b)?, rig.process(&c)?);
    chain_and_count(rig, a).await
}

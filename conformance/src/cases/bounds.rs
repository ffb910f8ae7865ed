//! The memory and threads that replies, cancelled requests and waiting handlers can take.

use futures_util::future::join_all as all_outcomes;
use gradwire_core::{
    Builder, Destination, ErrorKind, Limits, RemoteFn, Worker, block_on, join_all,
};

use super::blob::{Blob, KIB, MIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Jam, Outcome, Rig, case, eventually, fails_with, family, usage,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(unread_replies_hold_back_only_their_function, "CALL-36").with_faults(),
        case!(unread_replies_hold_back_blocking_handlers, "CALL-36").with_faults(),
        case!(handlers_that_wait_for_each_other_may_have_large_replies, "CALL-36"),
        case!(cancelled_requests_leave_the_pool, "CALL-37"),
        case!(cancelled_handlers_that_run_on_stay_on_the_budget, "CALL-37"),
        case!(cancelled_requests_are_freed_while_the_executor_is_busy, "CALL-37")
            .needs_transport()
            .measures_memory(),
        case!(jobs_that_wait_for_their_own_jobs_get_threads, "CALL-38"),
        case!(top_level_handlers_wait_for_threads, "CALL-38"),
        case!(nested_handlers_are_refused_threads, "CALL-38"),
        case!(small_reply_overtakes_a_large_one, "CALL-39").with_faults(),
        case!(cancelled_reply_is_not_sent, "CALL-39").with_faults(),
    ];
    family("bounds", cases)
}

const REPLY: RemoteFn<usize, Blob> = RemoteFn::new("reply");
const REPLY_BLOCKING: RemoteFn<usize, Blob> = RemoteFn::new("reply_blocking");

const CREDIT: usize = 256 * KIB;
const THREADS: usize = 2;

fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

/// [`Probe::made`] counts the replies.
async fn replying(rig: &Rig, jam: &Jam) -> Outcome<(Probe, [Worker; 2])> {
    let probe = Probe::default();
    let reply = |made: &Counter, size| Ok(Blob::new(size, made.add() as u64));
    let serve = |builder: Builder| {
        let made = probe.made.clone();
        (probe.serve(builder).limits(limits(|limits| limits.credit_bytes = CREDIT)))
            .runtime(jam.wrap(rig.runtime()))
            .blocking_threads(THREADS)
            .serve_with(REPLY, &made, move |made, _, size| async move { reply(&made, size) })
            .serve_blocking(REPLY_BLOCKING, move |_, size| reply(&made, size))
    };
    let workers = rig.workers(serve).await?;
    Ok((probe, workers))
}

/// Asks for many replies at once, of which none can be written, and then calls another function.
async fn pile_up(rig: &Rig, function: RemoteFn<usize, Blob>, size: usize) -> Outcome {
    // Besides the backlog there may be a few replies for each thread that ran a handler as it filled.
    let most = 150 + 4 * std::thread::available_parallelism()?.get();
    let (probe, [a, _b]) = replying(rig, &Jam::default()).await?;
    let unread = rig.faults().on("b", Frames::RepliesTo(function.name()), Fault::Stall, 1);
    let unsent = rig.faults().on_request("a", function.name(), Fault::Stall, 1);
    let calls = Vec::from_iter((0..2 * most).map(|_| a.call("b", function, size)));
    let other = a.call("b", BLOCK, 1);
    drop(unsent);
    probe.started.reached(1).await;
    unread.hits().reached(1).await;
    assert!(probe.made.get() < most, "{} replies have piled up", probe.made.get());
    probe.gate.open();
    drop(unread);
    assert!(join_all(calls).await?.iter().all(|reply| reply.len() == size));
    assert_eq!((other.await?, probe.made.get()), (1, 2 * most));
    Ok(())
}

async fn unread_replies_hold_back_only_their_function(rig: &Rig) -> Outcome {
    pile_up(rig, REPLY, CREDIT).await?;
    pile_up(rig, REPLY, 60 * KIB).await
}

async fn unread_replies_hold_back_blocking_handlers(rig: &Rig) -> Outcome {
    pile_up(rig, REPLY_BLOCKING, CREDIT).await
}

async fn handlers_that_wait_for_each_other_may_have_large_replies(rig: &Rig) -> Outcome {
    const MEET: RemoteFn<usize, Blob> = RemoteFn::new("meet");
    const PARTY: usize = 64;
    let (arrived, limits) = (Counter::new(), limits(|limits| limits.credit_bytes = CREDIT));
    let serve = |builder: Builder| {
        builder.limits(limits).serve_with(MEET, &arrived, |arrived, _, round| async move {
            arrived.add();
            arrived.reached(round * PARTY).await;
            Ok(Blob::new(CREDIT, 0))
        })
    };
    let [a, _b] = rig.workers(serve).await?;
    // The second round arrives while the first one's replies are a backlog.
    let first = [(); PARTY].map(|()| a.call("b", MEET, 1));
    arrived.reached(PARTY).await;
    let second = [(); PARTY].map(|()| a.call("b", MEET, 2));
    assert_eq!(join_all(first.into_iter().chain(second)).await?.len(), 2 * PARTY);
    Ok(())
}

/// Keeps its thread and its argument until the gate is open.
const OCCUPY: RemoteFn<Blob, ()> = RemoteFn::new("occupy");
const PASS: RemoteFn<(), ()> = RemoteFn::new("pass");

async fn occupying(rig: &Rig, threads: usize, limits: Limits) -> Outcome<(Probe, [Worker; 2])> {
    let probe = Probe::default();
    let serve = |builder| {
        let (started, gate) = (probe.started.clone(), probe.gate.clone());
        let occupy = move |_, _| {
            started.add();
            gate.occupy();
            Ok(())
        };
        probe
            .serve(builder)
            .limits(limits)
            .blocking_threads(threads)
            .serve_blocking(OCCUPY, occupy)
            .serve_blocking(PASS, |_, ()| Ok(()))
    };
    let workers = rig.workers(serve).await?;
    Ok((probe, workers))
}

async fn cancelled_requests_leave_the_pool(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = occupying(rig, 1, Limits::default()).await?;
    let first = a.call("b", OCCUPY, Blob::new(0, 0));
    probe.started.reached(1).await;
    // Each is a handler and a job, and the job holds the arguments.
    let queued = [(); 8].map(|()| a.call("b", OCCUPY, Blob::new(MIB, 0)));
    eventually("the requests are queued", || count(&b, ACTIVE) == 2 + 2 * 8).await?;
    drop(queued);
    eventually("only the first is left", || count(&b, ACTIVE) == 2).await?;
    probe.gate.open();
    first.await?;
    sync_all(&[&a, &b]).await?;
    assert_eq!(probe.started.get(), 1);
    Ok(())
}

async fn cancelled_handlers_that_run_on_stay_on_the_budget(rig: &Rig) -> Outcome {
    let (probe, [a, b]) =
        occupying(rig, 16, limits(|limits| limits.handler_bytes = 3 * MIB / 2)).await?;
    for started in 1..=2 {
        let call = a.call("b", OCCUPY, Blob::new(MIB, 0));
        probe.started.reached(started).await;
        drop(call);
        eventually("only the jobs are left", || count(&b, ACTIVE) == started as u64).await?;
    }
    let waiting = a.call("b", OCCUPY, Blob::new(MIB, 0));
    eventually("the request has arrived", || count(&b, ACTIVE) >= 3).await?;
    a.call("b", PASS, ()).await?;
    assert_eq!(probe.started.get(), 2);
    eventually("the large request has no job", || count(&b, ACTIVE) == 3).await?;
    probe.gate.open();
    Ok(waiting.await?)
}

async fn cancelled_requests_are_freed_while_the_executor_is_busy(rig: &Rig) -> Outcome {
    const CALLS: usize = 48;
    let (probe, jam) = (Probe::default(), Jam::default());
    let configure = |rank, builder: Builder| {
        let builder = probe.serve(builder).limits(limits(|limits| limits.credit_bytes = CREDIT));
        if rank == 1 { builder.runtime(jam.wrap(rig.runtime())) } else { builder }
    };
    let [a, _b] = &rig.group(2, configure).await?[..] else { unreachable!() };
    jam.begin();
    let (blob, before) = (Blob::new(MIB, 0), usage::peak_memory()?);
    let mut previous = a.call("b", SINK, blob.clone());
    for _ in 0..CALLS {
        // This one leaves the queue once the previous one has been let in.
        let next = a.call("b", SINK, blob.clone());
        a.ready("b").await?;
        previous = next;
    }
    let grown = (usage::peak_memory()? - before) / MIB;
    assert!(grown < CALLS / 2, "{grown} MiB are held for calls that were given up");
    drop(previous);
    jam.end();
    Ok(())
}

const WAITING_THREADS: usize = 8;

fn few_threads(builder: Builder) -> Builder {
    builder
        .blocking_threads(THREADS)
        .limits(limits(|limits| limits.waiting_threads = WAITING_THREADS))
}

async fn jobs_that_wait_for_their_own_jobs_get_threads(rig: &Rig) -> Outcome {
    let [a] =
        rig.workers(|builder| few_threads(builder).serve_blocking(PASS, |_, ()| Ok(()))).await?;
    let jobs = [(); 4 * WAITING_THREADS].map(|()| {
        let worker = a.clone();
        a.spawn_blocking(move || {
            worker.spawn_blocking(|| Ok(())).wait()?;
            Ok(worker.call_blocking("a".without_timeout(), PASS, ())?)
        })
    });
    assert_eq!(join_all(jobs).await?.len(), 4 * WAITING_THREADS);
    Ok(())
}

async fn top_level_handlers_wait_for_threads(rig: &Rig) -> Outcome {
    const PASS_ON: RemoteFn<(), ()> = RemoteFn::new("pass_on");
    const CALLS: usize = 100;
    let (probe, [a, b]) = probed_with(rig, |builder| {
        few_threads(builder)
            .serve(PASS_ON, |cx, ()| async move { Ok(cx.worker().call("b", PASS, ()).await?) })
            .serve_blocking(PASS, |_, ()| Ok(()))
    })
    .await?;
    let calls = [(); CALLS].map(|()| a.call("b", BLOCK, 0));
    eventually("all are handlers and jobs", || count(&b, ACTIVE) == 2 * CALLS as u64).await?;
    // It is the youngest job, and yet it gets a thread.
    a.call("a", PASS_ON, ()).await?;
    probe.started.reached(WAITING_THREADS / 2).await;
    let started = probe.started.get();
    assert!(started < WAITING_THREADS / 2 + THREADS, "{started} handlers have threads");
    probe.gate.open();
    assert_eq!(join_all(calls).await?.len(), CALLS);
    Ok(())
}

async fn nested_handlers_are_refused_threads(rig: &Rig) -> Outcome {
    const DESCEND: RemoteFn<usize, ()> = RemoteFn::new("descend");
    let descend = |cx: gradwire_core::Call, levels: usize| match levels {
        1 => Ok(()),
        _ => Ok(block_on(cx.worker().call("b", DESCEND, levels - 1))?),
    };
    let [a, _b] =
        rig.workers(|builder| few_threads(builder).serve_blocking(DESCEND, descend)).await?;
    let deepest = WAITING_THREADS + THREADS;
    fails_with(
        a.call("b", DESCEND, deepest + 1).await,
        ErrorKind::Overloaded,
        &["waiting_threads"],
    );
    a.call("b", DESCEND, deepest).await?;
    for outcome in all_outcomes([(); 20].map(|()| a.call("b", DESCEND, 4))).await {
        assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Overloaded));
    }
    Ok(())
}

async fn small_reply_overtakes_a_large_one(rig: &Rig) -> Outcome {
    let jam = Jam::default();
    let ((probe, [a, b]), size) = (replying(rig, &jam).await?, rig.size(32 * MIB, 256 * MIB));
    let stall = rig.faults().on("b", Frames::Chunks, Fault::Stall, 1);
    let all = rig.faults().on("b", Frames::All, Fault::Count, usize::MAX);
    let large = a.call("b", REPLY, size);
    stall.hits().reached(1).await;
    let before_small = rig.faults().on("b", Frames::RepliesTo("reply_blocking"), Fault::Stall, 1);
    let small = a.call("b", REPLY_BLOCKING, 100 * KIB);
    eventually("the handler has ended", || probe.made.get() == 2 && count(&b, ACTIVE) == 0).await?;
    // The poll in which it ended also queues its reply.
    jam.begin();
    jam.end();
    drop(stall);
    before_small.hits().reached(1).await;
    assert!(all.bytes() < size / 2, "{} bytes went ahead of the small reply", all.bytes());
    drop(before_small);
    assert_eq!((small.await?.len(), large.await?.len()), (100 * KIB, size));
    Ok(())
}

async fn cancelled_reply_is_not_sent(rig: &Rig) -> Outcome {
    let ((probe, [a, _b]), size) =
        (replying(rig, &Jam::default()).await?, rig.size(32 * MIB, 256 * MIB));
    let stall = rig.faults().on("b", Frames::Chunks, Fault::Stall, 1);
    let all = rig.faults().on("b", Frames::All, Fault::Count, usize::MAX);
    let large = a.call("b", REPLY, size);
    stall.hits().reached(1).await;
    drop(large);
    // This arrives after the cancellation.
    let next = a.call("b", REPLY, size);
    probe.made.reached(2).await;
    drop(stall);
    assert_eq!(next.await?, Blob::new(size, 2));
    assert!(all.bytes() < size + size / 4, "{} bytes were sent", all.bytes());
    Ok(())
}

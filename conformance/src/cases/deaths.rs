//! Workers that are killed, frozen or cut off, and workers that only seem so.

use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all as all_outcomes};
use gradwire_core::{Builder, ErrorKind, GroupEvent, RemoteFn, Worker, join_all};

use super::probe::*;
use crate::harness::{
    Case, Fault, Frames, Outcome, Process, Rig, Seat, case, eventually, fails_with, family, within,
};

pub(super) fn cases() -> Vec<Case> {
    family(
        "deaths",
        [
            case!(callee_is_killed, "CALL-21", "A2", "A5").with_process(member),
            case!(callee_has_exited, "CALL-21").with_process(member),
            case!(killed_caller_cancels_its_handlers, "CALL-25", "A3").with_process(member),
            case!(killed_during_a_collective, "GROUP-20").with_process(member),
            case!(shutdown_after_a_death, "STOP-11").with_process(member),
            case!(shutdown_after_a_freeze, "STOP-11", "FAULT-14")
                .with_process(member)
                .needs_transport(),
            case!(killed_holder_loses_its_claims, "REF-28").with_process(member),
            case!(callee_is_frozen, "FAULT-14").with_process(member).needs_transport(),
            case!(callee_is_cut_off, "FAULT-14", "A5").with_faults(),
            case!(long_computation_is_no_death, "FAULT-15").with_process(member).needs_transport(),
            case!(own_pause_kills_nobody, "FAULT-14", "FAULT-15")
                .with_process(member)
                .needs_transport(),
        ],
    )
}

/// Each occupies its thread for longer than the silence limit.
const COMPUTE: RemoteFn<(), ()> = RemoteFn::new("compute");
const COMPUTE_BLOCKING: RemoteFn<(), ()> = RemoteFn::new("compute_blocking");

/// Only `--full` waits the default out.
fn silence_limit(rig: &Rig) -> Duration {
    rig.size(SILENCE, Duration::from_secs(10))
}

/// A probe's functions. A worker whose part is `"watchful"` has the [`silence_limit`].
fn configure(rig: &Rig, probe: &Probe, seat: &Seat, builder: Builder) -> Builder {
    let long = silence_limit(rig) * 3 / 2;
    let compute = move || {
        thread::sleep(long);
        Ok(())
    };
    let usual = rig.silence_for_deaths().unwrap_or(AMPLE);
    let limit = if seat.part.contains("watchful") { silence_limit(rig) } else { usual };
    (probe.serve(builder).timeout(None).silence_limit(limit))
        .serve(COMPUTE, move |_, ()| async move { compute() })
        .serve_blocking(COMPUTE_BLOCKING, move |_, ()| compute())
}

/// Says when it has joined, and then plays its part.
async fn member(rig: &Rig, seat: Seat) -> Outcome {
    let (probe, case) = (Probe::default(), rig.parent());
    let worker = rig.join(&seat, |builder| configure(rig, &probe, &seat, builder)).await?;
    case.send(&())?;
    match seat.part.trim_start_matches("watchful ") {
        "exits" => case.receive().await.map(|()| std::process::exit(0)),
        "calls" => Ok(worker.call("a", HOLD, 1).await.map(drop)?),
        "is told of its death" => {
            case.receive::<()>().await?;
            // A call made before it has found its old link closed would only say that.
            let a = worker.peer("a")?;
            eventually("it has learned that it is on its own", || worker.is_gone(&a)).await?;
            let error = fails_with(worker.call("a", ECHO, 1).await, ErrorKind::Connection, &[]);
            case.send(&error.to_string())?;
            case.receive().await
        }
        "computes" => {
            // Each of the runtime's threads is taken, however many it has, and the program's own too.
            let end = Instant::now() + silence_limit(rig) * 3 / 2;
            let compute = move || thread::sleep(end.saturating_duration_since(Instant::now()));
            for _ in 0..4 * thread::available_parallelism()?.get() {
                rig.runtime().spawn(Box::pin(async move { compute() }));
            }
            compute();
            case.send(&())
        }
        _ => case.send_when(probe.started.reached(1)).await,
    }
}

/// A group of three, in which rank `apart` is a process that plays `part`. Gives the other two.
async fn trio(rig: &Rig, apart: usize, part: &str) -> Outcome<(Probe, Process, [Worker; 2])> {
    let (probe, mut seats) =
        (Probe::default(), Vec::from(rig.seats::<3>().map(|seat| seat.playing(part))));
    let process = rig.process(&seats.remove(apart))?;
    let start = |seat| rig.join(seat, |builder| configure(rig, &probe, seat, builder));
    let (one, other) = join(start(&seats[0]), start(&seats[1])).await;
    let workers = [one?, other?];
    process.receive::<()>().await?;
    Ok((probe, process, workers))
}

async fn callee_is_killed(rig: &Rig) -> Outcome {
    for (victim, name) in [(2, "`c`"), (0, "`a`")] {
        let (_, process, [one, other]) = trio(rig, victim, "").await?;
        let (mut events, dead) = (one.events(), one.peer(victim as u32)?);
        let call = one.call(&dead, HOLD, 1);
        process.receive::<()>().await?;
        let start = Instant::now();
        process.kill();
        assert!(fails_with(call.await, ErrorKind::Connection, &[name, "hold"]).may_have_run());
        rig.report(format!("a call failed {:.1?} after rank {victim} was killed", start.elapsed()));
        assert_eq!(events.next().await, Some(GroupEvent::Died(dead.clone())));
        for outcome in every_form(&one, &dead, ECHO, 1).await {
            assert!(!fails_with(outcome, ErrorKind::Connection, &[name]).may_have_run());
        }
        assert_eq!(
            (one.call(other.info(), ECHO, 2).await?, other.call(one.info(), ECHO, 3).await?),
            (2, 3)
        );
    }
    Ok(())
}

async fn callee_has_exited(rig: &Rig) -> Outcome {
    let (_, process, [a, b]) = trio(rig, 2, "exits").await?;
    process.send(&())?;
    process.finish().await?;
    process.kill();
    // `a` has had a link to it, and `b` never has.
    for caller in [&a, &b] {
        fails_with(caller.call("c", ECHO, 1).await, ErrorKind::Connection, &["`c`", "echo"]);
    }
    assert_eq!(b.call("a", ECHO, 2).await?, 2);
    Ok(())
}

async fn killed_caller_cancels_its_handlers(rig: &Rig) -> Outcome {
    let (probe, process, _survivors) = trio(rig, 2, "calls").await?;
    probe.started.reached(1).await;
    process.kill();
    probe.ended.reached(1).await;
    Ok(())
}

async fn killed_during_a_collective(rig: &Rig) -> Outcome {
    for (victim, name) in [(2, "`c`"), (0, "`a`")] {
        let (_, process, [one, other]) = trio(rig, victim, "").await?;
        let meet = async |worker: &Worker| {
            let gather = async { worker.all_gather(1, None).await.map(drop) };
            <[_; 2]>::from(join(worker.barrier(None), gather).await)
        };
        let mut waiting = Box::pin(all_outcomes([meet(&one), meet(&other)]));
        assert!(within(BRIEF, &mut waiting).await.is_none());
        process.kill();
        for outcome in waiting.await.into_iter().flatten().chain([one.sync(None).await]) {
            fails_with(outcome, ErrorKind::Connection, &[name]);
        }
        assert_eq!(one.call(other.info(), ECHO, 1).await?, 1);
        let survivors = [one.info().clone(), other.info().clone()];
        join_all([&one, &other].map(|worker| worker.barrier_among(&survivors, None))).await?;
    }
    Ok(())
}

async fn shutdown_after_a_death(rig: &Rig) -> Outcome {
    for (victim, name) in [(2, "`c`"), (0, "`a`")] {
        let (_, process, [one, other]) = trio(rig, victim, "").await?;
        process.kill();
        let start = Instant::now();
        // One after the other, so that the second may find the first gone too.
        for outcome in [one.shutdown().await, other.shutdown().await] {
            fails_with(outcome, ErrorKind::Connection, &[name]);
        }
        rig.report(format!("shutdown took {:.1?} after rank {victim} was killed", start.elapsed()));
    }
    Ok(())
}

async fn shutdown_after_a_freeze(rig: &Rig) -> Outcome {
    let (_, process, [a, b]) = trio(rig, 2, "watchful").await?;
    process.freeze();
    let start = Instant::now();
    for outcome in shut_down_all(&[&a, &b]).await {
        fails_with(outcome, ErrorKind::Connection, &["`c`"]);
    }
    let (took, limit) = (start.elapsed(), silence_limit(rig));
    rig.report(format!(
        "shutdown took {took:.2?} after a freeze, with a silence limit of {limit:?}"
    ));
    Ok(())
}

async fn killed_holder_loses_its_claims(rig: &Rig) -> Outcome {
    let (probe, process, [a, b]) = trio(rig, 2, "").await?;
    let shared = a.remote("b", MAKE, 7)?;
    for reference in [shared.clone(), a.remote("b", MAKE, 1)?, a.share(probe.track(2))] {
        a.call("c", KEEP, reference).await?;
    }
    eventually("only `c` holds two of the values", || count(&b, HOLDERS) == 3).await?;
    assert_eq!(probe.freed.get(), 0);
    process.kill();
    probe.freed.reached(2).await;
    assert_eq!((shared.fetch().await?.value, probe.freed.get()), (7, 2));
    Ok(())
}

async fn callee_is_frozen(rig: &Rig) -> Outcome {
    let (_, process, [a, b]) = trio(rig, 2, "watchful is told of its death").await?;
    a.call("c", ECHO, 0).await?;
    process.freeze();
    let (start, limit) = (Instant::now(), silence_limit(rig));
    // `a` has a link to it, and `b` has yet to make one.
    for outcome in all_outcomes([a.call("c", ECHO, 1), b.call("c", ECHO, 1)]).await {
        fails_with(outcome, ErrorKind::Connection, &["`c`", "echo"]);
    }
    let took = start.elapsed();
    rig.report(format!(
        "calls failed {took:.2?} after a freeze, with a silence limit of {limit:?}"
    ));
    process.thaw();
    process.send(&())?;
    let told: String = process.receive().await?;
    assert!(told.contains("dead"), "it has not learned of its death: {told}");
    fails_with(a.call("c", ECHO, 1).await, ErrorKind::Connection, &["`c`"]);
    assert_eq!(a.call("b", ECHO, 2).await?, 2);
    process.kill();
    Ok(())
}

async fn callee_is_cut_off(rig: &Rig) -> Outcome {
    let (probe, [a, b]) =
        probed_with(rig, |builder| builder.silence_limit(SILENCE).timeout(None)).await?;
    let (call, lent) = (a.call("b", HOLD, 1), b.remote("a", MAKE, 1)?);
    join(lent.created(), probe.started.reached(1)).await.0?;
    let cut = rig.faults().on("b", Frames::All, Fault::Hold, usize::MAX);
    fails_with(call.await, ErrorKind::Connection, &["`b`", "silen"]);
    probe.freed.reached(1).await;
    drop(cut);
    eventually("`b` has learned that it is on its own", || b.is_gone(a.info())).await?;
    fails_with(lent.fetch().await, ErrorKind::Connection, &[]);
    fails_with(a.call("b", ECHO, 1).await, ErrorKind::Connection, &["`b`"]);
    assert!(a.is_gone(b.info()));
    b.stop();
    Ok(())
}

async fn long_computation_is_no_death(rig: &Rig) -> Outcome {
    let (_, _, [a, _b]) = trio(rig, 2, "watchful").await?;
    let computing = [a.call("c", COMPUTE, ()), a.call("c", COMPUTE_BLOCKING, ())];
    let (_, in_the_program, watchers) = trio(rig, 2, "watchful computes").await?;
    // One of these has to make its link while the callee is busy.
    let calls = watchers.each_ref().map(|watcher| watcher.call("c", ECHO, 1));
    in_the_program.receive::<()>().await?;
    assert_eq!(join_all(calls).await?, [1, 1]);
    join_all(computing).await?;
    assert_eq!((a.call("c", ECHO, 2).await?, watchers[0].call("c", ECHO, 3).await?), (2, 3));
    Ok(())
}

/// As when a machine is suspended: whoever wakes first has heard nothing, through no fault of its peer's.
async fn own_pause_kills_nobody(rig: &Rig) -> Outcome {
    let ([a, b, c], probe) = (rig.seats(), Probe::default());
    let paused = [rig.process(&b.playing("watchful"))?, rig.process(&c.playing("watchful"))?];
    let a = rig.join(&a, |builder| configure(rig, &probe, &a, builder)).await?;
    let call = a.call("b", RELAY, (vec![2, 0], 7));
    probe.started.reached(1).await;
    // `b` sleeps last and wakes first, so that no heartbeat is waiting for it.
    let ([b, c], moment) = (paused, silence_limit(rig) / 8);
    c.freeze();
    a.sleep(moment).await;
    b.freeze();
    a.sleep(silence_limit(rig)).await;
    b.thaw();
    a.sleep(moment).await;
    c.thaw();
    probe.gate.open();
    assert_eq!(call.await?, 7);
    Ok(())
}

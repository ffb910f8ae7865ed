//! Leaving an open group while peers still want things of the worker.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, join, select};
use gradwire_core::{Builder, ErrorKind, Group, RemoteFn, Result, Worker};

use super::blob::{Blob, MIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Outcome, Rig, Seat, case, eventually, fails_with, family, within,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(reply_on_a_slow_link_is_delivered, "STOP-16").with_faults(),
        case!(timeout_ends_the_wait_for_a_slow_link, "STOP-16", "STOP-5").with_faults(),
        case!(silent_peer_that_is_owed_nothing_is_not_waited_for, "STOP-16")
            .with_process(visit)
            .needs_transport(),
        case!(busy_peer_cannot_keep_it, "STOP-15"),
        case!(earlier_work_is_still_served, "STOP-15"),
    ];
    family("leaving", cases)
}

async fn open_pair(rig: &Rig, serve: impl Fn(Builder) -> Builder) -> Outcome<[Worker; 2]> {
    let [a, b] = rig.seats().map(|seat| seat.open());
    Ok([rig.join(&a, &serve).await?, rig.join(&b, &serve).await?])
}

/// Calls `b` for a large reply, has it `leave`, and then stalls the reply for `delay` or until it has
/// left. Gives the outcomes of the call and of leaving.
async fn leave_on_a_slow_link(
    rig: &Rig,
    delay: Duration,
    leave: impl AsyncFnOnce(&Worker) -> Result<()>,
) -> Outcome<(Result<Blob>, Result<()>)> {
    const LARGE: RemoteFn<(), Blob> = RemoteFn::new("large");
    let probe = Probe::default();
    let [a, b] = open_pair(rig, |builder| {
        builder.silence_limit(AMPLE).serve_with(LARGE, &probe, |probe, _, ()| async move {
            Ok(probe.hold(Blob::new(8 * MIB, 0)).await)
        })
    })
    .await?;
    let stall = rig.faults().on("b", Frames::Chunks, Fault::Stall, 1);
    let call = a.call("b", LARGE, ());
    probe.started.reached(1).await;
    let answer = async {
        eventually("`b` is off the roster", || a.roster().len() == 1).await?;
        probe.gate.open();
        stall.hits().reached(1).await;
        Outcome::Ok(())
    };
    let mut leaving = pin!(leave(&b));
    let left = match select(&mut leaving, pin!(answer)).await {
        Either::Left((left, _)) => Some(left),
        Either::Right((answered, _)) => {
            answered?;
            within(delay, &mut leaving).await
        }
    };
    drop(stall);
    let left = match left {
        Some(left) => left,
        None => leaving.await,
    };
    Ok((call.await, left))
}

async fn reply_on_a_slow_link_is_delivered(rig: &Rig) -> Outcome {
    // Longer than a worker that leaves over an error would wait.
    let delay = Duration::from_secs(3);
    let (reply, left) = leave_on_a_slow_link(rig, delay, async |b| b.shutdown().await).await?;
    assert_eq!((reply?, left?), (Blob::new(8 * MIB, 0), ()));
    Ok(())
}

async fn timeout_ends_the_wait_for_a_slow_link(rig: &Rig) -> Outcome {
    let (reply, left) =
        leave_on_a_slow_link(rig, AMPLE, async |b| b.shutdown_within(SILENCE).await).await?;
    fails_with(left, ErrorKind::Timeout, &[]);
    fails_with(reply, ErrorKind::Connection, &["`b`"]);
    Ok(())
}

async fn silent_peer_that_is_owed_nothing_is_not_waited_for(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats().map(|seat| seat.open());
    let a = rig.join(&a, |builder| Probe::default().serve(builder).silence_limit(AMPLE)).await?;
    let visitor = rig.process(&b)?;
    visitor.receive::<()>().await?;
    visitor.freeze();
    Ok(a.shutdown_within(AMPLE / 2).await?)
}

async fn visit(rig: &Rig, seat: Seat) -> Outcome {
    let group = Group::visit(seat.meeting.clone()).named(seat.group_name());
    let visitor = rig.start(rig.builder("visitor").silence_limit(AMPLE), group).await?;
    visitor.call("a", ECHO, 1).await?;
    rig.parent().send(&())
}

async fn busy_peer_cannot_keep_it(rig: &Rig) -> Outcome {
    /// Ends once a later one has started, or been refused.
    const OVERLAP: RemoteFn<usize, ()> = RemoteFn::new("overlap");
    let started = Counter::new();
    let [a, b] = open_pair(rig, |builder| {
        builder.serve_with(OVERLAP, &started, |started, _, number| async move {
            started.add();
            started.reached(number + 1).await;
            Ok(())
        })
    })
    .await?;
    let mut running = a.call(b.info(), OVERLAP, 1);
    started.reached(1).await;
    let keep_busy = async {
        for number in 2.. {
            match select(&mut running, a.call(b.info(), OVERLAP, number)).await {
                Either::Left((ended, next)) => running = ended.map(|()| next)?,
                Either::Right((Ok(()), _)) => unreachable!("no later one has started"),
                Either::Right((refused, _)) => {
                    assert!(
                        !fails_with(refused, ErrorKind::Connection, &["shutting down"])
                            .may_have_run()
                    );
                    break;
                }
            }
        }
        started.add();
        running.await
    };
    let (left, last) = join(b.shutdown(), keep_busy).await;
    Ok(left.and(last)?)
}

async fn earlier_work_is_still_served(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let [a, b] = open_pair(rig, |builder| probe.serve(builder)).await?;
    let earlier = a.call("b", HOLD, 1);
    probe.started.reached(1).await;
    let meanwhile = async {
        eventually("`b` is off the roster", || a.roster().len() == 1).await?;
        for value in 0..20 {
            assert_eq!(a.call(b.info(), ECHO, value).await?, value);
        }
        probe.gate.open();
        Outcome::Ok(earlier.await?)
    };
    let (left, answer) = join(b.shutdown(), meanwhile).await;
    assert_eq!((left?, answer?), ((), 1));
    Ok(())
}

//! Messages that are delayed, repeated or lost between workers that stay alive.

use std::time::Instant;

use gradwire_core::{Destination, ErrorKind, RRef, RemoteFn, Worker, join_all};

use super::blob::{Blob, MIB};
use super::probe::*;
use crate::harness::{Case, Fault, Frames, Outcome, Rig, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let on_links = [
        case!(only_chosen_messages_are_delayed, "FAULT-1"),
        case!(broken_link_fails_its_calls_and_comes_back, "FAULT-1"),
        case!(link_breaks_inside_a_large_message, "FAULT-1"),
        case!(claim_is_sent_again, "FAULT-2"),
        case!(claim_is_given_up_in_the_end, "FAULT-2"),
        case!(passer_waits_for_the_acknowledgement, "FAULT-3"),
        case!(release_is_sent_again, "FAULT-4"),
        case!(function_runs_at_most_once, "FAULT-6", "A1"),
        case!(creation_is_lost, "FAULT-7", "FAULT-8"),
        case!(creation_arrives_after_its_timeout, "FAULT-9"),
        case!(delay_counts_towards_the_timeout, "FAULT-10"),
        case!(release_overtakes_creation, "FAULT-11"),
        case!(claim_is_delivered_twice, "FAULT-12"),
    ];
    let on_agents = [case!(creation_is_lost_inside_the_agent, "FAULT-7", "FAULT-8").with_tap()];
    family("faults", on_links.map(Case::with_faults).into_iter().chain(on_agents))
}

const CLAIM: &str = "gradwire.ref.claim";
const RELEASE: &str = "gradwire.ref.release";
const SETTLED: &str = "gradwire.ref.settled";

async fn only_chosen_messages_are_delayed(rig: &Rig) -> Outcome {
    let (_, [a, b]) = probed(rig).await?;
    let delay = rig.faults().on_request("a", "echo", Fault::Hold, 1);
    let delayed = a.call("b", ECHO, 1);
    delay.hits().reached(1).await;
    assert_eq!((a.call("b", ECHO, 2).await?, b.call("a", ECHO, 3).await?), (2, 3));
    assert!(!delayed.is_finished());
    drop(delay);
    assert_eq!(delayed.await?, 1);
    Ok(())
}

async fn broken_link_fails_its_calls_and_comes_back(rig: &Rig) -> Outcome {
    let (probe, [a, b, _c]) = probed(rig).await?;
    let (bystander, in_flight) = (a.call("c", HOLD, 0), a.call("b", HOLD, 1));
    probe.started.reached(2).await;
    let _cuts = rig.faults().on_request("a", "who", Fault::Break, usize::MAX);
    fails_with(a.call("b", WHO, ()).await, ErrorKind::Connection, &["`b`"]);
    assert!(fails_with(in_flight.await, ErrorKind::Connection, &["`b`", "hold"]).may_have_run());
    probe.ended.reached(1).await;
    assert_eq!(b.call("a", ECHO, 2).await?, 2);
    for value in 0..rig.size(5, 200) {
        fails_with(a.call("b", WHO, ()).await, ErrorKind::Connection, &["`b`"]);
        assert_eq!(a.call("b", ECHO, value).await?, value);
    }
    probe.gate.open();
    assert_eq!((bystander.await?, probe.passed.get()), (0, 1));
    Ok(())
}

async fn link_breaks_inside_a_large_message(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let blob = Blob::new(3 * MIB, 1);
    // More rounds than there is credit for, should a broken message keep its share.
    for sender in ["a", "b"].repeat(6) {
        let _cut = rig.faults().on(sender, Frames::Chunks, Fault::Break, 1);
        fails_with(a.call("b", MIRROR, blob.clone()).await, ErrorKind::Connection, &[]);
    }
    assert_eq!(a.call("b", MIRROR, blob.clone()).await?, blob);
    Ok(())
}

async fn claim_is_sent_again(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let lost = rig.faults().on_request("c", CLAIM, Fault::Break, 3);
    a.call("c", KEEP, a.remote("b", MAKE, 7)?).await?;
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!((lost.hits().get(), count(&b, HOLDERS)), (3, 1));
    assert_eq!(probe.take_kept().fetch().await?.value, 7);
    Ok(())
}

async fn claim_is_given_up_in_the_end(rig: &Rig) -> Outcome {
    let (_, [a, _b, _c]) = probed(rig).await?;
    let (lost, start) =
        (rig.faults().on_request("c", CLAIM, Fault::Break, usize::MAX), Instant::now());
    fails_with(a.call("c", READ, a.remote("b", MAKE, 7)?).await, ErrorKind::Connection, &["`b`"]);
    let attempts = lost.hits().get() as u32;
    assert!((4..=64).contains(&attempts), "{attempts} attempts");
    // The first pauses are far shorter than this. Load can only lengthen them.
    assert!(start.elapsed() > attempts * BRIEF, "the pauses do not grow");
    Ok(())
}

async fn passer_waits_for_the_acknowledgement(rig: &Rig) -> Outcome {
    const ORDER: RemoteFn<u64, RRef<Tracked>> = RemoteFn::new("order");
    let (_, [a, b, c]) = probed_with(rig, |builder| {
        builder.serve(ORDER, |cx, value| async move { Ok(cx.worker().remote("c", MAKE, value)?) })
    })
    .await?;
    let lost = rig.faults().on("a", Frames::RepliesTo(SETTLED), Fault::Break, 3);
    let fourth = rig.faults().on("a", Frames::RepliesTo(SETTLED), Fault::Hold, 1);
    let releases = rig.faults().on_request("b", RELEASE, Fault::Count, usize::MAX);
    let reference = a.call("b", ORDER, 7).await?;
    fourth.hits().reached(1).await;
    assert_eq!((lost.hits().get(), releases.hits().get()), (3, 0));
    drop(fourth);
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!((releases.hits().get(), count(&c, HOLDERS)), (1, 1));
    assert_eq!(reference.fetch().await?.value, 7);
    Ok(())
}

async fn release_is_sent_again(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let lost = rig.faults().on_request("a", RELEASE, Fault::Break, 3);
    a.remote("b", MAKE, 7)?.created().await?;
    probe.freed.reached(1).await;
    assert_eq!(lost.hits().get(), 3);
    Ok(())
}

async fn function_runs_at_most_once(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    for (sender, frames, runs) in
        [("a", Frames::Requests("make"), 0), ("b", Frames::RepliesTo("make"), 3)]
    {
        let lost = rig.faults().on(sender, frames, Fault::Break, usize::MAX);
        let created = async || a.remote("b", MAKE, 1)?.created().await;
        let outcomes = [
            a.call_blocking("b", MAKE, 1).map(drop),
            a.call("b", MAKE, 1).await.map(drop),
            created().await,
        ];
        for outcome in outcomes {
            assert!(fails_with(outcome, ErrorKind::Connection, &[]).may_have_run());
        }
        sync_all(&[&a, &b]).await?;
        assert_eq!((lost.hits().get(), probe.made.get()), (3, runs));
    }
    Ok(())
}

/// `reference` was made on `a`, and the request for its value has been lost.
async fn assert_creation_failed(a: &Worker, reference: RRef<Tracked>) {
    fails_with(reference.created().await, ErrorKind::Connection, &["creation"]);
    fails_with(reference.fetch().await, ErrorKind::Connection, &["creation"]);
    fails_with(a.call("c", READ, reference).await, ErrorKind::Connection, &["creation"]);
}

async fn creation_is_lost(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let _held = rig.faults().on_request("a", "make", Fault::Hold, 1);
    let reference = a.remote("b", MAKE, 1)?;
    // This copy leaves before the loss is known.
    a.call("c", KEEP, reference.clone()).await?;
    let early = probe.take_kept().fetch();
    let _cut = rig.faults().on_request("a", "who", Fault::Break, 1);
    fails_with(a.call("b", WHO, ()).await, ErrorKind::Connection, &[]);
    let error = early.await.map(drop).expect_err("there is no value");
    assert!(error.message().contains("creation"), "{error}");
    assert_creation_failed(&a, reference).await;
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!((probe.made.get(), count(&b, OWNED)), (0, 0));
    Ok(())
}

async fn creation_is_lost_inside_the_agent(rig: &Rig) -> Outcome {
    let (_, [a, _b, _c]) = probed(rig).await?;
    rig.tap().lose(MAKE.name());
    for owner in ["a", "b"] {
        assert_creation_failed(&a, a.remote(owner, MAKE, 1)?).await;
    }
    Ok(())
}

async fn creation_arrives_after_its_timeout(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    // With the link open, the request is sent however soon it expires.
    a.call("b", ECHO, 0).await?;
    let late = rig.faults().on_request("a", "make", Fault::Hold, 1);
    let reference = a.remote("b".within(BRIEF), MAKE, 1)?;
    fails_with(reference.created().await, ErrorKind::Timeout, &[]);
    // The cancellation goes before this call, so it finds nothing to cancel.
    a.call("b", ECHO, 0).await?;
    assert_eq!((late.hits().get(), probe.made.get()), (1, 0));
    drop(late);
    probe.made.reached(1).await;
    sync_all(&[&a, &b]).await?;
    fails_with(reference.fetch().await, ErrorKind::Timeout, &["creation"]);
    drop(reference);
    sync_all(&[&a, &b]).await?;
    assert_eq!((probe.made.get(), probe.freed.get(), count(&b, OWNED)), (1, 1, 0));
    Ok(())
}

async fn delay_counts_towards_the_timeout(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let reference = a.remote("b", MAKE, 7)?;
    let delays = ["echo", "gradwire.ref.fetch"]
        .map(|name| rig.faults().on_request("a", name, Fault::Hold, usize::MAX));
    let calls = [a.call("b".within(AMPLE), ECHO, 1), a.call("b".without_timeout(), ECHO, 2)];
    let fetches = [reference.fetch_within(AMPLE), reference.fetch_within(None)];
    fails_with(a.call("b".within(BRIEF), ECHO, 0).await, ErrorKind::Timeout, &[]);
    fails_with(reference.fetch_within(BRIEF).await, ErrorKind::Timeout, &[]);
    drop(delays);
    assert_eq!(join_all(calls).await?, [1, 2]);
    assert!(join_all(fetches).await?.iter().all(|copy| copy.value == 7));
    Ok(())
}

async fn release_overtakes_creation(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    for timeout in growing_timeouts().take_while(|_| probe.made.get() == 0) {
        let late = rig.faults().on_request("a", "make", Fault::Hold, 1);
        drop(a.remote("b".within(timeout), MAKE, 1)?);
        eventually("the release has been answered", || count(&a, ACTIVE) == 0).await?;
        drop(late);
        a.call("b", ECHO, 0).await?;
        sync_all(&[&a, &b]).await?;
    }
    assert_eq!((probe.freed.get(), count(&b, OWNED)), (probe.made.get(), 0));
    Ok(())
}

async fn claim_is_delivered_twice(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let _answer_lost = rig.faults().on("b", Frames::RepliesTo(CLAIM), Fault::Break, 1);
    let claims = rig.faults().on_request("c", CLAIM, Fault::Count, usize::MAX);
    a.call("c", KEEP, a.remote("b", MAKE, 7)?).await?;
    sync_all(&[&a, &b, &c]).await?;
    assert!(claims.hits().get() >= 2);
    assert_eq!(count(&b, HOLDERS), 1);
    drop(probe.take_kept());
    probe.freed.reached(1).await;
    Ok(())
}

//! References that pass from worker to worker, and the freeing of their values.

use gradwire_core::{Builder, ErrorKind, RRef, RemoteFn, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Fault, Outcome, Rig, Seat, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let passing = [
        case!(owner_passes_it_in_every_form, "REF-7"),
        case!(handler_returns_its_own_values, "REF-8"),
        case!(passed_to_its_owner_before_it_exists, "REF-9"),
        case!(passed_to_its_owner_ahead_of_its_request, "REF-9").with_faults(),
        case!(third_worker_fetches_from_the_owner, "REF-10"),
        case!(handler_returns_what_another_owns, "REF-11"),
        case!(passer_drops_its_copy_at_once, "REF-12"),
        case!(handler_waits_for_the_owner, "REF-12", "REF-13").with_faults(),
        case!(handler_gets_a_confirmed_copy, "REF-13"),
        case!(values_that_hold_references, "REF-14"),
        case!(handed_round_a_ring, "REF-15"),
    ];
    let cleanup = [
        case!(freed_with_the_last_copy_and_no_earlier, "REF-16"),
        case!(calls_that_fail_leave_no_claim, "REF-16"),
        case!(long_list_of_references_is_freed, "REF-14", "REF-16"),
        case!(freed_across_processes, "REF-15", "REF-16").with_process(ring_member),
    ];
    family("refs", passing).into_iter().chain(family("cleanup", cleanup)).collect()
}

type Reference = RRef<Tracked>;

/// Says whether the value is the original.
const LOOK: RemoteFn<Reference, bool> = RemoteFn::new("look");
/// Passes the reference to the next rank that many times, and then returns it all the way.
const RING: RemoteFn<(Reference, u32), Reference> = RemoteFn::new("ring");

fn serve_passing(builder: Builder) -> Builder {
    builder
        .serve(LOOK, |_, reference| async move { Ok(reference.local().await?.is_original()) })
        .serve(RING, |cx, (reference, hops)| async move {
            let (worker, size) = (cx.worker(), cx.worker().roster().len() as u32);
            Ok(match hops {
                0 => reference,
                _ => {
                    worker
                        .call((worker.info().rank() + 1) % size, RING, (reference, hops - 1))
                        .await?
                }
            })
        })
}

/// Once all messages have been dealt with, `alive` of the probe's values are left.
async fn assert_alive(probe: &Probe, workers: &[&Worker], alive: usize) -> Outcome {
    sync_all(workers).await?;
    assert_eq!(probe.made.get() - probe.freed.get(), alive, "values that have not been freed");
    Ok(())
}

async fn owner_passes_it_in_every_form(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    for outcome in every_form(&a, "b", KEEP, a.share(probe.track(7))).await {
        outcome?;
    }
    for _ in 0..3 {
        assert_alive(&probe, &[&a, &b], 1).await?;
        assert_eq!(probe.take_kept().fetch().await?.value, 7);
    }
    assert_alive(&probe, &[&a, &b], 0).await
}

async fn handler_returns_its_own_values(rig: &Rig) -> Outcome {
    const LEND: RemoteFn<u64, Vec<Reference>> = RemoteFn::new("lend");
    let probe = Probe::default();
    let [a, b] = rig
        .workers(|builder| {
            builder.serve_with(LEND, &probe, |probe, cx, count| async move {
                Ok((0..count).map(|value| cx.worker().share(probe.track(value))).collect())
            })
        })
        .await?;
    let references = a.call("b", LEND, 5).await?;
    assert_alive(&probe, &[&a, &b], 5).await?;
    for (reference, value) in references.into_iter().zip(0..) {
        assert_eq!((reference.owner(), reference.fetch().await?.value), (b.info(), value));
    }
    assert_alive(&probe, &[&a, &b], 0).await
}

async fn passed_to_its_owner_before_it_exists(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed_with(rig, serve_passing).await?;
    let look = a.call("b", LOOK, a.remote("b", MAKE_LATE, 1)?);
    probe.started.reached(1).await;
    assert!(!look.is_finished());
    probe.gate.open();
    assert!(look.await? && probe.made.get() == 1);
    Ok(())
}

async fn passed_to_its_owner_ahead_of_its_request(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed_with(rig, serve_passing).await?;
    let creation = rig.faults().on_request("a", "make", Fault::Hold, 1);
    let reference = a.remote("b", MAKE, 7)?;
    let (look, read) = (a.call("b", LOOK, reference.clone()), a.call("c", READ, reference));
    creation.hits().reached(1).await;
    join_all(["b", "c"].map(|to| a.call(to, ECHO, 0))).await?;
    assert!(!look.is_finished() && !read.is_finished());
    drop(creation);
    assert_eq!((look.await?, read.await?), (true, 7));
    assert_alive(&probe, &[&a, &b, &c], 0).await
}

async fn third_worker_fetches_from_the_owner(rig: &Rig) -> Outcome {
    let (probe, [a, _b, _c]) = probed(rig).await?;
    let reference = a.remote("b", MAKE, 7)?;
    reference.created().await?;
    a.call("c", KEEP, reference).await?;
    a.stop();
    assert_eq!(probe.take_kept().fetch().await?.value, 7);
    Ok(())
}

async fn handler_returns_what_another_owns(rig: &Rig) -> Outcome {
    const ORDER: RemoteFn<u64, Reference> = RemoteFn::new("order");
    let (probe, [a, b, c]) = probed_with(rig, |builder| {
        builder.serve(ORDER, |cx, value| async move { Ok(cx.worker().remote("c", MAKE, value)?) })
    })
    .await?;
    let reference = a.call("b", ORDER, 7).await?;
    assert_alive(&probe, &[&a, &b, &c], 1).await?;
    assert_eq!((reference.owner(), reference.fetch().await?.value), (c.info(), 7));
    drop(reference);
    assert_alive(&probe, &[&a, &b, &c], 0).await
}

async fn passer_drops_its_copy_at_once(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let count = rig.size(20, 1000);
    for value in 0..count {
        a.call("c", KEEP, a.remote("b", MAKE, value)?).detach();
    }
    assert_alive(&probe, &[&a, &b, &c], count as usize).await?;
    let fetches = Vec::from_iter(probe.kept.lock().drain(..).map(|reference| reference.fetch()));
    let sum: u64 = join_all(fetches).await?.iter().map(|copy| copy.value).sum();
    assert_eq!(sum, (0..count).sum::<u64>());
    assert_alive(&probe, &[&a, &b, &c], 0).await
}

async fn handler_waits_for_the_owner(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let claim = rig.faults().on_request("c", "gradwire.ref.claim", Fault::Hold, 1);
    let reference = a.remote("b", MAKE, 7)?;
    reference.created().await?;
    let passing = a.call("c", KEEP, reference);
    claim.hits().reached(1).await;
    // Whatever `a` has told `b` about its own copy has gone before these.
    join_all(["b", "c", "b"].map(|to| a.call(to, ECHO, 0))).await?;
    assert_eq!((probe.kept.lock().len(), probe.freed.get()), (0, 0));
    drop(claim);
    passing.await?;
    assert_alive(&probe, &[&a, &b, &c], 1).await?;
    assert_eq!(probe.take_kept().fetch().await?.value, 7);
    Ok(())
}

async fn handler_gets_a_confirmed_copy(rig: &Rig) -> Outcome {
    const CHECK: RemoteFn<Vec<Reference>, bool> = RemoteFn::new("check");
    let (_, [a, _b, _c, _d]) = probed_with(rig, |builder| {
        builder.serve(CHECK, |_, all| async move { Ok(all.iter().all(RRef::is_confirmed)) })
    })
    .await?;
    let references =
        vec![a.remote("b", MAKE, 1)?, a.remote("d", MAKE, 2)?, a.remote("a", MAKE, 3)?];
    for confirmed in every_form(&a, "c", CHECK, references).await {
        assert!(confirmed?);
    }
    Ok(())
}

async fn values_that_hold_references(rig: &Rig) -> Outcome {
    const BUNDLE: RemoteFn<u64, Vec<Reference>> = RemoteFn::new("bundle");
    let (probe, [a, b, c]) = probed_with(rig, |builder| {
        builder.serve(BUNDLE, |cx, value| async move {
            Ok((0..3)
                .map(|owner| cx.worker().remote(owner, MAKE, value))
                .collect::<Result<_, _>>()?)
        })
    })
    .await?;
    let count = rig.size(8, 200);
    let bundles =
        (0..count).map(|value| a.remote("b", BUNDLE, value)).collect::<Result<Vec<_>, _>>()?;
    let fetched = join_all(bundles.iter().chain(&bundles).map(RRef::fetch)).await?;
    drop(bundles);
    assert_alive(&probe, &[&a, &b, &c], 3 * count as usize).await?;
    for (inner, value) in fetched.into_iter().zip((0..count).cycle()) {
        let copies = join_all(inner.iter().map(RRef::fetch)).await?;
        assert!(copies.len() == 3 && copies.iter().all(|copy| copy.value == value));
    }
    assert_alive(&probe, &[&a, &b, &c], 0).await
}

async fn handed_round_a_ring(rig: &Rig) -> Outcome {
    let (probe, [a, b, c, d]) = probed_with(rig, serve_passing).await?;
    let reference = a.call("b", RING, (a.remote("c", MAKE, 7)?, rig.size(30, 1000))).await?;
    assert_alive(&probe, &[&a, &b, &c, &d], 1).await?;
    assert_eq!(reference.fetch().await?.value, 7);
    drop(reference);
    assert_alive(&probe, &[&a, &b, &c, &d], 0).await
}

async fn freed_with_the_last_copy_and_no_earlier(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    for last in 0..3 {
        let mut copies = vec![a.remote("b", MAKE, 1)?];
        for holder in ["b", "c"] {
            a.call(holder, KEEP, copies[0].clone()).await?;
            copies.push(probe.take_kept());
        }
        copies.rotate_left(last);
        while !copies.is_empty() {
            assert_alive(&probe, &[&a, &b, &c], 1).await?;
            copies.pop();
        }
        // No `sync` prompts this.
        probe.freed.reached(last + 1).await;
    }
    Ok(())
}

async fn calls_that_fail_leave_no_claim(rig: &Rig) -> Outcome {
    const MISSING: RemoteFn<Reference, ()> = RemoteFn::new("missing");
    const MISFIT: RemoteFn<(Reference, u64), ()> = RemoteFn::new("pair");
    const PAIR: RemoteFn<(Reference, String), ()> = RemoteFn::new("pair");
    const UNREADABLE: RemoteFn<(Reference, u32), String> = RemoteFn::new("ring");
    let (probe, [a, b, c]) =
        probed_with(rig, |builder| serve_passing(builder).serve(PAIR, |_, _| async { Ok(()) }))
            .await?;
    for owner in ["a", "b", "c"] {
        let reference = a.remote(owner, MAKE, 1)?;
        let copy = || reference.clone();
        fails_with(a.call("c", MISSING, copy()).await, ErrorKind::UnknownFunction, &[]);
        fails_with(a.call("nobody", KEEP, copy()).await, ErrorKind::UnknownWorker, &[]);
        fails_with(a.call("c", MISFIT, (copy(), 1)).await, ErrorKind::Decode, &[]);
        fails_with(a.call("c", UNREADABLE, (copy(), 0)).await, ErrorKind::Decode, &[]);
        drop(a.call("c", RING, (copy(), 2)));
        a.call("c", RING, (copy(), 2)).detach();
        drop(a.remote("c", RING, (copy(), 2))?);
    }
    assert_alive(&probe, &[&a, &b, &c], 0).await
}

/// Each value holds the only reference to the next, so freeing must not recurse.
async fn long_list_of_references_is_freed(rig: &Rig) -> Outcome {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Node(Option<RRef<Node>>);
    const NODE: RemoteFn<Node, Node> = RemoteFn::new("node");
    let [a, b] = rig.workers(|builder| builder.serve(NODE, |_, node| async { Ok(node) })).await?;
    let mut head = None;
    for place in 0..rig.size(60, 20_000) {
        let node = a.remote(place / 10 % 2, NODE, Node(head))?;
        node.created().await?;
        head = Some(node);
    }
    drop(head);
    sync_all(&[&a, &b]).await?;
    assert_eq!((count(&a, OWNED), count(&b, OWNED)), (0, 0));
    Ok(())
}

async fn ring_member(rig: &Rig, seat: Seat) -> Outcome {
    rig.join(&seat, |builder| serve_passing(Probe::default().serve(builder))).await.map(drop)
}

async fn freed_across_processes(rig: &Rig) -> Outcome {
    let ([a, b, c], probe) = (rig.seats(), Probe::default());
    let _others = (rig.process(&b)?, rig.process(&c)?);
    let a = rig.join(&a, |builder| serve_passing(probe.serve(builder))).await?;
    for reference in [a.share(probe.track(7)), a.remote("c", MAKE, 7)?] {
        let reference = a.call("b", RING, (reference, 10)).await?;
        assert_eq!(a.call("b", READ, reference).await?, 7);
    }
    probe.freed.reached(1).await;
    eventually("the owner has forgotten the value", || count(&a, OWNED) == 0).await
}

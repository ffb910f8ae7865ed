//! Contexts leave every worker that they reached, and never come back.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::future::{select, try_join_all};
use gradwire_autograd::Context;
use gradwire_core::{Builder, ErrorKind, RemoteFn};

use super::engine_case;
use super::lab::{Lab, Site};
use super::math::{Math, Val};
use super::passes::nested_residual;
use crate::cases::probe::{ACTIVE, count, sync_all};
use crate::harness::{Case, Counter, Fault, Gate, Outcome, Rig, Seat, eventually, fails_with};
use crate::tiny::Precision;

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(closing_frees_every_participant, "GRAD-30"),
        engine_case!(dropping_the_body_closes_the_context, "GRAD-30"),
        engine_case!(release_rides_on_the_next_request, "GRAD-30").with_faults(),
        engine_case!(release_survives_broken_links, "GRAD-30").with_faults(),
        engine_case!(release_outlasts_any_number_of_broken_links, "GRAD-30").with_faults(),
        engine_case!(release_goes_down_a_long_chain, "GRAD-30"),
        engine_case!(closing_during_passes_harms_nobody, "GRAD-31"),
        engine_case!(closing_ends_a_waiting_pass, "GRAD-31").with_faults(),
        engine_case!(losing_the_opener_ends_a_waiting_pass, "GRAD-31", "GRAD-33").with_faults(),
        engine_case!(contexts_closed_with_calls_in_flight_leak_none, "GRAD-33"),
        engine_case!(overtaken_request_does_not_revive_its_context, "GRAD-33").with_faults(),
        engine_case!(context_outlives_an_intermediary_and_still_ends, "GRAD-33"),
        engine_case!(opener_and_intermediary_stop_together, "GRAD-33"),
        engine_case!(openers_death_is_passed_along, "GRAD-33"),
        engine_case!(killed_openers_context_is_freed, "GRAD-33").with_process(doomed_opener::<E>),
    ]
}

async fn closing_frees_every_participant<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 5).await?;
    lab.open("a", async |site, _| {
        nested_residual(site.clone()).await?;
        site.call("d", [&Val::constant(&[1.0])], async |site, [_]| {
            // With no tensors, and round a cycle.
            site.call("e", [], async |site, []| site.call("d", [], async |_, []| Ok([])).await)
                .await
        })
        .await?;
        assert_eq!(lab.contexts(), [1; 5]);
        Ok(())
    })
    .await?;
    assert_eq!(lab.contexts()[0], 0);
    lab.sync().await?;
    assert_eq!(lab.contexts(), [0; 5]);
    Ok(())
}

async fn dropping_the_body_closes_the_context<E: Math>(rig: &Rig) -> Outcome {
    let (lab, spread) = (Lab::<E>::new(rig, 3).await?, Gate::new());
    let body = Box::pin(lab.open("a", async |site, _| {
        nested_residual(site).await?;
        spread.open();
        std::future::pending::<Outcome>().await
    }));
    let opened = pin!(spread.opened());
    let running = select(body, opened).await;
    assert_eq!(lab.contexts(), [1; 3]);
    drop(running);
    lab.sync().await?;
    assert_eq!(lab.contexts(), [0; 3]);
    Ok(())
}

async fn release_rides_on_the_next_request<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let _held = rig.faults().on_request("a", "gradwire.grad.release", Fault::Hold, usize::MAX);
    let visit = async |site: Site<E>| site.call("b", [], async |_, []| Ok([])).await;
    // A release that has waited too long for a request goes by itself, and stays held here.
    loop {
        let before = lab.contexts()[1];
        lab.open("a", async |site, _| visit(site).await).await?;
        lab.open("a", async |site, _| visit(site).await).await?;
        if lab.contexts()[1] == before + 1 {
            return Ok(());
        }
    }
}

async fn release_survives_broken_links<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let broken = ["a", "b"]
        .map(|name| rig.faults().on_request(name, "gradwire.grad.release", Fault::Break, 2));
    lab.open("a", async |site, _| nested_residual(site).await).await?;
    eventually("the context is gone", || lab.contexts() == [0; 3]).await?;
    assert_eq!(broken.map(|rule| rule.hits().get()), [2, 2]);
    Ok(())
}

async fn release_outlasts_any_number_of_broken_links<E: Math>(rig: &Rig) -> Outcome {
    const BREAKS: usize = 20;
    let lab = Lab::<E>::new(rig, 3).await?;
    let broken = rig.faults().on_request("b", "gradwire.grad.release", Fault::Break, BREAKS);
    lab.open("a", async |site, _| nested_residual(site).await).await?;
    eventually("the context is gone", || lab.contexts() == [0; 3]).await?;
    assert_eq!(broken.hits().get(), BREAKS);
    Ok(())
}

async fn release_goes_down_a_long_chain<E: Math>(rig: &Rig) -> Outcome {
    const WORKERS: u32 = 20;
    let workers = rig.group(WORKERS, |_, builder| serve_descent::<E>(builder)).await?;
    let contexts = || workers.iter().map(|worker| count(worker, "gradient_contexts")).sum::<u64>();
    let opener = &workers[WORKERS as usize - 1];
    Context::<E>::open(opener, async |_| {
        let x = Val::<E>::new(E::parameter(&[1.0], Precision::Double));
        opener.call(WORKERS - 2, descend(), x).await?;
        assert_eq!(contexts(), u64::from(WORKERS));
        Ok(())
    })
    .await?;
    sync_all(&workers).await?;
    assert_eq!(contexts(), 0);
    Ok(())
}

async fn closing_during_passes_harms_nobody<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    for _ in 0..rig.size(10, 200) {
        let pass = lab.open("a", async |site, context| {
            let begun = Counter::new();
            let loss = nested_residual(site).await?.counted(&begun);
            let pass =
                lab.worker("a").spawn(async move { Ok(context.backward(loss.tensor()).await?) });
            begun.reached(1).await;
            Ok(pass)
        });
        if let Err(error) = pass.await?.await {
            assert_eq!(error.kind(), ErrorKind::Stale, "{error}");
        }
    }
    lab.check(nested_residual).await.map(drop)
}

async fn closing_ends_a_waiting_pass<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let passes = || Vec::from_iter(lab.workers.iter().map(|one| count(one, "backward_passes")));
    let held = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Hold, 1);
    let pass = lab.open("a", async |site, context| {
        let (loss, id) = (nested_residual(site).await?, context.id());
        let pass = lab.worker("a").spawn(async move { Ok(context.backward(loss.tensor()).await?) });
        held.hits().reached(1).await;
        // "a" waits for "b", which waits for "c", to which the pass has not come.
        for (caller, callee) in [("a", "b"), ("b", "c")] {
            let calls = lab.worker(caller).snapshot().calls.into_iter();
            let mut calls = calls.filter(|call| call.function == "gradwire.grad.backward");
            assert!(calls.any(|call| call.peer.name() == callee), "`{caller}` is not waiting");
        }
        assert_eq!((pass.is_finished(), passes()), (false, vec![1, 1, 0]));
        Ok((pass, id))
    });
    let (pass, id) = pass.await?;
    // The gradient is still held, so nothing but the closing can end the pass.
    fails_with(pass.await, ErrorKind::Stale, &[&id.to_string(), "its body on `a`"]);
    eventually("the context is gone", || lab.contexts() == [0; 3] && passes() == [0; 3]).await?;
    drop(held);
    lab.sync().await?;
    assert_eq!((passes(), lab.contexts()), (vec![0; 3], vec![0; 3]));
    Ok(())
}

/// The pass is one of "a" through "b" and "c", and has no other business with the opener.
async fn losing_the_opener_ends_a_waiting_pass<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    let held = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Hold, 1);
    lab.open("d", async |site, context| {
        let loss = Arc::new(OnceLock::new());
        let place = loss.clone();
        let forward = async move |site, []: [_; 0]| {
            let loss = nested_residual(site).await?;
            place.get_or_init(|| loss);
            Ok([])
        };
        site.call("a", [], forward).await?;
        let loss = loss.get().ok_or("there is no loss")?.tensor().clone();
        let on_a = Context::<E>::find(lab.worker("a"), context.id())?;
        let pass = lab.worker("a").spawn(async move { Ok(on_a.backward(&loss).await?) });
        held.hits().reached(1).await;
        lab.worker("d").stop();
        fails_with(pass.await, ErrorKind::Stale, &["its opener `d`", "is gone"]);
        let running = || lab.workers.iter().map(|one| count(one, "backward_passes")).sum::<u64>();
        eventually("the pass has ended everywhere", || running() == 0).await
    })
    .await
}

async fn contexts_closed_with_calls_in_flight_leak_none<E: Math>(rig: &Rig) -> Outcome {
    let (lab, closed) = (Lab::<E>::new(rig, 4).await?, Gate::new());
    let mut calls = Vec::new();
    for index in 0..200 {
        let closed = closed.clone();
        // Half of them race with the release, and half go on only after it.
        let on_b = async move |site: Site<E>, [x]: [_; 1]| {
            if index % 2 == 0 {
                closed.opened().await;
            }
            site.call("c", [&x], async |site, [x]| Ok([site.layer_on("d", "w", &x).await?])).await
        };
        calls.push(
            lab.open("a", async |site, _| Ok(site.call("b", [&site.parameter("x")], on_b))).await?,
        );
    }
    eventually("every context is gone", || lab.contexts() == [0; 4]).await?;
    closed.open();
    assert_eq!(try_join_all(calls).await?.len(), 200);
    lab.sync().await?;
    assert_eq!(lab.contexts(), [0; 4]);
    Ok(())
}

/// Also after so many other contexts that the callee has had to compact its memory of them.
async fn overtaken_request_does_not_revive_its_context<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let censuses = rig.faults().on_request("b", "gradwire.grad.enrol", Fault::Hold, 1);
    let held = rig.faults().on_request("a", "run", Fault::Hold, 1);
    let late = lab.open("a", async |site, _| {
        let late = site.call("b", [&site.parameter("x")], async |site, [x]| {
            assert!(site.context().is_none() && !x.needs_gradient());
            Ok([])
        });
        held.hits().reached(1).await;
        Ok(late)
    });
    let late = late.await?;
    for _ in 0..260 {
        lab.open("a", async |_, _| Ok(())).await?;
        let touch =
            lab.open("a", async |site, _| site.refer("b", async |_| Ok(Val::constant(&[]))));
        touch.await?.created().await?;
    }
    censuses.hits().reached(1).await;
    drop(censuses);
    eventually("only the held call is left", || lab.worker("a").snapshot().calls.len() == 1)
        .await?;
    drop(held);
    late.await?;
    assert_eq!(lab.contexts(), [0; 2]);
    Ok(())
}

/// Carries the context to "c" and "d" by way of "b".
async fn spread<E: Math>(site: &Site<E>) -> Outcome {
    let on_c = async |site: Site<E>, [x]: [_; 1]| Ok([site.layer_on("d", "unused", &x).await?]);
    let on_b = async move |site: Site<E>, [x]: [_; 1]| site.call("c", [&x], on_c).await;
    site.call("b", [&site.parameter("unused")], on_b).await.map(drop)
}

async fn context_outlives_an_intermediary_and_still_ends<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    let (b, c) = (lab.worker("b"), lab.worker("c"));
    lab.check(async |site| {
        // "a" itself never calls "c" or "d" in the context, so only "b" could have told them.
        if let Some(context) = site.context() {
            spread(&site).await?;
            b.stop();
            let enrolled =
                || context.report().is_ok_and(|report| report.callees.contains(c.info()));
            eventually("`c` has reported to the opener", enrolled).await?;
            assert_eq!(lab.contexts(), [1, 0, 1, 1]);
        }
        Ok(site.parameter("x").tanh().sum())
    })
    .await?;
    eventually("every survivor has freed the context", || lab.contexts() == [0; 4]).await
}

async fn opener_and_intermediary_stop_together<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 5).await?;
    lab.open("e", async |site, _| {
        spread(&site).await?;
        lab.worker("e").stop();
        lab.worker("b").stop();
        eventually("every survivor has freed the context", || lab.contexts() == [0; 5]).await
    })
    .await
}

async fn openers_death_is_passed_along<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 5).await?;
    // Rank 0 would tell every member. Without it, only "b" has a link by which to notice.
    lab.worker("a").stop();
    lab.open("e", async |site, _| {
        spread(&site).await?;
        assert_eq!(lab.contexts(), [0, 1, 1, 1, 1]);
        let opener = lab.worker("e");
        opener.stop();
        eventually("`b` has noticed", || lab.worker("b").is_gone(opener.info())).await?;
        // Each is busy until the next has been told.
        for name in ["b", "c", "d"] {
            eventually("it has done its part", || count(lab.worker(name), ACTIVE) == 0).await?;
        }
        assert_eq!(lab.contexts(), [0; 5]);
        Ok(())
    })
    .await
}

/// Passes a tensor along the ranks below the callee's, and back.
fn descend<E: Math>() -> RemoteFn<Val<E>, Val<E>> {
    RemoteFn::new("descend")
}

fn serve_descent<E: Math>(builder: Builder) -> Builder {
    gradwire_autograd::install::<E>(builder).serve(descend::<E>(), |cx, x| async move {
        match cx.worker().info().rank().checked_sub(1) {
            Some(below) => Ok(cx.worker().call(below, descend(), x.tanh()).await?),
            None => Ok(x.tanh()),
        }
    })
}

async fn doomed_opener<E: Math>(rig: &Rig, seat: Seat) -> Outcome {
    let worker = rig.join(&seat, serve_descent::<E>).await?;
    let doomed = Context::<E>::open(&worker, async |_| {
        let x = Val::<E>::new(E::parameter(&[1.0], Precision::Double));
        worker.call(seat.rank - 1, descend(), x).await?;
        rig.parent().send(&())?;
        std::future::pending().await
    });
    Ok(doomed.await?)
}

async fn killed_openers_context_is_freed<E: Math>(rig: &Rig) -> Outcome {
    let [first, second, third, last] = rig.seats();
    let opener = rig.process(&last)?;
    let seats = [first, second, third];
    let survivors =
        try_join_all(seats.iter().map(|seat| rig.join(seat, serve_descent::<E>))).await?;
    let contexts =
        || Vec::from_iter(survivors.iter().map(|worker| count(worker, "gradient_contexts")));
    opener.receive::<()>().await?;
    assert_eq!(contexts(), [1; 3]);
    opener.kill();
    eventually("every survivor has freed the context", || contexts() == [0; 3]).await
}

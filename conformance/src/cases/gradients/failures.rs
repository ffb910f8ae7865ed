//! Calls and backward steps that fail, and workers that go, inside a context.

use std::pin::pin;
use std::slice::from_ref;
use std::time::Duration;

use futures_util::future::{Either, select};
use gradwire_autograd::{Context, Graph};
use gradwire_core::ErrorKind;

use super::engine_case;
use super::lab::{Form, Lab, NAMES, Site};
use super::math::{Math, Val};
use super::passes::nested_residual;
use crate::cases::probe::count;
use crate::harness::{Case, Fault, Gate, Outcome, Rig, eventually, fails_with};

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(distant_failure_names_its_worker, "GRAD-26"),
        engine_case!(panic_in_a_backward_step_is_an_error, "GRAD-26"),
        engine_case!(pass_succeeds_after_many_have_failed, "GRAD-27"),
        engine_case!(pass_fails_if_a_worker_is_gone, "GRAD-28"),
        engine_case!(unused_worker_may_be_gone, "GRAD-13", "GRAD-36"),
        engine_case!(forward_call_fails, "GRAD-29"),
        engine_case!(pass_goes_on_without_lost_calls, "GRAD-36"),
        engine_case!(dropping_a_pass_ends_it_everywhere, "GRAD-31").with_faults(),
        engine_case!(broken_link_fails_the_pass, "GRAD-27", "GRAD-28").with_faults(),
    ]
}

/// A loss by way of "b", "c" and "d". On "d" it passes `hook`, while "b" waits in a sweep.
async fn through_hook<E: Math>(
    site: Site<E>,
    hook: impl Fn() -> Result<(), String> + Send + Sync + 'static,
) -> Outcome<Val<E>> {
    let on_d = async |site: Site<E>, [x]: [_; 1]| Ok([site.layer("w", &x).on_backward(hook)]);
    let on_c = async |site: Site<E>, [x]: [Val<E>; 1]| site.call("d", [&x.tanh()], on_d).await;
    let on_b = async |site: Site<E>, [x]: [_; 1]| {
        let hidden = site.layer("w", &x);
        let [y] = site.call("c", [&hidden], on_c).await?;
        Ok([y + hidden])
    };
    let [y] = site.call("b", [&site.parameter("x")], on_b).await?;
    Ok(y.sum())
}

async fn distant_failure_names_its_worker<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    lab.open("a", async |site, context| {
        let loss = through_hook(site, || Err("the step broke".into())).await?;
        let words = ["the step broke", "`d` (rank 3)"];
        let error = fails_with(context.backward(loss.tensor()).await, ErrorKind::Failed, &words);
        assert_eq!(error.origin(), Some(lab.worker("d").info()));
        Ok(())
    })
    .await
}

async fn panic_in_a_backward_step_is_an_error<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    lab.open("a", async |site, context| {
        let far = through_hook(site.clone(), || panic!("on purpose")).await?;
        fails_with(context.backward(far.tensor()).await, ErrorKind::Panic, &["on purpose", "`d`"]);
        let near = site.parameter("x").sum().on_backward(|| panic!("on purpose"));
        fails_with(context.backward(near.tensor()).await, ErrorKind::Panic, &["on purpose"]);
        Ok(())
    })
    .await?;
    lab.check(nested_residual).await.map(drop)
}

async fn pass_succeeds_after_many_have_failed<E: Math>(rig: &Rig) -> Outcome {
    let (lab, mended) = (Lab::<E>::new(rig, 4).await?, Gate::new());
    let expected = lab.expect(&through_hook(lab.local_site("a"), || Ok(())).await?)?;
    lab.open("a", async |site, context| {
        let gate = mended.clone();
        let loss =
            through_hook(site, move || if gate.is_open() { Ok(()) } else { Err("not yet".into()) })
                .await?;
        let pass = || context.backward_with(from_ref(loss.tensor()), Graph::Keep);
        for _ in 0..rig.size(20, 200) {
            fails_with(pass().await, ErrorKind::Failed, &["not yet"]);
        }
        mended.open();
        pass().await?;
        // Every parameter's gradient depends on the step that failed, so no earlier pass left any.
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

async fn pass_fails_if_a_worker_is_gone<E: Math>(rig: &Rig) -> Outcome {
    for gone in &NAMES[1..4] {
        let lab = Lab::<E>::new(rig, 4).await?;
        lab.open("a", async |site, context| {
            let loss = through_hook(site, || Ok(())).await?;
            lab.worker(gone).stop();
            let error = context.backward(loss.tensor()).await.expect_err("a worker is gone");
            assert!(error.to_string().contains(&format!("`{gone}`")), "{error}");
            Ok(())
        })
        .await?;
        eventually("every survivor has freed the context", || lab.contexts() == [0; 4]).await?;
    }
    Ok(())
}

async fn unused_worker_may_be_gone<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    lab.check(async |site| {
        let hidden = site.layer("w", &site.parameter("x"));
        site.layer_on("c", "unused", &hidden).await?;
        if site.worker.is_some() {
            lab.worker("c").stop();
        }
        Ok(site.layer_on("b", "w", &hidden).await?.sum())
    })
    .await
    .map(drop)
}

async fn forward_call_fails<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let outcome = lab.open("a", async |site, _| {
        let [] = (site.call("b", [&site.parameter("x")], async |site, [x]| {
            site.layer_on("c", "w", &x).await?;
            Err("the forward pass broke".into())
        }))
        .await?;
        Ok(())
    });
    fails_with(outcome.await, ErrorKind::Failed, &["the forward pass broke"]);
    lab.sync().await?;
    assert_eq!(lab.contexts(), [0; 3]);
    Ok(())
}

async fn pass_goes_on_without_lost_calls<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let reports = lab.check(async |site| {
        let hidden = site.layer("w", &site.parameter("x"));
        // Each lost call has made a nested one, and so left edges behind on all three workers.
        let lost = |form, nested: Gate, fails: bool| {
            site.call_as(form, "b", [&hidden], async move |site, [x]| {
                site.layer_on("c", "lost", &site.layer("lost", &x)).await?;
                nested.open();
                if fails {
                    Err("it broke".into())
                } else {
                    std::future::pending::<Outcome<[_; 0]>>().await
                }
            })
        };
        if site.worker.is_some() {
            fails_with(
                lost(Form::Future, Gate::new(), true).await,
                ErrorKind::Failed,
                &["it broke"],
            );
            let brief = Form::Within(Duration::from_millis(20));
            fails_with(lost(brief, Gate::new(), false).await, ErrorKind::Timeout, &[]);
            let nested = Gate::new();
            let cancelled = lost(Form::Future, nested.clone(), false);
            nested.opened().await;
            drop(cancelled);
        }
        Ok((site.layer_on("b", "w", &hidden).await? + &hidden).sum())
    });
    let a = &reports.await?[0];
    assert_eq!((a.edges_out, a.gradients_in), (4, 1));
    Ok(())
}

async fn dropping_a_pass_ends_it_everywhere<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    lab.open("a", async |site, context: Context<E>| {
        let loss = nested_residual(site).await?;
        let held = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Hold, 1);
        let pass = Box::pin(context.backward(loss.tensor()));
        if let Either::Left((outcome, _)) = select(pass, pin!(held.hits().reached(1))).await {
            return Err(
                format!("the pass ended without a gradient that it needs: {outcome:?}").into()
            );
        }
        let running =
            || lab.workers.iter().map(|worker| count(worker, "backward_passes")).sum::<u64>();
        eventually("the pass has ended", || running() == 0).await
    })
    .await
}

async fn broken_link_fails_the_pass<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let expected = lab.expect(&nested_residual(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let loss = nested_residual(site).await?;
        let _broken = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Break, 1);
        let pass = || context.backward_with(from_ref(loss.tensor()), Graph::Keep);
        fails_with(pass().await, ErrorKind::Connection, &["`c`"]);
        pass().await?;
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

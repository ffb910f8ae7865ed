//! Ways of starting backward passes: from several losses or a reference, repeatedly, and at once.

use std::slice::from_ref;

use futures_util::future::{try_join, try_join_all};
use gradwire_autograd::Graph;
use gradwire_core::{ErrorKind, join_all};

use super::engine_case;
use super::lab::{Lab, Site};
use super::math::{Math, Val};
use crate::cases::probe::count;
use crate::harness::{Case, Fault, Outcome, Rig, fails_with};
use crate::tiny::Precision;

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(several_losses_are_summed, "GRAD-14"),
        engine_case!(bad_losses_are_refused, "GRAD-15"),
        engine_case!(repeated_passes_add_up, "GRAD-21"),
        engine_case!(second_pass_needs_a_kept_graph, "GRAD-21"),
        engine_case!(fetched_parameter_serves_many_passes, "GRAD-7", "GRAD-21"),
        engine_case!(each_gradient_has_its_own_storage, "GRAD-23"),
        engine_case!(pass_starts_from_a_reference, "GRAD-25"),
        engine_case!(dozens_of_passes_go_through_one_worker, "GRAD-32"),
        engine_case!(dozens_of_passes_wait_on_one_worker, "GRAD-32").with_faults(),
        engine_case!(simultaneous_passes_add_up, "GRAD-38"),
        engine_case!(passes_and_forward_calls_overlap, "GRAD-38", "GRAD-13"),
    ]
}

/// A loss by way of "b", whose handler adds to its own result that of a nested call to "c". On "b"
/// the gradient of that call's argument is therefore awaited in the middle of a sweep.
pub(super) async fn nested_residual<E: Math>(site: Site<E>) -> Outcome<Val<E>> {
    let [y] = (site.call("b", [&site.parameter("x")], async |site, [x]| {
        let hidden = site.layer("w", &x);
        Ok([site.layer_on("c", "w", &hidden).await? + hidden])
    }))
    .await?;
    Ok(y.sum())
}

async fn several_losses_are_summed<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let forward = async |site: Site<E>| {
        let shared = site.layer_on("b", "w", &site.parameter("x")).await?;
        let further = site.layer_on("c", "w", &shared).await?.sum();
        Outcome::Ok([shared.sum(), further.clone(), site.parameter("y").tanh().sum(), further])
    };
    let [first, second, third, fourth] = forward(lab.local_site("a")).await?;
    let expected = lab.expect(&(first + second + third + fourth))?;
    lab.open("a", async |site, context| {
        let losses = forward(site).await?.map(|loss| loss.tensor().clone());
        context.backward_with(&losses, Graph::Free).await?;
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

async fn bad_losses_are_refused<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 1).await?;
    lab.open("a", async |site, context| {
        fails_with(
            context.backward_with(&[], Graph::Free).await,
            ErrorKind::Invalid,
            &["at least one"],
        );
        let good = site.parameter("x").sum();
        let bad = [
            (site.parameter("x").tanh(), "loss 1 is not a scalar"),
            (Val::constant(&[1.0]).tanh(), "loss 1 needs no gradient"),
            (site.parameter_of("s", 1, Precision::Double), "loss 1 was not computed"),
        ];
        for (loss, words) in bad {
            let losses = [good.tensor().clone(), loss.tensor().clone()];
            fails_with(
                context.backward_with(&losses, Graph::Free).await,
                ErrorKind::Invalid,
                &[words],
            );
        }
        assert_eq!(context.report()?.parameters, 0);
        Ok(())
    })
    .await
}

async fn repeated_passes_add_up<E: Math>(rig: &Rig) -> Outcome {
    let (lab, passes) = (Lab::<E>::new(rig, 3).await?, rig.size(20u32, 1000));
    let expected = lab.expect(&nested_residual(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let loss = nested_residual(site).await?;
        for _ in 0..passes {
            context.backward_with(from_ref(loss.tensor()), Graph::Keep).await?;
        }
        lab.compare(context.id(), &expected, passes.into())
    })
    .await
}

async fn second_pass_needs_a_kept_graph<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let expected = lab.expect(&nested_residual(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let loss = nested_residual(site.clone()).await?;
        context.backward(loss.tensor()).await?;
        fails_with(context.backward(loss.tensor()).await, ErrorKind::Stale, &["Graph::Keep"]);
        // A new forward pass in the same context has a graph of its own.
        context.backward(nested_residual(site).await?.tensor()).await?;
        lab.compare(context.id(), &expected, 2.0)
    })
    .await
}

async fn fetched_parameter_serves_many_passes<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let expected = lab.expect(&lab.local_site("b").parameter("w").tanh().sum())?;
    lab.open("a", async |site, context| {
        let [w] = site.call("b", [], async |site, []| Ok([site.parameter("w")])).await?;
        for _ in 0..3 {
            context.backward(w.tanh().sum().tensor()).await?;
        }
        lab.compare(context.id(), &expected, 3.0)
    })
    .await
}

async fn each_gradient_has_its_own_storage<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    lab.open("a", async |site, context| {
        let (x, y) = (site.parameter("x"), site.parameter("y"));
        let [sum] = site.call("b", [&x, &y], async |_, [x, y]| Ok([x + y])).await?;
        context.backward(sum.sum().tensor()).await?;
        let gradient = |of: &Val<E>| E::dense(&context.gradient(of.tensor())?.ok_or("it has one")?);
        let earlier = gradient(&x)?;
        assert_ne!(E::address(&earlier), E::address(&gradient(&y)?));
        context.backward(x.sum().tensor()).await?;
        assert_eq!(E::read(&gradient(&x)?)?.values, [2.0; 3]);
        assert_eq!(E::read(&gradient(&y)?)?.values, [1.0; 3]);
        assert_eq!(E::read(&earlier)?.values, [1.0; 3]);
        Ok(())
    })
    .await
}

async fn pass_starts_from_a_reference<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    for owner in ["d", "a"] {
        let expected = lab.expect(&nested_residual(lab.local_site(owner)).await?)?;
        lab.open("a", async |site, context| {
            let loss = site.refer(owner, nested_residual)?;
            context.backward_from(&loss, Graph::Keep).await?;
            context.backward_from(&loss, Graph::Free).await?;
            lab.compare(context.id(), &expected, 2.0)
        })
        .await?;
    }
    // A loss that was made before the context reached its owner.
    let local = |site: Site<E>| site.parameter("x").tanh().sum();
    let expected = lab.expect(&local(lab.local_site("d")))?;
    let loss = lab.site("a").refer("d", async move |site| Ok(local(site)))?;
    lab.open("a", async |site, context| {
        context.backward_from(&loss, Graph::Free).await?;
        let vector = site.refer("d", async |site| Ok(site.parameter("x").tanh()))?;
        fails_with(
            context.backward_from(&vector, Graph::Free).await,
            ErrorKind::Invalid,
            &["scalar"],
        );
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

const DOZENS: usize = 48;

async fn dozens_of_passes<E: Math>(lab: &Lab<E>) -> Outcome {
    let passes =
        (0..DOZENS).map(|index| lab.check_from(["a", "d", "e"][index % 3], nested_residual));
    try_join_all(passes).await.map(drop)
}

async fn dozens_of_passes_go_through_one_worker<E: Math>(rig: &Rig) -> Outcome {
    dozens_of_passes(&Lab::<E>::with(rig, 5, |builder| builder.blocking_threads(1)).await?).await
}

async fn dozens_of_passes_wait_on_one_worker<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::with(rig, 5, |builder| builder.blocking_threads(1)).await?;
    let held = rig.faults().on_request("b", "gradwire.grad.backward", Fault::Hold, DOZENS);
    let let_go = async {
        held.hits().reached(DOZENS).await;
        assert_eq!(count(lab.worker("b"), "backward_passes"), DOZENS as u64);
        assert_eq!(lab.worker("b").spawn_blocking(|| Ok(7)).await?, 7);
        drop(held);
        Ok(())
    };
    try_join(dozens_of_passes(&lab), let_go).await.map(drop)
}

async fn simultaneous_passes_add_up<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let expected = lab.expect(&nested_residual(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let loss = nested_residual(site).await?;
        let pass = |_| {
            let (context, loss) = (context.clone(), loss.clone());
            lab.worker("a").spawn(async move {
                Ok(context.backward_with(from_ref(loss.tensor()), Graph::Keep).await?)
            })
        };
        join_all((0..8).map(pass)).await?;
        lab.compare(context.id(), &expected, 8.0)
    })
    .await
}

/// Each pass sees the edges of the others come and go, as micro-batches do.
async fn passes_and_forward_calls_overlap<E: Math>(rig: &Rig) -> Outcome {
    const BATCHES: u32 = 24;
    let lab = Lab::<E>::new(rig, 3).await?;
    let expected = lab.expect(&nested_residual(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let stream = |_| {
            let (context, site) = (context.clone(), site.clone());
            lab.worker("a").spawn(async move {
                for _ in 0..BATCHES / 4 {
                    context.backward(nested_residual(site.clone()).await?.tensor()).await?;
                }
                Ok(())
            })
        };
        join_all((0..4).map(stream)).await?;
        lab.compare(context.id(), &expected, BATCHES.into())
    })
    .await
}

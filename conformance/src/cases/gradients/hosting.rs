//! What a host language needs of contexts and sweeps.

use std::collections::BTreeMap;
use std::slice::from_ref;
use std::sync::Arc;

use futures_util::future::try_join;
use gradwire_autograd::{Context, ContextId, Engine, Graph};
use gradwire_core::ErrorKind;
use parking_lot::Mutex;

use super::lab::{Lab, Site};
use super::math::{Math, Val};
use super::watched::{Watched, take_over};
use crate::harness::{Case, Gate, Outcome, Rig, case, eventually, fails_with};
use crate::tiny::{self, Tiny};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(guard_keeps_a_context_open_until_it_is_dropped, "GRAD-39"),
        case!(context_lists_its_gradients, "GRAD-40"),
        case!(context_is_found_by_its_number, "GRAD-41"),
        case!(sweep_knows_its_context_and_graph, "GRAD-42"),
        case!(flushed_gradients_leave_before_their_sweep_ends, "GRAD-42"),
    ]
}

/// A loss on "a" that depends on "x" and "y" there, and on "w" on "b".
async fn forward<E: Math>(site: Site<E>) -> Outcome<Val<E>> {
    let hidden = site.layer_on("b", "w", &site.parameter("x")).await?;
    Ok(site.layer("y", &hidden).sum())
}

async fn guard_keeps_a_context_open_until_it_is_dropped(rig: &Rig) -> Outcome {
    let lab = Lab::<Tiny>::new(rig, 2).await?;
    let (a, expected) = (lab.worker("a"), lab.expect(&forward(lab.local_site("a")).await?)?);
    let (guard, other) = (Context::<Tiny>::begin(a)?, Context::<Tiny>::begin(a)?);
    assert!(Context::<Tiny>::current(a).is_none());
    fails_with(guard.enter(|| Context::<Tiny>::begin(a)), ErrorKind::Invalid, &["do not nest"]);

    guard.backward(guard.scope(forward(lab.site("a"))).await?.tensor()).await?;
    lab.compare(guard.id(), &expected, 1.0)?;
    assert_eq!(lab.contexts(), [2, 1]);
    let handle = Context::clone(&guard);
    drop(guard);
    fails_with(handle.check_open(), ErrorKind::Stale, &[]);
    lab.sync().await?;
    assert_eq!(lab.contexts(), [1, 0]);
    Ok(other.check_open()?)
}

async fn context_lists_its_gradients(rig: &Rig) -> Outcome {
    let lab = Lab::<Tiny>::new(rig, 2).await?;
    let closed = lab.open("a", async |site, context| {
        assert!(context.gradients()?.is_empty());
        context.backward(forward(site).await?.tensor()).await?;
        for (worker, names) in [("a", &["x", "y"][..]), ("b", &["w"])] {
            let part = Context::<Tiny>::find(lab.worker(worker), context.id())?;
            let mut expected = BTreeMap::new();
            for parameter in names.iter().map(|name| lab.site(worker).parameter(name)) {
                let gradient = part.gradient(parameter.tensor())?.ok_or("it has a gradient")?;
                expected.insert(Tiny::id(parameter.tensor()), gradient.values().to_vec());
            }
            let listed = part.gradients()?.into_iter().map(|(id, it)| (id, it.values().to_vec()));
            assert_eq!(BTreeMap::from_iter(listed), expected);
        }
        Ok(context)
    });
    fails_with(closed.await?.gradients(), ErrorKind::Stale, &[]);
    Ok(())
}

async fn context_is_found_by_its_number(rig: &Rig) -> Outcome {
    let lab = Lab::<Tiny>::new(rig, 2).await?;
    let mut open = Vec::new();
    for worker in ["a", "a", "b"].map(|name| lab.worker(name)) {
        open.push(Context::<Tiny>::begin(worker)?);
    }
    for context in &open {
        let id = ContextId::from_bits(context.id().to_bits());
        assert_eq!(Context::<Tiny>::find(context.worker(), id)?.id(), context.id());
    }
    let unknown = ContextId::from_bits(u128::MAX);
    assert_eq!(unknown.to_bits(), u128::MAX);
    fails_with(Context::<Tiny>::find(lab.worker("a"), unknown), ErrorKind::Stale, &[]);
    Ok(())
}

async fn sweep_knows_its_context_and_graph(rig: &Rig) -> Outcome {
    let (lab, seen) = (Lab::<Watched>::new(rig, 2).await?, Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let _watching = take_over(move |sweep| {
        log.lock().push((sweep.worker().info().rank(), sweep.context(), sweep.graph()));
        tiny::backward(sweep)
    });
    for graph in [Graph::Keep, Graph::Free] {
        let id = lab.open("a", async |site, context| {
            context.backward_with(from_ref(forward(site).await?.tensor()), graph).await?;
            Ok(context.id())
        });
        let id = id.await?;
        assert_eq!(std::mem::take(&mut *seen.lock()), [0, 1, 0].map(|rank| (rank, id, graph)));
    }
    Ok(())
}

/// The case differentiates for "b" as an engine's own thread would, while the pass there waits.
async fn flushed_gradients_leave_before_their_sweep_ends(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 2).await?;
    let (handed, may_end) = (Arc::new(Mutex::new(None)), Gate::new());
    let (place, gate) = (handed.clone(), may_end.clone());
    let _watching = take_over(move |sweep| {
        let (place, gate) = (place.clone(), gate.clone());
        async move {
            if sweep.worker().info().name() != "b" {
                return tiny::backward(sweep).await;
            }
            *place.lock() = Some(sweep);
            gate.opened().await;
            Ok(())
        }
    });
    let expected = lab.expect(&forward(lab.local_site("a")).await?)?;
    lab.open("a", async |site, context| {
        let (x, loss) = (site.parameter("x"), forward(site).await?);
        let engine = async {
            eventually("the sweep has begun", || handed.lock().is_some()).await?;
            let sweep = handed.lock().take().ok_or("it has begun")?;
            // A poll that is still under way would send the gradients unasked.
            lab.site("a").call("b", [], async |_, []| Ok([])).await?;
            tiny::backward(sweep.clone()).await?;
            sweep.flush();
            let has_arrived = || context.gradient(x.tensor()).is_ok_and(|it| it.is_some());
            eventually("the gradient has arrived", has_arrived).await?;
            may_end.open();
            Outcome::Ok(())
        };
        try_join(async { Ok(context.backward(loss.tensor()).await?) }, engine).await?;
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

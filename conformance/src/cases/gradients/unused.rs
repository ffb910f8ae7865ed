//! The graph of a result that is dropped unused is freed, and that of one that is kept is not.

use super::engine_case;
use super::lab::{Lab, Site};
use super::math::{Math, Val};
use crate::harness::{Case, Counter, Outcome, Rig};
use crate::tiny::Precision;

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(dropped_results_free_their_graphs, "GRAD-12"),
        engine_case!(kept_result_serves_a_later_pass, "GRAD-12", "GRAD-21"),
        engine_case!(unused_deep_graph_is_still_the_contexts_to_drop, "GRAD-34"),
    ]
}

/// A loss and a metric of one trunk on "c", by way of "b". `freed` goes up when the trunk is dropped.
async fn loss_and_metric<E: Math>(site: &Site<E>, freed: &Counter) -> Outcome<[Val<E>; 2]> {
    let guard = freed.on_drop();
    let on_c = async move |site: Site<E>, [x]: [_; 1]| {
        let trunk = site.layer("w", &x).on_backward(move || {
            let _held = &guard;
            Ok(())
        });
        Ok([trunk.sum(), trunk.tanh().sum()])
    };
    let on_b = async move |site: Site<E>, [x]: [_; 1]| site.call("c", [&x], on_c).await;
    site.call("b", [&Val::constant(&[0.5; 3])], on_b).await
}

async fn dropped_results_free_their_graphs<E: Math>(rig: &Rig) -> Outcome {
    let (lab, freed) = (Lab::<E>::new(rig, 3).await?, Counter::new());
    let [local, _] = loss_and_metric(&lab.local_site("a"), &Counter::new()).await?;
    let expected = lab.expect(&local)?;
    lab.open("a", async |site, context| {
        for batch in 0..20 {
            let [loss, _metric] = loss_and_metric(&site, &freed).await?;
            // This call has told each worker that the metric before is gone.
            assert_eq!(freed.get(), batch);
            context.backward(loss.tensor()).await?;
        }
        lab.compare(context.id(), &expected, 20.0)
    })
    .await
}

async fn kept_result_serves_a_later_pass<E: Math>(rig: &Rig) -> Outcome {
    let (lab, freed) = (Lab::<E>::new(rig, 3).await?, Counter::new());
    let [loss, metric] = loss_and_metric(&lab.local_site("a"), &Counter::new()).await?;
    let expected = lab.expect(&(loss + metric.tanh()))?;
    lab.open("a", async |site, context| {
        // Only a graph holds the second result by the time that other calls are made.
        let [loss, metric] = loss_and_metric(&site, &freed).await?;
        let later = metric.tanh();
        drop(metric);
        context.backward(loss.tensor()).await?;
        loss_and_metric(&site, &Counter::new()).await?;
        assert_eq!(freed.get(), 0);
        context.backward(later.tensor()).await?;
        lab.compare(context.id(), &expected, 1.0)
    })
    .await
}

async fn unused_deep_graph_is_still_the_contexts_to_drop<E: Math>(rig: &Rig) -> Outcome {
    let (lab, freed) = (Lab::<E>::new(rig, 2).await?, Counter::new());
    lab.open("a", async |site, _| {
        let (guard, one) = (freed.on_drop(), Val::constant(&[1.0]));
        let bottom = site.parameter_of("x", 1, Precision::Double).on_backward(move || {
            let _held = &guard;
            Ok(())
        });
        let deep = (0..5000).fold(bottom, |x, _| x + &one);
        site.call("b", [&deep], async |_, [_]| Ok([])).await?;
        site.call("b", [], async |_, []| Ok([])).await?;
        drop(deep);
        assert_eq!(freed.get(), 0);
        Ok(())
    })
    .await?;
    assert_eq!(freed.get(), 1);
    Ok(())
}

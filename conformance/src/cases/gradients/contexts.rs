//! Opening contexts, and how they follow requests.

use std::collections::BTreeSet;

use futures_util::future::{FutureExt, try_join, try_join_all};
use gradwire_autograd::{Context, Report};
use gradwire_core::{ErrorKind, Failure, RemoteFn, block_on};
use parking_lot::Mutex;

use super::engine_case;
use super::lab::{Expected, Lab, NAMES, Site};
use super::math::{Math, Val};
use crate::harness::{Case, Counter, Gate, Outcome, Rig, eventually, fails_with};
use crate::tiny::Precision;

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(ids_are_unique_and_end_with_their_context, "GRAD-1"),
        engine_case!(contexts_do_not_nest, "GRAD-2"),
        engine_case!(unknown_and_closed_contexts_are_named, "GRAD-3"),
        engine_case!(context_travels_without_edges, "GRAD-5"),
        engine_case!(gradients_stay_in_their_context, "GRAD-17"),
        engine_case!(trainers_keep_separate_gradients, "GRAD-18"),
        engine_case!(late_value_is_fetched_in_the_fetchers_context, "GRAD-20"),
        engine_case!(interleaved_handlers_keep_their_contexts, "GRAD-35"),
        engine_case!(context_follows_a_future_between_threads, "GRAD-35"),
        engine_case!(continuation_of_a_shared_future_keeps_its_context, "GRAD-35"),
        engine_case!(tensor_from_another_context_is_a_constant, "GRAD-37"),
    ]
}

async fn ids_are_unique_and_end_with_their_context<E: Math>(rig: &Rig) -> Outcome {
    let (lab, open) = (Lab::<E>::new(rig, 3).await?, Counter::new());
    let ids = try_join_all((0..600).map(|index| {
        lab.open(NAMES[index % 3], async |_, context| {
            open.add();
            open.reached(600).await;
            assert_eq!(Context::<E>::find(context.worker(), context.id())?.id(), context.id());
            Ok(context.id())
        })
    }))
    .await?;
    assert_eq!(BTreeSet::from_iter(&ids).len(), 600);
    for (index, id) in ids.into_iter().enumerate() {
        fails_with(Context::<E>::find(&lab.workers[index % 3], id), ErrorKind::Stale, &[]);
    }
    Ok(())
}

async fn contexts_do_not_nest<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    lab.open("a", async |site, outer| {
        let words = ["do not nest", &outer.id().to_string()];
        fails_with(lab.open("a", async |_, _| Ok(())).await, ErrorKind::Invalid, &words);
        fails_with(
            Context::<E>::open_blocking(outer.worker(), |_| Ok(())),
            ErrorKind::Invalid,
            &words,
        );
        let in_a_handler = site.call("b", [], async |site, []| {
            let worker = site.worker.ok_or("it has a worker")?;
            Ok(Context::<E>::open(&worker, async |_| Ok([])).await?)
        });
        fails_with(in_a_handler.await, ErrorKind::Invalid, &words);
        // Another worker of the process is in no context, and the refusals have not harmed this one.
        assert_ne!(lab.open("b", async |_, inner| Ok(inner.id())).await?, outer.id());
        Ok(outer.check_open()?)
    })
    .await
}

async fn unknown_and_closed_contexts_are_named<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let closed = lab.open("a", async |_, context| {
        let id = context.id();
        fails_with(Context::<E>::find(lab.worker("b"), id), ErrorKind::Stale, &[&id.to_string()]);
        Ok(context)
    });
    let (closed, x) = (closed.await?, lab.site("a").parameter("x"));
    let id = [&*closed.id().to_string()];
    fails_with(closed.backward(x.sum().tensor()).await, ErrorKind::Stale, &id);
    fails_with(closed.gradient(x.tensor()), ErrorKind::Stale, &id);
    fails_with(closed.take_gradient(x.tensor()), ErrorKind::Stale, &id);
    Ok(())
}

async fn context_travels_without_edges<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    lab.open("a", async |site, context| {
        let id = context.id();
        let [y] = (site.call("b", [&Val::constant(&[1.0, 2.0])], async move |site, [x]| {
            assert_eq!(site.context().map(|context| context.id()), Some(id));
            Ok([x.tanh()])
        }))
        .await?;
        assert!(!y.needs_gradient());
        let [a, b] = &lab.reports(id)[..] else { unreachable!() };
        assert_eq!([a.edges_out, a.edges_in, b.edges_out, b.edges_in], [0; 4]);
        assert_eq!(a.callees, [lab.worker("b").info().clone()]);
        assert_eq!(lab.contexts(), [1, 1]);
        Ok(())
    })
    .await
}

async fn gradients_stay_in_their_context<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    // Whoever runs it, it uses the one parameter of "b", and a parameter of its own on the way back.
    let forward = async |site: Site<E>| {
        let hidden = site.layer_on("b", "w", &site.parameter("x")).await?;
        Outcome::Ok(site.layer("v", &hidden).sum())
    };
    let of_a = lab.expect(&forward(lab.local_site("a")).await?)?;
    let of_c = lab.expect(&forward(lab.local_site("c")).await?)?;
    let w = lab.site("b").parameter("w");
    let before = w.values();
    // The second round would add to whatever the first had left on a parameter or a worker.
    for _ in 0..2 {
        lab.open("a", async |on_a, first| {
            let first_loss = forward(on_a).await?;
            lab.open("c", async |on_c, second| {
                let second_loss = forward(on_c).await?;
                first.backward(first_loss.tensor()).await?;
                assert_eq!(lab.contexts(), [1, 2, 1]);
                lab.compare(first.id(), &of_a, 1.0)?;
                lab.compare(second.id(), &Expected::new(), 1.0)?;
                second.backward(second_loss.tensor()).await?;
                lab.compare(second.id(), &of_c, 1.0)?;
                lab.compare(first.id(), &of_a, 1.0)
            })
            .await
        })
        .await?;
        lab.sync().await?;
    }
    assert_eq!(w.values(), before);
    Ok(())
}

async fn trainers_keep_separate_gradients<E: Math>(rig: &Rig) -> Outcome {
    let (lab, went_forward) = (Lab::<E>::new(rig, 4).await?, Counter::new());
    try_join_all(["a", "b", "c"].map(|trainer| {
        lab.check_from(trainer, async |site| {
            let loss = site.layer_on("d", "shared", &site.parameter("x")).await?.sum();
            if site.worker.is_some() {
                went_forward.add();
                went_forward.reached(3).await;
            }
            Ok(loss)
        })
    }))
    .await?;
    Ok(())
}

async fn late_value_is_fetched_in_the_fetchers_context<E: Math>(rig: &Rig) -> Outcome {
    let make: RemoteFn<(), Val<E>> = RemoteFn::new("square");
    let (ready, w) = (Gate::new(), Val::<E>::new(E::parameter(&[1.0, 2.0], Precision::Double)));
    let lab = Lab::<E>::with(rig, 3, |builder| {
        let (ready, w) = (ready.clone(), w.clone());
        builder.serve_blocking(make, move |_, ()| {
            block_on(ready.opened());
            Ok(&w * &w)
        })
    });
    let lab = lab.await?;
    let value = lab.worker("a").remote("b", make, ())?;
    lab.open("a", async |_, context| {
        let (fetch, id) = (value.fetch(), context.id());
        eventually("the fetch is waiting", || lab.contexts()[1] == 1).await?;
        // It is a request of another context that lets the value be finished.
        let other = lab.open("c", async |site, other| {
            let open_gate = async move |_, []| {
                ready.open();
                Ok([])
            };
            site.call("b", [], open_gate).await?;
            let fetched = fetch.await?;
            assert_eq!(lab.reports(other.id())[1].edges_out, 0);
            Ok(fetched)
        });
        context.backward(other.await?.sum().tensor()).await?;
        assert_eq!(
            lab.gradient("b", id, &w)?.map(|gradient| gradient.values),
            Some(vec![2.0, 4.0])
        );
        Ok(())
    })
    .await
}

/// Calls "c" after an await, and from a task, a blocking section and a continuation.
async fn call_from_everywhere<E: Math>(
    site: Site<E>,
    x: Val<E>,
    turns: Counter,
) -> Outcome<Val<E>> {
    let onward = |name, x: Val<E>| {
        let site = site.clone();
        async move { site.layer_on("c", name, &x).await }
    };
    let Some(worker) = &site.worker else {
        let x = onward("task", onward("await", x).await?).await?;
        return onward("continuation", onward("blocking", x).await?).await;
    };
    // No handler goes on until all have come as far, so their polls must interleave.
    let all_are_here = async || turns.reached(turns.add().next_multiple_of(INTERLEAVED)).await;
    all_are_here().await;
    let x = onward("await", x).await?;
    all_are_here().await;
    let x = worker.spawn(onward("task", x)).await?;
    all_are_here().await;
    let (blocking, site) = (onward("blocking", x), site.clone());
    let last =
        async move |x: gradwire_core::Result<Val<E>>| site.layer_on("c", "continuation", &x?).await;
    Ok(worker.spawn_blocking(|| block_on(blocking)).continue_with(last).await?)
}

const INTERLEAVED: usize = 6;

async fn interleaved_handlers_keep_their_contexts<E: Math>(rig: &Rig) -> Outcome {
    let (lab, turns) = (Lab::<E>::new(rig, 4).await?, Counter::new());
    let passes = (0..INTERLEAVED).map(|index| {
        let turns = turns.clone();
        lab.check_from(["a", "d"][index % 2], async move |site| {
            let (x, turns) = (site.parameter(&format!("x{index}")), turns.clone());
            let body = async |site, [x]: [_; 1]| Ok([call_from_everywhere(site, x, turns).await?]);
            let [y] = site.call("b", [&x], body).await?;
            Ok(y.sum())
        })
    });
    for reports in try_join_all(passes).await? {
        assert_eq!((reports[2].edges_in, reports[2].edges_out), (4, 4));
    }
    Ok(())
}

async fn continuation_of_a_shared_future_keeps_its_context<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    // It is made outside any context: what counts is where the continuation is added.
    let shared = lab.worker("a").spawn(async { Ok(()) }).shared();
    let reports = lab.check(async |site| {
        let is_local = site.worker.is_none();
        let loss = async move { Ok(site.layer_on("b", "w", &site.parameter("x")).await?.sum()) };
        if is_local { loss.await } else { Ok(shared.continue_with(|_| loss).await?) }
    });
    assert_eq!(reports.await?[1].parameters, 1);
    Ok(())
}

async fn context_follows_a_future_between_threads<E: Math>(rig: &Rig) -> Outcome {
    let (lab, moved) = (Lab::<E>::new(rig, 2).await?, Gate::new());
    let forward = async |site: Site<E>| {
        Outcome::Ok(site.layer_on("b", "w", &site.parameter("x")).await?.sum())
    };
    let expected = lab.expect(&forward(lab.local_site("a")).await?)?;
    let mut step = Box::pin(Context::<E>::open(lab.worker("a"), async |context| {
        moved.opened().await;
        context.backward(forward(lab.site("a")).await?.tensor()).await?;
        lab.compare(context.id(), &expected, 1.0)
    }));
    assert!(step.as_mut().now_or_never().is_none());
    assert!(lab.site("a").context().is_none(), "the context stayed with the thread");
    moved.open();
    let elsewhere = std::thread::scope(|threads| threads.spawn(|| block_on(step)).join());
    elsewhere.map_err(|_| Failure::from("the thread panicked"))?.map_err(Failure::from)
}

async fn tensor_from_another_context_is_a_constant<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let use_it = async |old: &Val<E>| {
        let reports = lab.check(async |site| {
            let old =
                if site.worker.is_some() { old.clone() } else { Val::constant(&old.values()) };
            Ok((site.layer_on("c", "w", &old).await? * site.layer("v", &old)).sum())
        });
        assert_eq!(reports.await?[1], Report::default());
        Outcome::Ok(())
    };
    let (received, closing) = (Mutex::new(None), (Gate::new(), Gate::new()));
    let first = lab.open("a", async |site, context| {
        *received.lock() = Some(site.layer_on("b", "w", &site.parameter("x")).await?);
        closing.0.open();
        closing.1.opened().await;
        assert!(
            lab.reports(context.id())
                .iter()
                .all(|report| report.gradients_in + report.parameters == 0)
        );
        Ok(())
    });
    let meanwhile = async {
        closing.0.opened().await;
        let old = received.lock().take().ok_or("it has been received")?;
        use_it(&old).await?;
        closing.1.open();
        Ok(old)
    };
    let ((), old) = try_join(first, meanwhile).await?;
    use_it(&old).await
}

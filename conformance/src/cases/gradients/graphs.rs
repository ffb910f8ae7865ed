//! Forward passes of every shape, whose gradients must be those of a local run.

use std::sync::Arc;

use futures_util::future::try_join;
use gradwire_autograd::Context;
use gradwire_core::{BoxFuture, CallInfo, Extension, Message, RRef, RemoteFn, ReplyHook, Result};
use parking_lot::Mutex;

use super::engine_case;
use super::lab::{Form, Lab, NAMES, Site};
use super::math::{Math, Val};
use super::passes::nested_residual;
use crate::harness::{Case, Counter, Outcome, Rig};
use crate::tiny::Precision;

pub(super) fn cases<E: Math>() -> Vec<Case> {
    vec![
        engine_case!(every_call_form_joins_the_graphs_once, "GRAD-4"),
        engine_case!(only_some_arguments_need_gradients, "GRAD-6"),
        engine_case!(reply_is_the_callees_parameter, "GRAD-7"),
        engine_case!(nested_calls_inherit_the_context, "GRAD-8"),
        engine_case!(forward_pass_comes_back_to_the_opener, "GRAD-9"),
        engine_case!(long_pass_reuses_results, "GRAD-10"),
        engine_case!(gradients_keep_their_inputs_precision, "GRAD-11"),
        engine_case!(loss_uses_part_of_a_result, "GRAD-12"),
        engine_case!(loss_leaves_a_whole_call_out, "GRAD-13"),
        engine_case!(no_remote_call, "GRAD-16"),
        engine_case!(parameter_behind_a_reference, "GRAD-19"),
        engine_case!(residual_stack_is_differentiated_once, "GRAD-24"),
        engine_case!(chained_diamonds_are_differentiated_once, "GRAD-24"),
        engine_case!(overlap_is_found_behind_freed_edges, "GRAD-24"),
        engine_case!(plain_chain_costs_one_round_trip_a_call, "GRAD-24"),
        engine_case!(very_deep_graphs, "GRAD-34"),
    ]
}

async fn every_call_form_joins_the_graphs_once<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    for form in [Form::Future, Form::Blocking, Form::Reference] {
        let reports = lab.check(async |site| {
            let (x, y) = (site.parameter("x"), site.parameter("y").tanh());
            let [z] = site
                .call_as(form, "b", [&x, &y, &x], async |_, [x, y, again]| Ok([x * y + again]))
                .await?;
            Ok(z.sum())
        });
        let counts = reports
            .await?
            .into_iter()
            .map(|on| [on.edges_out, on.gradients_in, on.edges_in, on.parameters]);
        assert_eq!(Vec::from_iter(counts), [[2, 2, 1, 2], [1, 1, 2, 0]], "{form:?}");
    }
    Ok(())
}

async fn only_some_arguments_need_gradients<E: Math>(rig: &Rig) -> Outcome {
    type Nest<E> = (Val<E>, Val<E>, Vec<(u8, Option<Val<E>>)>);
    let multiply: RemoteFn<Nest<E>, (Vec<bool>, Val<E>)> = RemoteFn::new("multiply");
    let product = |(first, second, rest): Nest<E>| {
        let all: Vec<_> =
            [first, second].into_iter().chain(rest.into_iter().filter_map(|item| item.1)).collect();
        let flags = all.iter().map(Val::needs_gradient).collect();
        (flags, all[1..].iter().fold(all[0].clone(), |product, factor| product * factor))
    };
    let lab = Lab::<E>::with(rig, 2, |builder| {
        builder.serve(multiply, move |_, nest| async move { Ok(product(nest)) })
    });
    let lab = lab.await?;
    let reports = lab.check(async |site| {
        let constant = |value| Val::constant(&[value; 3]);
        let rest = vec![(0, Some(constant(2.0))), (1, None), (2, Some(site.parameter("y")))];
        let nest = (constant(3.0), site.parameter("x"), rest);
        let (flags, product) = match &site.worker {
            Some(worker) => worker.call("b", multiply, nest).await?,
            None => product(nest),
        };
        assert_eq!(flags, [false, true, false, true]);
        Ok(product.sum())
    });
    assert_eq!(reports.await?[0].edges_out, 2);
    Ok(())
}

async fn reply_is_the_callees_parameter<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let reports = lab.check(async |site| {
        let [w] = site.call("b", [], async |site, []| Ok([site.parameter("w")])).await?;
        Ok((&w * &w).sum())
    });
    assert_eq!(Vec::from_iter(reports.await?.iter().map(|report| report.parameters)), [0, 1]);
    Ok(())
}

/// Goes along `route`, and computes before and after each call.
fn relay<E: Math>(
    site: Site<E>,
    x: Val<E>,
    route: &'static [&'static str],
) -> BoxFuture<'static, Outcome<Val<E>>> {
    Box::pin(async move {
        let before = site.layer("before", &x);
        let Some((next, rest)) = route.split_first() else { return Ok(before) };
        let [y] = site
            .call(next, [&before], async move |site, [x]| Ok([relay(site, x, rest).await?]))
            .await?;
        Ok(site.layer("after", &y) + x)
    })
}

async fn nested_calls_inherit_the_context<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 5).await?;
    let reports = lab
        .check(async |site| Ok(relay(site.clone(), site.parameter("x"), &NAMES[1..]).await?.sum()));
    assert_eq!(
        Vec::from_iter(reports.await?.iter().map(|report| report.parameters)),
        [3, 2, 2, 2, 1]
    );
    Ok(())
}

async fn forward_pass_comes_back_to_the_opener<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 3).await?;
    let routes: [&[&str]; 4] =
        [&["a"], &["b", "a"], &["a", "a", "b", "b"], &["b", "c", "a", "b", "a"]];
    for route in routes {
        lab.check(async |site| {
            let loss = relay(site.clone(), site.parameter("x"), route).await?.sum();
            assert_eq!(lab.contexts()[0], u64::from(site.worker.is_some()));
            Ok(loss)
        })
        .await?;
    }
    Ok(())
}

async fn long_pass_reuses_results<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    lab.check(async |site| {
        let mut results = vec![site.parameter_of("x", 40, Precision::Double)];
        for (step, width) in (8..40).rev().enumerate() {
            let inputs = [&results[step], &results[step / 2], &results[step * 3 / 4]];
            let [y] =
                (site.call(NAMES[step % 4], inputs, async move |site, [last, old, recent]| {
                    let w = site.parameter_of(&format!("w{width}"), width, Precision::Double);
                    let mixed = last.slice(1..width + 1) * w + old.slice(0..width);
                    Ok([mixed.tanh() * recent.slice(0..width)])
                }))
                .await?;
            results.push(y);
        }
        Ok(results
            .iter()
            .step_by(8)
            .fold(Val::constant(&[0.0]), |loss, result| loss + result.sum()))
    })
    .await?;
    Ok(())
}

async fn gradients_keep_their_inputs_precision<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    lab.open("a", async |site, context| {
        let single = Val::new(E::parameter(&[1.0, 2.0], Precision::Single));
        let double = Val::new(E::parameter(&[0.1, 0.2], Precision::Double));
        let [y] =
            site.call("b", [&single, &double], async |_, [x, y]| Ok([x.to_double() * y])).await?;
        context.backward(y.sum().tensor()).await?;
        let gradient = |of| {
            lab.gradient("a", context.id(), of)
                .map(|found| found.map(|it| (it.precision, it.values)))
        };
        assert_eq!(
            gradient(&single)?,
            Some((Precision::Single, vec![0.1f32.into(), 0.2f32.into()]))
        );
        assert_eq!(gradient(&double)?, Some((Precision::Double, vec![1.0, 2.0])));
        Ok(())
    })
    .await
}

async fn loss_uses_part_of_a_result<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 2).await?;
    let reports = lab.check(async |site| {
        let inputs = [&site.parameter("x"), &site.parameter("only for an unused result")];
        let [used, _, _, large] = (site.call("b", inputs, async |site, [x, other]| {
            let trunk = site.layer("trunk", &x);
            let large = site.parameter_of("large", 20_000, Precision::Double).tanh();
            Ok([site.layer("used", &trunk), site.layer("unused", &trunk), other.tanh(), large])
        }))
        .await?;
        Ok((used * large.slice(500..503)).sum())
    });
    let b = &reports.await?[1];
    assert_eq!((b.edges_out, b.gradients_in, b.parameters), (4, 2, 3));
    Ok(())
}

async fn loss_leaves_a_whole_call_out<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    let reports = lab.check(async |site| {
        let hidden = site.layer("first", &site.parameter("x"));
        site.layer_on("b", "of an input that the loss uses", &hidden).await?;
        site.layer_on("b", "of one that it does not", &site.parameter("y").tanh()).await?;
        let [used] = (site.call("c", [&hidden], async |site, [x]| {
            let inner = site.layer("w", &x);
            site.layer_on("d", "nested", &inner).await?;
            Ok([inner.tanh()])
        }))
        .await?;
        Ok((used + hidden).sum())
    });
    assert_eq!(
        Vec::from_iter(reports.await?.iter().map(|report| report.gradients_in)),
        [1, 0, 1, 0]
    );
    Ok(())
}

async fn no_remote_call<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 1).await?;
    let forward = |site: Site<E>| site.layer("w", &site.parameter("x")).sum();
    assert_eq!(lab.check(async |site| Ok(forward(site))).await?[0].parameters, 2);
    let expected = lab.expect(&forward(lab.local_site("a")))?;
    Ok(Context::<E>::open_blocking(lab.worker("a"), |context| {
        context.backward_blocking(forward(lab.site("a")).tensor())?;
        lab.compare(context.id(), &expected, 1.0)
    })?)
}

async fn parameter_behind_a_reference<E: Math>(rig: &Rig) -> Outcome {
    let apply = RemoteFn::<(RRef<E::Tensor>, Val<E>), Val<E>>::new("apply");
    let lab = Lab::<E>::with(rig, 3, |builder| {
        builder.serve(apply, move |cx, (w, x)| async move {
            if w.is_owner() {
                return Ok(Val::new(E::mul(&*w.local().await?, x.tensor())));
            }
            Ok(cx.worker().call(&w, apply, (w.clone(), x)).await?)
        })
    });
    let lab = lab.await?;
    let w = lab.site("a").refer("b", async |site| Ok(site.parameter("w")))?;
    for callee in ["b", "c"] {
        lab.check(async |site| {
            let x = site.parameter("x").tanh();
            let y = match &site.worker {
                Some(worker) => worker.call(callee, apply, (w.clone(), x)).await?,
                None => lab.local_site("b").parameter("w") * x,
            };
            Ok(y.sum())
        })
        .await?;
    }
    Ok(())
}

async fn residual_stack_is_differentiated_once<E: Math>(rig: &Rig) -> Outcome {
    let (lab, layers) = (Lab::<E>::new(rig, 3).await?, rig.size(200, 512));
    let (local, distributed) = (Counter::new(), Counter::new());
    let reports = lab.check(async |site| {
        let visits = if site.worker.is_some() { &distributed } else { &local };
        let mut h = site.parameter("x").tanh();
        for layer in 0..layers {
            let theirs = visits.clone();
            let body =
                async move |site: Site<E>, [h]: [_; 1]| Ok([site.layer("w", &h).counted(&theirs)]);
            let [update] = site.call(NAMES[1 + layer % 2], [&h], body).await?;
            h = (h + update * Val::constant(&[0.02; 3])).counted(visits);
        }
        Ok(h.sum())
    });
    let reports = reports.await?;
    assert_eq!((distributed.get(), local.get()), (2 * layers, 2 * layers));
    assert_eq!(reports[0].edges_out, layers as u64);
    assert!(reports.iter().all(|report| report.gradients_in == report.edges_out), "{reports:?}");
    Ok(())
}

async fn chained_diamonds_are_differentiated_once<E: Math>(rig: &Rig) -> Outcome {
    const DIAMONDS: usize = 24;
    let (lab, visits) = (Lab::<E>::new(rig, 4).await?, Counter::new());
    let reports = lab.check(async |site| {
        let mut h = site.parameter("x");
        for diamond in 0..DIAMONDS {
            let visits = if site.worker.is_some() { visits.clone() } else { Counter::new() };
            [h] = (site.call(NAMES[diamond % 2], [&h], async move |site, [h]| {
                let top = h.tanh().counted(&visits);
                let (left, right) =
                    try_join(site.layer_on("c", "w", &top), site.layer_on("d", "w", &top)).await?;
                Ok([left + right + Val::constant(&[0.1; 3])])
            }))
            .await?;
        }
        Ok(h.sum())
    });
    let reports = reports.await?;
    assert_eq!(visits.get(), DIAMONDS);
    assert!(reports.iter().all(|report| report.gradients_in == report.edges_out), "{reports:?}");
    Ok(())
}

/// The pass has gone through "a" and "d", and freed their edges, before "b" asks which are reached.
async fn overlap_is_found_behind_freed_edges<E: Math>(rig: &Rig) -> Outcome {
    let lab = Lab::<E>::new(rig, 4).await?;
    let reports = lab.check(async |site| {
        let [y] =
            site.call("d", [], async |site, []| Ok([nested_residual(site).await?.tanh()])).await?;
        let [loss] = site.call("d", [&y.tanh()], async |_, [y]| Ok([y.tanh()])).await?;
        Ok(loss)
    });
    assert!(reports.await?.iter().all(|report| report.gradients_in == report.edges_out));
    Ok(())
}

/// Lists the calls that contexts and passes make.
#[derive(Default)]
struct GradientCalls(Mutex<Vec<String>>);

impl Extension for GradientCalls {
    fn on_call(&self, call: &CallInfo<'_>, _: &mut Message) -> Result<Option<ReplyHook>> {
        self.0.lock().extend(call.function.strip_prefix("gradwire.grad.").map(String::from));
        Ok(None)
    }
}

async fn plain_chain_costs_one_round_trip_a_call<E: Math>(rig: &Rig) -> Outcome {
    let calls = Arc::new(GradientCalls::default());
    let lab = Lab::<E>::with(rig, 3, |builder| builder.extension(calls.clone())).await?;
    lab.check(async |site| {
        let hidden = site.layer_on("b", "w", &site.layer("w", &site.parameter("x"))).await?;
        Ok(site.layer_on("c", "w", &hidden).await?.tanh().sum())
    })
    .await?;
    lab.sync().await?;
    let mut calls = calls.0.lock().clone();
    calls.sort();
    assert_eq!(calls, ["backward", "backward", "release", "release"]);
    Ok(())
}

async fn very_deep_graphs<E: Math>(rig: &Rig) -> Outcome {
    fn deepen<E: Math>(x: Val<E>) -> Val<E> {
        let one = Val::constant(&[1.0]);
        (0..100_000).fold(x, |x, _| x + &one)
    }
    let lab = Lab::<E>::new(rig, 2).await?;
    let (worker, site) = (lab.worker("a").clone(), lab.site("a"));
    let step = async move |context: Context<E>| {
        let x = site.parameter_of("x", 1, Precision::Double);
        let deep = deepen(x.clone());
        let [y] = site.call("b", [&deep], async |_, [x]| Ok([deepen(x)])).await?;
        context.backward((y + deep).tensor()).await?;
        E::read(&E::dense(&context.gradient(x.tensor())?.ok_or("it has a gradient")?)?)
    };
    // As a task, whose stack is smaller than the main thread's.
    let gradient = lab.worker("a").spawn(async move { Ok(Context::open(&worker, step).await?) });
    assert_eq!(gradient.await?.values, [2.0]);
    Ok(())
}

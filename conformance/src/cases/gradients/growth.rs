//! Ten times the job makes passes visit about ten times as many operations, whatever its shape.

use std::sync::{Arc, OnceLock};

use futures_util::future::try_join_all;

use super::lab::{Form, Lab, Site};
use super::math::Val;
use super::passes::nested_residual;
use super::watched::{Act, Watched, watch};
use crate::harness::{Case, Counter, Outcome, Rig, case};

type Value = Val<Watched>;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(cost_is_linear_with_unused_results, "GRAD-12", "GRAD-24"),
        case!(cost_is_linear_when_steps_share_an_encoder, "GRAD-24"),
        case!(cost_is_linear_when_such_steps_have_unused_results, "GRAD-12", "GRAD-24"),
        case!(cost_is_linear_in_chains_stacks_and_fans, "GRAD-24"),
    ]
}

/// A quadratic cost would be a hundredfold.
async fn assert_linear(rig: &Rig, what: &str, job: impl AsyncFn(usize) -> Outcome) -> Outcome {
    let mut counts = Vec::new();
    for size in [1, 10].map(|factor| factor * rig.size(30, 100)) {
        let visits = Counter::new();
        let counter = visits.clone();
        let _watching = watch(move |act| _ = (act == Act::Visit).then(|| counter.add()));
        job(size).await?;
        counts.push(visits.get());
    }
    rig.report(format!("{what}: {} visits, and {} for ten times the job", counts[0], counts[1]));
    assert!(counts[0] > 0 && counts[1] < 30 * counts[0], "{what}: {counts:?} visits");
    Ok(())
}

fn deepen(x: Value, operations: usize) -> Value {
    let little = Val::constant(&[1e-3; 3]);
    (0..operations).fold(x, |x, _| x + &little)
}

/// Each micro-batch has a pass of its own, and leaves the edge of a metric behind on both workers.
async fn cost_is_linear_with_unused_results(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 2).await?;
    let forward = async |site: Site<Watched>| {
        let input = deepen(site.parameter("x"), 20);
        site.layer_on("b", "unused", &input).await?;
        let [loss, _metric] = (site.call("b", [&input], async |site, [x]| {
            let trunk = deepen(site.layer("w", &x), 20);
            Ok([trunk.sum(), trunk.tanh()])
        }))
        .await?;
        Outcome::Ok(loss)
    };
    let expected = lab.expect(&forward(lab.local_site("a")).await?)?;
    assert_linear(rig, "micro-batches", async |batches| {
        lab.open("a", async |site, context| {
            for _ in 0..batches {
                context.backward(forward(site.clone()).await?.tensor()).await?;
            }
            lab.compare(context.id(), &expected, batches as f64)
        })
        .await
    })
    .await
}

/// A decoder on "b", each of whose steps gives its state between `unused` results on either side.
async fn decode(site: Site<Watched>, steps: usize, unused: usize) -> Outcome<Value> {
    let memory = Arc::new(OnceLock::new());
    let place = memory.clone();
    let encode = async move |site: Site<Watched>, [x]: [_; 1]| {
        place.get_or_init(|| deepen(site.layer("encoder", &x), 10 * steps));
        Ok([])
    };
    site.call("b", [&site.parameter("x")], encode).await?;
    let mut state = site.parameter("x").tanh();
    for _ in 0..steps {
        let memory = memory.clone();
        let step = move |_, state: Vec<Value>| {
            let next = &state[0] + memory.get().expect("the encoder has run");
            let results = (0..=2 * unused).map(|_| next.tanh() + &state[0]).collect();
            Box::pin(async { Ok(results) }) as _
        };

        state =
            site.start(Form::Future, "b", vec![state], Box::new(step)).await?.swap_remove(unused);
    }
    Ok(state.sum())
}

async fn cost_is_linear_when_steps_share_an_encoder(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 2).await?;
    let job = async |steps| lab.check(async |site| decode(site, steps, 0).await).await.map(drop);
    assert_linear(rig, "a decoder", job).await
}

/// The first and the last edge that reach each step's input are then not the one that matters.
async fn cost_is_linear_when_such_steps_have_unused_results(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 2).await?;
    let job = async |steps| lab.check(async |site| decode(site, steps, 1).await).await.map(drop);
    assert_linear(rig, "a decoder with unused results", job).await
}

async fn cost_is_linear_in_chains_stacks_and_fans(rig: &Rig) -> Outcome {
    let lab = Lab::<Watched>::new(rig, 3).await?;
    let nested = async |site: Site<Watched>, [x]: [Value; 1]| {
        let hidden = site.layer("w", &x);
        Ok([site.layer_on("c", "w", &hidden).await? + hidden])
    };
    for shape in ["chain", "residual", "nested", "fan"] {
        let forward = async |site: Site<Watched>, size| {
            let mut h = site.parameter("x").tanh();
            if shape == "fan" {
                let losses = try_join_all((0..size).map(|_| nested_residual(site.clone()))).await?;
                return Ok(losses.into_iter().fold(h.sum(), |sum, loss| sum + loss));
            }
            for _ in 0..size {
                h = match shape {
                    "chain" => site.layer_on("b", "w", &h).await?,
                    "residual" => (site.layer_on("b", "w", &h).await? + h).tanh(),
                    _ => site.call("b", [&h], nested).await?[0].tanh(),
                };
            }
            Ok(h.sum())
        };
        let job = async |size| lab.check(async |site| forward(site, size).await).await.map(drop);
        assert_linear(rig, shape, job).await?;
    }
    Ok(())
}

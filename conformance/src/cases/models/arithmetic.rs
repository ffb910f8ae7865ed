//! Every rule and schedule against the values that PyTorch gives. `pytorch.py` computes those.

use std::collections::BTreeMap;

use gradwire_autograd::candle::WorkerExt;
use gradwire_autograd::candle::candle_core::{self, DType, Device, Tensor};
use gradwire_autograd::nn::Model;
use gradwire_autograd::optim::{
    Adadelta, Adagrad, Adam, AdamW, Adamax, LocalOptimizer, RmsProp, Rprop, Rule, Schedule, Sgd,
};
use gradwire_core::ErrorKind;

use super::team::{Team, assert_close, scaling, values, vector};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

const STEPS: u32 = 12;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(descent_follows_pytorch, "OPT-2").once(),
        case!(adam_and_its_variants_follow_pytorch, "OPT-2").once(),
        case!(the_other_rules_follow_pytorch, "OPT-2").once(),
        case!(schedules_and_clipping_follow_pytorch, "OPT-11").once(),
        case!(a_norm_that_is_not_finite_changes_no_weight, "OPT-11").once(),
    ]
}

/// Three of the six elements that `element` gives.
fn half(which: u32, dtype: DType, element: impl Fn(f64) -> f64) -> candle_core::Result<Tensor> {
    let indices = (3 * which..3 * which + 3).map(f64::from);
    Tensor::from_iter(indices.map(element), &Device::Cpu)?.to_dtype(dtype)
}

fn model(which: u32, dtype: DType) -> candle_core::Result<Model> {
    scaling(&format!("half{which}"), &half(which, dtype, |index| (index + 0.5).cos())?)
}

fn inputs(which: u32, dtype: DType, step: u32) -> candle_core::Result<Tensor> {
    half(which, dtype, |index| (index * f64::from(step) + 1.0).sin())
}

fn loss(outputs: [Tensor; 2], step: u32) -> candle_core::Result<Tensor> {
    let targets =
        |which| half(which, outputs[0].dtype(), |index| (index * 2.0 + f64::from(step)).cos());
    (Tensor::cat(&outputs, 0)? - Tensor::cat(&[targets(0)?, targets(1)?], 0)?)?.sqr()?.sum_all()
}

async fn check(team: &Team, name: &str, rule: impl Rule) -> Outcome {
    check_with(team, name, rule, Schedule::default(), None).await
}

/// Trains in one process, in both types, and then on two owners.
async fn check_with(
    team: &Team,
    name: &str,
    rule: impl Rule,
    schedule: Schedule,
    norm_limit: Option<f64>,
) -> Outcome {
    let all: BTreeMap<String, Vec<f64>> = serde_json::from_str(include_str!("pytorch.json"))?;
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5)] {
        let models = [model(0, dtype)?, model(1, dtype)?];
        let weights = [models[0].parameters(), models[1].parameters()].concat();
        let optimizer = LocalOptimizer::new(weights.clone(), rule.clone())?.schedule(schedule);
        let mut optimizer = norm_limit.into_iter().fold(optimizer, LocalOptimizer::clip_norm);
        for step in 0..STEPS {
            let output = |which| models[which as usize].forward(&inputs(which, dtype, step)?);
            optimizer.step(&loss([output(0)?, output(1)?], step)?.backward()?)?;
        }
        assert_close(&format!("{name}, local {dtype:?}"), &values(&weights), &all[name], tolerance);
    }

    let dtype = DType::F64;
    let (b, c) = (team.place(1, model(0, dtype)?).await?, team.place(2, model(1, dtype)?).await?);
    let optimizer = team.optimizer(&[&b, &c], rule).await?.schedule(schedule);
    let optimizer = norm_limit.into_iter().fold(optimizer, |own, limit| own.clip_norm(limit));
    for step in 0..STEPS {
        let step = team.driver().autograd(async |context| {
            let first = b.module.forward(&inputs(0, dtype, step)?);
            let second = c.module.forward(&inputs(1, dtype, step)?);
            context.backward(&loss([first.await?, second.await?], step)?).await?;
            Ok(optimizer.step(context).await?)
        });
        step.await?;
    }
    assert_close(name, &[b.values(), c.values()].concat(), &all[name], 1e-12);
    Ok(())
}

async fn descent_follows_pytorch(rig: &Rig) -> Outcome {
    let (team, sgd) = (&Team::new(rig, 3).await?, Sgd::new(0.1));
    check(team, "sgd", sgd).await?;
    check(team, "sgd decay", sgd.weight_decay(0.1)).await?;
    check(team, "sgd momentum", sgd.momentum(0.9).dampening(0.2).weight_decay(0.1)).await?;
    check(team, "sgd nesterov", sgd.momentum(0.9).nesterov(true)).await
}

async fn adam_and_its_variants_follow_pytorch(rig: &Rig) -> Outcome {
    let team = &Team::new(rig, 3).await?;
    let (adam, adamw, adamax) = (Adam::new(0.1), AdamW::new(0.1), Adamax::new(0.1));
    check(team, "adam", adam).await?;
    check(team, "adam unusual", adam.betas(0.8, 0.9).epsilon(1e-3).weight_decay(0.1)).await?;
    check(team, "adamw", adamw).await?;
    check(team, "adamw unusual", adamw.betas(0.8, 0.9).epsilon(1e-3).weight_decay(0.1)).await?;
    check(team, "adamax", adamax).await?;
    check(team, "adamax unusual", adamax.betas(0.8, 0.9).epsilon(1e-3).weight_decay(0.1)).await
}

async fn the_other_rules_follow_pytorch(rig: &Rig) -> Outcome {
    let team = &Team::new(rig, 3).await?;
    let (adagrad, rmsprop, rprop) = (Adagrad::new(0.1), RmsProp::new(0.01), Rprop::new(0.1));
    check(team, "adagrad", adagrad).await?;
    let unusual = adagrad.rate_decay(0.1).initial_sum(0.5).epsilon(1e-3).weight_decay(0.1);
    check(team, "adagrad unusual", unusual).await?;
    check(team, "adadelta", Adadelta::new(1.0)).await?;
    let unusual = Adadelta::new(0.5).rho(0.7).epsilon(1e-3).weight_decay(0.1);
    check(team, "adadelta unusual", unusual).await?;
    check(team, "rmsprop", rmsprop).await?;
    check(team, "rmsprop centered", rmsprop.centered(true)).await?;
    check(team, "rmsprop momentum", rmsprop.momentum(0.5)).await?;
    let unusual = rmsprop.alpha(0.8).epsilon(1e-3).momentum(0.5).centered(true).weight_decay(0.1);
    check(team, "rmsprop unusual", unusual).await?;
    check(team, "rprop", rprop).await?;
    check(team, "rprop unusual", rprop.etas(0.3, 2.0).step_sizes(0.02, 0.15)).await
}

async fn schedules_and_clipping_follow_pytorch(rig: &Rig) -> Outcome {
    let (team, sgd) = (&Team::new(rig, 3).await?, Sgd::new(0.1));
    check_with(team, "stairs", sgd, Schedule::stairs(5, 0.5), None).await?;
    check_with(team, "linear", sgd, Schedule::linear(8, 0.2), None).await?;
    check_with(team, "clipped", sgd, Schedule::default(), Some(2.5)).await?;
    let warm_cosine = Schedule::cosine(8, 0.1).after_warmup(4);
    check_with(team, "adamw warm cosine clipped", AdamW::new(0.1), warm_cosine, Some(2.5)).await
}

async fn a_norm_that_is_not_finite_changes_no_weight(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let b = team.place(1, scaling("b", &vector(&[1.0, 2.0]))?).await?;
    let optimizer = team.optimizer(&[&b], Sgd::new(1.0)).await?.clip_norm(1.0);
    let step = team.step(&optimizer, &[&b], &vector(&[1.0, f32::INFINITY])).await;
    fails_with(step, ErrorKind::Failed, &["norm", "inf"]);
    assert_eq!(b.values(), [1.0, 2.0]);
    Ok(())
}

//! Pipelines that are no plain chain, and losses on the last stage.

use gradwire_autograd::candle::candle_core::{self, Device, Tensor};
use gradwire_autograd::candle::candle_nn::{self, BatchNormConfig};
use gradwire_autograd::nn::{
    Batch, CrossEntropy, Linear, Loss, MeanSquaredError, Model, Pipeline, Weights, ops, serve_loss,
};
use gradwire_core::ErrorKind;
use serde::{Deserialize, Serialize};

use super::team::{Team, assert_close, dense, flat, gradients_alone, matrix, vector};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_skip_connection_and_a_branch_give_the_gradients_of_one_process, "OPT-14"),
        case!(wiring_that_does_not_fit_is_refused, "OPT-14").once(),
        case!(padded_targets_weigh_as_in_one_batch, "OPT-15"),
        case!(a_loss_of_your_own_runs_on_the_last_stage, "OPT-15").once(),
        case!(a_cut_that_would_spoil_a_statistic_is_refused, "OPT-16").once(),
        case!(bf16_on_the_wire_halves_the_traffic, "OPT-17"),
    ]
}

/// Gives `count` different projections of the product of its inputs.
fn mixer(name: &str, count: usize) -> candle_core::Result<Model> {
    let weights = Weights::seeded(1).pp(name);
    let layers = (0..count).map(|index| Linear::new(&weights.pp(index), 3, 3));
    let layers = layers.collect::<candle_core::Result<Vec<_>>>()?;
    Model::new_multi(&weights, move |inputs: &[Tensor], _: bool| {
        // The order of the inputs matters.
        let mix = |all: Tensor, next: &Tensor| all.cos()?.broadcast_mul(next);
        let x = inputs[1..].iter().try_fold(inputs[0].clone(), mix)?;
        layers.iter().map(|layer| x.apply(layer)?.tanh()).collect()
    })
}

/// The stem feeds two branches and, past them, the head. Its last output is never used.
const NETWORK: [(&str, &[&str], &[&str]); 4] = [
    ("stem", &["x", "positions"], &["hidden", "skip", "spare"]),
    ("left", &["hidden", "mask"], &["left"]),
    ("right", &["hidden"], &["right"]),
    ("head", &["right", "skip", "mask", "left"], &["y"]),
];

async fn a_skip_connection_and_a_branch_give_the_gradients_of_one_process(rig: &Rig) -> Outcome {
    // They differ in rows and in length.
    let pieces = [(2, 5), (1, 2), (3, 1)].map(|(rows, length)| {
        let tensor = |salt| matrix(rows * length, 3, salt).reshape((rows, length, 3)).unwrap();
        [tensor(0), matrix(length, 3, 1), tensor(2), tensor(3)]
    });
    let local = NETWORK.map(|(name, _, gives)| mixer(name, gives.len()).unwrap());
    let mut errors = Vec::new();
    for [x, positions, mask, target] in pieces.clone() {
        let stem = local[0].forward_multi(&[x, positions])?;
        let left = local[1].forward_multi(&[stem[0].clone(), mask.clone()])?.remove(0);
        let right = local[2].forward(&stem[0])?;
        let y = local[3].forward_multi(&[right, stem[1].clone(), mask, left])?.remove(0);
        errors.push((y - target)?.sqr()?.flatten_all()?);
    }
    let loss = Tensor::cat(&errors, 0)?.mean_all()?;
    let batches = pieces.map(|[x, positions, mask, target]| {
        Batch::new()
            .input("x", &x)
            .shared("positions", &positions)
            .input("mask", &mask)
            .target(&target)
    });

    let team = Team::new(rig, 4).await?;
    for recomputes in [false, true] {
        let mut pipeline = Pipeline::default();
        for (owner, (name, takes, gives)) in [1, 2, 3, 1].into_iter().zip(NETWORK) {
            let model = mixer(name, gives.len())?;
            let placed = team.place(owner, if recomputes { model.recompute() } else { model });
            pipeline = pipeline.stage(placed.await?.module, takes, gives);
        }
        let (own_loss, gradients) = team.learn(&pipeline, &batches, &MeanSquaredError).await?;
        assert_close("the loss", &[own_loss], &flat(&loss), 1e-6);
        assert_close("the gradients", &gradients, &gradients_alone(&local, &loss)?, 1e-6);
    }
    Ok(())
}

async fn wiring_that_does_not_fit_is_refused(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let module = team.place(1, mixer("any", 1)?).await?.module;
    let x = matrix(2, 3, 0);
    let run = async |stages: &[(&[&str], &[&str])]| {
        let add = |all: Pipeline, it: &(&[&str], &[&str])| all.stage(module.clone(), it.0, it.1);
        let pipeline = stages.iter().fold(Pipeline::default(), add);
        pipeline.forward_batch(&Batch::new().input("x", &x).input("mask", &x)).await
    };
    let first: (&[&str], &[&str]) = (&["x", "mask"], &["y"]);
    assert_eq!(run(&[first, (&["y"], &["z"])]).await?[0].dims(), [2, 3]);
    fails_with(run(&[first, (&["why"], &["z"])]).await, ErrorKind::Invalid, &["takes `why`"]);
    fails_with(run(&[first, (&["x"], &["z"])]).await, ErrorKind::Invalid, &["what stage 0 gives"]);
    fails_with(run(&[(&["x"], &["y"])]).await, ErrorKind::Invalid, &["the batch's `mask`"]);
    let miscounted = run(&[(first.0, &["y", "z"])]).await.unwrap_err().to_string();
    assert!(miscounted.contains("gives 1 tensors, and its pipeline names 2"), "{miscounted}");
    Ok(())
}

async fn padded_targets_weigh_as_in_one_batch(rig: &Rig) -> Outcome {
    const CLASSES: usize = 4096;
    let models = || [dense("body", 3, 4), dense("head", 4, CLASSES)].map(Result::unwrap);
    let team = Team::new(rig, 3).await?;
    let pipeline = team.chain(models()).await?;
    let x = matrix(12, 3, 0).reshape((4, 3, 3))?;
    let labels = [[7i64, 1, 2], [-100, -100, -100], [4000, -100, -100], [5, 5, -100]];
    let labels = Tensor::new(&labels, &Device::Cpu)?;
    let local = models();
    let loss = ops::cross_entropy(&local[1].forward(&local[0].forward(&x)?)?, &labels, -100)?;

    let (batch, objective) =
        (Batch::new().input("input", &x).target(&labels), CrossEntropy::default());
    for count in [1, 3, 4] {
        let pipeline = pipeline.clone().micro_batches(count);
        assert_close("the loss", &[pipeline.loss(&batch, &objective).await?], &flat(&loss), 1e-5);
    }
    assert!(team.bytes_received(0) < 12 * CLASSES as u64, "the logits have come to the driver");

    let row = |at| {
        Batch::new()
            .input("input", &x.narrow(0, at, 1).unwrap())
            .target(&labels.narrow(0, at, 1).unwrap())
    };
    let (own_loss, gradients) = team.learn(&pipeline, &[0, 1, 2, 3].map(row), &objective).await?;
    assert_close("the loss", &[own_loss], &flat(&loss), 1e-5);
    assert_close("the gradients", &gradients, &gradients_alone(&local, &loss)?, 1e-6);
    fails_with(pipeline.loss(&row(1), &objective).await, ErrorKind::Invalid, &["count as 0"]);
    Ok(())
}

/// The distance of the outputs from a level.
#[derive(Clone, Serialize, Deserialize)]
struct Distance(f64);

impl Loss for Distance {
    const NAME: &'static str = "distance";

    fn count(&self, weights: &[Tensor]) -> candle_core::Result<f64> {
        Ok(flat(&weights[0]).iter().sum())
    }

    fn sum(&self, outputs: &[Tensor], weights: &[Tensor]) -> candle_core::Result<Tensor> {
        ((&outputs[0] - self.0)?.abs()? * &weights[0])?.sum_all()
    }
}

async fn a_loss_of_your_own_runs_on_the_last_stage(rig: &Rig) -> Outcome {
    let team = Team::with(rig, 2, |_, builder| serve_loss::<Distance>(builder)).await?;
    let (pipeline, local) = (team.chain([dense("only", 3, 2)?]).await?, [dense("only", 3, 2)?]);
    let (x, weights) = (matrix(5, 3, 0), matrix(5, 2, 1).abs()?);
    let sum = ((local[0].forward(&x)? - 0.25)?.abs()? * &weights)?.sum_all()?;
    let loss = (sum / weights.sum_all()?)?;
    let batch = [Batch::new().input("input", &x).target(&weights)];
    let (_, gradients) = team.learn(&pipeline, &batch, &Distance(0.25)).await?;
    assert_close("the gradients", &gradients, &gradients_alone(&local, &loss)?, 1e-6);
    let failure = team.learn(&pipeline, &batch, &Distance(f64::NAN)).await.unwrap_err();
    assert!(failure.to_string().contains("the loss of a micro-batch is NaN"), "{failure}");
    Ok(())
}

async fn a_cut_that_would_spoil_a_statistic_is_refused(rig: &Rig) -> Outcome {
    let team = Team::new(rig, 2).await?;
    let norm =
        |it: &Weights| candle_nn::batch_norm(3, BatchNormConfig::default(), it.var_builder());
    let placed = team.place(1, Model::build("norm", 0, norm)?).await?;
    let (x, before) = (matrix(4, 3, 0), placed.values());
    let cut_into = |count| Pipeline::new([placed.module.clone()]).micro_batches(count).in_flight(1);
    let failure = cut_into(4).forward(&x).await.unwrap_err().to_string();
    assert!(failure.contains("norm.running_var") && failure.contains("fewer micro"), "{failure}");
    assert_eq!(placed.values(), before);
    cut_into(2).forward(&x).await?;
    assert!(placed.values() != before && placed.values().iter().all(|it| it.is_finite()));
    Ok(())
}

async fn bf16_on_the_wire_halves_the_traffic(rig: &Rig) -> Outcome {
    const BYTES: u64 = 64 * 1024 * 4;
    let team = Team::new(rig, 3).await?;
    let full = team.chain([dense("up", 2, 1024)?, dense("down", 1024, 1)?]).await?;
    let batch = [Batch::new().input("input", &matrix(64, 2, 0)).target(&matrix(64, 1, 1))];
    let (_, rounded) =
        team.learn(&full.clone().bf16_on_the_wire(), &batch, &MeanSquaredError).await?;
    let halved = team.bytes_moved();
    let (_, exact) = team.learn(&full, &batch, &MeanSquaredError).await?;
    // The activations go one way, and their gradients the other.
    let whole = team.bytes_moved() - halved;
    assert!((BYTES..BYTES * 12 / 10).contains(&halved), "{halved} bytes have moved");
    assert!(whole >= 2 * BYTES, "{whole} bytes have moved");
    assert_close("the gradients", &rounded, &exact, 0.01);
    assert_ne!(rounded, exact);

    let same = || Model::build("same", 0, |_| Ok(|x: &Tensor| Ok(x.clone())));
    let (relay, constants) = (team.chain([same()?, same()?]).await?, vector(&[f32::MIN, 257.0]));
    assert_eq!(flat(&relay.bf16_on_the_wire().forward(&constants).await?), flat(&constants));
    Ok(())
}

//! One weight with copies on several workers.

use gradwire_autograd::candle::WorkerExt;
use gradwire_autograd::candle::candle_core::{self, Device, Tensor};
use gradwire_autograd::checkpoint::Checkpoints;
use gradwire_autograd::nn::{
    self, Batch, CrossEntropy, Embedding, Linear, Model, Pipeline, Safetensors, Weights, ops,
};
use gradwire_autograd::optim::{AdamW, DistributedOptimizer, LocalOptimizer, Sgd};
use gradwire_core::ErrorKind;

use super::team::{Placed, Team, assert_close, dense, references, scaling, values, vector};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(tied_weights_train_as_one_through_clipping_and_checkpoints, "OPT-18"),
        case!(a_tie_that_cannot_hold_is_refused, "OPT-18").once(),
        case!(a_repeated_name_gets_a_warning_unless_it_is_tied, "OPT-18").once(),
    ]
}

const NORM_LIMIT: f64 = 0.1;

fn table(weights: &Weights) -> candle_core::Result<Embedding> {
    Embedding::new(weights, 5, 3)
}

fn output(weights: &Weights) -> candle_core::Result<Linear> {
    Linear::without_bias(weights, 3, 5)
}

/// The tokens of a step, and their labels.
fn passage(step: u32) -> [Tensor; 2] {
    [[step, 1, 1, 4], [2, step, 0, 3]].map(|ids| Tensor::new(&ids, &Device::Cpu).unwrap())
}

/// A language model whose table and output layer are on different workers.
struct Run {
    team: Team,
    stages: [Placed; 3],
    pipeline: Pipeline,
    optimizer: DistributedOptimizer,
}

impl Run {
    async fn start(rig: &Rig, owners: [u32; 3]) -> Outcome<Self> {
        let team = Team::new(rig, 3).await?;
        let stages = [
            team.place(owners[0], Model::build("table", 0, table)?).await?,
            team.place(owners[1], dense("body", 3, 3)?).await?,
            team.place(owners[2], Model::build("output", 0, output)?).await?,
        ];
        let pipeline = Pipeline::new(stages.iter().map(|stage| stage.module.clone()));
        pipeline.tie(&["table.weight", "output.weight"]).await?;
        let optimizer = team.optimizer(&stages.each_ref(), AdamW::new(0.1).epsilon(0.01)).await?;
        Ok(Self { team, stages, pipeline, optimizer: optimizer.clip_norm(NORM_LIMIT) })
    }

    async fn step(&self, step: u32) -> Outcome {
        let [tokens, labels] = passage(step);
        let batch = Batch::new().input("input", &tokens).target(&labels);
        let step = self.team.driver().autograd(async |context| {
            self.pipeline.backward_batch(&context, &batch, &CrossEntropy::default()).await?;
            assert!(self.optimizer.gradient_norm(&context).await? > NORM_LIMIT);
            Ok(self.optimizer.step(context).await?)
        });
        Ok(step.await?)
    }

    #[track_caller]
    fn assert_has(&self, expected: &[f64]) {
        let [table, body, output] = self.stages.each_ref().map(Placed::values);
        assert_eq!(table, output);
        assert_close("the weights", &[table, body].concat(), expected, 1e-5);
    }
}

async fn tied_weights_train_as_one_through_clipping_and_checkpoints(rig: &Rig) -> Outcome {
    let (shared, body) = (Weights::seeded(0).pp("table"), dense("body", 3, 3)?);
    let (table, output) = (table(&shared)?, output(&shared)?);
    let weights = [shared.all(), body.parameters()].concat();
    let rule = AdamW::new(0.1).epsilon(0.01);
    let mut optimizer = LocalOptimizer::new(weights.clone(), rule)?.clip_norm(NORM_LIMIT);
    let mut step_alone = |step| {
        let [tokens, labels] = passage(step);
        let logits = body.forward(&tokens.apply(&table)?)?.apply(&output)?;
        optimizer.step(&ops::cross_entropy(&logits, &labels, -100)?.backward()?)?;
        Outcome::Ok(values(&weights))
    };

    let first = Run::start(rig, [1, 0, 2]).await?;
    first.assert_has(&values(&weights));
    for step in 0..3 {
        first.step(step).await?;
        first.assert_has(&step_alone(step)?);
    }
    let checkpoints = Checkpoints::new(rig.dir().join("checkpoints"));
    checkpoints.save(first.team.driver(), [&first.optimizer], &()).await?;
    let (export, saved) = (Safetensors::new(rig.dir().join("export")), values(&weights));
    export.export(first.team.driver(), first.pipeline.stages()).await?;
    assert_eq!(export.names()?, ["body.bias", "body.weight", "table.weight"]);

    // Both copies are now on one worker.
    let second = Run::start(rig, [1, 2, 1]).await?;
    checkpoints.load::<()>(second.team.driver(), [&second.optimizer]).await?;
    second.assert_has(&saved);
    second.step(3).await?;
    second.assert_has(&step_alone(3)?);
    let one_copy = export.load([&second.stages[0].module]).await;
    fails_with(one_copy, ErrorKind::Invalid, &["`table.weight` is tied"]);
    export.load(second.pipeline.stages()).await?;
    second.assert_has(&saved);
    Ok(())
}

async fn a_tie_that_cannot_hold_is_refused(rig: &Rig) -> Outcome {
    let (team, x) = (Team::new(rig, 3).await?, vector(&[1.0]));
    let a = team.place(1, scaling("a", &x)?).await?;
    let b = team.place(2, scaling("b", &vector(&[2.0]))?).await?;
    let wide = team.place(2, scaling("wide", &vector(&[1.0, 2.0]))?).await?;
    let misfits = references(&[&a, &wide]).await?;
    fails_with(nn::tie(misfits).await, ErrorKind::Invalid, &["cannot be tied to `a.weight`"]);

    let early = team.optimizer(&[&a, &b], Sgd::new(1.0)).await?;
    nn::tie(references(&[&a, &b]).await?).await?;
    fails_with(team.step(&early, &[&a], &x).await, ErrorKind::Invalid, &["tied after"]);
    let half = team.optimizer(&[&a], Sgd::new(1.0)).await;
    fails_with(half, ErrorKind::Invalid, &["only 1 of its 2 copies"]);

    let both = team.optimizer(&[&a, &b], Sgd::new(1.0)).await?;
    a.module.set_frozen(true).await?;
    fails_with(team.step(&both, &[&a, &b], &x).await, ErrorKind::Invalid, &["only some copies"]);
    assert_eq!([a.values(), b.values()], [[1.0]; 2]);
    Ok(())
}

async fn a_repeated_name_gets_a_warning_unless_it_is_tied(rig: &Rig) -> Outcome {
    let (team, mut models) = (Team::new(rig, 3).await?, Vec::new());
    for (owner, name) in [(1, "tied"), (2, "tied"), (1, "loose"), (2, "loose")] {
        models.push(team.place(owner, scaling(name, &vector(&[1.0]))?).await?);
    }
    let models = Vec::from_iter(&models);
    nn::tie(references(&models[..2]).await?).await?;
    team.optimizer(&models, Sgd::new(1.0)).await?;
    let logs = rig.logs();
    assert!(logs.contains(r#"each of {"loose.weight"} names several weights"#), "{logs}");
    Ok(())
}

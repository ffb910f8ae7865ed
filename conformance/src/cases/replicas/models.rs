//! Replicas of candle's models, in one process each or as pipelines.

use std::cell::Cell;

use futures_util::future::{join, try_join, try_join_all};
use gradwire_autograd::candle::candle_core::{self, DType, Device, ModuleT, Tensor};
use gradwire_autograd::candle::candle_nn;
use gradwire_autograd::candle::candle_nn::loss::mse;
use gradwire_autograd::nn::{Embedding, Linear, Model, Module, Pipeline, Weight, Weights};
use gradwire_autograd::optim::{Adam, DistributedOptimizer, LocalOptimizer, Replica, SparseAdam};
use gradwire_collectives::replica::Options;
use gradwire_core::{ErrorKind, Failure, Worker};

use super::trainee::{enter, found, view_of};
use crate::cases::models::team::{Team, assert_close, dense, flat, matrix, values};
use crate::harness::{Case, Outcome, Rig, Seat, case, fails_with};

const ROWS: usize = 10;
/// The first row and the length of each shard. One is empty.
const SHARDS: [(usize, usize); 4] = [(0, 3), (3, 0), (3, 5), (8, 2)];

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(candle_replicas_update_as_one_optimizer_does, "REPLICA-12"),
        case!(running_statistics_do_not_depend_on_who_computes, "REPLICA-12"),
        case!(a_pipeline_that_loses_a_stage_is_replaced, "REPLICA-13"),
    ]
}

/// It has a sparse gradient, a frozen weight, an unused one, and one that candle's own operator uses too.
fn network(seed: u64) -> Outcome<(Model, LocalOptimizer)> {
    let weights = Weights::seeded(seed).to_dtype(DType::F64);
    let table = Embedding::new(&weights.pp("table"), 40, 4)?;
    let [inner, outer, unused] = ["inner", "outer", "unused"].map(|it| weights.pp(it));
    let (inner, outer) = (Linear::new(&inner, 4, 4)?, Linear::new(&outer, 4, 1)?);
    Linear::new(&unused, 1, 1)?;
    outer.bias().ok_or("no bias")?.set_frozen(true);
    let (sparse, others): (Vec<_>, Vec<_>) =
        weights.all().into_iter().partition(|weight| weight.name().starts_with("table"));
    let optimizer = LocalOptimizer::new(sparse, SparseAdam::new(0.1))?;
    let optimizer = optimizer.add_group(others, Adam::new(0.05))?.clip_norm(0.5);
    let forward = move |tokens: &Tensor| {
        let x = inner.forward(&table.forward(tokens)?)?.tanh()?;
        outer.forward(&x.matmul(inner.weight().tensor())?)
    };
    Ok((Model::new(&weights, forward)?, optimizer))
}

fn loss_of(
    model: &Model,
    step: u64,
    (first, length): (usize, usize),
) -> candle_core::Result<Tensor> {
    let tokens = (first..first + length).map(|row| (row as u32 * 3 + step as u32 * 11) % 40);
    let targets = matrix(ROWS, 1, step as usize).to_dtype(DType::F64)?.narrow(0, first, length)?;
    if length == 0 {
        return Tensor::new(f64::NAN, &Device::Cpu);
    }
    mse(&model.forward(&Tensor::from_iter(tokens, &Device::Cpu)?)?, &targets)
}

/// Its progress is the losses so far.
struct Learner(Model, Replica<LocalOptimizer, Vec<f64>>);

impl Learner {
    async fn join(worker: &Worker) -> Outcome<Self> {
        let (model, optimizer) = network(worker.info().rank().into())?;
        Ok(Self(model, Replica::join(worker, optimizer, Vec::new(), Options::new()).await?))
    }

    async fn train(&mut self, until: u64) -> Outcome {
        let Self(model, replica) = self;
        for step in replica.steps()..until {
            let forward = |it: usize| Ok((loss_of(model, step, SHARDS[it])?, SHARDS[it].1));
            let loss = replica.step(SHARDS.len(), forward).await?;
            replica.progress_mut().push(loss);
        }
        Ok(())
    }
}

async fn candle_replicas_update_as_one_optimizer_does(rig: &Rig) -> Outcome {
    let (seats, workers) = found::<3>(rig).await?;
    let mut learners = try_join_all(workers.iter().map(Learner::join)).await?;
    try_join_all(learners.iter_mut().map(|it| it.train(2))).await?;
    workers[1].stop();
    learners.remove(1);
    try_join_all(learners.iter_mut().map(|it| it.train(3))).await?;

    let worker = enter(rig, &seats[1], |it| it).await?;
    view_of(&workers[0], |members| members.contains(worker.info())).await?;
    let go_on = async |learner: &mut Learner| {
        learner.train(6).await?;
        Outcome::Ok(learner.1.finish().await?)
    };
    let come = async {
        let mut learner = Learner::join(&worker).await?;
        go_on(&mut learner).await.map(|()| learner)
    };
    let (_, newcomer) = try_join(try_join_all(learners.iter_mut().map(go_on)), come).await?;

    let ((model, mut optimizer), mut losses) = (network(0)?, Vec::new());
    for step in 0..6 {
        let loss = loss_of(&model, step, (0, ROWS))?;
        optimizer.backward(&loss)?;
        optimizer.step_accumulated()?;
        losses.extend(flat(&loss));
    }
    for Learner(own, replica) in &learners {
        assert_close("weights", &values(&own.parameters()), &values(&model.parameters()), 1e-12);
        assert_eq!(values(&own.parameters()), values(&newcomer.0.parameters()));
        assert_eq!(replica.digest().await?, newcomer.1.digest().await?);
    }
    assert_close("losses", newcomer.1.progress(), &losses, 1e-12);

    let mut vector = Learner::join(&found::<1>(rig).await?.1[0]).await?;
    let step = vector.1.step(1, |_| Ok(matrix(2, 1, 0))).await;
    fails_with(step, ErrorKind::Invalid, &["not one element"]);
    Ok(())
}

/// The weights after three steps on so many replicas. One has half precision.
async fn normalized<const N: usize>(rig: &Rig) -> Outcome<Vec<Vec<f64>>> {
    let train = async |worker: &Worker| {
        let weights = Weights::seeded(1);
        let norm = candle_nn::batch_norm(2, 1e-5, weights.var_builder().pp("norm"))?;
        let half = Weight::new("half", &Tensor::ones(2, DType::BF16, &Device::Cpu)?)?;
        let all = [weights.all(), vec![half.clone()]].concat();
        let optimizer = LocalOptimizer::new(all.clone(), Adam::new(0.1))?;
        let mut replica = Replica::join(worker, optimizer, (), Options::new()).await?;
        for step in 0..3 {
            let forward = |shard: usize| {
                let outputs = norm.forward_t(&matrix(4, 2, 3 * step + shard), true)?;
                let outputs = outputs.broadcast_mul(&half.tensor().to_dtype(DType::F32)?)?;
                Ok(mse(&outputs, &matrix(4, 2, 99))?)
            };
            replica.step(3, forward).await?;
        }
        replica.finish().await?;
        assert!(flat(norm.running_mean()).iter().all(|mean| *mean != 0.0));
        assert!(flat(half.tensor()).iter().all(|weight| *weight != 1.0));
        Ok::<_, Failure>(values(&all))
    };
    try_join_all(found::<N>(rig).await?.1.iter().map(train)).await
}

async fn running_statistics_do_not_depend_on_who_computes(rig: &Rig) -> Outcome {
    let (one, two) = (normalized::<1>(rig).await?, normalized::<2>(rig).await?);
    assert_eq!(two[0], two[1]);
    assert_close("weights", &two[0], &one[0], 1e-5);
    Ok(())
}

fn stages() -> candle_core::Result<[Model; 2]> {
    Ok([dense("first", 2, 8)?, dense("second", 8, 1)?])
}

/// A driver and two stages in a group of their own. The driver's process is in the replicas' group too.
struct Staged {
    worker: Worker,
    team: Team,
    pipeline: Pipeline,
    weights: Vec<Weight>,
    replica: Replica<DistributedOptimizer>,
}

impl Staged {
    async fn join(rig: &Rig, seat: &Seat) -> Outcome<Self> {
        let (team, stages) = (Team::new(rig, 3).await?, stages()?);
        let weights = stages.iter().flat_map(Model::parameters).collect();
        let pipeline = team.chain(stages).await?.micro_batches(2);
        let parameters = pipeline.parameters().await?;
        let optimizer =
            DistributedOptimizer::new(team.driver(), parameters, Adam::new(0.05)).await?;
        let worker = enter(rig, seat, |it| it).await?;
        let replica =
            Replica::join_distributed(&worker, team.driver(), optimizer, (), Options::new());
        Ok(Self { replica: replica.await?, worker, team, pipeline, weights })
    }

    /// With `is_doomed`, its last stage dies as its first shard begins.
    async fn train(&mut self, until: u64, is_doomed: bool) -> gradwire_core::Result<()> {
        let (pipeline, team, is_doomed) = (&self.pipeline, &self.team, &Cell::new(is_doomed));
        for step in self.replica.steps() as usize..until as usize {
            let pass = |shard: usize, context| async move {
                if is_doomed.take() {
                    team.workers[2].stop();
                }
                let [x, y] = [2, 1].map(|width| matrix(12, width, step).narrow(0, 4 * shard, 4));
                Ok(pipeline.backward(context, &x?, &y?, mse).await?)
            };
            self.replica.step(3, pass).await?;
        }
        Ok(())
    }
}

async fn a_pipeline_that_loses_a_stage_is_replaced(rig: &Rig) -> Outcome {
    let seats = rig.seats::<2>();
    let (mut a, mut b) =
        try_join(Staged::join(rig, &seats[0]), Staged::join(rig, &seats[1])).await?;
    try_join(a.train(2, false), b.train(2, false)).await?;
    let (trained, lost) = join(a.train(3, false), b.train(3, true)).await;
    fails_with(lost, ErrorKind::Connection, &["`c`"]);
    trained?;

    let come = async {
        let mut successor = Staged::join(rig, &seats[1]).await?;
        successor.train(5, false).await?;
        Outcome::Ok(successor.replica.finish().await.map(|()| successor)?)
    };
    let go_on = async {
        // It would else finish before the successor has come.
        view_of(&a.worker, |members| members.len() == 2).await?;
        a.train(5, false).await?;
        Ok(a.replica.finish().await?)
    };
    let (successor, ()) = try_join(come, go_on).await?;

    let stages = stages()?;
    let weights = Vec::from_iter(stages.iter().flat_map(Model::parameters));
    let mut optimizer = LocalOptimizer::new(weights.clone(), Adam::new(0.05))?;
    for step in 0..5 {
        let outputs = stages.iter().try_fold(matrix(12, 2, step), |x, stage| stage.forward(&x))?;
        optimizer.step(&mse(&outputs, &matrix(12, 1, step))?.backward()?)?;
    }
    assert_eq!(values(&a.weights), values(&successor.weights));
    assert_close("weights", &values(&a.weights), &values(&weights), 1e-5);
    Ok(())
}

//! A large table of which each pass uses a few rows.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use gradwire_autograd::candle::candle_core::{self, DType, Device, Tensor};
use gradwire_autograd::candle::{Context, Gradient, WorkerExt, candle_nn};
use gradwire_autograd::nn::{Embedding, Model};
use gradwire_autograd::optim::{self, Adagrad, Adam, Float, LocalOptimizer, Rule, Sgd, Update};
use gradwire_core::Failure;
use serde::{Deserialize, Serialize};

use super::team::{Team, assert_close, flat, matrix, values};
use crate::harness::{Case, Outcome, Rig, case};

const WIDTH: usize = 2;
/// The rows that are ever looked up. They are the first and the last of the table.
const USED: usize = 8;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(sparse_updates_match_a_dense_local_run, "GRAD-22"),
        case!(a_step_touches_only_the_rows_that_were_used, "GRAD-22"),
    ]
}

/// A table of `rows`, which are zero but for the used ones.
fn table(rows: usize) -> candle_core::Result<Model> {
    Model::build("table", 0, |weights| {
        let used = matrix(USED, WIDTH, 0).chunk(2, 0)?;
        let unused = Tensor::zeros((rows - USED, WIDTH), DType::F32, &Device::Cpu)?;
        weights.insert("weight", &Tensor::cat(&[&used[0], &unused, &used[1]], 0)?)?;
        Embedding::new(weights, rows, WIDTH)
    })
}

/// Where the used row `index` is in a table of `rows`.
fn row(index: usize, rows: usize) -> u32 {
    (if index < USED / 2 { index } else { rows - USED + index }) as u32
}

/// Four lookups, of three different rows.
fn ids(pass: usize, rows: usize) -> candle_core::Result<Tensor> {
    let ids = [0, 5, 0, 2].map(|offset| row((pass + offset) % USED, rows));
    Tensor::new(&ids, &Device::Cpu)?.reshape((2, 2))
}

async fn compare(team: &Team, rows: usize, rule: impl Rule) -> Outcome {
    let dense = Model::build("table", 0, |weights| {
        weights.insert("weight", &matrix(USED, WIDTH, 0))?;
        candle_nn::embedding(USED, WIDTH, weights.var_builder())
    })?;
    let mut local = LocalOptimizer::new(dense.parameters(), rule.clone())?.clip_norm(4.0);
    let b = team.place(1, table(rows)?).await?;
    let optimizer = team.optimizer(&[&b], rule).await?.clip_norm(4.0);
    for step in 0..3 {
        let passes = [step, step + 2];
        let loss = |pass| dense.forward(&ids(pass, USED)?)?.sqr()?.sum_all();
        let expected = (loss(passes[0])? + loss(passes[1])?)?.backward()?;
        let step = team.driver().autograd(async |context| {
            for pass in passes {
                context
                    .backward(&b.module.forward(&ids(pass, rows)?).await?.sqr()?.sum_all()?)
                    .await?;
            }
            let on_b = Context::find(&team.workers[1], context.id())?;
            let Some(Gradient::Rows(sparse)) = on_b.gradient(b.weights[0].tensor())? else {
                panic!("the gradient is not row-sparse")
            };
            let mut used = [0, 2, 4, 5, 7].map(|offset| (step + offset) % USED);
            used.sort_unstable();
            assert_eq!(sparse.indices(), used.map(|index| row(index, rows)));
            let expected = expected.get(dense.parameters()[0].tensor()).unwrap();
            let used = Tensor::new(&used.map(|index| index as u32), &Device::Cpu)?;
            let expected = flat(&expected.index_select(&used, 0)?);
            assert_close("the gradient", &flat(sparse.values()), &expected, 1e-5);
            Ok(optimizer.step(context).await?)
        });
        step.await?;
        local.step(&expected)?;
    }
    let used = Tensor::from_iter((0..USED).map(|index| row(index, rows)), &Device::Cpu)?;
    let trained = flat(&b.weights[0].tensor().index_select(&used, 0)?);
    assert_close("the table", &trained, &values(&dense.parameters()), 1e-5);
    Ok(())
}

async fn sparse_updates_match_a_dense_local_run(rig: &Rig) -> Outcome {
    let (team, rows) = (Team::new(rig, 2).await?, rig.size(100_000, 1_000_000));
    compare(&team, rows, Sgd::new(0.1)).await?;
    compare(&team, rows, Adagrad::new(0.1).rate_decay(0.1)).await?;
    // Its moments move rows that have no gradient, so it visits them all.
    compare(&team, 100, Adam::new(0.1)).await
}

static VISITED: AtomicUsize = AtomicUsize::new(0);

/// Counts the elements that it is given.
#[derive(Clone, Serialize, Deserialize)]
struct Counting<R>(R);

impl<R: Rule> Rule for Counting<R> {
    const NAME: &'static str = "counting";

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn state(&self) -> Vec<(&'static str, f64)> {
        self.0.state()
    }

    fn ignores_zeros(&self) -> bool {
        self.0.ignores_zeros()
    }

    fn update<F: Float>(&self, update: Update<'_, '_, F>) -> Result<(), Failure> {
        VISITED.fetch_add(update.weights.len(), SeqCst);
        self.0.update(update)
    }
}

async fn a_step_touches_only_the_rows_that_were_used(rig: &Rig) -> Outcome {
    async fn visits<R: Rule>(rig: &Rig, rule: R) -> Outcome {
        let team = Team::with(rig, 2, |_, builder| optim::serve::<Counting<R>>(builder)).await?;
        for rows in [USED + 1, rig.size(100_000, 1_000_000)] {
            let b = team.place(1, table(rows)?).await?;
            let optimizer = team.optimizer(&[&b], Counting(rule.clone())).await?;
            team.step(&optimizer, &[&b], &ids(0, rows)?).await?;
            assert_eq!(VISITED.swap(0, SeqCst), 3 * WIDTH, "in a table of {rows} rows");
        }
        Ok(())
    }
    visits(rig, Sgd::new(0.1)).await?;
    visits(rig, Adagrad::new(0.1)).await
}

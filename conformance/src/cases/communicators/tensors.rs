//! candle's tensors, and their gradients.

use futures_util::FutureExt;
use futures_util::future::{join, join_all as all_outcomes};
use gradwire_autograd::candle::candle_core::{self, DType, Device, Tensor, Var};
use gradwire_autograd::candle::{self, OPERATOR, Operator, WorkerExt, collectives};
use gradwire_collectives::Reduction::{Max, Mean, Min, Sum};
use gradwire_collectives::{Communicator, install};
use gradwire_core::{BoxFuture, ErrorKind, Result, join_all};

use super::{EARLY, still_works};
use crate::cases::probe::count;
use crate::harness::{Case, Outcome, Rig, case, eventually, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(tensors_have_the_gradients_of_one_graph, "COLL-14"),
        case!(one_pass_runs_through_calls_and_collectives, "COLL-14"),
        case!(a_member_without_gradients_takes_part, "COLL-15"),
        case!(wrong_shapes_fail_for_all, "COLL-15"),
        case!(gradients_are_never_mixed_up, "COLL-15"),
    ]
}

async fn team<const N: usize>(rig: &Rig) -> Outcome<[Communicator; N]> {
    let workers = rig.workers::<N>(|builder| candle::install(install(builder))).await?;
    let all = join_all(workers.iter().map(Communicator::new)).await?;
    Ok(all.try_into().expect("there is one for each worker"))
}

/// Small whole numbers, many of them equal.
fn numbers(seed: usize, dims: &[usize]) -> candle_core::Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let values = (0..dims.iter().product()).map(|_| f64::from(random.i8(-2..3)));
    Tensor::from_vec(values.collect(), dims, &Device::Cpu)
}

fn assert_close(found: &Tensor, expected: &Tensor, what: &str) -> Outcome {
    assert_eq!(found.dims(), expected.dims(), "{what}");
    let distance = (found - expected)?.abs()?.sum_all()?.to_scalar::<f64>()?;
    assert!(distance < 1e-9, "{what} is {found}, and not {expected}");
    Ok(())
}

/// The gradient of `variable`, from a pass in a context on the member's executor.
async fn differentiate(one: &Communicator, loss: Tensor, variable: &Var) -> Result<Tensor> {
    let (worker, variable) = (one.worker().clone(), variable.clone());
    let pass = async move {
        let pass = worker.autograd(async |context| {
            context.backward(&loss).await?;
            Ok(context.gradient(&variable)?.ok_or("there is no gradient")?.to_dense()?)
        });
        Ok(pass.await?)
    };
    one.worker().spawn(pass).await
}

type Distributed = fn(&Communicator, &Tensor) -> BoxFuture<'static, Result<Tensor>>;
/// From all members' inputs, the result at a position.
type Local = fn(&[Tensor], usize) -> candle_core::Result<Tensor>;

/// The mean of those of `all` that equal `extreme`, which has the gradient that ties are to get.
fn shared(
    all: &[Tensor],
    extreme: fn(&Tensor, usize) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let all = Tensor::stack(all, 0)?;
    let is_extreme = all.broadcast_eq(&extreme(&all, 0)?)?.to_dtype(DType::F64)?.detach();
    (all * &is_extreme)?.sum(0)? / is_extreme.sum(0)?
}

fn operations() -> [(&'static str, Distributed, Local); 10] {
    use collectives::*;
    [
        ("sum", |one, x| all_reduce(one, x, Sum).boxed(), |all, _| Tensor::stack(all, 0)?.sum(0)),
        (
            "mean",
            |one, x| all_reduce(one, x, Mean).boxed(),
            |all, _| Tensor::stack(all, 0)?.mean(0),
        ),
        ("max", |one, x| all_reduce(one, x, Max).boxed(), |all, _| shared(all, Tensor::max)),
        ("broadcast", |one, x| broadcast(one, x, 1).boxed(), |all, _| Ok(all[1].clone())),
        (
            "scattered sum",
            |one, x| reduce_scatter(one, x, 0, Sum).boxed(),
            |all, at| Tensor::stack(all, 0)?.sum(0)?.narrow(0, at, 1),
        ),
        (
            "scattered mean",
            |one, x| reduce_scatter(one, x, 1, Mean).boxed(),
            |all, at| Tensor::stack(all, 0)?.mean(0)?.narrow(1, 2 * at, 2),
        ),
        (
            "scattered min",
            |one, x| reduce_scatter(one, x, 1, Min).boxed(),
            |all, at| shared(all, Tensor::min)?.narrow(1, 2 * at, 2),
        ),
        ("rows", |one, x| all_gather(one, x, 0).boxed(), |all, _| Tensor::cat(all, 0)),
        ("columns", |one, x| all_gather(one, x, 1).boxed(), |all, _| Tensor::cat(all, 1)),
        (
            "exchange",
            |one, x| all_to_all(one, x, 1).boxed(),
            |all, at| {
                let parts = all.iter().map(|input| input.narrow(1, 2 * at, 2));
                Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 1)
            },
        ),
    ]
}

async fn tensors_have_the_gradients_of_one_graph(rig: &Rig) -> Outcome {
    let all = team::<3>(rig).await?;
    let variable = |seed| Var::from_tensor(&numbers(seed, &[6, 3])?);
    let variables = [variable(0)?, variable(1)?, variable(2)?];
    let inputs = [variables[0].t()?, variables[1].t()?, variables[2].t()?];
    let loss = |output: &Tensor, at: usize| (output * numbers(10 + at, output.dims())?)?.sum_all();
    for (name, distributed, local) in operations() {
        let losses = (0..3).map(|at| loss(&local(&inputs, at)?, at));
        let losses = losses.collect::<candle_core::Result<Vec<_>>>()?;
        let expected = Tensor::stack(&losses, 0)?.sum_all()?.backward()?;
        let member = async |one: &Communicator| -> Outcome {
            let (at, variable) = (one.position(), &variables[one.position()]);
            let output = distributed(one, &inputs[at]).await?;
            assert_close(&output, &local(&inputs, at)?, name)?;
            let expected = expected
                .get(variable)
                .map_or_else(|| variable.zeros_like(), |it| Ok(it.clone()))?;
            let loss = loss(&output, at)?;
            assert_close(&differentiate(one, loss.clone(), variable).await?, &expected, name)?;
            let store = one.worker().spawn_blocking(move || Ok(loss.backward()?)).await?;
            assert_close(store.get(variable).ok_or("there is no gradient")?, &expected, name)
        };
        all_outcomes(all.iter().map(member)).await.into_iter().collect::<Outcome>()?;
    }
    Ok(())
}

async fn one_pass_runs_through_calls_and_collectives(rig: &Rig) -> Outcome {
    let all = team::<2>(rig).await?;
    let member = async |one: &Communicator| {
        let (worker, other) = (one.worker(), &one.members()[1 - one.position()]);
        let triple = |tensor: &Tensor| {
            worker.call(other, OPERATOR, Operator::new("mul").arg(tensor).arg(3.0))
        };
        let pass = worker.autograd(async |context| {
            let variable = Var::new(1f64, &Device::Cpu)?;
            let sum = collectives::all_reduce(one, &triple(&variable).await?, Sum).await?;
            context.backward(&triple(&sum).await?).await?;
            Ok(context.gradient(&variable)?.ok_or("no gradient")?.to_dense()?.to_scalar::<f64>()?)
        });
        pass.await
    };
    assert_eq!(join_all(all.iter().map(member)).await?, [18.0; 2]);
    Ok(())
}

async fn a_member_without_gradients_takes_part(rig: &Rig) -> Outcome {
    let [a, b] = team(rig).await?;
    let (weight, scale) = (Var::new(5f64, &Device::Cpu)?, Var::new(2f64, &Device::Cpu)?);
    let placeholder = weight.zeros_like()?;
    let copies =
        [collectives::broadcast(&a, &weight, 0), collectives::broadcast(&b, &placeholder, 0)];
    let copies = join_all(copies).await?;
    let scaled = (&copies[1] * scale.as_tensor())?;
    let passes = [differentiate(&a, copies[0].clone(), &weight), differentiate(&b, scaled, &scale)];
    let gradients = Tensor::stack(&join_all(passes).await?, 0)?;
    assert_eq!(gradients.to_vec1::<f64>()?, [3.0, 5.0]);

    let sums =
        join_all([&a, &b].map(|one| collectives::all_reduce(one, &placeholder, Sum))).await?;
    assert!(sums.iter().all(|sum| !sum.track_op()));
    Ok(())
}

async fn wrong_shapes_fail_for_all(rig: &Rig) -> Outcome {
    let all = team::<2>(rig).await?;
    let (wide, tall) = (numbers(0, &[2, 3])?, numbers(0, &[3, 2])?);
    let sums = [
        collectives::all_reduce(&all[0], &wide, Sum),
        collectives::all_reduce(&all[1], &tall, Sum),
    ];
    for outcome in all_outcomes(sums).await {
        fails_with(outcome, ErrorKind::Invalid, &["disagree on the shape"]);
    }
    for (dim, words) in [(1, "3 does not divide among 2"), (2, "no dimension 2")] {
        let (wrong, right) = join(
            collectives::all_to_all(&all[0], &wide, dim),
            collectives::all_to_all(&all[1], &wide, 0),
        )
        .await;
        fails_with(wrong, ErrorKind::Invalid, &[words]);
        fails_with(right, ErrorKind::Cancelled, &["`a`"]);
    }
    still_works(&all).await
}

async fn gradients_are_never_mixed_up(rig: &Rig) -> Outcome {
    let all = team::<2>(rig).await?;
    let variable = Var::new(1f64, &Device::Cpu)?;
    let member = async |one: &Communicator| {
        let sum = || collectives::all_reduce(one, &variable, Sum);
        let sums = join_all([sum(), sum()]).await?;
        differentiate(one, sums[one.position()].clone(), &variable).await
    };
    let has_the_others_gradient = |one: &Communicator| {
        let counts = ["backward_passes", "collectives.operations", EARLY];
        counts.iter().all(|name| count(one.worker(), name) > 0)
    };
    let stop = async {
        let stuck = eventually("each waits", || all.iter().all(has_the_others_gradient)).await;
        all.iter().for_each(|one| one.worker().stop());
        stuck
    };
    let (gradients, stuck) = join(all_outcomes(all.iter().map(member)), stop).await;
    assert!(gradients.iter().all(Result::is_err));
    stuck
}

//! Backward passes and optimizer steps.

use anyhow::{Context as _, Result, ensure};
use candle_core::Tensor;
use gradwire::WorkerExt;
use gradwire::candle::Context;
use gradwire::optim::{DistributedOptimizer, Sgd};
use harness::Sample;

use crate::functions::{ADD, ADD_PARAMETER, NEW_PARAMETER, variable};
use crate::group::{PEER, Pair};

pub async fn autograd(pair: &Pair) -> Result<Sample> {
    let (worker, a, b) = (&pair.worker, variable()?, variable()?);
    let step = |checked: bool| {
        let (a, b) = (&a, &b);
        worker.autograd(async move |context| {
            let loss = worker.call(PEER, ADD, (a.clone(), b.clone())).await?.sum_all()?;
            context.backward(&loss).await?;
            if checked {
                check_gradient(&context, a, 1.0)?;
                check_gradient(&context, b, 1.0)?;
            }
            Ok(())
        })
    };
    let mut stopwatch = pair.stopwatch()?;
    while stopwatch.lap()? {
        step(false).await?;
    }
    let sample = stopwatch.latency()?;
    step(true).await?;
    Ok(sample)
}

pub async fn optim(pair: &Pair) -> Result<Sample> {
    const RATE: f64 = 0.5;
    let (worker, x) = (&pair.worker, variable()?);
    let parameter = worker.remote(PEER, NEW_PARAMETER, ())?;
    let optimizer = DistributedOptimizer::new(worker, [parameter.clone()], Sgd::new(RATE)).await?;
    let add_parameter = || worker.call(PEER, ADD_PARAMETER, (parameter.clone(), x.clone()));
    let (mut stopwatch, mut steps) = (pair.stopwatch()?, 0);
    while stopwatch.lap()? {
        let step = worker.autograd(async |context| {
            context.backward(&add_parameter().await?.sum_all()?).await?;
            Ok(optimizer.step(context).await?)
        });
        step.await?;
        steps += 1;
    }
    let sample = stopwatch.latency()?;
    let reached = (add_parameter().await? - &x)?;
    check_all(&reached, 1.0 - RATE * f64::from(steps)).context("the parameter is wrong")?;
    Ok(sample)
}

pub fn check_gradient(context: &Context, variable: &Tensor, expected: f64) -> Result<()> {
    let gradient = context.gradient(variable)?.context("a gradient is missing")?;
    check_all(&gradient.to_dense()?, expected).context("a gradient is wrong")
}

fn check_all(tensor: &Tensor, expected: f64) -> Result<()> {
    let values = tensor.to_vec2::<f32>()?;
    ensure!(values == [[expected as f32; 3]; 3], "{values:?} should all be {expected}");
    Ok(())
}

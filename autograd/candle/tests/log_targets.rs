//! Programs filter spans and events by their targets, so those do not follow the code to another crate.

use std::collections::BTreeSet;
use std::sync::Arc;

use gradwire::candle_core::{Device, Tensor};
use gradwire::nn::Weight;
use gradwire::optim::{DistributedOptimizer, Sgd};
use gradwire::{Failure, Group, LocalMeeting, WorkerExt, block_on};
use parking_lot::Mutex;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

#[test]
fn a_training_step_logs_under_the_released_targets() -> Result<(), Failure> {
    let targets = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = targets.clone();
    let note = filter_fn(move |metadata| {
        seen.lock().insert(metadata.target().to_owned());
        false
    });
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(note))?;

    let worker = block_on(gradwire::worker("solo").join(Group::fixed(LocalMeeting::new(), 0, 1)))?;
    let one = Tensor::new(1f32, &Device::Cpu)?;
    let (used, cut_off) = (Weight::new("used", &one)?, Weight::new("cut off", &one)?);
    let weights = [&used, &cut_off].map(|weight| worker.keep(weight.clone()));
    let optimizer = block_on(DistributedOptimizer::new(&worker, weights, Sgd::new(0.1)))?;
    worker.autograd_blocking(|context| {
        context.backward_blocking(&(used.snapshot()? * cut_off.snapshot()?.detach())?)?;
        Ok(optimizer.step_blocking(context)?)
    })?;
    block_on(worker.shutdown())?;

    let targets = targets.lock();
    let ours = targets.iter().filter_map(|target| target.strip_prefix("gradwire_autograd::"));
    assert_eq!(Vec::from_iter(ours), ["optim::distributed", "optim::share", "pass", "pass::sweep"]);
    Ok(())
}

//! One run: form a group, work in phases with a `sync` after each while faults strike, and check what is left.
//!
//! In one run of eight the group is open, and a member leaves it instead.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Abortable, join, join_all};
use gradwire_core::{Builder, Group, Limits, Result, Worker};

use crate::executor::{Executor, Host};
use crate::faults::{self, Weather};
use crate::network::Network;
use crate::summary::Summary;
use crate::witness::{CallCounter, Witness};
use crate::workload::{self, Actor};
use crate::{gradients, leaving};

pub(crate) const SILENCE_LIMIT: Duration = Duration::from_millis(500);
const PHASES: u32 = 3;
/// Longer than any fault lasts, with the time that it takes to be noticed.
const AFTERMATH: Duration = Duration::from_secs(3);

/// Runs the scenario that `seed` picks, and says which promise was broken, if any.
pub fn simulate(seed: u64) -> Result<Summary, String> {
    let executor = Executor::new(seed);
    let witness = Witness::new(&executor);
    let outcome = executor.run(Duration::from_secs(120), script(witness.clone()));
    // Workers and witness hold each other.
    witness.record.lock().stopped.extend(0..witness.workers().len());
    let (stashes, workers) = (std::mem::take(&mut *witness.stashes.lock()), witness.workers());
    drop(stashes);
    workers.iter().for_each(Worker::stop);
    witness.workers.lock().clear();
    executor.drop_tasks();
    let record = witness.record.lock();
    record.violation.clone().map_or(Ok(()), Err)?;
    outcome?.map_err(|error| error.to_string())?;
    Ok(Summary { fingerprint: executor.fingerprint(), ..record.summary.clone() })
}

async fn script(witness: Arc<Witness>) -> Result<()> {
    let (executor, mut rng) = (&witness.executor, witness.executor.rng());
    let network =
        Network::new(executor, Duration::ZERO..=Duration::from_micros(rng.u64(100..40_000)));
    let weather = [Weather::Calm, Weather::Rough, Weather::Rough, Weather::Deadly, Weather::Deadly]
        [rng.usize(..5)];
    let size = rng.u32(2..=5);
    let mut limits = Limits::default();
    if rng.bool() {
        (limits.credit_bytes, limits.queue_bytes) = (256 << 10, 256 << 10);
        (limits.handler_bytes, limits.nested_bytes) = (2 << 10, 8 << 10);
    }
    let leaver = (rng.u8(..8) == 0).then(|| rng.u32(..size));
    let joining = (0..size).map(|rank| {
        let builder = Builder::new(format!("w{rank}"))
            .runtime(executor.runtime(rank as Host))
            .transport(network.transport(rank as Host))
            .extension(Arc::new(CallCounter(witness.clone())))
            .limits(limits)
            .silence_limit(SILENCE_LIMIT)
            .polling(Duration::ZERO)
            .timeout(None)
            .check_leaks(true);
        let builder = leaving::serve(workload::serve(builder, &witness), &witness);
        gradients::serve(builder, &mut rng).join(match leaver {
            Some(_) => Group::open("sim://meeting", rank),
            None => Group::fixed("sim://meeting", rank, size),
        })
    });
    let workers = gradwire_core::join_all(joining.collect::<Vec<_>>()).await?;
    witness.workers.lock().clone_from(&workers);

    let leaver = leaver.map(|rank| workers[rank as usize].info().clone());
    let programs = workers.iter().map(|worker| {
        let (witness, own) = (witness.clone(), worker.clone());
        let program = match leaver.clone() {
            Some(leaver) => leaving::program(witness, own, leaver, weather).left_future(),
            None => program(witness, own).right_future(),
        };
        on_its_host(worker, program)
    });
    join(join_all(programs), faults::inflict(weather, &witness, &network, rng.fork())).await;
    if leaver.is_some() {
        return wind_down(&witness, &workers, true).await;
    }
    if weather != Weather::Calm {
        executor.sleep(AFTERMATH).await;
    }
    let has_deaths = witness.is_anyone_dead();
    witness.require(weather == Weather::Deadly || !has_deaths, || {
        "a live worker was taken for dead".to_owned()
    });
    witness.record.lock().summary.runs_with_deaths = has_deaths.into();
    wind_down(&witness, &workers, has_deaths).await
}

fn on_its_host(
    worker: &Worker,
    program: impl Future<Output = ()> + Send + 'static,
) -> impl Future<Output = ()> {
    let (end, ended) = AbortHandle::new_pair();
    worker.runtime().spawn(Box::pin(program.map(move |()| end.abort())));
    Abortable::new(std::future::pending::<()>(), ended).map(drop)
}

async fn program(witness: Arc<Witness>, worker: Worker) {
    let mut rng = witness.executor.rng();
    for phase in 1..=PHASES {
        let actors = (0..rng.u8(..=3)).map(|_| {
            let mut actor = Actor {
                witness: witness.clone(),
                worker: worker.clone(),
                rng: rng.fork(),
                phase,
                depth: 0,
            };
            async move {
                for _ in 0..actor.rng.u8(1..=5) {
                    actor.act().await;
                }
            }
        });
        join_all(actors.collect::<Vec<_>>()).await;
        if worker.sync(AFTERMATH).await.is_ok() {
            witness.synced(phase);
        }
    }
}

async fn wind_down(witness: &Witness, workers: &[Worker], has_deaths: bool) -> Result<()> {
    let stashes = std::mem::take(&mut *witness.stashes.lock());
    drop(stashes);
    if has_deaths {
        witness.executor.sleep(AFTERMATH).await;
    } else {
        gradwire_core::join_all(workers.iter().map(|worker| worker.sync(None)).collect::<Vec<_>>())
            .await?;
    }
    for worker in workers {
        let mut left = worker.snapshot().counts;
        left.retain(|_, count| *count > 0);
        witness.require(left.is_empty(), || format!("{} is left with {left:?}", worker.info()));
    }
    witness.conclude();
    for outcome in join_all(workers.iter().map(Worker::shutdown)).await {
        witness.require(outcome.is_ok() || has_deaths, || format!("shutdown failed: {outcome:?}"));
    }
    witness.executor.sleep(AFTERMATH).await;
    let tasks = witness.executor.tasks_on_hosts();
    witness.require(tasks == 0, || format!("{tasks} tasks outlive their workers"));
    Ok(())
}

//! Runs a case in the process that was started for it, and checks what it leaves behind.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use futures_util::future::join_all;
use gradwire_core::{Worker, block_on};

use super::{Case, Orders, Outcome, Process, Rig, eventually};
use crate::Subject;

pub(crate) fn perform(subject: Subject, case: &Case, orders: Orders) -> ! {
    let (seat, limit) = (orders.seat.clone(), orders.time_limit());
    let who = seat.as_ref().map_or_else(|| "the case".to_owned(), |seat| seat.name());
    let outcome = Rig::new(subject, case, orders).map(Arc::new).and_then(|rig| {
        watch(Arc::downgrade(&rig), limit);
        let outcome = block_on(async {
            let Some(seat) = seat else {
                (case.body)(&rig, ()).await?;
                return close(&rig, true).await;
            };
            let body = case.process_body.as_ref().ok_or("the case has no `with_process`")?;
            body(&rig, seat).await?;
            close(&rig, rig.parent().told_to_finish().await).await
        });
        outcome.inspect_err(|_| describe_workers(&rig))
    });
    if let Err(error) = &outcome {
        eprintln!("{who} failed: {error:?}");
    }
    process::exit(outcome.is_err().into())
}

/// Ends the process at its time limit, or when one that it has started fails, since it might wait for that
/// one until then. It says what its workers were doing.
fn watch(rig: Weak<Rig>, limit: Duration) {
    let start = Instant::now();
    thread::spawn(move || {
        let cause = loop {
            thread::sleep(Duration::from_millis(100));
            let processes = rig.upgrade().map(|rig| rig.processes.lock().clone());
            match processes.iter().flatten().find_map(Process::failure) {
                Some(failure) => break format!("a process of the case has died: {failure}"),
                None if start.elapsed() >= limit => {
                    break format!("the time limit of {limit:?} has passed");
                }
                None => {}
            }
        };
        eprintln!("{cause}");
        rig.upgrade().inspect(|rig| describe_workers(rig));
        process::exit(1);
    });
}

fn describe_workers(rig: &Rig) {
    for worker in rig.workers.lock().iter().take(8) {
        let mut snapshot = worker.snapshot();
        snapshot.counts.retain(|_, count| *count > 0);
        let calls = snapshot.calls.iter().take(8);
        let calls = Vec::from_iter(calls.map(|call| format!("{} on {}", call.function, call.peer)));
        eprintln!("{worker:?} has {:?}, and waits for {calls:?}", snapshot.counts);
    }
}

/// Checks that no call, reference, context or task is left, and shuts every worker down.
///
/// Shutting down must succeed if all members are there, as far as this process and its parent know.
async fn close(rig: &Rig, mut all_there: bool) -> Outcome {
    let (workers, processes) = (rig.workers.lock().clone(), rig.processes.lock().clone());
    let (harmed, processes): (Vec<_>, Vec<_>) =
        processes.into_iter().partition(Process::was_harmed);
    harmed.iter().for_each(Process::kill);
    all_there &= harmed.is_empty();
    for worker in &workers {
        all_there &= worker.ready(worker.info()).await.is_ok();
    }

    let is_clean = |worker: &Worker| worker.snapshot().counts.values().all(|count| *count == 0);
    eventually("every worker's counts are zero", || workers.iter().all(is_clean)).await?;
    processes.iter().for_each(|process| process.tell_to_finish(all_there));
    for outcome in join_all(workers.iter().map(Worker::shutdown)).await {
        outcome.or_else(|error| if all_there { Err(error) } else { Ok(()) })?;
    }
    for process in processes {
        process.finish().await?;
    }
    eventually("no task is left on the runtime", || rig.runtime.running() == 0).await?;
    match rig.logs.panics.get() {
        0 => Ok(()),
        panics => Err(format!("there were {panics} panics on other threads").into()),
    }
}

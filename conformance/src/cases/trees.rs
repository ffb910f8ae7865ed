//! Barriers, all-gathers and `sync` in a group that is too large for one coordinator to hear all.

use futures_util::FutureExt;
use futures_util::future::{join, join_all as all_outcomes};
use gradwire_core::{ErrorKind, join_all};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, fails_with, family, within};

/// Ranks 4 and 9 are inner nodes, with 5 and 10 below them.
const SIZE: u32 = 11;

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(values_and_work_pass_through_inner_nodes, "VIEW-13"),
        case!(a_timeout_names_who_is_missing_and_reaches_all, "VIEW-14"),
        case!(a_death_reaches_all, "VIEW-14"),
    ];
    family("trees", cases)
}

async fn values_and_work_pass_through_inner_nodes(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let workers = rig.group(SIZE, |_, builder| probe.serve(builder)).await?;
    let gathers = workers.iter().map(|worker| worker.all_gather(worker.info().rank(), None));
    assert!(join_all(gathers).await?.into_iter().all(|all| all.into_values().eq(0..SIZE)));

    let some = Vec::from_iter(workers[1..].iter().map(|worker| worker.info().clone()));
    let gathers =
        workers[1..].iter().rev().map(|it| it.all_gather_among(&some, it.info().rank(), None));
    assert!(join_all(gathers).await?.into_iter().all(|all| all.into_values().eq(1..SIZE)));

    workers[5].call(10u32, HOLD, 0).detach();
    probe.started.reached(1).await;
    let mut syncs = Box::pin(sync_all(&workers));
    assert!(within(BRIEF, &mut syncs).await.is_none(), "two leaves are still at work");
    probe.gate.open();
    syncs.await
}

async fn a_timeout_names_who_is_missing_and_reaches_all(rig: &Rig) -> Outcome {
    let workers = rig.group(SIZE, |_, builder| builder).await?;
    let (late, mut present): (Vec<_>, Vec<_>) =
        workers.iter().partition(|worker| [5, 9].contains(&worker.info().rank()));
    let hasty = present.remove(4);
    let patient = all_outcomes(present.iter().map(|worker| worker.barrier(None)));
    let (patient, hasty) = join(patient, hasty.barrier(BRIEF)).await;
    let late = all_outcomes(late.iter().map(|worker| worker.barrier(None))).await;
    for outcome in patient.into_iter().chain(late).chain([hasty]) {
        fails_with(outcome, ErrorKind::Timeout, &["(rank 5)", "(rank 9)"]);
    }
    Ok(join_all(workers.iter().map(|worker| worker.barrier(None))).await.map(drop)?)
}

async fn a_death_reaches_all(rig: &Rig) -> Outcome {
    for victim in [4, 5] {
        let mut workers = rig.group(SIZE, |_, builder| builder).await?;
        // Rank 9 never comes, so nothing goes up from rank 10 that could be answered.
        let (absent, victim) = (workers.remove(9), workers.remove(victim));
        let mut barriers = Box::pin(all_outcomes(workers.iter().map(|it| it.barrier(None))));
        assert!((&mut barriers).now_or_never().is_none());
        victim.stop();
        for outcome in barriers.await.into_iter().chain([absent.barrier(None).await]) {
            fails_with(outcome, ErrorKind::Connection, &[&victim.info().to_string()]);
        }
    }
    Ok(())
}

//! Barriers and all-gathers.

use std::collections::BTreeMap;
use std::thread;

use futures_util::future::{join, join_all as all_outcomes, select_all};
use gradwire_core::{ErrorKind, Worker, block_on, join_all};

use super::blob::{Blob, KIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Outcome, Rig, case, fails_with, family, within,
};

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(all_gather_rounds_never_mix, "GROUP-13"),
            case!(all_gather_times_out_for_all, "GROUP-14"),
            case!(barrier_waits_for_the_last, "GROUP-15"),
            case!(barriers_among_some, "GROUP-16"),
            case!(barriers_from_several_threads, "GROUP-17"),
            case!(collectives_outlast_broken_links, "GROUP-13", "FAULT-1").with_faults(),
        ],
    )
}

async fn all_gather_rounds_never_mix(rig: &Rig) -> Outcome {
    let workers = rig.workers::<4>(|builder| builder).await?;
    let value = |worker: &Worker, round: u64| {
        let seed = 10 * round + u64::from(worker.info().rank());
        (seed, Blob::new(round as usize * 20 * KIB, seed))
    };
    let members = workers.iter().map(async |worker| {
        for round in 0..6 {
            let all =
                workers.iter().map(|other| (other.info().name().to_owned(), value(other, round)));
            assert_eq!(
                worker.all_gather(value(worker, round), None).await?,
                BTreeMap::from_iter(all)
            );
        }
        Ok(())
    });
    join_all(members).await?;
    Ok(())
}

async fn all_gather_times_out_for_all(rig: &Rig) -> Outcome {
    for absent in [2, 0] {
        let mut workers = Vec::from(rig.workers::<3>(|builder| builder).await?);
        let late = workers.remove(absent);
        let (hasty, patient) =
            join(workers[0].all_gather(1, BRIEF), workers[1].all_gather(2, None)).await;
        for outcome in [hasty, patient, late.all_gather(3, None).await] {
            fails_with(outcome, ErrorKind::Timeout, &[&late.info().to_string()]);
        }
        let next = workers.iter().chain([&late]).map(|worker| worker.all_gather(4, None));
        assert!(join_all(next).await?.iter().all(|all| all.values().eq(&[4; 3])));
    }
    Ok(())
}

async fn barrier_waits_for_the_last(rig: &Rig) -> Outcome {
    let (probe, workers) = probed::<3>(rig).await?;
    for last in 0..3 {
        let mut members = Vec::from_iter(workers.iter().map(|worker| {
            Box::pin(async {
                worker.call((worker.info().rank() + 1) % 3, MAKE, 0).await?;
                worker.barrier(None).await?;
                Ok(probe.made.get())
            })
        }));
        members.swap(last, 2);
        assert!(
            within(BRIEF, select_all(&mut members[..2])).await.is_none(),
            "one has passed early"
        );
        assert_eq!(join_all(members).await?, [3 * (last + 1); 3]);
    }
    Ok(())
}

async fn barriers_among_some(rig: &Rig) -> Outcome {
    let [a, b, c, d, e] = rig.workers(|builder| builder).await?;
    let set = |members: &[&Worker]| Vec::from_iter(members.iter().map(|one| one.info().clone()));
    let (bc, cb, de) = (set(&[&b, &c]), set(&[&c, &b]), set(&[&d, &e]));
    let mut waiting = Box::pin(b.barrier_among(&bc, None));
    assert!(within(BRIEF, &mut waiting).await.is_none());
    join_all([&d, &e].map(|worker| worker.barrier_among(&de, None))).await?;
    a.barrier_among(&set(&[&a]), None).await?;
    fails_with(a.barrier_among(&de, None).await, ErrorKind::Invalid, &["`a`"]);
    for outcome in all_outcomes([waiting, Box::pin(c.barrier_among(&cb, None))]).await {
        outcome?;
    }
    Ok(())
}

async fn barriers_from_several_threads(rig: &Rig) -> Outcome {
    let (workers, passed) = (rig.workers::<3>(|builder| builder).await?, Counter::new());
    let (threads, rounds) = (4, rig.size(5, 200));
    thread::scope(|scope| {
        for worker in workers.iter().cycle().take(3 * threads) {
            scope.spawn(|| {
                for _ in 0..rounds {
                    block_on(worker.barrier(None)).expect("the barrier has failed");
                    passed.add();
                }
            });
        }
    });
    assert_eq!(passed.get(), 3 * threads * rounds);
    Ok(())
}

/// If a broken link failed a collective for one member alone, the others would wait for ever.
async fn collectives_outlast_broken_links(rig: &Rig) -> Outcome {
    const MEET: &str = "gradwire.group.meet";
    const PROBE: &str = "gradwire.group.probe";
    let workers = rig.workers::<3>(|builder| builder).await?;
    let losses = [
        ("b", Frames::Requests(MEET)),
        ("a", Frames::RepliesTo(MEET)),
        ("a", Frames::Requests(PROBE)),
        ("c", Frames::RepliesTo(PROBE)),
    ];
    for (sender, frames) in losses {
        let lost = rig.faults().on(sender, frames, Fault::Break, 3);
        let members = workers.iter().map(async |worker| {
            for round in 0..3 {
                assert!(worker.all_gather(round, None).await?.values().eq(&[round; 3]));
            }
            worker.sync(None).await
        });
        join_all(members).await?;
        assert_eq!(lost.hits().get(), 3);
    }
    Ok(())
}

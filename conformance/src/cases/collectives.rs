//! Barriers and all-gathers.

use std::collections::BTreeMap;
use std::thread;

use futures_util::FutureExt;
use futures_util::future::{join, join_all as all_outcomes, select_all};
use gradwire_core::{ErrorKind, Limits, Worker, block_on, join_all};

use super::blob::{Blob, KIB};
use super::probe::*;
use crate::harness::{
    Case, Counter, Fault, Frames, Outcome, Rig, case, eventually, fails_with, family, within,
};

const MEET: &str = "gradwire.group.meet";
/// How many collectives go on although their futures were dropped.
const UNATTENDED: &str = "collectives.unattended";
/// How many values of finished all-gathers a coordinator has.
const VALUES_KEPT: &str = "collectives.values_kept";

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(all_gather_rounds_never_mix, "GROUP-13"),
            case!(all_gather_times_out_for_all, "GROUP-14"),
            case!(barrier_waits_for_the_last, "GROUP-15"),
            case!(barriers_among_some, "GROUP-16"),
            case!(all_gathers_among_some, "GROUP-21"),
            case!(barriers_from_several_threads, "GROUP-17"),
            case!(collectives_outlast_broken_links, "GROUP-13", "FAULT-1").with_faults(),
            case!(an_arrival_outlasts_many_broken_links, "GROUP-13", "FAULT-1").with_faults(),
            case!(a_dropped_collective_still_counts, "GROUP-13", "GROUP-16"),
            case!(dropped_collectives_are_bounded, "GROUP-16").needs_transport(),
            case!(gathered_values_are_freed, "GROUP-13").with_faults(),
            case!(an_unsendable_value_fails_the_gather_for_all, "GROUP-13", "CALL-15"),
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

async fn all_gathers_among_some(rig: &Rig) -> Outcome {
    let [a, b, c, d, _e] = rig.workers(|builder| builder).await?;
    let set = |members: &[&Worker]| Vec::from_iter(members.iter().map(|one| one.info().clone()));
    let values = |pairs: [(&str, u8); 2]| BTreeMap::from(pairs.map(|(name, it)| (name.into(), it)));
    let (bc, cb, bd) = (set(&[&b, &c]), set(&[&c, &b]), set(&[&b, &d]));
    let mut waiting = Box::pin(b.all_gather_among(&bc, 1u8, None));
    assert!(within(BRIEF, &mut waiting).await.is_none());
    let others = [b.all_gather_among(&bd, 2u8, None), d.all_gather_among(&bd, 3, None)];
    assert_eq!(join_all(others).await?, [(); 2].map(|()| values([("b", 2), ("d", 3)])));
    assert!(a.all_gather_among(&set(&[&a]), 4u8, None).await?.values().eq(&[4]));
    fails_with(a.all_gather_among(&bd, 5u8, None).await, ErrorKind::Invalid, &["`a`"]);
    let gathered = join_all([waiting, Box::pin(c.all_gather_among(&cb, 6, None))]).await?;
    assert_eq!(gathered, [(); 2].map(|()| values([("b", 1), ("c", 6)])));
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

async fn an_arrival_outlasts_many_broken_links(rig: &Rig) -> Outcome {
    let workers = rig.workers::<2>(|builder| builder).await?;
    let lost = rig.faults().on_request("b", MEET, Fault::Break, 18);
    let all = join_all(workers.iter().map(|worker| worker.all_gather(1, None))).await?;
    assert_eq!((all[0].len(), all[1].len(), lost.hits().get()), (2, 2, 18));
    Ok(())
}

async fn a_dropped_collective_still_counts(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.workers(|builder| builder).await?;
    // These two have no link yet, so the arrival cannot have left when its future is dropped.
    let both = [b.info().clone(), c.info().clone()];
    assert!(c.barrier_among(&both, None).now_or_never().is_none());
    b.barrier_among(&both, None).await?;

    // Nor can one that is larger than a transport's buffers.
    let value = |seed| Blob::new(8192 * KIB, seed);
    assert!(c.all_gather(value(2), None).now_or_never().is_none());
    let all = join_all([a.all_gather(value(0), None), b.all_gather(value(1), None)]).await?;
    assert!(all.iter().all(|all| all["c"] == value(2)));

    for (dropper, others) in [(&a, [&b, &c]), (&c, [&a, &b])] {
        assert!(dropper.sync(None).now_or_never().is_none());
        sync_all(&others).await?;
    }
    Ok(())
}

async fn dropped_collectives_are_bounded(rig: &Rig) -> Outcome {
    const MOST: usize = 1024;
    let mut limits = Limits::default();
    limits.queue_bytes = 1024 * KIB;
    let [a, b] = rig.workers(|builder| builder.limits(limits)).await?;
    let large = || Blob::new(600 * KIB, 0);
    for _ in 0..2 {
        assert!(b.all_gather(large(), None).now_or_never().is_none());
    }
    let refused = b.all_gather(large(), None).now_or_never().ok_or("a third has begun")?;
    fails_with(refused, ErrorKind::Overloaded, &["dropped"]);
    for _ in 0..2 {
        a.all_gather(large(), None).await?;
    }
    eventually("the all-gathers have ended", || count(&b, UNATTENDED) == 0).await?;

    (0..MOST).for_each(|_| assert!(b.barrier(None).now_or_never().is_none()));
    let refused = b.barrier(None).now_or_never().ok_or("one too many has begun")?;
    fails_with(refused, ErrorKind::Overloaded, &["dropped"]);
    assert_eq!(count(&b, UNATTENDED), MOST as u64);
    join_all((0..MOST).map(|_| a.barrier(None))).await?;
    eventually("the barriers have ended", || count(&b, UNATTENDED) == 0).await?;

    // What was refused did not count, so the rounds still agree.
    let all = join_all([a.all_gather(1, None), b.all_gather(2, None)]).await?;
    assert!(all.iter().all(|all| all.values().eq(&[1, 2])));
    Ok(())
}

async fn gathered_values_are_freed(rig: &Rig) -> Outcome {
    let workers @ [a, b, c] = &rig.workers(|builder| builder).await?;
    // An older round that is still awaited must not keep the later ones.
    let both = [b.info().clone(), c.info().clone()];
    assert!(c.barrier_among(&both, None).now_or_never().is_none());

    let lost = rig.faults().on("a", Frames::RepliesTo(MEET), Fault::Break, 1);
    let receipt = rig.faults().on_request("c", "gradwire.group.received", Fault::Hold, 1);
    join_all(workers.iter().map(|worker| worker.all_gather(7, None))).await?;
    receipt.hits().reached(1).await;
    assert_eq!((lost.hits().get(), count(a, VALUES_KEPT)), (1, 3));
    drop(receipt);
    eventually("the coordinator has freed the values", || count(a, VALUES_KEPT) == 0).await?;
    Ok(b.barrier_among(&both, None).await?)
}

async fn an_unsendable_value_fails_the_gather_for_all(rig: &Rig) -> Outcome {
    let mut limits = Limits::default();
    limits.message_bytes = 64 * KIB;
    let [a, b] = rig.workers(|builder| builder.limits(limits)).await?;
    let (ours, theirs) = join(a.all_gather(None, None), b.all_gather(Some(b.share(1)), None)).await;
    for outcome in [ours, theirs] {
        fails_with(outcome, ErrorKind::Encode, &["`b`", "a reference"]);
    }
    let gather = async |worker: &Worker, size| worker.all_gather(Blob::new(size, 0), None).await;
    let (ours, theirs) = join(gather(&a, KIB), gather(&b, 128 * KIB)).await;
    for outcome in [ours, theirs] {
        fails_with(outcome, ErrorKind::LimitExceeded, &["`b`", "message_bytes"]);
    }
    assert_eq!(join_all([gather(&a, KIB), gather(&b, KIB)]).await?[0].len(), 2);
    Ok(())
}

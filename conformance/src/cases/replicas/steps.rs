//! Steps while nobody comes or goes.

use futures_util::future::{join, try_join, try_join_all};
use gradwire_collectives::replica::{Options, Part, Replica, State, Totals, Values};
use gradwire_core::{ErrorKind, Failure, Worker};

use super::trainee::{SHARDS, Trainee, Watched, alone, found};
use crate::harness::{Case, Gate, Outcome, Rig, case, eventually, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(replicas_take_the_steps_of_one_process, "REPLICA-1"),
        case!(a_fixed_group_and_a_part_of_one_can_train, "REPLICA-1"),
        case!(founders_resume_from_the_furthest, "REPLICA-2"),
        case!(buckets_are_reduced_during_the_backward_pass, "REPLICA-3"),
        case!(finishing_waits_for_all, "REPLICA-9"),
    ]
}

async fn replicas_take_the_steps_of_one_process(rig: &Rig) -> Outcome {
    let (_, workers) = found::<3>(rig).await?;
    let mut trainees = Trainee::after(&workers, 12).await?;
    try_join_all(trainees.iter_mut().map(|it| it.replica.finish())).await?;
    let (model, losses) = alone(0, 12);
    for trainee in &trainees {
        assert_eq!((trainee.model(), &trainee.losses), (&model, &losses));
        assert!(trainee.shards.len() >= 12 * (SHARDS / 3), "{:?}", trainee.shards);
    }
    assert_eq!(trainees.iter().map(|it| it.shards.len()).sum::<usize>(), 12 * SHARDS);
    Ok(())
}

async fn a_fixed_group_and_a_part_of_one_can_train(rig: &Rig) -> Outcome {
    let workers = rig.workers::<3>(gradwire_collectives::install).await?;
    let options = Options::new().among(|member| member.name() != "a");
    let train = async |worker: &Worker, options: Options| {
        let mut trainee = Trainee::join_with(worker, Watched::new(5), options).await?;
        trainee.finish_after(3).await.map(|()| (trainee.ranks(), trainee.model().clone()))
    };
    fails_with(train(&workers[0], options.clone()).await, ErrorKind::Invalid, &["not among"]);
    let some = try_join_all(workers[1..].iter().map(|it| train(it, options.clone())));
    let all = try_join_all(workers.iter().map(|it| train(it, Options::new().named("other"))));
    let (some, all) = try_join(some, all).await?;
    assert_eq!(some, vec![(vec![1, 2], alone(5, 3).0); 2]);
    assert_eq!(all, vec![(vec![0, 1, 2], alone(5, 3).0); 3]);
    Ok(())
}

async fn founders_resume_from_the_furthest(rig: &Rig) -> Outcome {
    let (_, workers) = found::<3>(rig).await?;
    let resume = async |(worker, steps): (&Worker, u64)| {
        let state = Watched { model: alone(9, steps).0, ..Watched::new(0) };
        let options = Options::new().resuming_after(steps);
        let mut trainee = Trainee::join_with(worker, state, options).await?;
        assert_eq!(trainee.replica.steps(), 4);
        trainee.finish_after(6).await.map(|()| trainee.model().clone())
    };
    let models = try_join_all(workers.iter().zip([2, 4, 0]).map(resume)).await?;
    assert_eq!(models, vec![alone(9, 6).0; 3]);
    Ok(())
}

/// Keeps the first element of each part's latest total.
struct Latest([Option<f64>; 2]);

impl State for Latest {
    async fn apply(&mut self, totals: Totals<'_>) -> Result<(), Failure> {
        let first = |sum| match sum {
            Values::F32(all) => all[0].into(),
            Values::F64(all) => all[0],
        };
        self.0 = [0, 1].map(|part| totals.sum(part).map(first));
        Ok(())
    }

    async fn save(&mut self) -> Result<Vec<u8>, Failure> {
        Ok(Vec::new())
    }

    async fn load(&mut self, _: Vec<u8>) -> Result<(), Failure> {
        Ok(())
    }

    async fn digest(&mut self) -> Result<u64, Failure> {
        Ok(0)
    }
}

async fn buckets_are_reduced_during_the_backward_pass(rig: &Rig) -> Outcome {
    const LENGTH: usize = 1 << 14;
    let (_, workers) = found::<2>(rig).await?;
    let train = async |worker: &Worker| -> Outcome {
        let parts = [Part::f64(LENGTH), Part::f32(1)];
        let mut replica = Replica::join(worker, Latest([None; 2]), &parts, Options::new()).await?;
        let sent = || worker.snapshot().traffic.iter().map(|it| it.bytes_sent).sum::<u64>();
        // The first step shows how many terms to expect. In the last, one more comes.
        for (overlaps, terms) in [(false, 1), (true, 1), (true, 2)] {
            let before = sent();
            let step = replica.step(2, async |shard| {
                shard.add(0, Values::F64(&[1.0; LENGTH]))?;
                let has_gone = || !overlaps || sent() >= before + 8 * LENGTH as u64;
                eventually("the first bucket has been sent", has_gone).await?;
                (1..terms).try_for_each(|_| shard.add(0, Values::F64(&[1.0; LENGTH])))?;
                shard.add(1, Values::F32(&[3.0]))?;
                Ok(0.0)
            });
            step.await?;
            assert_eq!(replica.state().0, [Some(2.0 * f64::from(terms)), Some(6.0)]);
        }
        // A part that gets nothing has no total, and one shard leaves a replica idle.
        let step =
            replica.step(1, async |shard| Ok(shard.add(1, Values::F32(&[5.0])).map(|()| 0.0)?));
        step.await?;
        assert_eq!(replica.state().0, [None, Some(5.0)]);
        Ok(replica.finish().await?)
    };
    try_join_all(workers.iter().map(train)).await.map(drop)
}

async fn finishing_waits_for_all(rig: &Rig) -> Outcome {
    let (_, workers) = found::<2>(rig).await?;
    let ([mut a, mut b], has_come) = (Trainee::after(&workers, 1).await?, Gate::new());
    let early = async {
        a.replica.finish().await?;
        assert!(has_come.is_open(), "one has finished alone");
        workers[0].shutdown().await
    };
    let late = async {
        let is_waiting = || workers[0].snapshot().counts["collectives.operations"] > 0;
        eventually("the first waits", is_waiting).await?;
        has_come.open();
        b.replica.finish().await.map_err(Failure::from)
    };
    let (early, late) = join(early, late).await;
    fails_with(b.train(2).await, ErrorKind::Invalid, &["has finished"]);
    late.and(early.map_err(Into::into))
}

//! What a program can get wrong.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::{join, join_all, try_join_all};
use gradwire_collectives::replica::{Options, Shard, Values};
use gradwire_core::{Error, ErrorKind, Result};

use super::trainee::{SHARDS, Trainee, Watched, alone, found};
use crate::harness::{Case, Outcome, Rig, case, fails_with};
use crate::tiny::Exact;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(one_shards_error_ends_the_step_for_all, "REPLICA-10"),
        case!(replicas_that_are_out_of_step_say_so, "REPLICA-11"),
        case!(a_replica_that_does_not_come_is_named, "REPLICA-11"),
    ]
}

async fn one_shards_error_ends_the_step_for_all(rig: &Rig) -> Outcome {
    let (_, workers) = found::<3>(rig).await?;
    let mut trainees = Trainee::after(&workers, 1).await?;
    let kept = RefCell::new(None::<Shard>);
    type Mistake<'a> = &'a dyn Fn(&Shard) -> Result<f64>;
    let mistakes: [(Mistake<'_>, _, _); 5] = [
        (&|_| Err(Error::new(ErrorKind::Io, "no such image")), ErrorKind::Io, "no such image"),
        (&|_| Ok(f64::NAN), ErrorKind::Failed, "its loss is NaN"),
        (&|it| it.add(0, Values::F32(&[])).map(|()| 0.0), ErrorKind::Invalid, "3 elements of F64"),
        (&|it| it.set_weight(2.0).map(|()| 0.0), ErrorKind::Invalid, "before anything is added"),
        (&|_| kept.take().unwrap().set_weight(1.0).map(|()| 0.0), ErrorKind::Invalid, "had ended"),
    ];
    for (step, (mistake, kind, words)) in (1..).zip(mistakes) {
        let after = async |shard: &Shard, loss| {
            if shard.index() == 1 {
                kept.replace(Some(shard.clone()));
            }
            Ok(if shard.index() == 4 { mistake(shard)? } else { loss })
        };
        for outcome in join_all(trainees.iter_mut().map(|it| it.step_with(&after))).await {
            fails_with(outcome, kind, &[&format!("step {step} "), "shard 4 failed on `b`", words]);
        }
    }
    fails_with(
        trainees[0].replica.step(0, async |_| Ok(0.0)).await,
        ErrorKind::Invalid,
        &["not 0"],
    );

    try_join_all(trainees.iter_mut().map(|it| it.finish_after(7))).await?;
    let mut model = alone(0, 1).0;
    model.step_alone(6, SHARDS);
    trainees.iter().for_each(|trainee| assert_eq!(trainee.model(), &model));
    Ok(())
}

/// The first to find out leaves, and the other may hear of that before it finds out itself.
fn assert_one_fails(outcomes: (Result<()>, Result<()>), words: &str) {
    fails_with(outcomes.0.and(outcomes.1), ErrorKind::Invalid, &[words]);
}

async fn replicas_that_are_out_of_step_say_so(rig: &Rig) -> Outcome {
    let pair = async || Outcome::Ok(Trainee::after(&found::<2>(rig).await?.1, 1).await?);
    let [mut a, mut b] = pair().await?;
    let fewer = async { b.replica.step(2, async |_| Ok(0.0)).await.map(drop) };
    assert_one_fails(join(a.train(2), fewer).await, "out of step");

    let [mut a, mut b] = pair().await?;
    assert_one_fails(join(a.replica.finish(), b.train(2)).await, "out of step");

    let [mut a, mut b] = pair().await?;
    b.replica.state_mut().model = Exact::new(1);
    assert_one_fails(join(a.replica.finish(), b.replica.finish()).await, "weights differ");
    Ok(())
}

async fn a_replica_that_does_not_come_is_named(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = found(rig).await?;
    let options = Options::new().timeout(Duration::from_millis(50));
    let joined = Trainee::join_with(&a, Watched::new(0), options).await;
    fails_with(joined, ErrorKind::Timeout, &["waited for `b`"]);
    Ok(())
}

//! Replicas that die, freeze or are cut off.

use std::cell::Cell;

use futures_util::future::{join, try_join, try_join_all};
use gradwire_core::{Builder, ErrorKind, Worker};

use super::trainee::{SHARDS, Trainee, alone, enter, found};
use crate::cases::probe::SILENCE;
use crate::harness::{Case, Counter, Outcome, Rig, Seat, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(survivors_go_on_without_a_frozen_replica, "REPLICA-5").with_process(train_to_a_halt),
        case!(survivors_finish_the_batch_whoever_dies, "REPLICA-4"),
        case!(two_die_in_a_row_as_they_apply_a_step, "REPLICA-4"),
        case!(a_side_without_a_quorum_stops, "REPLICA-6"),
    ]
}

async fn survivors_finish_the_batch_whoever_dies(rig: &Rig) -> Outcome {
    for victim in 0..3 {
        let (_, workers) = found::<3>(rig).await?;
        let mut survivors = Vec::from(Trainee::after(&workers, 2).await?);
        let (mut doomed, begun) = (survivors.remove(victim), &Counter::new());
        let die = doomed.step_with(async |_, loss| {
            begun.reached(2).await;
            workers[victim].stop();
            Ok(loss)
        });
        let survive = try_join_all(survivors.iter_mut().map(async |survivor| {
            let count = async |_: &_, loss| {
                begun.add();
                Ok(loss)
            };
            survivor.step_with(count).await?;
            survivor.finish_after(5).await
        }));
        let (died, survived) = join(die, survive).await;
        assert!(died.is_err());
        survived?;
        let (model, losses) = alone(0, 5);
        for survivor in &survivors {
            assert_eq!((survivor.model(), &survivor.losses), (&model, &losses));
            assert!(!survivor.ranks().contains(&(victim as u32)));
        }
        // They have not repeated what they had done.
        let shards = survivors.iter().flat_map(|it| &it.shards).filter(|(step, _)| *step == 2);
        assert_eq!(shards.count(), SHARDS);
    }
    Ok(())
}

/// The victim's vote has ended, and the others' may or may not.
async fn two_die_in_a_row_as_they_apply_a_step(rig: &Rig) -> Outcome {
    let (_, workers) = found::<5>(rig).await?;
    let mut trainees = Trainee::after(&workers, 1).await?;
    let train = async |(trainee, worker): (&mut Trainee, &Worker)| {
        let Some(last) = [0, 1].get(worker.info().rank() as usize).map(|rank| rank + 1) else {
            return trainee.finish_after(5).await;
        };
        trainee.train(last).await?;
        trainee.replica.state_mut().doomed = Some(worker.clone());
        assert!(trainee.train(5).await.is_err());
        Ok(())
    };
    try_join_all(trainees.iter_mut().zip(&workers).map(train)).await?;
    let (model, losses) = alone(0, 5);
    for survivor in &trainees[2..] {
        assert_eq!((survivor.model(), &survivor.losses), (&model, &losses));
        assert_eq!(survivor.ranks(), [2, 3, 4]);
    }
    Ok(())
}

/// Their process lives on, so nothing proves that they are dead.
async fn a_side_without_a_quorum_stops(rig: &Rig) -> Outcome {
    let (_, workers) = found::<3>(rig).await?;
    let [_, _, mut last] = Trainee::after(&workers, 2).await?;
    workers[..2].iter().for_each(Worker::stop);
    fails_with(last.train(3).await, ErrorKind::NoQuorum, &["quorum"]);
    assert_eq!((last.replica.steps(), last.model()), (2, &alone(0, 2).0));
    fails_with(last.train(3).await, ErrorKind::NoQuorum, &["quorum"]);
    Ok(())
}

fn impatient(builder: Builder) -> Builder {
    builder.silence_limit(SILENCE)
}

/// Says when it is in the middle of its third step, and stays there until the case answers.
async fn train_to_a_halt(rig: &Rig, seat: Seat) -> Outcome {
    let mut trainee = Trainee::join(&enter(rig, &seat, impatient).await?).await?;
    trainee.train(2).await?;
    let is_first = Cell::new(true);
    let halt = trainee.step_with(async |_, loss| {
        if is_first.replace(false) {
            rig.parent().send(&())?;
            rig.parent().receive::<()>().await?;
        }
        Ok(loss)
    });
    let outcome = halt.await;
    rig.parent().send(&(outcome.is_ok(), trainee.replica.steps()))
}

async fn survivors_go_on_without_a_frozen_replica(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>();
    let process = rig.process(&seats[0])?;
    let survive = try_join_all(seats[1..].iter().map(async |seat| -> Outcome<Trainee> {
        let mut trainee = Trainee::join(&enter(rig, seat, impatient).await?).await?;
        trainee.finish_after(4).await?;
        Ok(trainee)
    }));
    let freeze = async { process.receive::<()>().await.map(|()| process.freeze()) };
    let (model, losses) = alone(0, 4);
    for survivor in try_join(survive, freeze).await?.0 {
        assert_eq!((survivor.model(), &survivor.losses), (&model, &losses));
    }
    process.thaw();
    process.send(&())?;
    assert_eq!(process.receive::<(bool, u64)>().await?, (false, 2));
    process.kill();
    Ok(())
}

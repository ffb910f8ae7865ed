//! Replicas that come to a running group.

use futures_util::future::{join, try_join, try_join_all};
use gradwire_collectives::replica::{Options, Replica};
use gradwire_core::{ErrorKind, Result, Worker};

use super::trainee::{Trainee, Watched, alone, enter, found, view_of};
use crate::harness::{Case, Outcome, Rig, Seat, case, eventually, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(newcomers_copy_from_different_donors_and_take_their_share, "REPLICA-7"),
        case!(a_newcomer_that_differs_is_refused_and_the_others_go_on, "REPLICA-7"),
        case!(a_lone_newcomer_does_not_train, "REPLICA-8"),
        case!(a_newcomer_at_the_end_does_not_wait, "REPLICA-9"),
    ]
}

/// Starts a worker of that `rank`, and waits until all `members` have it in their views.
async fn arrive(rig: &Rig, founder: &Seat, rank: u32, members: &[Worker]) -> Outcome<Worker> {
    let newcomer = enter(rig, &Seat { rank, ..founder.clone() }, |it| it).await?;
    for member in members {
        view_of(member, |members| members.contains(newcomer.info())).await?;
    }
    Ok(newcomer)
}

async fn newcomers_copy_from_different_donors_and_take_their_share(rig: &Rig) -> Outcome {
    let (seats, workers) = found::<3>(rig).await?;
    let [mut a, mut b, _] = Trainee::after(&workers, 3).await?;
    workers[2].stop();
    try_join(a.train(4), b.train(4)).await?;
    let saves = [&a, &b].map(|it| it.replica.state().saves);

    // One takes the place of the dead, and one is new.
    let c = arrive(rig, &seats[0], 2, &workers[..2]).await?;
    let d = arrive(rig, &seats[0], 7, &[workers[0].clone(), workers[1].clone(), c.clone()]).await?;
    let enter = async |worker: &Worker| -> Result<Trainee> {
        let mut trainee = Trainee::join(worker).await?;
        assert_eq!((trainee.replica.steps(), trainee.model()), (4, &alone(0, 4).0));
        trainee.finish_after(6).await.map(|()| trainee)
    };
    let old = try_join(a.finish_after(6), b.finish_after(6));
    let (_, new) = try_join(old, try_join_all([&c, &d].map(enter))).await?;
    assert_eq!([&a, &b].map(|it| it.replica.state().saves), saves.map(|before| before + 1));
    for trainee in new.iter().chain([&a, &b]) {
        assert_eq!((trainee.model(), trainee.ranks()), (&alone(0, 6).0, vec![0, 1, 2, 7]));
        assert!(trainee.shards.iter().any(|(step, _)| *step == 4));
    }
    Ok(())
}

async fn a_newcomer_that_differs_is_refused_and_the_others_go_on(rig: &Rig) -> Outcome {
    let (seats, workers) = found::<2>(rig).await?;
    let [mut a, mut b] = Trainee::after(&workers, 1).await?;

    let worker = arrive(rig, &seats[0], 2, &workers).await?;
    let other = Replica::join(&worker, Watched::new(0), &[], Options::new());
    let (trained, refused) = join(try_join(a.train(2), b.train(2)), other).await;
    fails_with(refused, ErrorKind::Invalid, &["model differs"]);
    trained?;

    let worker = arrive(rig, &seats[0], 3, &workers).await?;
    let careless = Watched { is_careless: true, ..Watched::new(0) };
    let careless = Trainee::join_with(&worker, careless, Options::new());
    let (trained, refused) = join(try_join(a.finish_after(3), b.finish_after(3)), careless).await;
    fails_with(refused, ErrorKind::Invalid, &["copying the state of `a`", "digest"]);
    trained?;
    assert_eq!([a.model(), b.model()], [&alone(0, 3).0; 2]);
    Ok(())
}

async fn a_lone_newcomer_does_not_train(rig: &Rig) -> Outcome {
    let (seats, workers) = found::<1>(rig).await?;
    let _founder = Trainee::after(&workers, 2).await?;
    let newcomer = arrive(rig, &seats[0], 1, &workers).await?;
    workers[0].shutdown().await?;
    let resumed = Trainee::join_with(&newcomer, Watched::new(0), Options::new().resuming_after(9));
    fails_with(resumed.await, ErrorKind::Stale, &["no replica that has the weights"]);
    Ok(())
}

async fn a_newcomer_at_the_end_does_not_wait(rig: &Rig) -> Outcome {
    let (seats, workers) = found::<2>(rig).await?;
    let [mut a, mut b] = Trainee::after(&workers, 2).await?;

    // While one has yet to finish, it is in time to get the weights.
    let mut c = None;
    let late = async {
        let is_waiting = || workers[0].snapshot().counts["collectives.operations"] > 0;
        eventually("the first waits", is_waiting).await?;
        let worker = arrive(rig, &seats[0], 2, &workers).await?;
        let enter = async { c.insert(Trainee::join(&worker).await?).finish_after(2).await };
        Ok(try_join(b.replica.finish(), enter).await?)
    };
    let (early, late): (_, Outcome<_>) = join(a.replica.finish(), late).await;
    early?;
    late?;
    assert_eq!(c.as_ref().map(Trainee::model), Some(&alone(0, 2).0));

    let worker = arrive(rig, &seats[0], 3, &workers).await?;
    fails_with(Trainee::join(&worker).await, ErrorKind::Stale, &["training has ended"]);
    Ok(())
}

//! Which operations of different members belong together.

use futures_util::future::{join, try_join, try_join3};
use gradwire_collectives::Communicator;
use gradwire_collectives::Reduction::Sum;
use gradwire_core::{ErrorKind, Worker, join_all};

use super::{LARGE, SMALL, ramp, still_works, sum_of_ramps, team};
use crate::harness::{Case, Outcome, Rig, case, fails_with};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(subgroups_work_side_by_side, "COLL-6"),
        case!(wrong_subgroups_are_refused, "COLL-6"),
        case!(operations_pair_up_in_the_order_of_their_calls, "COLL-7"),
        case!(names_have_sequences_of_their_own, "COLL-7"),
    ]
}

async fn subgroups_work_side_by_side(rig: &Rig) -> Outcome {
    let (workers, all) = team::<4>(rig).await?;
    let subgroup = async |ranks: &[usize]| {
        let members = Vec::from_iter(ranks.iter().map(|&rank| workers[rank].info().clone()));
        join_all(ranks.iter().map(async |&rank| {
            let some = all[rank].among(&members)?;
            assert_eq!(some.members()[some.position()], *workers[rank].info());
            some.all_gather([rank as u8], vec![0; some.size()]).await
        }))
        .await
    };
    let (left, right, middle) =
        try_join3(subgroup(&[1, 0]), subgroup(&[2, 3]), subgroup(&[3, 1, 2])).await?;
    assert_eq!([left, right], [[[0, 1]; 2], [[2, 3]; 2]]);
    assert_eq!(middle, [[1, 2, 3]; 3]);
    still_works(&all).await
}

async fn wrong_subgroups_are_refused(rig: &Rig) -> Outcome {
    let (workers, [all, ..]) = team::<3>(rig).await?;
    let [a, b, c] = workers.each_ref().map(|worker| worker.info().clone());
    let pair = all.among(&[a.clone(), b.clone()])?;
    fails_with(pair.among(&[a.clone(), c]), ErrorKind::Invalid, &["`c`", "not a member"]);
    fails_with(all.among(&[b.clone(), a, b.clone()]), ErrorKind::Invalid, &["`b`", "twice"]);
    fails_with(all.among(&[b]), ErrorKind::Invalid, &["`a`", "must be a member"]);
    let [bare] = rig.workers(|builder| builder).await?;
    fails_with(Communicator::new(&bare).await, ErrorKind::Invalid, &["install"]);
    Ok(())
}

async fn operations_pair_up_in_the_order_of_their_calls(rig: &Rig) -> Outcome {
    let (workers, all) = team::<3>(rig).await?;
    let counts = || (0..20).map(|turn| turn + if turn % 4 == 0 { LARGE } else { SMALL });
    let member = async |(worker, one): (&Worker, &Communicator)| {
        // A second communicator of the same members goes on with the same sequence.
        let (both, position) = ([one.clone(), Communicator::new(worker).await?], one.position());
        let call =
            |count: usize| both[(count + position) % 2].all_reduce(ramp(position, count), Sum);
        let mut called = Vec::from_iter(counts().map(call));
        called.rotate_left(position);
        let spawned = called.into_iter().map(|sum| worker.spawn(async { Ok(sum.await?) }));
        let mut sums = join_all(spawned).await?;
        sums.rotate_right(position);
        assert!(sums.into_iter().eq(counts().map(|count| sum_of_ramps(3, count))));
        Ok(())
    };
    join_all(workers.iter().zip(&all).map(member)).await?;
    Ok(())
}

async fn names_have_sequences_of_their_own(rig: &Rig) -> Outcome {
    let (_workers, [a, b]) = team(rig).await?;
    let sum = |one: Communicator, value: i32| one.all_reduce([value], Sum);
    let nested = |one: &Communicator| one.named("x").named("y");
    let on_a = [sum(a.clone(), 1), sum(a.named("x"), 2), sum(nested(&a), 3), sum(a.named("y"), 4)];
    let on_b = [sum(b.named("y"), 40), sum(nested(&b), 30), sum(b.named("x"), 20)];
    let on_b = try_join(join_all(on_b), sum(b.clone(), 10));
    let (on_a, on_b) = join(join_all(on_a), on_b).await;
    assert_eq!(on_a?, [[11], [22], [33], [44]]);
    assert_eq!(on_b?, (vec![[44], [33], [22]], [11]));
    Ok(())
}

//! Members that disagree, give up or die.

use futures_util::FutureExt;
use futures_util::future::{join, join_all as all_outcomes, join3};
use gradwire_collectives::Reduction::{Max, Sum};
use gradwire_collectives::{Communicator, install};
use gradwire_core::{BoxFuture, ErrorKind, Result};

use super::{EARLY, LARGE, POST, SMALL, ramp, still_works, team};
use crate::cases::probe::{BRIEF, count};
use crate::harness::{
    Case, Fault, Frames, Outcome, Rig, Seat, case, eventually, fails_with, within,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(all_hear_of_a_disagreement, "COLL-8"),
        case!(all_hear_of_wrong_arguments, "COLL-8"),
        case!(one_timeout_fails_it_for_all, "COLL-9"),
        case!(a_dropped_operation_fails_for_all, "COLL-9"),
        case!(a_death_fails_every_operation, "COLL-10").with_process(bystander),
        case!(a_failure_half_way_spares_the_input, "COLL-10").with_faults(),
    ]
}

type Operation = fn(&Communicator) -> BoxFuture<'static, Result<()>>;

fn boxed<T>(
    operation: impl Future<Output = Result<T>> + Send + 'static,
) -> BoxFuture<'static, Result<()>> {
    operation.map(|outcome| outcome.map(drop)).boxed()
}

/// Has each member in turn do something `odd` while the others sum, and checks what all are told.
async fn all_fail(all: &[Communicator], odd: Operation, words: &[&str]) -> Outcome {
    for position in 0..all.len() {
        let others = all.iter().filter(|one| one.position() != position).map(async |one| {
            let mut own = ramp(one.position(), SMALL);
            let outcome = one.all_reduce(&mut own, Sum).await.map(drop);
            assert_eq!(own, ramp(one.position(), SMALL));
            outcome
        });
        let (own, others) = join(odd(&all[position]), all_outcomes(others)).await;
        let name = all[position].members()[position].to_string();
        for outcome in others.into_iter().chain([own]) {
            let error = fails_with(outcome, ErrorKind::Invalid, words);
            assert!(error.message().contains(&name), "{name} is not named: {error}");
        }
    }
    still_works(all).await
}

async fn all_hear_of_a_disagreement(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<5>(rig).await?;
    let oddities: [(Operation, _); 5] = [
        (|one| boxed(one.all_reduce([0f32; SMALL], Max)), ["the operation", "(sum)", "(max)"]),
        (
            |one| boxed(one.broadcast([0f32; SMALL], 0)),
            ["the operation", "all_reduce", "broadcast"],
        ),
        (|one| boxed(one.all_reduce([0i32; SMALL], Sum)), ["the type", "f32", "i32"]),
        (|one| boxed(one.all_reduce([0f32; 0], Sum)), ["the size", "of 7 ", "of 0 "]),
        (|one| boxed(one.all_reduce(vec![0f32; LARGE], Sum)), ["the size", "of 7 ", "of 10007 "]),
    ];
    for (odd, words) in oddities {
        all_fail(&all, odd, &words).await?;
    }
    for outcome in
        all_outcomes(all.iter().map(|one| one.broadcast([0u8], one.position() / 4))).await
    {
        fails_with(outcome, ErrorKind::Invalid, &["the root", "position 0", "position 1"]);
    }
    Ok(())
}

async fn all_hear_of_wrong_arguments(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<3>(rig).await?;
    let oddities: [(Operation, _); 5] = [
        (|one| boxed(one.broadcast([0u8], 3)), "only 3 members"),
        (|one| boxed(one.all_reduce_into([0u8; 2], [0; 1], Sum)), "is 1, and must be 2"),
        (|one| boxed(one.all_gather([0u8; 2], [0; 5])), "is 5, and must be 6"),
        (|one| boxed(one.reduce_scatter([0u8; 6], [0; 3], Sum)), "is 3, and must be 2"),
        (|one| boxed(one.all_to_all([0u8; 4], [0; 4])), "does not divide among 3"),
    ];
    for (odd, words) in oddities {
        all_fail(&all, odd, &[words]).await?;
    }
    Ok(())
}

async fn one_timeout_fails_it_for_all(rig: &Rig) -> Outcome {
    let (_workers, all) = team::<3>(rig).await?;
    let [a, b, c] = all.each_ref().map(|one| one.with_timeout(None));
    let (hasty, patient) =
        join(a.with_timeout(BRIEF).all_reduce([1], Sum), b.all_reduce([2], Sum)).await;
    for outcome in [hasty, patient, c.all_reduce([3], Sum).await] {
        fails_with(outcome, ErrorKind::Timeout, &["all_reduce", "waited for `c`"]);
    }
    still_works(&all).await
}

async fn a_dropped_operation_fails_for_all(rig: &Rig) -> Outcome {
    let (workers, all) = team::<4>(rig).await?;
    let sum =
        |position: usize| all[position].with_timeout(None).all_reduce(ramp(position, LARGE), Sum);
    for is_polled in [false, true] {
        let mut dropped = Box::pin(sum(3));
        if is_polled {
            assert!((&mut dropped).now_or_never().is_none());
            eventually("its message waits", || count(&workers[2], EARLY) > 0).await?;
        }
        drop(dropped);
        for outcome in all_outcomes([0, 1, 2].map(sum)).await {
            fails_with(outcome, ErrorKind::Cancelled, &["`d`", "given the operation up"]);
        }
    }
    still_works(&all).await
}

async fn bystander(rig: &Rig, seat: Seat) -> Outcome {
    let _worker = rig.join(&seat, install).await?;
    rig.parent().send(&())
}

async fn a_death_fails_every_operation(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let victim = rig.process(&c)?;
    let (a, b, joined) =
        join3(rig.join(&a, install), rig.join(&b, install), victim.receive::<()>()).await;
    let (a, b, ()) = (a?, b?, joined?);
    let (on_a, on_b) = (
        Communicator::new(&a).await?.with_timeout(None),
        Communicator::new(&b).await?.with_timeout(None),
    );
    // This one waits for a member that lives.
    let among_survivors = on_a.among(&on_a.members()[..2])?.all_reduce([1], Sum);
    let mut running = Box::pin(all_outcomes([
        on_a.all_reduce([1], Sum),
        on_b.all_reduce([1], Sum),
        among_survivors,
    ]));
    assert!(within(BRIEF, &mut running).await.is_none());
    victim.kill();
    for outcome in running.await {
        fails_with(outcome, ErrorKind::Connection, &["`c`"]);
    }
    on_a.view().broken().await;
    fails_with(on_a.all_reduce([1], Sum).await, ErrorKind::Connection, &["`c`"]);
    Ok(())
}

async fn a_failure_half_way_spares_the_input(rig: &Rig) -> Outcome {
    let ([_a, b], [on_a, on_b]) = team(rig).await?;
    let (input, mut output) = (ramp(0, 1 << 18), vec![0.0; 1 << 18]);
    let posts = rig.faults().on_request("a", POST, Fault::Count, usize::MAX);
    let stalled = rig.faults().on("b", Frames::Chunks, Fault::Stall, 1);
    let stop = async {
        stalled.hits().reached(1).await;
        posts.hits().reached(2).await;
        b.stop();
    };
    let survivor = on_a.with_timeout(None).all_reduce_into(&input, &mut output, Sum);
    let (survivor, stopped, ()) =
        join3(survivor, on_b.all_reduce(ramp(1, 1 << 18), Sum), stop).await;
    fails_with(survivor, ErrorKind::Connection, &["`b`"]);
    fails_with(stopped, ErrorKind::NotRunning, &[]);
    assert!(input == ramp(0, 1 << 18));
    Ok(())
}

//! Forming a group of fixed size, and knowing who is in it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all as all_outcomes, select_all};
use gradwire_core::{Builder, ErrorKind, Group, Limits, RemoteFn, WorkerInfo, join_all};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, Seat, case, fails_with, family, within};

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(start_up_waits_for_all, "GROUP-1", "GROUP-18"),
            case!(processes_call_all_to_all, "GROUP-1").with_process(call_everyone),
            case!(bad_names_are_refused, "GROUP-2").once(),
            case!(one_name_twice_fails_everywhere, "GROUP-3"),
            case!(bad_options_are_refused, "GROUP-4"),
            case!(taken_address_is_refused, "GROUP-4").needs_transport(),
            case!(two_groups_in_one_process, "GROUP-5"),
            case!(roster_matches_the_start, "GROUP-7"),
            case!(descriptors_are_equal_everywhere, "GROUP-8"),
            case!(join_timeout_lists_the_missing, "GROUP-18"),
        ],
    )
}

async fn start_up_waits_for_all(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let (seats, meeting) = (rig.seats::<3>(), rig.reserved_address()?);
        let [first, second, last] = order.map(|rank| {
            let (seat, probe) = (&seats[rank], &probe);
            let group = seat.group_at(meeting.clone());
            Box::pin(async move {
                let worker = rig.start(probe.serve(rig.builder(&seat.name())), group).await?;
                join_all([0, 1, 2].map(|rank| worker.call(rank, WHO, ()))).await
            })
        });
        let mut early = [first, second];
        for started in 1..=2 {
            let any = select_all(&mut early[..started]);
            assert!(within(BRIEF, any).await.is_none(), "a worker has not waited for the rest");
        }
        for names in join_all(early.into_iter().chain([last])).await? {
            assert_eq!(names, ["a", "b", "c"]);
        }
    }
    Ok(())
}

async fn call_everyone(rig: &Rig, seat: Seat) -> Outcome {
    // Thousands of handshakes at once may take a small machine longer than the default limits.
    let configure = |builder| Probe::default().serve(builder).silence_limit(AMPLE).timeout(None);
    let worker = rig.join(&seat, configure).await?;
    let roster = worker.roster();
    assert_eq!(Some(roster.len() as u32), seat.size);
    let names = join_all(roster.iter().map(|member| worker.call(member, WHO, ()))).await?;
    assert!(names.iter().eq(roster.iter().map(WorkerInfo::name)));
    Ok(worker.shutdown().await?)
}

async fn processes_call_all_to_all(rig: &Rig) -> Outcome {
    let (seats, start) = (rig.many_seats(rig.size(5, 64)), Instant::now());
    let processes = seats.iter().map(|seat| rig.process(seat)).collect::<Outcome<Vec<_>>>()?;
    for process in processes {
        process.finish().await?;
    }
    rig.report(format!(
        "{} processes started, called and ended in {:.2?}",
        seats.len(),
        start.elapsed()
    ));
    Ok(())
}

async fn bad_names_are_refused(rig: &Rig) -> Outcome {
    for name in ["", "two words", "dot.ted", "naïve", "line\n", &"x".repeat(128)] {
        let [seat] = rig.seats();
        let outcome = rig.start(rig.builder(name), seat.group()).await;
        fails_with(outcome, ErrorKind::Invalid, &["127 characters", "letter", "underscore"]);
    }
    for name in ["Trainer_0:gpu-1", &"x".repeat(127)] {
        let [seat] = rig.seats();
        assert_eq!(rig.start(rig.builder(name), seat.group()).await?.info().name(), name);
    }
    Ok(())
}

async fn one_name_twice_fails_everywhere(rig: &Rig) -> Outcome {
    for names in [["unique", "twin", "twin"], ["twin", "unique", "twin"], ["twin"; 3]] {
        let seats = rig.seats::<3>();
        let joins =
            seats.iter().zip(names).map(|(seat, name)| rig.start(rig.builder(name), seat.group()));
        for outcome in all_outcomes(joins).await {
            fails_with(outcome, ErrorKind::Invalid, &["`twin`", "same name"]);
        }
    }
    Ok(())
}

async fn bad_options_are_refused(rig: &Rig) -> Outcome {
    let (meeting, mut no_credit) = (rig.reserved_address()?, Limits::default());
    no_credit.credit_bytes = 0;
    let (builder, alone) = (|| rig.builder("a"), || Group::fixed(meeting.clone(), 0, 1));
    let twice = Probe::default().serve(Probe::default().serve(builder()));
    let mistakes = [
        (builder(), Group::fixed(meeting.clone(), 2, 2), "rank 2"),
        (builder(), Group::fixed(meeting.clone(), 0, 0), "size 0"),
        (builder(), Group::fixed("no address", 0, 1), "not an address"),
        (builder().blocking_threads(0), alone(), "blocking_threads"),
        (builder().silence_limit(Duration::ZERO), alone(), "silence_limit"),
        (builder().limits(no_credit), alone(), "credit_bytes"),
        (twice, alone(), "served twice"),
        (Builder::new("a"), alone(), "runtime"),
        (Builder::new("a").runtime(rig.runtime()), alone(), "transport"),
    ];
    for (builder, group, reason) in mistakes {
        fails_with(rig.start(builder, group).await, ErrorKind::Invalid, &[reason]);
    }
    // Neither does a start that is abandoned leave anything at the address.
    let abandoned = rig.start(builder(), Group::fixed(meeting.clone(), 0, 2));
    assert!(within(BRIEF, abandoned).await.is_none());
    let _worker = rig.start(builder(), alone()).await?;
    Ok(())
}

async fn taken_address_is_refused(rig: &Rig) -> Outcome {
    let [seat] = rig.seats();
    let first = rig.join(&seat, |builder| Probe::default().serve(builder)).await?;
    let taken = seat.meeting.address()?;
    let second = rig.start(rig.builder("b"), seat.group_at(taken.clone())).await;
    fails_with(second, ErrorKind::Io, &[&taken.to_string()]);
    assert_eq!(first.call("a", ECHO, 1).await?, 1);
    Ok(())
}

async fn two_groups_in_one_process(rig: &Rig) -> Outcome {
    let ((ours, [a, b]), (theirs, [other_a, other_b])) = (probed(rig).await?, probed(rig).await?);
    let reference = a.remote("b", MAKE, 7)?;
    reference.created().await?;
    assert_eq!((ours.made.get(), theirs.made.get(), count(&other_b, OWNED)), (1, 0, 0));
    fails_with(other_a.call(b.info(), ECHO, 1).await, ErrorKind::Stale, &[]);
    fails_with(other_a.call("b", READ, reference.clone()).await, ErrorKind::Invalid, &["belongs"]);
    for outcome in shut_down_all(&[&other_a, &other_b]).await {
        outcome?;
    }
    assert_eq!(reference.fetch().await?.value, 7);
    Ok(())
}

async fn roster_matches_the_start(rig: &Rig) -> Outcome {
    let workers = rig.workers::<3>(|builder| builder).await?;
    let all = Vec::from_iter(workers.iter().map(|worker| worker.info().clone()));
    let described = Vec::from_iter(all.iter().map(|member| (member.name(), member.rank())));
    assert_eq!(described, [("a", 0), ("b", 1), ("c", 2)]);
    for worker in &workers {
        assert_eq!(worker.roster(), all);
        assert_eq!((&worker.peer("b")?, &worker.peer(2)?), (&all[1], &all[2]));
        fails_with(worker.peer("nobody"), ErrorKind::UnknownWorker, &["nobody"]);
    }
    Ok(())
}

async fn descriptors_are_equal_everywhere(rig: &Rig) -> Outcome {
    const WITH_OWN: RemoteFn<WorkerInfo, [WorkerInfo; 3]> = RemoteFn::new("with_own");
    let [a, b, c] = rig
        .workers(|builder| {
            builder.serve(WITH_OWN, |cx, given| async move {
                Ok([given, cx.caller().clone(), cx.worker().info().clone()])
            })
        })
        .await?;
    let names = HashMap::from([(a.info(), "a"), (b.info(), "b"), (c.info(), "c")]);
    let returned = a.call("b", WITH_OWN, a.peer("c")?).await?;
    assert_eq!((names.len(), returned.each_ref().map(|info| names[info])), (3, ["c", "a", "b"]));
    Ok(())
}

async fn join_timeout_lists_the_missing(rig: &Rig) -> Outcome {
    let start = |seat: &Seat, timeout| {
        rig.start(rig.builder(&seat.name()), seat.group().join_timeout(timeout))
    };
    let [_, alone] = rig.seats();
    fails_with(start(&alone, BRIEF).await, ErrorKind::Timeout, &["rank 0"]);

    // The set-up needs `c` to have come before the timeout ends.
    for timeout in growing_timeouts() {
        let [a, _, c, _] = rig.seats();
        let (host, guest) = join(start(&a, 4 * timeout), start(&c, 4 * timeout)).await;
        let errors =
            [host, guest].map(|outcome| fails_with(outcome, ErrorKind::Timeout, &["missing"]));
        if errors.iter().all(|error| error.message().contains("rank 1, rank 3")) {
            break;
        }
        assert!(
            errors[0].message().contains("rank 1, rank 2, rank 3")
                || errors[1].message().contains("rank 0")
        );
    }
    Ok(())
}

//! Shutting down and starting again.

use futures_util::future::try_join_all;
use gradwire_core::{Address, ErrorKind, Result, Worker, join_all};

use super::probe::*;
use super::strangers::replay;
use super::training;
use crate::harness::{
    Case, Fault, Frames, Outcome, Rig, Seat, case, eventually, fails_with, family, usage,
};

pub(super) fn cases() -> Vec<Case> {
    family(
        "reinit",
        [
            case!(processes_meet_again_at_one_address, "STOP-10", "GROUP-1").with_process(rounds),
            case!(an_applicant_that_meets_a_stopping_host_tries_again, "STOP-10").with_tap(),
            case!(rounds_leave_no_thread_or_descriptor, "STOP-14"),
            case!(what_an_earlier_round_made_is_refused, "STOP-14"),
            case!(what_an_earlier_round_sent_is_refused, "STOP-14").with_faults(),
        ],
    )
}

/// The rig keeps no clone of the worker, which would keep what it has alive.
async fn start(rig: &Rig, probe: &Probe, seat: &Seat, meeting: &Address) -> Result<Worker> {
    let builder = training::serve(probe.serve(rig.builder(&seat.name())));
    builder.check_leaks(true).join(seat.group_at(meeting.clone())).await
}

async fn one_round(rig: &Rig, seat: &Seat, meeting: &Address, round: u64) -> Outcome {
    let probe = Probe::default();
    let worker = start(rig, &probe, seat, meeting).await?;
    let next = (seat.rank + 1) % worker.roster().len() as u32;
    let held = worker.remote(next, MAKE, round)?;
    assert_eq!(worker.call(0, READ, held.clone()).await?, round);
    training::step(&worker, next).await?;
    worker.shutdown().await?;
    assert_eq!((probe.made.get(), probe.freed.get()), (1, 1));
    let left = worker.snapshot().counts;
    assert!(left.values().all(|count| *count == 0), "{left:?}");
    Ok(())
}

async fn rounds(rig: &Rig, seat: Seat) -> Outcome {
    for round in 0..rig.size(6, 50) {
        one_round(rig, &seat, &seat.part.parse()?, round).await?;
    }
    Ok(())
}

async fn processes_meet_again_at_one_address(rig: &Rig) -> Outcome {
    let meeting = rig.reserved_address()?.to_string();
    let [a, b, c] = rig.seats().map(|seat| seat.playing(&meeting));
    let _others = (rig.process(&a)?, rig.process(&c)?);
    rounds(rig, b).await
}

/// The host of the round before may still have the address.
async fn an_applicant_that_meets_a_stopping_host_tries_again(rig: &Rig) -> Outcome {
    const JOIN: &str = "gradwire.group.join";
    for seats in [rig.seats::<2>(), rig.seats().map(Seat::open)] {
        rig.tap().answer_as_stopping(JOIN);
        let start = |seat: &Seat| rig.start(rig.builder(&seat.name()), seat.group());
        let workers = join_all(seats.iter().map(start)).await?;
        assert_eq!(workers[1].roster().len(), 2);
        assert_eq!(rig.tap().take_priorities(JOIN).len(), 2);
    }
    Ok(())
}

async fn rounds_leave_no_thread_or_descriptor(rig: &Rig) -> Outcome {
    let ([a, b], meeting) = (rig.seats(), rig.reserved_address()?);
    let both = async |round| {
        let rounds = [&a, &b].map(|seat| one_round(rig, seat, &meeting, round));
        try_join_all(rounds).await
    };
    // A runtime or a C library may start threads of its own, once, when it is first used.
    both(0).await?;
    let (threads, descriptors) = (usage::threads()?, usage::descriptors()?);
    for round in 1..rig.size(20, 100) {
        both(round).await?;
    }
    let is_back = || {
        usage::threads().is_ok_and(|now| now <= threads)
            && usage::descriptors().is_ok_and(|now| now <= descriptors)
    };
    eventually(&format!("{threads} threads and {descriptors} descriptors are left"), is_back).await
}

async fn what_an_earlier_round_made_is_refused(rig: &Rig) -> Outcome {
    let (seats, meeting, probe) = (rig.seats::<2>(), rig.reserved_address()?, Probe::default());
    let form = || join_all(seats.iter().map(|seat| start(rig, &probe, seat, &meeting)));
    let earlier = form().await?;
    let reference = earlier[0].remote("b", MAKE, 1)?;
    join_all(earlier.iter().map(Worker::shutdown)).await?;

    let later = form().await?;
    assert!(later[0].roster() != earlier[0].roster());
    fails_with(later[0].call(earlier[1].info(), ECHO, 1).await, ErrorKind::Stale, &[]);
    fails_with(later[0].call("b", READ, reference).await, ErrorKind::NotRunning, &[]);
    Ok(join_all(later.iter().map(Worker::shutdown)).await.map(drop)?)
}

async fn what_an_earlier_round_sent_is_refused(rig: &Rig) -> Outcome {
    let (seats, meeting, probe) = (rig.seats::<2>(), rig.reserved_address()?, Probe::default());
    let form = || join_all(seats.iter().map(|seat| start(rig, &probe, seat, &meeting)));
    let sent = rig.faults().on("b", Frames::All, Fault::Record, usize::MAX);
    let earlier = form().await?;
    earlier[1].call("a", MAKE, 1).await?;
    let recordings = sent.recordings();
    join_all(earlier.iter().map(Worker::shutdown)).await?;

    let later = form().await?;
    replay(rig, recordings, &meeting).await?;
    join_all(later.iter().map(Worker::shutdown)).await?;
    assert_eq!(probe.made.get(), 1);
    Ok(())
}

//! Groups in which any member may die, and only a side with a quorum goes on.

use futures_util::future::join;
use gradwire_core::{Builder, Error, ErrorKind, Result, Worker, join_all};

use super::probe::*;
use super::views::{agreed_on, join_behind};
use crate::harness::{
    Case, Firewall, Outcome, Policy, Rig, Seat, case, eventually, fails_with, family,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(halves_never_both_go_on_when_packets_are_dropped, "VIEW-8").needs_transport(),
        case!(halves_never_both_go_on_when_connections_are_refused, "VIEW-8").needs_transport(),
        case!(a_frozen_rank_0_is_dropped_and_told_so, "VIEW-9").with_process(outlive),
        case!(any_member_may_die, "VIEW-6"),
        case!(the_last_survivor_of_a_machine_needs_no_quorum, "VIEW-7")
            .with_process(probed_process),
        case!(leavers_need_no_quorum, "VIEW-7"),
        case!(one_that_gives_up_tells_those_who_may_lead, "VIEW-7"),
        case!(a_refusal_proves_nothing, "VIEW-8"),
        case!(one_of_two_that_are_parted_is_dropped, "VIEW-10").needs_transport(),
        case!(a_restarted_rank_0_is_invited, "VIEW-11"),
        case!(newcomers_join_through_any_member, "VIEW-11"),
        case!(it_does_not_mix_with_other_kinds, "VIEW-12"),
    ];
    family("elastic", cases)
}

async fn enter(rig: &Rig, seat: &Seat) -> Result<Worker> {
    rig.start(rig.builder(&seat.name()), seat.group()).await
}

async fn found<const N: usize>(rig: &Rig) -> Outcome<([Seat; N], [Worker; N])> {
    let seats = rig.seats().map(Seat::elastic);
    let workers = join_all(seats.iter().map(|seat| enter(rig, seat))).await?;
    Ok((seats, workers.try_into().expect("there is one for each seat")))
}

/// Why `worker` gets no further view.
async fn last_word(worker: &Worker) -> Result<()> {
    loop {
        worker.view().await?.ended().await;
    }
}

async fn any_member_may_die(rig: &Rig) -> Outcome {
    for (victim, expected) in ["bc", "ac", "ab"].into_iter().enumerate() {
        let mut workers = Vec::from(found::<3>(rig).await?.1);
        workers.remove(victim).stop();
        agreed_on(&[&workers[0], &workers[1]], expected).await?;
    }
    let (_, [a, b, c, d, e]) = found(rig).await?;
    a.stop();
    b.stop();
    agreed_on(&[&c, &d, &e], "cde").await.map(drop)
}

async fn the_last_survivor_of_a_machine_needs_no_quorum(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>().map(Seat::elastic);
    let processes = [rig.process(&seats[0])?, rig.process(&seats[1])?];
    let c = enter(rig, &seats[2]).await?;
    processes.iter().for_each(|process| process.kill());
    // Only Linux shows whether a process has ended.
    if cfg!(target_os = "linux") {
        return agreed_on(&[&c], "c").await.map(drop);
    }
    fails_with(last_word(&c).await, ErrorKind::NoQuorum, &[]);
    Ok(())
}

async fn leavers_need_no_quorum(rig: &Rig) -> Outcome {
    let (_, [a, b, c, d]) = found(rig).await?;
    join_all([a.shutdown(), b.shutdown()]).await?;
    c.abandon(&Error::new(ErrorKind::Failed, "no more data")).await;
    agreed_on(&[&d], "d").await.map(drop)
}

async fn one_that_gives_up_tells_those_who_may_lead(rig: &Rig) -> Outcome {
    let (_, [_a, b, c]) = found(rig).await?;
    b.abandon(&Error::new(ErrorKind::Failed, "no more data")).await;
    // The two have never called each other.
    eventually("c has had the goodbye", || c.is_gone(b.info())).await
}

/// A worker that is stopped refuses connections, while its process lives on.
async fn a_refusal_proves_nothing(rig: &Rig) -> Outcome {
    let (_, [a, b]) = found(rig).await?;
    a.stop();
    fails_with(last_word(&b).await, ErrorKind::NoQuorum, &["quorum", "1 of the group's 2"]);
    fails_with(b.barrier(None).await, ErrorKind::NoQuorum, &[]);
    b.serve_until_stopped().await?;

    let (_, [a, b]) = found(rig).await?;
    b.stop();
    agreed_on(&[&a], "a").await.map(drop)
}

async fn behind<const N: usize>(rig: &Rig, firewall: &Firewall) -> Outcome<[Worker; N]> {
    let seats = rig.seats::<N>().map(Seat::elastic);
    let workers = join_all(seats.iter().map(|seat| join_behind(rig, firewall, seat))).await?;
    // With a link between each two, all silences run at once.
    let pairs = workers.iter().flat_map(|worker| (0..N as u32).map(move |rank| (worker, rank)));
    join_all(pairs.map(|(worker, rank)| worker.call(rank, ECHO, 0))).await?;
    Ok(workers.try_into().expect("there is one for each seat"))
}

async fn halve(rig: &Rig, policy: Policy) -> Outcome {
    let firewall = Firewall::default();
    let [a, b, c, d] = behind(rig, &firewall).await?;
    firewall.part(&[0, 3], &[1, 2], policy);
    agreed_on(&[&a, &d], "ad").await?;
    for worker in [&b, &c] {
        fails_with(last_word(worker).await, ErrorKind::NoQuorum, &["2 of the group's 4"]);
    }
    assert_eq!(b.call("c", ECHO, 1).await?, 1, "plain calls need no view");
    Ok(())
}

async fn halves_never_both_go_on_when_packets_are_dropped(rig: &Rig) -> Outcome {
    halve(rig, Policy::Drop).await
}

async fn halves_never_both_go_on_when_connections_are_refused(rig: &Rig) -> Outcome {
    halve(rig, Policy::Reject).await
}

async fn outlive(rig: &Rig, seat: Seat) -> Outcome {
    let worker = rig.join(&seat, |builder| builder.silence_limit(SILENCE)).await?;
    rig.parent().send(&())?;
    rig.parent().send(&last_word(&worker).await)
}

async fn a_frozen_rank_0_is_dropped_and_told_so(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>().map(Seat::elastic);
    let process = rig.process(&seats[0])?;
    let brisk = |builder: Builder| builder.silence_limit(SILENCE);
    let (b, c) = join(rig.join(&seats[1], brisk), rig.join(&seats[2], brisk)).await;
    let (b, c) = (b?, c?);
    process.receive::<()>().await?;
    process.freeze();
    agreed_on(&[&b, &c], "bc").await?;
    process.thaw();
    fails_with(process.receive::<Result<()>>().await?, ErrorKind::NoQuorum, &["`a`"]);
    Ok(())
}

async fn one_of_two_that_are_parted_is_dropped(rig: &Rig) -> Outcome {
    let firewall = Firewall::default();
    let workers @ [a, b, c] = &behind(rig, &firewall).await?;
    let first = a.view().await?;
    firewall.part(&[1], &[2], Policy::Reject);
    first.broken().await;
    let is_b_kept = a.view().await?.members().contains(b.info());
    let (kept, dropped, expected) = if is_b_kept { (b, c, "ab") } else { (c, b, "ac") };
    agreed_on(&[&workers[0], kept], expected).await?;
    fails_with(last_word(dropped).await, ErrorKind::NoQuorum, &["could not reach"]);
    Ok(())
}

async fn a_restarted_rank_0_is_invited(rig: &Rig) -> Outcome {
    let (seats, [a, b, c]) = found(rig).await?;
    a.stop();
    let successor = enter(rig, &seats[0]).await?;
    agreed_on(&[&successor, &b, &c], "abc").await?;
    let d = enter(rig, &Seat { rank: 3, ..seats[0].clone() }).await?;
    agreed_on(&[&successor, &b, &c, &d], "abcd").await?;
    fails_with(enter(rig, &seats[1]).await, ErrorKind::Invalid, &["name or rank"]);
    Ok(())
}

async fn newcomers_join_through_any_member(rig: &Rig) -> Outcome {
    let (seats, address) = (rig.seats::<3>().map(Seat::elastic), rig.reserved_address()?);
    let (others, c) = join(
        join_all(seats[..2].iter().map(|seat| enter(rig, seat))),
        rig.join(&seats[2], |builder| builder.listen(address.clone())),
    )
    .await;
    let (others, c) = (others?, c?);
    others[0].stop();
    let through = async |seat: &Seat, meeting: &Seat| {
        let group = seat.group_at(meeting.meeting.clone()).seeds([address.clone()]);
        rig.start(rig.builder(&seat.name()), group).await
    };
    let d = through(&Seat { rank: 3, ..seats[0].clone() }, &seats[0]).await?;
    agreed_on(&[&others[1], &c, &d], "bcd").await?;
    // On another machine, where nobody looks for it.
    let [elsewhere] = rig.seats();
    let a = through(&seats[0], &elsewhere).await?;
    agreed_on(&[&a, &others[1], &c, &d], "abcd").await.map(drop)
}

async fn it_does_not_mix_with_other_kinds(rig: &Rig) -> Outcome {
    let ([_, seat], _workers) = found(rig).await?;
    let third = Seat { rank: 2, size: Some(3), ..seat };
    fails_with(enter(rig, &third).await, ErrorKind::Invalid, &["size 2, not 3"]);
    for other in [Seat { is_elastic: false, ..third.clone() }, third.open()] {
        fails_with(enter(rig, &other).await, ErrorKind::Invalid, &["mix", "is elastic"]);
    }
    Ok(())
}

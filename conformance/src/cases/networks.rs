//! Workers that nobody can dial, forwarded ports, and joins that have to wait.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures_util::future::{Either, join, join_all as all_outcomes, select};
use gradwire_core::{
    Address, Builder, Endpoint, Error, ErrorKind, Group, GroupEvent, MeetingPoint, Result, Runtime,
    Worker, async_trait, join_all,
};

use super::probe::*;
use super::routes::Steered;
use crate::harness::{
    Case, Fault, Outcome, Rig, Seat, case, eventually, fails_with, family, occupy_all_threads,
    within,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(a_waiting_join_says_for_whom, "NET-7").once(),
        case!(a_dialler_that_dies_is_found_dead, "NET-4").with_process(dialler),
        case!(frozen_brokers_are_not_held_against_a_dialler, "NET-3").with_process(broker),
        case!(a_dialler_that_computes_is_not_dead, "NET-1", "FAULT-15").with_process(busy_dialler),
        case!(a_dialler_dials_back, "NET-1"),
        case!(a_dialler_joins_through_any_member, "NET-1"),
        case!(a_dialler_outlives_a_broken_link, "NET-1").with_faults(),
        case!(two_diallers_fail_with_the_cause, "NET-2"),
        case!(many_diallers_meet_and_shut_down, "NET-2"),
        case!(the_next_broker_takes_over, "NET-3"),
        case!(a_dialler_that_has_left_is_known_to_have, "NET-4"),
        case!(who_must_listen_cannot_only_dial, "NET-5").once(),
        case!(ports_are_forwarded, "NET-6").needs_ports(),
    ];
    family("networks", cases.map(Case::needs_transport))
}

/// A probe's functions, on a worker that only dials if its rank is one of `diallers`.
fn configure(probe: &Probe, diallers: &[u32], rank: u32, builder: Builder) -> Builder {
    let builder = probe.serve(builder);
    if diallers.contains(&rank) { builder.dial_only() } else { builder }
}

async fn a_dialler_dials_back(rig: &Rig) -> Outcome {
    let (seats, probe) = (rig.seats::<3>(), Probe::default());
    let start = |seat| rig.join(seat, |builder| configure(&probe, &[2], seat.rank, builder));
    let workers = all_outcomes(seats.iter().map(start)).await;
    let workers = workers.into_iter().collect::<Outcome<Vec<_>>>()?;
    assert_eq!(join_all((0..20).map(|_| workers[1].call("c", WHO, ()))).await?, ["c"; 20]);
    assert_eq!(workers[2].call("b", WHO, ()).await?, "b");
    assert_eq!(workers[2].call("c", WHO, ()).await?, "c");

    // It has never heard of a visitor.
    let group = Group::visit(seats[0].meeting.clone()).named(seats[0].group_name());
    let visitor = rig.builder("visitor").join(group).await?;
    assert_eq!(visitor.call("c", WHO, ()).await?, "c");
    Ok(visitor.shutdown().await?)
}

/// Says when it has joined, with every thread of its runtime taken for longer than the silence limit.
async fn busy_dialler(rig: &Rig, seat: Seat) -> Outcome {
    let _worker = rig.join(&seat, |builder| Probe::default().serve(builder).dial_only()).await?;
    rig.parent().receive::<()>().await?;
    let _busy = occupy_all_threads(&*rig.runtime());
    rig.parent().send(&())?;
    within(2 * SILENCE, std::future::pending::<()>()).await;
    Ok(())
}

async fn a_dialler_that_computes_is_not_dead(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let process = rig.process(&c)?;
    let start = |seat| rig.join(seat, |builder| builder.silence_limit(SILENCE));
    let (a, b) = join(start(&a), start(&b)).await;
    process.send(&a.map(drop)?)?;
    process.receive::<()>().await?;
    assert_eq!(b?.call("c", ECHO, 1).await?, 1);
    Ok(())
}

/// The leader has to welcome one whose only link is to a high rank.
async fn a_dialler_joins_through_any_member(rig: &Rig) -> Outcome {
    let seats = rig.seats::<6>().map(Seat::elastic);
    let door = rig.reserved_address()?;
    let start = |seat: &Seat| {
        let builder = rig.builder(&seat.name()).silence_limit(AMPLE);
        rig.start(if seat.rank == 5 { builder.listen(door.clone()) } else { builder }, seat.group())
    };
    let members = join_all(seats.iter().map(start)).await?;
    let late = Seat { rank: 6, ..seats[0].clone() };
    let builder = Probe::default().serve(rig.builder("late")).dial_only().silence_limit(AMPLE);
    let newcomer = rig.start(builder, late.group_at(door)).await?;
    assert_eq!(members[1].call("late", WHO, ()).await?, "late");
    for worker in [&newcomer].into_iter().chain(members.iter().rev()) {
        worker.shutdown().await?;
    }
    Ok(())
}

async fn a_dialler_outlives_a_broken_link(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let workers = rig.group(3, |rank, builder| configure(&probe, &[2], rank, builder)).await?;
    for (caller, name) in workers.iter().zip(["a", "b"]) {
        assert_eq!(caller.call("c", ECHO, 1).await?, 1);
        let _noise = rig.faults().on_request(name, "echo", Fault::Rewrite(|it| it.fill(0xee)), 1);
        fails_with(caller.call("c", ECHO, 2).await, ErrorKind::Connection, &["was lost"]);
        assert_eq!(caller.call("c", ECHO, 3).await?, 3);
    }
    Ok(())
}

async fn two_diallers_fail_with_the_cause(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let workers = rig.group(3, |rank, builder| configure(&probe, &[1, 2], rank, builder)).await?;
    let [a, b, c] = &workers[..] else { unreachable!() };
    let words = ["`b`", "`c`", "both only dial"];
    for (caller, callee) in [(b, c.info()), (c, b.info())] {
        for outcome in every_form(caller, callee, ECHO, 1).await {
            assert!(!fails_with(outcome, ErrorKind::Invalid, &words).may_have_run());
        }
        let both = [b.info().clone(), c.info().clone()];
        fails_with(caller.barrier_among(&both, None).await, ErrorKind::Invalid, &words);
        assert!(!caller.is_gone(callee));
        assert_eq!(a.call(callee, ECHO, 2).await?, 2);
    }
    Ok(())
}

/// So many would otherwise meet along a tree.
async fn many_diallers_meet_and_shut_down(rig: &Rig) -> Outcome {
    let (probe, diallers) = (Probe::default(), Vec::from_iter(1..12));
    for kind in [|seat| seat, Seat::elastic] {
        let seats = Vec::from_iter(rig.many_seats(12).into_iter().map(kind));
        let start = |seat: &Seat| {
            let builder = configure(&probe, &diallers, seat.rank, rig.builder(&seat.name()));
            rig.start(builder, seat.group())
        };
        let workers = join_all(seats.iter().map(start)).await?;
        let gathered = join_all(workers.iter().map(|worker| worker.all_gather(1, None))).await?;
        assert!(gathered.iter().all(|values| values.len() == 12));
        if seats[0].is_elastic {
            for worker in workers.iter().rev() {
                worker.shutdown().await?;
            }
        } else {
            join_all(workers.iter().map(Worker::shutdown)).await?;
        }
    }
    Ok(())
}

async fn the_next_broker_takes_over(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let workers = rig.group(4, |rank, builder| configure(&probe, &[3], rank, builder)).await?;
    workers[0].abandon(&Error::new(ErrorKind::Failed, "it gives up")).await;
    assert_eq!(workers[2].call("d", WHO, ()).await?, "d");
    Ok(())
}

async fn broker(rig: &Rig, seat: Seat) -> Outcome {
    rig.join(&seat, |builder| builder).await.map(drop)
}

/// They go silent together, as with their machine, and the caller finds that out sooner than the dialler could.
async fn frozen_brokers_are_not_held_against_a_dialler(rig: &Rig) -> Outcome {
    let (seats, probe) = (rig.seats::<5>(), Probe::default());
    let (brokers, seats) = seats.split_at(3);
    let processes = brokers.iter().map(|seat| rig.process(seat)).collect::<Outcome<Vec<_>>>()?;
    let start = |seat: &Seat| {
        let builder = configure(&probe, &[4], seat.rank, rig.builder(&seat.name()));
        rig.start(builder.silence_limit(SILENCE), seat.group())
    };
    let workers = join_all(seats.iter().map(start)).await?;
    join_all((0..3u32).map(|rank| workers[0].snapshot_of(rank))).await?;
    processes.iter().for_each(|process| process.freeze());
    assert_eq!(workers[0].call("e", WHO, ()).await?, "e");
    Ok(())
}

async fn dialler(rig: &Rig, seat: Seat) -> Outcome {
    rig.join(&seat, Builder::dial_only).await.map(drop)
}

async fn a_dialler_that_dies_is_found_dead(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let process = rig.process(&c)?;
    let start = |seat| rig.join(seat, |builder| builder.silence_limit(SILENCE));
    let (a, b) = join(start(&a), start(&b)).await;
    let (a, b) = (a?, b?);
    let (mut events, dead) = (a.events(), a.peer("c")?);
    process.kill();
    fails_with(b.call("c", ECHO, 1).await, ErrorKind::Connection, &["`c`", "dead", "only dials"]);
    assert_eq!(events.next().await, Some(GroupEvent::Died(dead)));
    Ok(())
}

async fn a_dialler_that_has_left_is_known_to_have(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let configure = |rank, builder| configure(&probe, &[2], rank, builder).silence_limit(AMPLE);
    let workers = rig.group(3, configure).await?;
    workers[2].abandon(&Error::new(ErrorKind::Failed, "no more data")).await;
    let words = ["`c`", "has shut down", "no more data"];
    fails_with(workers[1].call("c", ECHO, 1).await, ErrorKind::Connection, &words);
    Ok(())
}

async fn who_must_listen_cannot_only_dial(rig: &Rig) -> Outcome {
    let ([host, guest], builder) = (rig.seats(), || rig.builder("a").dial_only());
    let mistakes = [
        (builder(), host.group(), "hosts the meeting point"),
        (builder(), guest.clone().open().group().admitting_newcomers(), "admits others"),
        (builder().advertise("a.b"), guest.group(), "`advertise`"),
        (builder().listen(host.meeting.host_at.clone()), guest.group(), "`listen`"),
    ];
    for (builder, group, reason) in mistakes {
        fails_with(rig.start(builder, group).await, ErrorKind::Invalid, &[reason, "only dial"]);
    }
    Ok(())
}

/// Each worker is known by a port that leads to its own, which cannot be dialled.
async fn ports_are_forwarded(rig: &Rig) -> Outcome {
    let mut inside = Vec::new();
    for _ in 0..3 {
        inside.push(rig.reserved_address()?.host_and_port().ok_or("it has no port")?.1);
    }
    let on_loopback = |port| Endpoint::Ip(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    for host_knows_its_port in [true, false] {
        let mut joins = Vec::new();
        for seat in rig.seats::<3>() {
            let (ports, own) = (inside.clone(), inside[seat.rank as usize]);
            let connect = move |to: &Endpoint| {
                let outside = usize::from(to.socket_addr()?.port());
                let port = ports.get(outside.wrapping_sub(1));
                Ok(on_loopback(*port.ok_or(io::ErrorKind::ConnectionRefused)?))
            };
            let listen = move |at: &Endpoint| {
                assert_eq!(*at, on_loopback(own));
                Ok(at.clone())
            };
            let transport = Steered { scheme: "steered", inner: rig.transport()?, listen, connect };
            let builder = Builder::new(seat.name()).runtime(rig.runtime()).transport(transport);
            let (builder, own) = (Probe::default().serve(builder), format!("127.0.0.1:{own}"));
            joins.push(if seat.rank == 0 && !host_knows_its_port {
                rig.start(builder, seat.group_at(own))
            } else {
                let outside = format!("127.0.0.1:{}", seat.rank + 1);
                let builder = builder.listen(own.parse()?).advertise(outside);
                rig.start(builder, seat.group_at("127.0.0.1:1"))
            });
        }
        let workers = join_all(joins).await?;
        for (caller, callee) in [(1, "a"), (1, "c"), (2, "b"), (0, "c")] {
            assert_eq!(workers[caller].call(callee, WHO, ()).await?, callee);
        }
        join_all(workers.iter().map(Worker::shutdown)).await?;
    }
    Ok(())
}

/// A meeting point that never says where rank 0 is.
struct Unknown;

#[async_trait]
impl MeetingPoint for Unknown {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Err(Error::new(ErrorKind::Connection, "no such pod yet"))
    }
}

async fn a_waiting_join_says_for_whom(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats();
    let start = |seat: &Seat| rig.start(rig.builder(&seat.name()), seat.group());
    let lost = Box::pin(rig.start(rig.builder("lost"), b.group_at(Unknown)));
    let late = async {
        for (who, says) in [
            ("`a` (rank 0)", "missing are rank 1"),
            ("`c` (rank 2)", "missing are rank 1"),
            ("`lost` (rank 1)", "missing is rank 0, its host: no such pod yet"),
        ] {
            let is_it =
                |line: &str| line.contains(&format!("{who} has waited")) && line.contains(says);
            eventually(&format!("{who} says {says:?}"), || rig.logs().lines().any(is_it)).await?;
        }
        Outcome::Ok(start(&b).await?)
    };
    let group = Box::pin(join(join_all([start(&a), start(&c)]), late));
    match select(group, lost).await {
        Either::Left(((early, late), _)) => late.and(Ok(early?)).map(drop),
        Either::Right((joined, _)) => Err(format!("{joined:?}").into()),
    }
}

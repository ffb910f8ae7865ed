//! Views, and the barriers of a group whose members come and go.

use futures_util::FutureExt;
use futures_util::future::join_all as all_outcomes;
use gradwire_core::{Builder, Error, ErrorKind, Group, Result, View, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Firewall, Outcome, Policy, Rig, Seat, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(a_fixed_group_has_one, "VIEW-1"),
        case!(each_change_makes_one_that_all_share, "VIEW-2"),
        case!(a_newcomer_ends_a_barrier_for_all, "VIEW-3"),
        case!(a_leaver_ends_a_barrier_for_all, "VIEW-3"),
        case!(barriers_go_on_without_rank_0, "VIEW-4"),
        case!(an_open_group_keeps_two_that_are_parted, "VIEW-5").needs_transport(),
        case!(a_large_one_meets_without_the_links_that_are_lost, "VIEW-5").needs_transport(),
    ];
    family("views", cases)
}

pub(super) fn names(view: &View) -> String {
    view.members().iter().map(|member| member.name()).collect()
}

/// Waits until each of `workers` has the view of those named `expected`, and checks that it is one.
pub(super) async fn agreed_on(workers: &[&Worker], expected: &str) -> Outcome<Vec<View>> {
    let reach = async |worker: &&Worker| loop {
        let view = worker.view().await?;
        if names(&view) == expected {
            return Ok(view);
        }
        view.ended().await;
    };
    let views = join_all(workers.iter().map(reach)).await?;
    let same =
        |view: &View| (view.number(), view.members()) == (views[0].number(), views[0].members());
    assert!(views.iter().all(same), "{views:?}");
    let gathered = join_all(workers.iter().map(|worker| worker.all_gather((), None))).await?;
    assert!(gathered.into_iter().all(|all| all.into_keys().collect::<String>() == expected));
    Ok(views)
}

/// Starts a worker whose traffic passes `firewall`.
pub(super) async fn join_behind(rig: &Rig, firewall: &Firewall, seat: &Seat) -> Result<Worker> {
    let builder = Builder::new(seat.name()).runtime(rig.runtime()).silence_limit(SILENCE);
    let builder = builder.transport(firewall.wrap(seat.rank, rig.transport()?));
    rig.start(Probe::default().serve(builder), seat.group()).await
}

async fn open_group<const N: usize>(rig: &Rig, seats: &[Seat]) -> Outcome<[Worker; N]> {
    let joins = seats[..N].iter().map(|seat| rig.start(rig.builder(&seat.name()), seat.group()));
    Ok(join_all(joins).await?.try_into().expect("there is one for each seat"))
}

fn says(error: Error, words: &str) {
    fails_with(Err::<(), _>(error), ErrorKind::Connection, &[words]);
}

async fn a_fixed_group_has_one(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>();
    let [a, b, c] = open_group(rig, &seats).await?;
    let views = agreed_on(&[&a, &b, &c], "abc").await?;
    let visit = Group::visit(seats[0].meeting.clone()).named(seats[0].group_name());
    let visitor = rig.start(rig.builder("visitor"), visit).await?;
    fails_with(visitor.view().await, ErrorKind::Invalid, &["visitor"]);
    visitor.shutdown().await?;
    views[0].check()?;

    c.stop();
    for (worker, view) in [&a, &b].into_iter().zip(&views) {
        says(view.broken().await, "`c`");
        fails_with(worker.view().await, ErrorKind::Connection, &["`c`"]);
    }
    fails_with(views[2].check(), ErrorKind::NotRunning, &[]);
    Ok(())
}

async fn each_change_makes_one_that_all_share(rig: &Rig) -> Outcome {
    let seats = rig.seats::<4>().map(Seat::open);
    let [a, b, c] = open_group(rig, &seats).await?;
    let first = agreed_on(&[&a, &b, &c], "abc").await?.remove(1);
    let d = rig.join(&seats[3], |builder| builder).await?;
    says(first.ended().await, "`d` (rank 3) has joined");
    let second = agreed_on(&[&a, &b, &c, &d], "abcd").await?.remove(1);

    a.shutdown().await?;
    says(second.ended().await, "`a` (rank 0) has left");
    let third = agreed_on(&[&b, &c, &d], "bcd").await?.remove(0);
    assert!(first.number() < second.number() && second.number() < third.number());
    assert!(second.broken().now_or_never().is_none(), "nobody has died");

    d.stop();
    says(third.broken().await, "`d`");
    says(second.broken().await, "`d`");
    agreed_on(&[&b, &c], "bc").await?;
    assert!(first.broken().now_or_never().is_none(), "the dead one was not in it");
    Ok(())
}

async fn a_newcomer_ends_a_barrier_for_all(rig: &Rig) -> Outcome {
    let seats = rig.seats::<4>().map(Seat::open);
    let [a, b, c] = open_group(rig, &seats).await?;
    agreed_on(&[&a, &b, &c], "abc").await?;
    let mut early = Box::pin(b.barrier(None));
    assert!((&mut early).now_or_never().is_none());
    let d = rig.join(&seats[3], |builder| builder).await?;
    let late = all_outcomes([&a, &c, &d].map(|worker| worker.barrier(None))).await;
    for outcome in late.into_iter().chain([early.await]) {
        fails_with(outcome, ErrorKind::Connection, &["`d` (rank 3) has joined"]);
    }
    join_all([&a, &b, &c, &d].map(|worker| worker.barrier(None))).await?;
    sync_all(&[a, b, c, d]).await
}

async fn a_leaver_ends_a_barrier_for_all(rig: &Rig) -> Outcome {
    let [a, b, c] = open_group(rig, &rig.seats::<3>().map(Seat::open)).await?;
    agreed_on(&[&a, &b, &c], "abc").await?;
    let mut early = Box::pin(a.sync(None));
    assert!((&mut early).now_or_never().is_none());
    c.shutdown().await?;
    for outcome in [early.await, b.sync(None).await] {
        fails_with(outcome, ErrorKind::Connection, &["`c`"]);
    }
    sync_all(&[a, b]).await
}

async fn barriers_go_on_without_rank_0(rig: &Rig) -> Outcome {
    let [a, b, c, d] = open_group(rig, &rig.seats::<4>().map(Seat::open)).await?;
    a.stop();
    agreed_on(&[&b, &c, &d], "bcd").await?;
    d.stop();
    agreed_on(&[&b, &c], "bc").await?;
    assert_eq!([&b, &c].map(|worker| worker.roster().len()), [2, 2]);
    sync_all(&[b, c]).await
}

async fn an_open_group_keeps_two_that_are_parted(rig: &Rig) -> Outcome {
    let (firewall, seats) = (Firewall::default(), rig.seats::<3>().map(Seat::open));
    let workers = join_all(seats.iter().map(|seat| join_behind(rig, &firewall, seat))).await?;
    let [a, b, c] = &workers[..] else { unreachable!() };
    let views = agreed_on(&[a, b, c], "abc").await?;
    firewall.part(&[1], &[2], Policy::Reject);
    fails_with(b.call("c", ECHO, 1).await, ErrorKind::Connection, &[]);
    says(views[1].broken().await, "`c`");
    join_all(workers.iter().map(|worker| worker.barrier(None))).await?;
    fails_with(b.view().await, ErrorKind::Connection, &["`c`"]);
    assert_eq!(a.view().await?.number(), views[0].number());
    assert_eq!(a.call("c", ECHO, 2).await?, 2);
    Ok(())
}

async fn a_large_one_meets_without_the_links_that_are_lost(rig: &Rig) -> Outcome {
    let (firewall, seats) = (Firewall::default(), rig.seats::<12>().map(Seat::open));
    let workers = join_all(seats.iter().map(|seat| join_behind(rig, &firewall, seat))).await?;
    let views = agreed_on(&Vec::from_iter(&workers), "abcdefghijkl").await?;
    firewall.part(&[1, 3, 5, 7, 9, 11], &[2, 4, 6, 8, 10], Policy::Reject);
    fails_with(workers[1].call("c", ECHO, 1).await, ErrorKind::Connection, &[]);
    says(views[0].ended().await, "cannot reach each other");
    let gathered = join_all(workers.iter().map(|worker| worker.all_gather((), None))).await?;
    assert!(gathered.iter().all(|all| all.len() == workers.len()));
    Ok(())
}

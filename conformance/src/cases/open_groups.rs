//! Groups whose members come and go.

use std::collections::BTreeSet;

use futures_util::future::join;
use gradwire_core::{ErrorKind, GroupEvent, Result, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, Seat, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(open_members_come_one_by_one, "GROUP-10"),
            case!(open_members_come_all_at_once, "GROUP-10"),
            case!(open_member_leaves_alone, "GROUP-11"),
            case!(open_changes_are_seen_in_one_order, "GROUP-11"),
            case!(open_and_fixed_do_not_mix, "GROUP-12"),
            case!(open_member_dies_and_returns, "GROUP-19").with_process(probed_process),
            case!(open_member_freezes_and_is_replaced, "GROUP-19").with_process(probed_process),
        ],
    )
}

fn names(worker: &Worker) -> String {
    worker.roster().iter().map(|member| member.name()).collect()
}

async fn enter(rig: &Rig, seat: &Seat) -> Result<Worker> {
    rig.start(Probe::default().serve(rig.builder(&seat.name())), seat.group()).await
}

async fn open_members_come_one_by_one(rig: &Rig) -> Outcome {
    let (seats, mut members) = (rig.seats::<4>().map(Seat::open), Vec::<Worker>::new());
    for seat in &seats {
        let newcomer = enter(rig, seat).await?;
        for member in &members {
            assert_eq!(member.call(seat.name(), WHO, ()).await?, seat.name());
            assert_eq!(newcomer.call(member.info().name(), WHO, ()).await?, member.info().name());
        }
        members.push(newcomer);
    }
    fails_with(enter(rig, &seats[2]).await, ErrorKind::Invalid, &["name or rank"]);
    Ok(())
}

async fn open_members_come_all_at_once(rig: &Rig) -> Outcome {
    let seats = rig.seats::<6>().map(Seat::open);
    let members = join_all(seats.iter().rev().map(|seat| enter(rig, seat))).await?;
    for member in &members {
        let answers = join_all((0..6).map(|rank| member.call(rank, WHO, ()))).await?;
        assert_eq!([answers.concat(), names(member)], ["abcdef"; 2]);
    }
    Ok(())
}

async fn open_member_leaves_alone(rig: &Rig) -> Outcome {
    let seats = rig.seats::<4>().map(Seat::open);
    let members = join_all(seats.iter().map(|seat| enter(rig, seat))).await?;
    let [a, b, c, d] = &members[..] else { unreachable!() };
    let held = c.remote("b", MAKE, 1)?;
    held.created().await?;
    c.shutdown().await?;
    assert_eq!([a, b, d].map(names), ["abd"; 3]);
    assert_eq!(count(b, HOLDERS), 0);
    fails_with(b.call("c", ECHO, 1).await, ErrorKind::UnknownWorker, &[]);

    // The others can do without the host too.
    a.shutdown().await?;
    assert_eq!([b, d].map(names), ["bd"; 2]);
    assert_eq!(b.call("d", WHO, ()).await?, "d");
    d.shutdown().await?;
    assert_eq!(names(b), "b");
    Ok(b.shutdown().await?)
}

async fn open_changes_are_seen_in_one_order(rig: &Rig) -> Outcome {
    let seats = rig.seats::<7>().map(Seat::open);
    let watchers = join_all(seats[..3].iter().map(|seat| enter(rig, seat))).await?;
    let subscriptions = Vec::from_iter(watchers.iter().map(Worker::events));
    join_all(seats[3..].iter().map(|seat| async { enter(rig, seat).await?.shutdown().await }))
        .await?;
    let mut histories = BTreeSet::new();
    for mut events in subscriptions {
        let (mut history, mut present) = (Vec::new(), BTreeSet::new());
        while history.len() < 8 {
            let event = events.next().await.ok_or("the events have ended")?;
            assert!(match &event {
                GroupEvent::Joined(member) => present.insert(member.clone()),
                GroupEvent::Left(member) => present.remove(member),
                _ => false,
            });
            history.push(format!("{event:?}"));
        }
        histories.insert(history);
    }
    assert_eq!(histories.len(), 1, "{histories:#?}");
    assert!(watchers.iter().all(|watcher| names(watcher) == "abc"));
    Ok(())
}

async fn open_and_fixed_do_not_mix(rig: &Rig) -> Outcome {
    let [host, guest] = rig.seats();
    let guests = async {
        fails_with(enter(rig, &guest.clone().open()).await, ErrorKind::Invalid, &["mix"]);
        fails_with(
            enter(rig, &Seat { size: Some(3), ..guest.clone() }).await,
            ErrorKind::Invalid,
            &["size"],
        );
        enter(rig, &guest).await
    };
    let (a, b) = join(enter(rig, &host), guests).await;
    assert_eq!((a?.call("b", ECHO, 1).await?, names(&b?).as_str()), (1, "ab"));
    fails_with(enter(rig, &guest.open()).await, ErrorKind::Invalid, &["mix"]);

    let [host, guest] = rig.seats();
    let _host = enter(rig, &host.open()).await?;
    fails_with(enter(rig, &guest).await, ErrorKind::Invalid, &["mix"]);
    Ok(())
}

async fn open_member_dies_and_returns(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>().map(Seat::open);
    let (_a, b) = (enter(rig, &seats[0]).await?, enter(rig, &seats[1]).await?);
    let mut events = b.events();
    let process = rig.process(&seats[2])?;
    let Some(GroupEvent::Joined(first)) = events.next().await else { panic!("nobody has joined") };
    let reference = b.remote("c", MAKE, 1)?;
    reference.created().await?;

    process.kill();
    let _successor = rig.process(&seats[2])?;
    assert_eq!(events.next().await, Some(GroupEvent::Died(first.clone())));
    let Some(GroupEvent::Joined(second)) = events.next().await else { panic!("nobody has joined") };
    assert!(second != first && b.peer("c")? == second);
    assert_eq!(b.remote("c", MAKE, 2)?.fetch().await?.value, 2);
    fails_with(reference.fetch().await, ErrorKind::Stale, &["`c`"]);
    fails_with(b.call("c", READ, reference).await, ErrorKind::Stale, &["`c`"]);
    eventually("the predecessor is known to be gone", || b.is_gone(&first)).await
}

/// The successor hears of this death only after it has joined.
async fn open_member_freezes_and_is_replaced(rig: &Rig) -> Outcome {
    let seats = rig.seats::<3>().map(Seat::open);
    let a = rig.join(&seats[0], |builder| builder.silence_limit(SILENCE)).await?;
    let b = enter(rig, &seats[1]).await?;
    let mut events = b.events();
    let process = rig.process(&seats[2])?;
    assert!(matches!(events.next().await, Some(GroupEvent::Joined(_))));
    let reference = b.remote("c", MAKE, 1)?;
    reference.created().await?;

    process.freeze();
    let _successor = enter(rig, &seats[2]).await?;
    // Changes take turns, so by the end of this one every member has been told of the death.
    let _d = enter(rig, &Seat { rank: 3, ..seats[2].clone() }).await?;
    assert_eq!(names(&a), "abcd");
    fails_with(b.call("c", READ, reference).await, ErrorKind::Stale, &["`c`"]);
    Ok(())
}

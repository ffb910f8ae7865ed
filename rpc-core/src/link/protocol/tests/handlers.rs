//! The callee's side of flow control: which handlers may start, under budgets that links share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Wake;

use super::pair::*;

struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// Room for `count` handlers of empty messages, of each priority.
fn room_for(count: usize) -> Limits {
    let bytes = count * cost(0) as usize;
    Limits { handler_bytes: bytes, nested_bytes: bytes, ..tight() }
}

#[test]
fn replies_find_their_calls_in_any_order() {
    let (mut a, mut b) = pair(Limits::default());
    let ids = [1, 2, 3].map(|size| a.call(TopLevel, size));
    exchange(&mut a, &mut b);
    for id in [2, 3, 1] {
        assert!(a.outcome(id).is_none());
        b.reply(id, 10 * b.request(id).payload.len());
        exchange(&mut a, &mut b);
    }
    assert_eq!(ids.map(|id| a.outcome(id).unwrap().unwrap().payload.len()), [10, 20, 30]);
    assert!(a.session.is_idle() && b.session.is_idle());
}

#[test]
fn top_level_requests_wait_for_the_budget_in_order() {
    let (mut a, mut b) = pair(room_for(2));
    (0..4).for_each(|_| _ = a.call(TopLevel, 0));
    exchange(&mut a, &mut b);
    assert_eq!((b.started(), b.session.has_waiting_requests()), (vec![1, 2], true));
    b.reply(2, 0);
    assert_eq!(b.started(), [1, 2, 3]);

    // A request that arrives when there is room again does not pass one that has been waiting.
    b.session.reply(1, Ok(message(0)));
    a.call(TopLevel, 0);
    a.send_to(&mut b);
    assert_eq!(b.started(), [1, 2, 3, 4]);
}

#[test]
fn the_budget_comes_back_however_a_request_ends() {
    let ends: [fn(&mut End, &mut End, u64); 3] = [
        |_, b, id| b.reply(id, 0),
        |_, b, id| b.session.reply(id, Err(Error::new(ErrorKind::Failed, "no"))),
        |a, _, id| a.cancel(id),
    ];
    let (mut a, mut b) = pair(room_for(2));
    // One keeps running, so that the others cannot start as their link's only one.
    a.call(TopLevel, 0);
    for end in ends.repeat(2) {
        let id = a.call(TopLevel, 0);
        exchange(&mut a, &mut b);
        assert_eq!(b.started().last(), Some(&id));
        end(&mut a, &mut b, id);
    }
}

#[test]
fn a_full_lane_holds_up_no_other() {
    let (mut a, mut b) = pair(tight());
    let _running_and_waiting = [(); 2].map(|()| a.call(TopLevel, LARGE));
    exchange(&mut a, &mut b);
    let others = [(TopLevel, 0), (Nested, 0), (Nested, LARGE), (Control, 0), (Control, LARGE)];
    for (priority, size) in others {
        let id = a.call(priority, size);
        exchange(&mut a, &mut b);
        assert_eq!(b.started().last(), Some(&id));
    }
    assert!(!b.started().contains(&2));
}

#[test]
fn nested_requests_over_the_budget_are_refused_rather_than_kept() {
    let (mut a, mut b) = pair(room_for(1));
    a.call(Nested, LARGE);
    // More than the credit would last for, if refusals kept theirs.
    for _ in 0..5 {
        let id = a.call(Nested, LARGE);
        exchange(&mut a, &mut b);
        assert_eq!(a.failure(id), Some((ErrorKind::Overloaded, false)));
    }
    b.reply(1, 0);
    let id = a.call(Nested, LARGE);
    exchange(&mut a, &mut b);
    assert_eq!(b.started(), [1, id]);
}

#[test]
fn links_share_the_budget_and_wake_each_other() {
    let frees: [fn(&mut End); 2] = [|link| link.reply(1, 0), End::close];
    for free in frees {
        let (budgets, wakes) = (Arc::new(Budgets::new(room_for(2))), Arc::new(Wakes(0.into())));
        let (mut first, mut second) = (End::connecting(&budgets), End::connecting(&budgets));
        second.waker = wakes.clone().into();
        for (link, calls) in [(&mut first, 1), (&mut second, 2)] {
            let mut caller = End::open(tight());
            (0..calls).for_each(|_| _ = caller.call(TopLevel, 0));
            caller.send_to(link);
        }
        assert_eq!((second.started(), wakes.0.load(SeqCst)), (vec![1], 0));
        free(&mut first);
        assert_eq!(wakes.0.load(SeqCst), 1);
        second.step(|_, _| ());
        assert_eq!(second.started(), [1, 2]);
    }
}

#[test]
fn each_link_may_have_one_handler_whatever_the_others_hold() {
    let budgets = Arc::new(Budgets::new(room_for(1)));
    let links = [(); 3].map(|()| {
        let (mut caller, mut link) = (End::open(tight()), End::connecting(&budgets));
        (0..2).for_each(|_| _ = caller.call(TopLevel, 0));
        caller.send_to(&mut link);
        link
    });
    assert_eq!(links.each_ref().map(End::started), [[1]; 3]);
}

/// How many requests of `size` start while nobody reads their replies of `reply_size`.
fn served_unread(priority: Priority, size: usize, reply_size: usize) -> usize {
    let (mut a, mut b) = (End::open(Limits::default()), End::open(tight()));
    // The caller is not told of its credit, so it stays within that of one request at a time.
    for id in 1..=20 {
        a.call(priority, size);
        a.send_to(&mut b);
        if b.started().last() != Some(&id) {
            exchange(&mut a, &mut b);
            b.step(|_, _| ());
            assert_eq!(b.started().last(), Some(&id), "reading the replies does not help");
            return id as usize - 1;
        }
        b.reply(id, reply_size);
    }
    20
}

#[test]
fn a_caller_that_does_not_read_gets_no_more_top_level_replies() {
    // The backlog is four times the credit, 1 MiB.
    assert_eq!(served_unread(TopLevel, 0, 60 * KIB), 18);
    assert_eq!(served_unread(TopLevel, LARGE, 300 * KIB), 4);
    assert_eq!(served_unread(Nested, 0, 300 * KIB), 20);
}

#[test]
fn a_few_unsent_replies_hold_up_nothing_however_large() {
    assert_eq!(served_unread(TopLevel, LARGE, 2 * MIB), 2);
    assert_eq!(served_unread(TopLevel, 0, 300 * KIB), 17);
}

#[test]
fn requests_that_the_services_hold_back_keep_later_ones_under_their_peers_credit() {
    let limits = Limits { handler_bytes: 4 * MIB, ..tight() };
    let ((mut a, mut b), backlog) = (pair(limits), crate::kernel::backlog::Backlog::default());
    let replies = backlog.of("f", &limits);
    for _ in 0..4 {
        let id = a.call(TopLevel, 0);
        a.send_to(&mut b);
        b.session.reply(id, Ok(Message { backlog: Some(replies.clone()), ..message(MIB) }));
    }
    let mut held = Box::pin(replies.room(TopLevel, MIB));
    assert!(futures_util::FutureExt::now_or_never(&mut held).is_none());
    let later = a.call(TopLevel, 0);
    a.send_to(&mut b);
    assert!(!b.started().contains(&later));
    drop(held);
    b.step(|_, _| ());
    assert!(b.started().contains(&later));
}

//! The caller's side of flow control: what waits for credit, and when credit comes back.

use std::sync::Arc;
use std::time::Duration;

use super::pair::FrameType::{Chunk, Credit, Request as RequestFrame};
use super::pair::*;

/// The ids of the requests that `end` sends now.
fn requests(end: &mut End) -> Vec<u64> {
    let sent = frames(&end.write_all()).into_iter();
    sent.filter(|(frame_type, _)| *frame_type == RequestFrame).map(|(_, id)| id).collect()
}

#[test]
fn nothing_leaves_before_the_handshake() {
    let mut a = End::connecting(&Arc::new(Budgets::new(tight())));
    let ids = [Control, TopLevel, Nested].map(|priority| a.call(priority, 1));
    assert!(!a.session.has_output());
    a.session.open(CREDIT, Duration::ZERO);
    assert_eq!(requests(&mut a), ids);
}

#[test]
fn the_credit_is_the_peers_and_is_spent_to_the_byte() {
    let credit = 3 * cost(LARGE) as usize;
    for (credit, sent) in [(credit, 3), (credit - 1, 2)] {
        let mut a = End::connecting(&Arc::new(Budgets::new(Limits::default())));
        let mut b = End::open(Limits { credit_bytes: credit, ..tight() });
        a.session.open(credit, Duration::ZERO);
        (0..4).for_each(|_| _ = a.call(TopLevel, LARGE));
        assert_eq!(a.send_to(&mut b).len(), 2 * sent);
    }
}

#[test]
fn credit_comes_back_when_a_handler_starts() {
    let (mut a, mut b) = pair(tight());
    let ids = [(); 4].map(|()| a.call(TopLevel, LARGE));
    assert_eq!(a.send_to(&mut b), [(RequestFrame, 1), (Chunk, 1), (RequestFrame, 2), (Chunk, 2)]);
    assert_eq!((b.started(), b.send_to(&mut a)), (vec![1], vec![(Credit, cost(LARGE))]));
    assert_eq!((a.send_to(&mut b), a.reliefs), (vec![(RequestFrame, 3), (Chunk, 3)], 1));
    assert_eq!(b.send_to(&mut a), []);
    for id in ids {
        b.reply(id, 0);
        exchange(&mut a, &mut b);
    }
    assert_eq!(b.started(), ids);
    assert_all_credit_is_back(&mut a, &mut b);
}

#[test]
fn credit_for_small_requests_comes_back_a_quarter_at_a_time() {
    let (mut a, mut b) = pair(Limits { credit_bytes: CREDIT, ..Limits::default() });
    let size = CREDIT / 16 - cost(0) as usize;
    for call in 1..=40 {
        a.call(TopLevel, size);
        a.send_to(&mut b);
        let due = (call % 4 == 0).then_some((Credit, CREDIT as u64 / 4));
        assert_eq!(b.send_to(&mut a), Vec::from_iter(due));
    }
    assert_eq!(b.started().len(), 40);
}

#[test]
fn a_request_larger_than_the_credit_passes_alone_and_in_its_turn() {
    let (mut a, mut b) = pair(Limits { credit_bytes: CREDIT, ..Limits::default() });
    for id in [LARGE, 2 * CREDIT, LARGE].map(|size| a.call(TopLevel, size)) {
        assert_eq!(a.send_to(&mut b), [(RequestFrame, id), (Chunk, id)]);
        b.send_to(&mut a);
    }
    assert_eq!(b.started(), [1, 2, 3]);
}

#[test]
fn each_lane_has_its_own_credit() {
    let lanes = [(TopLevel, 60 * KIB), (TopLevel, LARGE), (Nested, 60 * KIB), (Nested, LARGE)];
    let mut a = End::open(tight());
    for (priority, size) in lanes {
        let ids = [(); 5].map(|()| a.call(priority, size));
        assert_eq!(requests(&mut a), ids[..CREDIT / cost(size) as usize]);
    }
}

#[test]
fn control_requests_need_no_credit_and_get_none_back() {
    let (mut a, mut b) = pair(Limits { queue_bytes: 1, ..tight() });
    let ids = [(); 8].map(|()| a.call(Control, LARGE));
    a.send_to(&mut b);
    assert_eq!((b.started(), b.send_to(&mut a)), (ids.to_vec(), vec![]));
}

#[test]
fn a_full_queue_refuses_calls_unless_their_caller_blocks() {
    let mut a = End::open(Limits { queue_bytes: 2 * cost(LARGE) as usize, ..tight() });
    (0..4).for_each(|_| _ = a.call(TopLevel, LARGE));
    let error = a.send(request(TopLevel, message(LARGE))).unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Overloaded, false));
    a.send(Request { patient: true, ..request(TopLevel, message(LARGE)) }).unwrap();
    let small = a.call(TopLevel, 1);
    assert_eq!(requests(&mut a), [small, 1, 2]);
}

#[test]
fn there_is_room_until_a_credits_worth_is_queued() {
    let (mut a, mut b) = pair(tight());
    let room = [(); 5].map(|()| {
        a.call(TopLevel, LARGE);
        a.session.has_room()
    });
    assert_eq!(room, [true, true, true, true, false]);
    exchange(&mut a, &mut b);
    assert!(a.session.has_room());
}

#[test]
fn a_request_over_the_callees_limits_is_refused_and_its_credit_comes_back() {
    let many = |size| {
        let buffers = vec![Buffer::from_vec(vec![0u8; size]); 3];
        Message { buffers, ..message(0) }
    };
    let mut a = End::open(tight());
    let mut b = End::open(Limits { message_bytes: CREDIT, buffers: 2, ..tight() });
    for message in [message(2 * MIB), many(1), many(LARGE / 2)] {
        let id = a.send(request(TopLevel, message)).unwrap();
        exchange(&mut a, &mut b);
        assert_eq!(a.failure(id), Some((ErrorKind::LimitExceeded, false)));
    }
    assert_eq!(b.started(), [0; 0]);
    assert_all_credit_is_back(&mut a, &mut b);
}

#[test]
fn a_reply_over_the_callers_limits_fails_its_call_alone() {
    let (mut a, mut b) = (End::open(Limits { message_bytes: KIB, ..tight() }), End::open(tight()));
    for size in [2 * KIB, 2 * MIB, KIB] {
        let id = a.call(TopLevel, 0);
        exchange(&mut a, &mut b);
        b.reply(id, size);
        exchange(&mut a, &mut b);
        let expected = (size > KIB).then_some((ErrorKind::LimitExceeded, true));
        assert_eq!((a.outcome(id).is_some(), a.failure(id)), (true, expected));
    }
}

#[test]
fn writes_are_held_back_only_under_load_and_only_until_one_is_full() {
    let mut a = End::open(Limits::default());
    let written = Vec::from_iter((1..=100).filter(|_| {
        a.call(TopLevel, 0);
        a.session.should_write() && !a.write_all().is_empty()
    }));
    assert_eq!(written, [1, 2, 3, 4, 100]);
}

#[test]
fn a_ping_comes_back_with_its_time_and_unread_answers_do_not_pile_up() {
    let mut a = End::connecting(&Arc::new(Budgets::new(Limits::default())));
    let (mut b, age) = (End::open(Limits::default()), Duration::from_micros(1234));
    a.session.open(Limits::default().credit_bytes, Duration::from_millis(40));
    assert!(a.session.fit_window(age, age));
    let ping = a.write_all();
    b.read(&ping.repeat(10_000)).unwrap();
    b.send_to(&mut a);
    assert_eq!(a.pongs, [age; 256]);
}

//! Calls that are given up, at each stage of their way, and deadlines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::AbortHandle;

use super::pair::ErrorKind::{Cancelled, Timeout};
use super::pair::FrameType::{Cancel, Chunk, Credit, Request as RequestFrame};
use super::pair::*;

#[test]
fn before_the_handshake_nothing_is_sent() {
    let mut a = End::connecting(&Arc::new(Budgets::new(tight())));
    let id = a.call(TopLevel, 1);
    a.cancel(id);
    a.session.open(CREDIT, Duration::ZERO);
    assert_eq!((a.failure(id), a.session.has_output()), (Some((Cancelled, false)), false));
}

#[test]
fn waiting_for_credit_it_makes_way_for_the_next() {
    let mut a = End::open(tight());
    let [_, blocked, next] = [LARGE, 2 * CREDIT, LARGE].map(|size| a.call(TopLevel, size));
    a.write_all();
    assert!(!a.session.has_room());
    a.cancel(blocked);
    assert_eq!((a.failure(blocked), a.session.has_room()), (Some((Cancelled, false)), true));
    assert_eq!(frames(&a.write_all()), [(RequestFrame, next), (Chunk, next)]);
}

#[test]
fn cleared_but_never_sent_it_is_no_longer_outstanding() {
    let (mut a, mut b) = pair(tight());
    let [unsent, next] = [CREDIT, LARGE].map(|size| a.call(TopLevel, size));
    a.cancel(unsent);
    assert_eq!(a.failure(unsent), Some((Cancelled, false)));
    assert_eq!(a.send_to(&mut b), [(RequestFrame, next), (Chunk, next)]);
    b.reply(next, 0);
    assert_all_credit_is_back(&mut a, &mut b);
}

#[test]
fn partly_sent_it_is_abandoned_and_its_credit_comes_back() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, 2 * MIB);
    assert_eq!(a.send_batch_to(&mut b), [(RequestFrame, id), (Chunk, id)]);
    a.cancel(id);
    assert_eq!((a.failure(id), a.send_to(&mut b)), (Some((Cancelled, false)), vec![(Cancel, id)]));
    assert_eq!((b.started(), b.decoder.expects_more()), (vec![], false));
    assert_eq!(b.send_to(&mut a), [(Credit, cost(2 * MIB))]);
    assert_all_credit_is_back(&mut a, &mut b);
}

#[test]
fn the_stream_of_an_abandoned_request_carries_the_next() {
    for priority in [TopLevel, Nested, Control] {
        let (mut a, mut b) = pair(Limits::default());
        let [abandoned, next] = [2 * MIB, MIB].map(|size| a.call(priority, size));
        a.send_batch_to(&mut b);
        a.cancel(abandoned);
        exchange(&mut a, &mut b);
        assert_eq!(b.started(), [next]);
        assert_same(b.request(next), &message(MIB));
    }
}

/// The two ends number their calls apart, and control requests share the replies' stream.
#[test]
fn a_reply_with_the_same_id_is_not_taken_for_the_request() {
    let (mut a, mut b) = pair(tight());
    let (ours, theirs) = (a.call(Control, 0), b.call(TopLevel, 0));
    assert_eq!(ours, theirs);
    exchange(&mut a, &mut b);
    a.reply(theirs, 2 * MIB);
    a.send_batch_to(&mut b);
    a.cancel(ours);
    exchange(&mut a, &mut b);
    assert_eq!(b.aborted(), [ours]);
    assert_same(&b.outcome(theirs).unwrap().unwrap(), &message(2 * MIB));
}

#[test]
fn waiting_for_a_handler_it_never_starts_and_its_credit_comes_back() {
    let (mut a, mut b) = pair(tight());
    let [running, waiting] = [(); 2].map(|()| a.call(TopLevel, LARGE));
    exchange(&mut a, &mut b);
    a.cancel(waiting);
    assert_eq!(a.failure(waiting), Some((Cancelled, true)));
    a.send_to(&mut b);
    assert_eq!(b.send_to(&mut a), [(Credit, cost(LARGE))]);
    b.reply(running, 0);
    assert_eq!(b.started(), [running]);
    assert_all_credit_is_back(&mut a, &mut b);
}

#[test]
fn about_to_start_its_handler_is_turned_away() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, 0);
    a.cancel(id);
    let (bytes, mut effects) = (a.write_all(), Vec::new());
    b.decoder.spare()[..bytes.len()].copy_from_slice(&bytes);
    b.decoder.advance(bytes.len());
    while let Some(inbound) = b.decoder.next().unwrap() {
        b.session.receive(inbound, &mut effects).unwrap();
    }
    assert!(matches!(effects[..], [Effect::Start { .. }]));
    assert!(!b.session.attach(id, AbortHandle::new_pair().0) && b.session.is_idle());
}

#[test]
fn running_its_handler_is_aborted_and_its_reply_is_not_sent() {
    for size in [0, LARGE] {
        let (mut a, mut b) = pair(Limits::default());
        let [cancelled, _other] = [(); 2].map(|()| a.call(TopLevel, size));
        exchange(&mut a, &mut b);
        a.cancel(cancelled);
        a.send_to(&mut b);
        assert_eq!((a.failure(cancelled), b.aborted()), (Some((Cancelled, true)), vec![cancelled]));
        b.reply(cancelled, 0);
        assert_eq!(b.send_to(&mut a), []);
    }
}

#[test]
fn crossing_its_reply_it_stays_cancelled() {
    for size in [0, 2 * MIB] {
        let (mut a, mut b) = pair(tight());
        let id = a.call(TopLevel, LARGE);
        exchange(&mut a, &mut b);
        b.reply(id, size);
        let under_way = b.write_batch();
        a.cancel(id);
        a.read(&under_way).unwrap();
        assert_all_credit_is_back(&mut a, &mut b);
        assert_eq!((a.failure(id), b.aborted()), (Some((Cancelled, true)), vec![]));
    }
}

#[test]
fn after_its_end_nothing_happens() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, 0);
    exchange(&mut a, &mut b);
    b.reply(id, 0);
    exchange(&mut a, &mut b);
    a.cancel(id);
    assert!(a.outcome(id).unwrap().is_ok() && !a.session.has_output());
}

fn call_until(end: &mut End, deadline: Instant, size: usize) -> u64 {
    end.send(Request { deadline: Some(deadline), ..request(TopLevel, message(size)) }).unwrap()
}

#[test]
fn calls_expire_at_their_deadlines_and_no_earlier() {
    let ((mut a, mut b), start) = (pair(Limits::default()), Instant::now());
    let at = |seconds| start + Duration::from_secs(seconds);
    let [late, early] = [20, 10].map(|seconds| call_until(&mut a, at(seconds), 0));
    let endless = a.call(TopLevel, 0);
    exchange(&mut a, &mut b);
    for (id, deadline) in [(early, at(10)), (late, at(20))] {
        assert_eq!(a.session.first_deadline(), Some(deadline));
        a.expire(deadline - Duration::from_nanos(1));
        assert_eq!(a.failure(id), None);
        a.expire(deadline);
        assert_eq!((a.failure(id), a.send_to(&mut b)), (Some((Timeout, true)), vec![(Cancel, id)]));
    }
    assert_eq!((a.session.first_deadline(), b.aborted()), (None, vec![late, early]));
    assert!(a.outcome(endless).is_none());
}

#[test]
fn a_call_that_expires_in_the_queue_has_not_run() {
    let (mut a, deadline) = (End::open(tight()), Instant::now());
    a.call(TopLevel, CREDIT);
    a.write_all();
    let id = call_until(&mut a, deadline, LARGE);
    a.expire(deadline);
    assert_eq!((a.failure(id), a.reliefs), (Some((Timeout, false)), 1));
    assert!(!a.session.has_output());
}

#[test]
fn the_deadlines_of_calls_that_have_ended_are_dropped() {
    let ((mut a, mut b), early) = (pair(Limits::default()), Instant::now());
    let late = early + Duration::from_secs(1);
    let open = call_until(&mut a, late, 0);
    let answered = [(); 2].map(|()| call_until(&mut a, early, 0));
    exchange(&mut a, &mut b);
    answered.into_iter().for_each(|id| b.reply(id, 0));
    exchange(&mut a, &mut b);
    assert_eq!(a.session.first_deadline(), Some(late));
    a.expire(late);
    assert_eq!(
        (answered.map(|id| a.failure(id)), a.failure(open)),
        ([None; 2], Some((Timeout, true)))
    );
}

//! Heartbeats, goodbyes, and links that end with work under way.

use std::time::Duration;

use super::pair::ErrorKind::Connection;
use super::pair::FrameType::{Chunk, Goodbye, Heartbeat, Reply, Request as RequestFrame};
use super::pair::*;

#[test]
fn a_heartbeat_is_sent_only_when_nothing_else_is() {
    let (mut a, mut b) = pair(tight());
    a.session.heartbeat();
    a.session.heartbeat();
    assert_eq!(a.send_to(&mut b), [(Heartbeat, 0)]);
    let id = a.call(TopLevel, LARGE);
    a.session.heartbeat();
    assert_eq!(a.send_to(&mut b), [(RequestFrame, id), (Chunk, id)]);
}

#[test]
fn the_goodbye_follows_every_queued_reply() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, 0);
    exchange(&mut a, &mut b);
    b.reply(id, MIB);
    b.session.drain(None);
    assert_eq!(b.send_to(&mut a), [(Reply, id), (Chunk, id), (Chunk, id), (Goodbye, 0)]);
    assert!(a.outcome(id).unwrap().is_ok() && a.goodbye.is_some());
}

#[test]
fn the_goodbye_waits_for_control_handlers_and_no_others() {
    let (mut a, mut b) = pair(tight());
    let [_, _, control] = [TopLevel, Nested, Control].map(|priority| a.call(priority, 0));
    exchange(&mut a, &mut b);
    b.session.drain(None);
    assert_eq!((b.send_to(&mut a), b.session.has_output()), (vec![], true));
    b.reply(control, 0);
    assert_eq!(b.send_to(&mut a), [(Reply, control), (Goodbye, 0)]);
}

#[test]
fn the_first_cause_of_leaving_stands() {
    let (mut a, mut b) = pair(tight());
    for cause in ["first", "second"] {
        a.session.drain(Some(Error::new(ErrorKind::Failed, cause)));
    }
    a.send_to(&mut b);
    assert_eq!(b.goodbye.flatten().unwrap().message(), "first");
}

#[test]
fn nothing_follows_the_goodbye() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, 0);
    exchange(&mut a, &mut b);
    b.session.drain(None);
    assert!(!b.session.fill(&mut Batch::default()), "the goodbye has yet to be written");
    b.session.heartbeat();
    b.reply(id, 0);
    b.call(Control, 0);
    b.session.drain(None);
    let mut batch = Batch::default();
    assert!(b.session.fill(&mut batch) && batch.is_empty());
}

#[test]
fn closing_fails_every_call_and_says_which_may_have_run() {
    let mut a = End::open(Limits { credit_bytes: 4 * MIB, ..tight() });
    let sent = [0, LARGE].map(|size| a.call(TopLevel, size));
    a.write_all();
    let partly_sent = a.call(TopLevel, 2 * MIB);
    a.write_batch();
    let [cleared, waiting, behind] = [MIB, MIB, LARGE].map(|size| a.call(TopLevel, size));
    a.close();
    assert_eq!(sent.map(|id| a.failure(id)), [Some((Connection, true)); 2]);
    let unsent = [partly_sent, cleared, waiting, behind];
    assert_eq!(unsent.map(|id| a.failure(id)), [Some((Connection, false)); 4]);
    assert!(a.session.is_idle() && !a.session.has_output() && a.reliefs == 1);
}

/// Giving up one call must not clear the next, which would then seem to have been sent.
#[test]
fn closing_sends_none_of_the_small_calls_that_were_waiting() {
    let mut a = End::open(tight());
    (0..4).for_each(|_| _ = a.call(TopLevel, 60 * KIB));
    let waiting = [60 * KIB, 0].repeat(8).into_iter().map(|size| a.call(TopLevel, size));
    let waiting = Vec::from_iter(waiting);
    a.close();
    assert!(waiting.into_iter().all(|id| a.failure(id) == Some((Connection, false))));
}

#[test]
fn closing_aborts_handlers_and_starts_none() {
    let (mut a, mut b) = pair(tight());
    let [running, _waiting] = [(); 2].map(|()| a.call(TopLevel, 0));
    exchange(&mut a, &mut b);
    b.close();
    assert_eq!((b.started(), b.aborted()), (vec![running], vec![running]));
    b.reply(running, 0);
    assert!(b.session.is_idle() && !b.session.has_output());
}

#[test]
fn a_closed_session_takes_no_call_and_no_request() {
    let (mut a, mut b) = pair(tight());
    b.close();
    b.session.open(CREDIT, Duration::ZERO);
    b.session.drain(None);
    let error = b.send(request(Control, message(0))).unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (Connection, false));
    a.call(Control, 0);
    a.send_to(&mut b);
    assert_eq!((b.started(), b.send_to(&mut a)), (vec![], vec![]));
}

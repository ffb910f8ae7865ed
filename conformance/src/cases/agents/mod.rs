//! The contract of [`RpcAgent`](gradwire_core::RpcAgent), rule by rule, with no worker above it.

mod bare;

use std::sync::Arc;
use std::thread;

use gradwire_core::{
    Completion, Contact, Departure, ErrorKind, Incarnation, Priority, Request, WorkerInfo,
};

use self::bare::{Bare, ECHO, FAIL, HOLD, SEND_ON_DROP, agents};
use super::probe::{BRIEF, growing_timeouts};
use crate::harness::{Case, Counter, Outcome, Rig, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(request_arrives_once, "A1"),
        case!(request_never_reaches_a_successor, "A1"),
        case!(agent_does_not_take_itself_for_a_peer, "A1").needs_transport(),
        case!(every_call_is_completed, "A2"),
        case!(callback_is_dropped_when_its_call_is_given_up, "A3"),
        case!(waiting_callbacks_hold_up_no_higher_priority, "A4"),
        case!(each_end_reports_the_others_end_once, "A5"),
        case!(peer_that_is_gone_stays_gone, "A5").needs_transport(),
        case!(callback_is_never_polled_inside_send, "A6"),
        case!(callbacks_and_completions_may_use_the_agent, "A6"),
    ];
    family("agent", cases.map(Case::with_tap))
}

async fn request_arrives_once(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    for (from, to) in [(&a, &b), (&b, &a), (&a, &a)] {
        assert_eq!(from.call(to, ECHO).outcome().await?.payload, from.info().name().as_bytes());
    }
    assert_eq!((a.callback.started.get(), b.callback.started.get()), (2, 1));
    Ok(())
}

async fn request_never_reaches_a_successor(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    // It had the name, the rank and the address that `b` has now.
    let (name, rank) = (b.info().name(), b.info().rank());
    let predecessor = WorkerInfo::new(name, rank, Incarnation(!b.info().incarnation().0))?;
    a.agent.add_contact(Contact::new(predecessor.clone(), b.contact.addresses.clone()));
    let outcome = a.send(Request::new(predecessor, bare::message(ECHO))).outcome().await;
    fails_with(outcome, ErrorKind::Connection, &[]);
    assert_eq!(b.callback.started.get(), 0);
    a.call(&b, ECHO).outcome().await?;
    Ok(())
}

/// A joining worker may have been given the very port at which it looks for the meeting point.
async fn agent_does_not_take_itself_for_a_peer(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    fails_with(a.agent.introduce(&a.contact.addresses[0]).await, ErrorKind::Connection, &[]);
    assert_eq!(a.agent.introduce(&b.contact.addresses[0]).await?.worker, *b.info());
    Ok(())
}

async fn every_call_is_completed(rig: &Rig) -> Outcome {
    let [a, b, c] = agents(rig).await?;
    fails_with(a.call(&b, FAIL).outcome().await, ErrorKind::Failed, &["on purpose"]);
    let deadline = rig.runtime().now() + BRIEF;
    let mut hasty = Request::new(a.info().clone(), bare::message(HOLD));
    hasty.deadline = Some(deadline);
    fails_with(a.send(hasty).outcome().await, ErrorKind::Timeout, &[]);
    assert!(rig.runtime().now() >= deadline, "it has timed out early");

    let (mut cancelled, stopped, broken) = (a.call(&b, HOLD), a.call(&b, HOLD), a.call(&c, HOLD));
    b.callback.held.reached(2).await;
    c.callback.held.reached(1).await;
    cancelled.cancel();
    assert!(fails_with(cancelled.outcome().await, ErrorKind::Cancelled, &[]).may_have_run());
    c.agent.stop();
    assert!(fails_with(broken.outcome().await, ErrorKind::Connection, &[]).may_have_run());
    a.agent.stop();
    assert!(fails_with(stopped.outcome().await, ErrorKind::NotRunning, &[]).may_have_run());
    fails_with(a.call(&b, ECHO).outcome().await, ErrorKind::NotRunning, &[]);
    Ok(())
}

async fn callback_is_dropped_when_its_call_is_given_up(rig: &Rig) -> Outcome {
    let [a, b, c] = agents(rig).await?;
    let (mut cancelled, _loses_its_link) = (a.call(&b, HOLD), c.call(&b, HOLD));
    b.callback.held.reached(2).await;
    assert_eq!(b.callback.dropped.get(), 0);
    cancelled.cancel();
    b.callback.dropped.reached(1).await;
    c.agent.stop();
    b.callback.dropped.reached(2).await;

    // The set-up needs a callback to start before its call expires.
    for timeout in growing_timeouts().take_while(|_| b.callback.held.get() == 2) {
        let mut request = Request::new(b.info().clone(), bare::message(HOLD));
        request.deadline = Some(rig.runtime().now() + timeout);
        fails_with(a.send(request).outcome().await, ErrorKind::Timeout, &[]);
    }
    b.callback.dropped.reached(3).await;
    Ok(())
}

async fn waiting_callbacks_hold_up_no_higher_priority(rig: &Rig) -> Outcome {
    let [a, b, c] = bare::agents_with(rig, |config| {
        let limits = &mut config.limits;
        (limits.credit_bytes, limits.handler_bytes, limits.nested_bytes) = (256 << 10, 1, 1);
    })
    .await?;
    let send = |to: &Bare, priority, kind| {
        let mut request = Request::new(to.info().clone(), bare::message(kind));
        (request.priority, request.message.payload) = (priority, vec![0; 32 << 10]);
        a.send(request)
    };
    // Twice as many as there is credit for.
    let top_level = [(); 16].map(|()| send(&b, Priority::TopLevel, HOLD));
    b.callback.held.reached(1).await;
    for priority in [Priority::Nested, Priority::Control] {
        send(&b, priority, ECHO).outcome().await?;
    }

    let others = [Priority::Nested, Priority::Control].map(|priority| send(&c, priority, HOLD));
    c.callback.held.reached(2).await;
    if let Err(error) = send(&c, Priority::Nested, ECHO).outcome().await {
        assert_eq!(error.kind(), ErrorKind::Overloaded, "{error}");
    }
    send(&c, Priority::Control, ECHO).outcome().await?;
    assert!(!top_level.iter().chain(&others).any(|call| call.is_finished()));
    Ok(())
}

async fn each_end_reports_the_others_end_once(rig: &Rig) -> Outcome {
    let [a, leaving_callee, leaving_caller, dying_callee, dying_caller] = agents(rig).await?;
    for (callee, caller) in [(&leaving_callee, &leaving_caller), (&dying_callee, &dying_caller)] {
        a.call(callee, ECHO).outcome().await?;
        caller.call(&a, ECHO).outcome().await?;
    }
    let ends = [
        (leaving_callee, true),
        (leaving_caller, true),
        (dying_callee, false),
        (dying_caller, false),
    ];
    let mut expected = Vec::new();
    for (peer, leaves) in ends {
        if leaves {
            peer.agent.leave(None).await;
        }
        peer.agent.stop();
        expected.push((peer.info().clone(), leaves));
        eventually("its end is reported", || a.departures().len() >= expected.len()).await?;
        // Finding it gone again is no further departure.
        fails_with(a.call(&peer, ECHO).outcome().await, ErrorKind::Connection, &[]);
        let reported = a.departures().into_iter();
        let reported = reported.map(|(peer, how)| (peer, matches!(how, Departure::Left(_))));
        assert_eq!(Vec::from_iter(reported), expected);
    }
    Ok(())
}

async fn peer_that_is_gone_stays_gone(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    b.call(&a, ECHO).outcome().await?;
    b.agent.stop();
    eventually("its end is reported", || a.departures().len() == 1).await?;
    // To `a` this is a worker that it took for dead, and that has woken.
    let woken = Bare::start(rig, b.config.clone()).await?;
    woken.agent.add_contact(a.contact.clone());
    fails_with(woken.call(&a, ECHO).outcome().await, ErrorKind::Connection, &["dead"]);
    assert_eq!((a.callback.started.get(), a.departures().len()), (1, 1));
    Ok(())
}

async fn callback_is_never_polled_inside_send(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    // The second time, the way is open already.
    for to in [&a, &a, &b, &b] {
        a.call(to, ECHO).outcome().await?;
    }
    // The runtime has no use of this thread, so only `send` could poll anything on it.
    for callee in [a, b] {
        let threads = callee.callback.threads.lock();
        assert!(threads.len() == 2 && !threads.contains(&thread::current().id()));
    }
    Ok(())
}

/// With a lock of the agent held, each of these would wait for itself.
async fn callbacks_and_completions_may_use_the_agent(rig: &Rig) -> Outcome {
    let [a, b] = agents(rig).await?;
    let followed_up = Counter::new();
    let send_with_follow_up = |kind| {
        let (agent, to, done) = (Arc::clone(&a.agent), b.info().clone(), followed_up.clone());
        let follow_up = Completion::new(move |_| {
            let completion = Completion::new(move |_| _ = done.add());
            agent.send(Request::new(to, bare::message(ECHO)), completion);
        });
        a.agent.send(Request::new(b.info().clone(), bare::message(kind)), follow_up)
    };
    send_with_follow_up(ECHO);
    followed_up.reached(1).await;

    let cancelled = send_with_follow_up(SEND_ON_DROP);
    b.callback.sending_on_drop.reached(1).await;
    cancelled.cancel();
    followed_up.reached(2).await;
    a.callback.started.reached(1).await;

    send_with_follow_up(SEND_ON_DROP);
    b.callback.sending_on_drop.reached(2).await;
    b.agent.stop();
    followed_up.reached(3).await;
    Ok(())
}

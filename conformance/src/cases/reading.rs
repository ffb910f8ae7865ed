//! Callers that read their own replies, handlers that write theirs, and what else must go on meanwhile.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use futures_util::FutureExt;
use gradwire_core::{Destination, Error, ErrorKind, RemoteFn, Worker};
use serde::{Deserialize, Deserializer, Serialize};

use super::probe::*;
use crate::harness::{Case, Counter, Outcome, Rig, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(a_caller_decodes_its_own_reply_unless_told_not_to, "CALL-43"),
        case!(the_link_goes_on_when_its_caller_stops_reading, "CALL-43"),
        case!(a_blocking_handlers_thread_encodes_its_reply, "CALL-44"),
    ];
    family("calls", cases.map(Case::needs_transport))
}

/// Notes the thread that decodes it.
#[derive(Default, Serialize, Deserialize)]
struct Witness(
    #[serde(serialize_with = "nothing", deserialize_with = "this_thread")] Option<ThreadId>,
);

fn nothing<S: serde::Serializer>(_: &Option<ThreadId>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_unit()
}

fn this_thread<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ThreadId>, D::Error> {
    <()>::deserialize(deserializer).map(|()| Some(thread::current().id()))
}

const WITNESS: RemoteFn<(), Witness> = RemoteFn::new("witness");

/// Polling lasts so long that a slow machine does not end it.
async fn pair(rig: &Rig, probe: &Probe) -> Outcome<[Worker; 2]> {
    rig.workers(|builder| {
        let builder = probe.serve(builder).polling(BRIEF);
        builder.serve(WITNESS, |_, ()| async { Ok(Witness::default()) })
    })
    .await
}

/// Calls until this thread has read a reply itself.
async fn take_link(caller: &Worker) -> Outcome {
    let here = Some(thread::current().id());
    while caller.call("b", WITNESS, ()).await?.0 != here {}
    Ok(())
}

async fn a_caller_decodes_its_own_reply_unless_told_not_to(rig: &Rig) -> Outcome {
    struct Wakes(Counter);
    impl std::task::Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.add();
        }
    }
    let probe = Probe::default();
    let [a, _b] = pair(rig, &probe).await?;
    take_link(&a).await?;
    let elsewhere = a.call("b", WITNESS, ()).in_background().await?;
    assert_ne!(elsewhere.0, Some(thread::current().id()));

    take_link(&a).await?;
    let (mut call, wakes) = (a.call("b", HOLD, 1).in_background(), Counter::new());
    let waker = Arc::new(Wakes(wakes.clone())).into();
    assert!(call.poll_unpin(&mut std::task::Context::from_waker(&waker)).is_pending());
    probe.started.reached(1).await;
    assert_eq!(wakes.get(), 0);
    probe.gate.open();
    wakes.reached(1).await;
    assert_eq!(call.now_or_never().transpose()?, Some(1));
    Ok(())
}

async fn the_link_goes_on_when_its_caller_stops_reading(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let [a, b] = pair(rig, &probe).await?;

    take_link(&a).await?;
    let unattended = a.call("b", ECHO, 1);
    eventually("a call that is never polled has ended", || unattended.is_finished()).await?;

    take_link(&a).await?;
    assert!(a.call("b", HOLD, 0).now_or_never().is_none());
    assert_ne!(a.call("b", WITNESS, ()).await?.0, Some(thread::current().id()));

    take_link(&a).await?;
    fails_with(a.call("b".within(BRIEF), HOLD, 2).await, ErrorKind::Timeout, &[]);
    probe.gate.open();

    take_link(&a).await?;
    assert_eq!(b.call("a", ECHO, 3).await?, 3);

    take_link(&a).await?;
    assert_eq!(a.call("b", RELAY, (vec![0], 4)).await?, 4);

    take_link(&a).await?;
    b.abandon(&Error::new(ErrorKind::Failed, "it gives up")).await;
    eventually("its goodbye has been read", || a.is_gone(b.info())).await
}

async fn a_blocking_handlers_thread_encodes_its_reply(rig: &Rig) -> Outcome {
    /// Leaves with the thread that has made it, and arrives as whether that one has encoded it.
    #[derive(Serialize, Deserialize)]
    struct Made(#[serde(serialize_with = "is_here", deserialize_with = "if_so")] Option<ThreadId>);
    fn is_here<S: serde::Serializer>(maker: &Option<ThreadId>, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bool(*maker == Some(thread::current().id()))
    }
    fn if_so<'de, D: Deserializer<'de>>(from: D) -> Result<Option<ThreadId>, D::Error> {
        Ok(bool::deserialize(from)?.then(|| thread::current().id()))
    }
    const MAKE_HERE: RemoteFn<(), Made> = RemoteFn::new("make_here");
    let make = |_, ()| Ok(Made(Some(thread::current().id())));
    let [a, _b] = rig.workers(|builder| builder.serve_blocking(MAKE_HERE, make)).await?;
    // A handler that ends before its task has first been polled leaves the reply to that.
    while a.call("b", MAKE_HERE, ()).await?.0.is_none() {}
    Ok(())
}

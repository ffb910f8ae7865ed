//! A worker that only serves, until it is stopped.

use futures_util::FutureExt;
use futures_util::future::try_join;
use gradwire_core::{ErrorKind, Worker};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(in_a_fixed_group_it_ends_with_the_others, "STOP-17"),
        case!(in_an_open_group_it_ends_when_asked, "STOP-17"),
        case!(it_ends_when_nobody_can_call_it_again, "STOP-17"),
    ];
    family("serving", cases)
}

async fn open_pair(rig: &Rig) -> Outcome<[Worker; 2]> {
    let ([a, b], probe) = (rig.seats().map(|seat| seat.open()), Probe::default());
    Ok([rig.join(&a, |it| probe.serve(it)).await?, rig.join(&b, |it| probe.serve(it)).await?])
}

/// Has `server` serve while `client` calls it, and until `end` has stopped it.
async fn serve_until(
    client: &Worker,
    server: &Worker,
    end: impl Future<Output = Outcome>,
) -> Outcome {
    let mut serving = Box::pin(server.serve_until_stopped());
    for value in 0..20 {
        assert!((&mut serving).now_or_never().is_none(), "it has ended early");
        assert_eq!(client.call(server.info(), ECHO, value).await?, value);
    }
    try_join(async { Ok(serving.await?) }, end).await?;
    fails_with(server.call(server.info(), ECHO, 0).await, ErrorKind::NotRunning, &[]);
    Ok(())
}

async fn in_a_fixed_group_it_ends_with_the_others(rig: &Rig) -> Outcome {
    let probe = Probe::default();
    let [a, b] = rig.workers(|builder| probe.serve(builder)).await?;
    fails_with(a.ask_to_stop("b").await, ErrorKind::Invalid, &["open group"]);
    serve_until(&a, &b, async { Ok(a.shutdown().await?) }).await
}

async fn in_an_open_group_it_ends_when_asked(rig: &Rig) -> Outcome {
    let [a, b] = open_pair(rig).await?;
    serve_until(&a, &b, async { Ok(a.ask_to_stop("b").await?) }).await?;
    // The founder goes on alone, since others may still join.
    serve_until(&a, &a, async { Ok(a.ask_to_stop("a").await?) }).await
}

async fn it_ends_when_nobody_can_call_it_again(rig: &Rig) -> Outcome {
    let [a, b] = open_pair(rig).await?;
    serve_until(&a, &b, async { Ok(a.shutdown().await?) }).await
}

//! Streams as values in calls.

mod endings;
mod moving;
mod reading;
#[cfg(feature = "candle")]
mod tensors;

use futures_util::{StreamExt, TryStreamExt, stream};
use gradwire_core::{Builder, Failure, RemoteFn, RemoteStream, Result, Worker, block_on};
use serde::{Deserialize, Serialize};

use super::probe::{Probe, ServeWith, count};
use crate::harness::{Case, Outcome, Rig, family};

pub(super) fn cases() -> Vec<Case> {
    let modules = [
        endings::cases(),
        reading::cases(),
        moving::cases(),
        #[cfg(feature = "candle")]
        tensors::cases(),
    ];
    family("streams", modules.into_iter().flatten())
}

const PULL: &str = "gradwire.stream.pull";

const COUNT: RemoteFn<Plan, RemoteStream<u64>> = RemoteFn::new("count");
const COLLECT: RemoteFn<RemoteStream<u64>, Vec<u64>> = RemoteFn::new("collect");

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Kind {
    Async,
    Blocking,
}

const KINDS: [Kind; 2] = [Kind::Async, Kind::Blocking];

/// What a producer does when it has counted far enough.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Then {
    End,
    Fail,
    Panic,
    /// Gives each further number only through the probe's gate.
    Hold,
}

/// A producer that counts from 0 up to, but without, a number.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Plan(Kind, u64, Then);

impl Plan {
    fn endless(kind: Kind) -> Self {
        Self(kind, u64::MAX, Then::End)
    }

    /// It adds to the probe's `made` for each item, and to `freed` when it is dropped.
    fn start(self, worker: &Worker, probe: &Probe) -> RemoteStream<u64> {
        let (Self(kind, length, then), probe, alive) = (self, probe.clone(), probe.freed.on_drop());
        let make = move |number: u64| {
            let (_alive, probe) = (&alive, probe.clone());
            async move {
                match then {
                    _ if number < length => {}
                    Then::End => return None,
                    Then::Fail => return Some(Err(Failure::from("the data ran out"))),
                    Then::Panic => panic!("on purpose: the data ran out"),
                    Then::Hold => probe.hold(()).await,
                }
                probe.made.add();
                Some(Ok(number))
            }
        };
        match kind {
            Kind::Async => {
                worker.stream(stream::iter(0..).then(make).scan((), |(), it| async { it }))
            }
            Kind::Blocking => worker.stream_blocking((0..).map(make).map_while(block_on)),
        }
    }
}

fn serve(probe: &Probe, builder: Builder) -> Builder {
    (probe.serve(builder))
        .serve_with(
            COUNT,
            probe,
            |probe, cx, plan| async move { Ok(plan.start(cx.worker(), &probe)) },
        )
        .serve(COLLECT, |_, numbers| async move { Ok(numbers.try_collect().await?) })
}

async fn start<const N: usize>(rig: &Rig) -> Outcome<(Probe, [Worker; N])> {
    start_with(rig, |builder| builder).await
}

async fn start_with<const N: usize>(
    rig: &Rig,
    configure: impl Fn(Builder) -> Builder,
) -> Outcome<(Probe, [Worker; N])> {
    let probe = Probe::default();
    let workers = rig.workers(|builder| configure(serve(&probe, builder))).await?;
    Ok((probe, workers))
}

/// Takes the `expected` numbers off the stream.
async fn expect(numbers: &mut RemoteStream<u64>, expected: std::ops::Range<u64>) -> Outcome {
    for number in expected {
        assert_eq!(numbers.next().await.transpose()?, Some(number));
    }
    Ok(())
}

/// The next item, of a stream that must have one.
async fn next<T>(items: &mut RemoteStream<T>) -> Result<T> {
    items.next().await.expect("the stream has ended too soon")
}

fn open_streams(worker: &Worker) -> u64 {
    count(worker, "streams.open")
}

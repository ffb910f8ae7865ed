//! The functions that most cases call, and the counters through which a case watches them run.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::{
    Builder, Call, Destination, Failure, RRef, RemoteFn, Result, Wire, Worker, block_on, join_all,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::blob::Blob;
use crate::harness::{Counter, DropGuard, Gate, Outcome, Rig, Seat, usage};

/// A timeout that a case waits out.
pub(super) const BRIEF: Duration = Duration::from_millis(25);

/// A timeout that no case reaches.
pub(super) const AMPLE: Duration = Duration::from_secs(3600);

/// The silence limit of a case that waits one out.
pub(super) const SILENCE: Duration = Duration::from_secs(1);

pub(super) const ECHO: RemoteFn<u64, u64> = RemoteFn::new("echo");
/// Gives the callee's name.
pub(super) const WHO: RemoteFn<(), String> = RemoteFn::new("who");
/// Fails with its argument.
pub(super) const FAIL: RemoteFn<String, u64> = RemoteFn::new("fail");
/// Echoes once the gate is open.
pub(super) const HOLD: RemoteFn<u64, u64> = RemoteFn::new("hold");
/// The same, as a blocking handler.
pub(super) const BLOCK: RemoteFn<u64, u64> = RemoteFn::new("block");
/// Calls itself on each of the ranks in turn, and the last one holds the value at the gate.
pub(super) const RELAY: RemoteFn<(Vec<u32>, u64), u64> = RemoteFn::new("relay");
pub(super) const PEAK_MEMORY: RemoteFn<(), usize> = RemoteFn::new("peak_memory");
pub(super) const MIRROR: RemoteFn<Blob, Blob> = RemoteFn::new("mirror");
/// Keeps its argument until the gate is open, and gives its size.
pub(super) const SINK: RemoteFn<Blob, usize> = RemoteFn::new("sink");
pub(super) const MAKE: RemoteFn<u64, Tracked> = RemoteFn::new("make");
/// Makes the value once the gate is open.
pub(super) const MAKE_LATE: RemoteFn<u64, Tracked> = RemoteFn::new("make_late");
/// Fetches the value.
pub(super) const READ: RemoteFn<RRef<Tracked>, u64> = RemoteFn::new("read");
/// Puts the reference into [`Probe::kept`].
pub(super) const KEEP: RemoteFn<RRef<Tracked>, ()> = RemoteFn::new("keep");

/// A value whose original says when it is freed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Tracked {
    pub(super) value: u64,
    #[serde(skip)]
    original: Option<Arc<DropGuard>>,
}

impl Tracked {
    pub(super) fn is_original(&self) -> bool {
        self.original.is_some()
    }
}

/// One is shared by all the workers of a process.
#[derive(Clone, Default)]
pub(super) struct Probe {
    pub(super) gate: Gate,
    /// Handlers that have come to the gate, or have passed a call on towards it.
    pub(super) started: Counter,
    /// Those of them that have ended, in any way.
    pub(super) ended: Counter,
    /// Those that have gone through the gate.
    pub(super) passed: Counter,
    pub(super) made: Counter,
    pub(super) freed: Counter,
    pub(super) kept: Arc<Mutex<Vec<RRef<Tracked>>>>,
}

impl Probe {
    pub(super) fn serve(&self, builder: Builder) -> Builder {
        builder
            .serve(ECHO, |_, value| async move { Ok(value) })
            .serve(WHO, |cx, ()| async move { Ok(cx.worker().info().name().to_owned()) })
            .serve(FAIL, |_, text| async move { Err(text.into()) })
            .serve(PEAK_MEMORY, |_, ()| async { usage::peak_memory() })
            .serve(MIRROR, |_, blob| async move { Ok(blob) })
            .serve(READ, |_, reference| async move { Ok(reference.fetch().await?.value) })
            .serve_with(HOLD, self, |probe, _, value| async move { Ok(probe.hold(value).await) })
            .serve_with(
                SINK,
                self,
                |probe, _, blob| async move { Ok(probe.hold(blob).await.len()) },
            )
            .serve_with(MAKE, self, |probe, _, value| async move { Ok(probe.track(value)) })
            .serve_with(MAKE_LATE, self, |probe, _, value| async move {
                Ok(probe.track(probe.hold(value).await))
            })
            .serve_with(KEEP, self, |probe, _, reference| async move {
                probe.kept.lock().push(reference);
                Ok(())
            })
            .serve_with(RELAY, self, |probe, cx, (route, value)| async move {
                let [next, rest @ ..] = &route[..] else { return Ok(probe.hold(value).await) };
                let _running = probe.start();
                Ok(cx.worker().call(*next, RELAY, (rest.to_vec(), value)).await?)
            })
            .serve_blocking(BLOCK, {
                let probe = self.clone();
                move |_, value| Ok(block_on(probe.hold(value)))
            })
    }

    pub(super) async fn hold<T>(&self, value: T) -> T {
        let _running = self.start();
        self.gate.opened().await;
        self.passed.add();
        value
    }

    fn start(&self) -> DropGuard {
        self.started.add();
        self.ended.on_drop()
    }

    pub(super) fn track(&self, value: u64) -> Tracked {
        self.made.add();
        Tracked { value, original: Some(Arc::new(self.freed.on_drop())) }
    }

    /// Takes out the reference that was kept last.
    pub(super) fn take_kept(&self) -> RRef<Tracked> {
        self.kept.lock().pop().expect("a handler has kept a reference")
    }
}

/// A group whose workers serve one probe.
pub(super) async fn probed<const N: usize>(rig: &Rig) -> Outcome<(Probe, [Worker; N])> {
    probed_with(rig, |builder| builder).await
}

pub(super) async fn probed_with<const N: usize>(
    rig: &Rig,
    configure: impl Fn(Builder) -> Builder,
) -> Outcome<(Probe, [Worker; N])> {
    let probe = Probe::default();
    let workers = rig.workers(|builder| configure(probe.serve(builder))).await?;
    Ok((probe, workers))
}

/// The body of a process that serves a probe, whose gate stays shut. It sends `()` once a handler waits there.
pub(super) async fn probed_process(rig: &Rig, seat: Seat) -> Outcome {
    let probe = Probe::default();
    let _worker = rig.join(&seat, |builder| probe.serve(builder)).await?;
    rig.parent().send_when(probe.started.reached(1)).await
}

/// Hands each run of a handler its own clone of some state.
pub(super) trait ServeWith: Into<Builder> {
    fn serve_with<S, A, R, F>(
        self,
        function: RemoteFn<A, R>,
        state: &S,
        handler: impl Fn(S, Call, A) -> F + Send + Sync + 'static,
    ) -> Builder
    where
        S: Clone + Send + Sync + 'static,
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        let state = state.clone();
        self.into().serve(function, move |cx, arguments| handler(state.clone(), cx, arguments))
    }
}

impl ServeWith for Builder {}

/// The outcomes of a blocking call, of a future, and of fetching from a reference.
pub(super) async fn every_form<A: Clone + Send + 'static, R: Wire<M> + Sync, M>(
    worker: &Worker,
    to: impl Destination + Copy,
    function: RemoteFn<A, R>,
    arguments: A,
) -> [Result<R>; 3] {
    [
        worker.call_blocking(to, function, arguments.clone()),
        worker.call(to, function, arguments.clone()).await,
        async { worker.remote(to, function, arguments)?.fetch().await }.await,
    ]
}

/// How many values on `worker` have had their references shared.
pub(super) const OWNED: &str = "references.owned";
/// How many copies of those references other workers have.
pub(super) const HOLDERS: &str = "references.holders";
/// How many calls, handlers and tasks are under way.
pub(super) const ACTIVE: &str = "work.active";

pub(super) fn count(worker: &Worker, name: &str) -> u64 {
    worker.snapshot().counts[name]
}

pub(super) async fn sync_all(workers: &[impl Borrow<Worker>]) -> Outcome {
    join_all(workers.iter().map(|worker| worker.borrow().sync(None))).await?;
    Ok(())
}

pub(super) async fn shut_down_all(workers: &[&Worker]) -> Vec<Result<()>> {
    futures_util::future::join_all(workers.iter().map(|worker| worker.shutdown())).await
}

/// Timeouts that grow, for a case whose set-up needs a handler to start before its call expires.
pub(super) fn growing_timeouts() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(BRIEF), |timeout| Some(*timeout * 2))
}

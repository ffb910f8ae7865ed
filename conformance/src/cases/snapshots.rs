//! What a worker says about itself.

use std::time::{Duration, Instant};

use gradwire_autograd::{Context, install};
use gradwire_core::{Builder, RRef, RemoteFn, Worker, join_all};

use super::blob::Blob;
use super::probe::{ServeWith, sync_all};
use crate::harness::{Case, Fault, Gate, Outcome, Rig, case, eventually, family};
use crate::tiny::{Tensor, Tiny};

pub(super) fn cases() -> Vec<Case> {
    family(
        "snapshots",
        [
            case!(one_snapshot_covers_everything, "OBS-1"),
            case!(reference_counts_follow_along, "OBS-2"),
            case!(unacknowledged_copy_is_counted, "OBS-2").with_faults(),
            case!(contexts_and_passes_are_counted, "OBS-3"),
            case!(stuck_calls_are_listed_oldest_first, "OBS-4"),
            case!(traffic_is_counted_exactly, "OBS-7"),
        ],
    )
}

const WAIT: RemoteFn<(), ()> = RemoteFn::new("wait");
const SQUARE: RemoteFn<Tensor, Tensor> = RemoteFn::new("square");
/// Keeps its copy of the reference until the gate opens.
const HOLD: RemoteFn<RRef<u8>, ()> = RemoteFn::new("hold");
const LEND: RemoteFn<(), RRef<u8>> = RemoteFn::new("lend");
/// Gives that many bytes back, and fails for none.
const RESIZE: RemoteFn<(Blob, u8), Blob> = RemoteFn::new("resize");

fn serve(builder: Builder, gate: &Gate) -> Builder {
    install::<Tiny>(builder)
        .serve_with(WAIT, gate, |gate, _, ()| async move {
            gate.opened().await;
            Ok(())
        })
        .serve_with(HOLD, gate, |gate, _, reference| async move {
            gate.opened().await;
            drop(reference);
            Ok(())
        })
        .serve(LEND, |call, ()| async move { Ok(call.worker().share(1)) })
        .serve(SQUARE, |_, x| async move { Ok(x.mul(&x)?) })
        .serve(RESIZE, |_, (_, size)| async move {
            if size == 0 { Err("no bytes".into()) } else { Ok(Blob::new(size.into(), 0)) }
        })
}

fn counts<const N: usize>(worker: &Worker, names: [&str; N]) -> [u64; N] {
    let counts = worker.snapshot().counts;
    names.map(|name| counts[name])
}

fn references(worker: &Worker) -> [u64; 4] {
    counts(
        worker,
        ["references.owned", "references.holders", "references.held", "references.unconfirmed"],
    )
}

/// The three counts differ, so two that shared a name would show.
async fn one_snapshot_covers_everything(rig: &Rig) -> Outcome {
    let gate = Gate::new();
    let [a, b] = rig.workers(|builder| serve(builder, &gate)).await?;
    let held = join_all((0..3).map(|_| a.call("b", LEND, ()))).await?;
    eventually("the library's own calls have ended", || a.snapshot().calls.is_empty()).await?;
    let waiting = [(); 2].map(|()| a.call("b", WAIT, ()));
    Context::<Tiny>::open(&a, async |_| {
        for seen in [a.snapshot(), b.snapshot_of("a").await?] {
            let count = |name: &str| seen.counts[name];
            let waits = seen.calls.iter().filter(|call| call.function == "wait").count();
            assert_eq!((count("gradient_contexts"), waits, count("references.held")), (1, 2, 3));
            assert_eq!(count("calls.open"), seen.calls.len() as u64);
        }
        Ok(())
    })
    .await?;
    gate.open();
    drop(held);
    join_all(waiting).await?;
    Ok(())
}

async fn reference_counts_follow_along(rig: &Rig) -> Outcome {
    let gate = Gate::new();
    let workers = rig.workers(|builder| serve(builder, &gate)).await?;
    let [a, b, c] = &workers;
    let all = || workers.each_ref().map(references);
    assert_eq!(all(), [[0; 4]; 3]);

    let reference = a.call("b", LEND, ()).await?;
    sync_all(&workers).await?;
    assert_eq!(all(), [[0, 0, 1, 0], [1, 1, 0, 0], [0; 4]]);

    let holding = a.call("c", HOLD, reference.clone());
    eventually("c's copy is counted", || references(c) == [0, 0, 1, 0]).await?;
    assert_eq!(references(b), [1, 2, 0, 0]);
    gate.open();
    holding.await?;
    sync_all(&workers).await?;
    assert_eq!(all(), [[0, 0, 1, 0], [1, 1, 0, 0], [0; 4]]);

    drop(reference);
    sync_all(&workers).await?;
    assert_eq!(all(), [[0; 4]; 3]);
    Ok(())
}

async fn unacknowledged_copy_is_counted(rig: &Rig) -> Outcome {
    let gate = Gate::new();
    let [a, _b, c] = rig.workers(|builder| serve(builder, &gate)).await?;
    let reference = a.call("b", LEND, ()).await?;
    let rule = rig.faults().on_request("c", "gradwire.ref.claim", Fault::Hold, 1);
    let holding = a.call("c", HOLD, reference);
    rule.hits().reached(1).await;
    assert_eq!(references(&c), [0, 0, 1, 1]);
    drop(rule);
    eventually("the copy is acknowledged", || references(&c) == [0, 0, 1, 0]).await?;
    gate.open();
    Ok(holding.await?)
}

async fn contexts_and_passes_are_counted(rig: &Rig) -> Outcome {
    let workers = rig.workers(|builder| serve(builder, &Gate::new())).await?;
    let [a, b] = workers.clone();
    let gradients = |worker: &Worker| counts(worker, ["gradient_contexts", "backward_passes"]);
    let (seen, during) = std::sync::mpsc::channel();
    Context::<Tiny>::open(&a, async |context| {
        assert_eq!([&a, &b].map(gradients), [[1, 0], [0, 0]]);
        let watched = [a.non_owning(), b.non_owning()];
        let y = a.call("b", SQUARE, Tensor::parameter([3.0])).await?;
        let y = y.on_backward(move || {
            seen.send(watched.each_ref().map(gradients)).expect("the case is waiting");
            Ok(())
        });
        context.backward(&y.sum()).await?;
        assert_eq!(during.try_recv()?, [[1, 1], [1, 0]]);
        assert_eq!([&a, &b].map(gradients), [[1, 0], [1, 0]]);
        Ok(())
    })
    .await?;
    sync_all(&workers).await?;
    assert_eq!([&a, &b].map(gradients), [[0, 0]; 2]);
    Ok(())
}

async fn stuck_calls_are_listed_oldest_first(rig: &Rig) -> Outcome {
    let gate = Gate::new();
    let [a, b, c] = rig.workers(|builder| serve(builder, &gate)).await?;
    let before = Instant::now();
    let older = a.call("c", WAIT, ());
    let after = Instant::now();
    a.call("b", RESIZE, (Blob::new(0, 0), 1)).await?;
    let newer = a.call("b", WAIT, ());

    let (least, calls, most) = (after.elapsed(), a.snapshot().calls, before.elapsed());
    let listed = calls.iter().filter(|call| call.function == "wait").map(|call| &call.peer);
    assert_eq!(Vec::from_iter(listed), [c.info(), b.info()]);
    assert!((least..=most).contains(&calls[0].age), "{calls:?}");
    gate.open();
    join_all([older, newer]).await?;
    eventually("no call is listed", || a.snapshot().calls.is_empty()).await
}

async fn traffic_is_counted_exactly(rig: &Rig) -> Outcome {
    let [a, b, _c] = rig.workers(|builder| serve(builder, &Gate::new())).await?;
    let before = Instant::now();
    for (to, sent, wanted) in
        [("b", 1000, 10), ("b", 3000, 20), ("b", 500, 0), ("c", 70_000, 5), ("a", 8, 1)]
    {
        assert_eq!(a.call(to, RESIZE, (Blob::new(sent, 0), wanted)).await.is_ok(), wanted > 0);
    }
    let (traffic, longest) = (a.snapshot().traffic, before.elapsed().mul_f64(1.02));
    let totals = traffic.iter().map(|to| {
        assert!(Duration::ZERO < to.p50 && [to.p50, to.p90, to.p99, longest].is_sorted(), "{to:?}");
        (to.peer.name(), &*to.function, to.calls, to.errors, to.bytes_sent, to.bytes_received)
    });
    // Beside its buffer, a request has three bytes of CBOR and a reply has one.
    let expected = [
        ("a", "resize", 1, 0, 8 + 3, 1 + 1),
        ("b", "resize", 3, 1, 4500 + 3 * 3, 30 + 2),
        ("c", "resize", 1, 0, 70_000 + 3, 5 + 1),
    ];
    assert_eq!(Vec::from_iter(totals), expected);
    assert!(b.snapshot().traffic.is_empty());
    Ok(())
}

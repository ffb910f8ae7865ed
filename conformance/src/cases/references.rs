//! Making references, fetching through them, and calling functions on their values.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use gradwire_core::{Builder, Destination, ErrorKind, Limits, RRef, RemoteFn, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Fault, Frames, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "refs",
        [
            case!(reference_comes_before_its_value, "REF-1", "REF-2", "REF-18"),
            case!(own_value_is_the_very_same_object, "REF-3"),
            case!(remote_call_to_oneself, "REF-4"),
            case!(holder_gets_no_direct_access, "REF-5"),
            case!(owner_is_known_without_asking, "REF-6"),
            case!(many_dropped_together_are_all_freed, "REF-16"),
            case!(failure_shows_when_the_value_is_used, "REF-17"),
            case!(creation_times_out, "REF-19"),
            case!(fetch_times_out_alone, "REF-20"),
            case!(functions_run_on_the_original, "REF-21", "REF-23"),
            case!(changes_are_seen_by_all, "REF-22"),
            case!(call_times_out_while_the_object_is_built, "REF-24"),
            case!(wrong_type_names_both_types, "REF-25"),
            case!(cannot_be_saved, "REF-26"),
            case!(identities_are_unique, "REF-27"),
            case!(root_cause_survives_a_long_chain, "REF-17"),
            case!(release_outlasts_many_broken_links, "FAULT-4").with_faults(),
            case!(passer_outlasts_many_broken_links, "FAULT-3").with_faults(),
        ],
    )
}

type Cell = RRef<AtomicU64>;

const NEW_CELL: RemoteFn<u64, AtomicU64> = RemoteFn::new("new_cell");
const NEW_CELL_LATE: RemoteFn<u64, AtomicU64> = RemoteFn::new("new_cell_late");
const NO_CELL: RemoteFn<(), AtomicU64> = RemoteFn::new("no_cell");
/// Each adds to the cell and gives the sum.
const ADD: RemoteFn<(Cell, u64), u64> = RemoteFn::new("add");
const ADD_AFTER_A_CALL: RemoteFn<(Cell, u64), u64> = RemoteFn::new("add_after_a_call");
/// Calls [`ADD`] from another worker.
const HAVE_ADDED: RemoteFn<(Cell, u64), u64> = RemoteFn::new("have_added");

fn serve_cells(probe: &Probe, builder: Builder) -> Builder {
    async fn add(cell: Cell, more: u64) -> Outcome<u64> {
        Ok(cell.local().await?.fetch_add(more, SeqCst) + more)
    }
    (probe.serve(builder))
        .serve(NEW_CELL, |_, value| async move { Ok(value.into()) })
        .serve_with(NEW_CELL_LATE, probe, |probe, _, value| async move {
            Ok(probe.hold(value).await.into())
        })
        .serve(NO_CELL, |_, ()| async { Err("out of cells".into()) })
        .serve(ADD, |_, (cell, more)| add(cell, more))
        .serve(ADD_AFTER_A_CALL, |cx, (cell, more)| async move {
            add(cell, cx.worker().call("c", ECHO, more).await?).await
        })
        .serve(HAVE_ADDED, |cx, (cell, more)| async move {
            Ok(cx.worker().call(&cell, ADD, (cell.clone(), more)).await?)
        })
}

async fn with_cells(rig: &Rig) -> Outcome<(Probe, [Worker; 3])> {
    let probe = Probe::default();
    let workers = rig.workers(|builder| serve_cells(&probe, builder)).await?;
    Ok((probe, workers))
}

async fn reference_comes_before_its_value(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    let reference = a.remote("b", MAKE_LATE, 7)?;
    let early = reference.fetch();
    probe.started.reached(1).await;
    assert_eq!((reference.owner(), probe.made.get()), (b.info(), 0));
    assert!(!early.is_finished() && !reference.is_confirmed());
    probe.gate.open();
    reference.created().await?;
    assert!(reference.is_confirmed() && probe.made.get() == 1);
    for copy in [early.await?, reference.fetch().await?] {
        assert!(copy.value == 7 && !copy.is_original());
    }
    assert_eq!(probe.freed.get(), 0);

    const UNSENDABLE: RemoteFn<u64, Tracked> = RemoteFn::opaque("make");
    a.remote("b", UNSENDABLE, 8)?.created().await?;
    assert_eq!(probe.made.get(), 2);
    Ok(())
}

async fn own_value_is_the_very_same_object(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let reference = a.share(probe.track(7));
    assert!(reference.is_owner() && reference.owner() == a.info());
    let (one, other) = (reference.local().await?, reference.clone().local().await?);
    assert!(Arc::ptr_eq(&one, &other) && one.is_original());
    assert_eq!(count(&a, OWNED), 0);
    a.call("b", KEEP, reference).await?;
    assert_eq!(count(&a, OWNED), 1);
    drop(probe.take_kept());
    Ok(())
}

async fn remote_call_to_oneself(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let reference = a.remote("a", MAKE_LATE, 7)?;
    assert!(reference.is_owner());
    let reads = ["a", "b"].map(|reader| a.call(reader, READ, reference.clone()));
    a.call("b", KEEP, reference.clone()).await?;
    assert!(reads.iter().all(|read| !read.is_finished()));
    probe.gate.open();
    assert_eq!(join_all(reads).await?, [7, 7]);
    assert!(reference.local().await?.is_original());
    assert_eq!(probe.take_kept().fetch().await?.value, 7);
    Ok(())
}

async fn holder_gets_no_direct_access(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    fails_with(a.remote("b", MAKE, 1)?.local().await, ErrorKind::Invalid, &["`a`", "`b`"]);
    Ok(())
}

async fn owner_is_known_without_asking(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = probed(rig).await?;
    let on_a = a.remote("b", MAKE, 1)?;
    join_all(["b", "c"].map(|to| a.call(to, KEEP, on_a.clone()))).await?;
    // Nobody is left to answer a message.
    [&a, &b, &c].into_iter().for_each(Worker::stop);
    let copies = [on_a, probe.take_kept(), probe.take_kept()];
    assert!(copies.iter().all(|copy| copy.owner() == b.info()) && !copies[0].is_owner());
    assert_eq!(copies.iter().filter(|copy| copy.is_owner()).count(), 1);
    Ok(())
}

/// Their releases travel together. Neither the least limit nor a destructor's panic may lose one.
async fn many_dropped_together_are_all_freed(rig: &Rig) -> Outcome {
    struct Fragile;
    impl Drop for Fragile {
        fn drop(&mut self) {
            panic!("a destructor panics on purpose");
        }
    }
    const MAKE_FRAGILE: RemoteFn<(), Fragile> = RemoteFn::opaque("make_fragile");
    let mut limits = Limits::default();
    limits.message_bytes = 1024;
    let (probe, [a, b]) = probed_with(rig, |builder| {
        builder.limits(limits).serve(MAKE_FRAGILE, |_, ()| async { Ok(Fragile) })
    })
    .await?;
    let (fragile, total) = (a.remote("b", MAKE_FRAGILE, ())?, rig.size(200, 20_000));
    let others = (0..total).map(|_| a.remote("b", MAKE, 0)).collect::<Result<Vec<_>, _>>()?;
    sync_all(&[&a, &b]).await?;
    assert_eq!(probe.freed.get(), 0);
    a.spawn(async move {
        drop((fragile, others));
        Ok(())
    })
    .await?;
    sync_all(&[&a, &b]).await?;
    assert_eq!((probe.freed.get(), count(&b, OWNED)), (total as usize, 0));
    Ok(())
}

async fn failure_shows_when_the_value_is_used(rig: &Rig) -> Outcome {
    let (_, [a, _b, _c]) = with_cells(rig).await?;
    for owner in ["a", "b"] {
        let cell = a.remote(owner, NO_CELL, ())?;
        let uses = [
            cell.created().await,
            cell.fetch().await.map(drop),
            cell.call(ADD, 1).await.map(drop),
            a.call("c", HAVE_ADDED, (cell.clone(), 1)).await.map(drop),
        ];
        for outcome in uses {
            fails_with(outcome, ErrorKind::Failed, &["out of cells"]);
        }
    }
    Ok(())
}

async fn creation_times_out(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let references =
        [a.remote("a".within(BRIEF), MAKE_LATE, 1)?, a.remote("b".within(BRIEF), MAKE_LATE, 1)?];
    for reference in &references {
        fails_with(reference.created().await, ErrorKind::Timeout, &[]);
    }
    probe.gate.open();
    for reference in &references {
        fails_with(reference.fetch().await, ErrorKind::Timeout, &["creat"]);
    }
    Ok(())
}

async fn fetch_times_out_alone(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let references = [a.remote("a", MAKE_LATE, 7)?, a.remote("b", MAKE_LATE, 7)?];
    for reference in &references {
        fails_with(reference.fetch_within(Some(BRIEF)).await, ErrorKind::Timeout, &[]);
    }
    probe.gate.open();
    for reference in &references {
        assert_eq!(reference.fetch().await?.value, 7);
    }
    Ok(())
}

async fn functions_run_on_the_original(rig: &Rig) -> Outcome {
    let (_, [a, _b, _c]) = with_cells(rig).await?;
    for function in [ADD, ADD_AFTER_A_CALL] {
        for cell in [a.remote("b", NEW_CELL, 10)?, a.share(AtomicU64::new(10))] {
            let [blocking, awaited, fetched] =
                every_form(&a, &cell, function, (cell.clone(), 1)).await;
            assert_eq!([blocking?, awaited?, fetched?], [11, 12, 13]);
            let sum = cell.remote(function, 0)?;
            assert_eq!((sum.owner(), sum.fetch().await?), (cell.owner(), 13));
            assert_eq!(cell.fetch().await?.into_inner(), 13);
        }
    }
    Ok(())
}

async fn changes_are_seen_by_all(rig: &Rig) -> Outcome {
    let (_, [a, _b, _c]) = with_cells(rig).await?;
    let cell = a.remote("b", NEW_CELL, 0)?;
    for step in 1..=12 {
        assert_eq!(a.call(step as u32 % 3, HAVE_ADDED, (cell.clone(), 1)).await?, step);
        assert_eq!(cell.fetch().await?.into_inner(), step);
    }
    Ok(())
}

async fn call_times_out_while_the_object_is_built(rig: &Rig) -> Outcome {
    let (probe, [a, b, c]) = with_cells(rig).await?;
    let cell = a.remote("b", NEW_CELL_LATE, 10)?;
    for outcome in every_form(&a, cell.within(BRIEF), ADD, (cell.clone(), 0)).await {
        fails_with(outcome, ErrorKind::Timeout, &[]);
    }
    let patient = cell.call(ADD, 1);
    probe.gate.open();
    assert_eq!(patient.await?, 11);
    sync_all(&[&a, &b, &c]).await
}

/// Types agree within a program, but two programs may declare one function differently.
async fn wrong_type_names_both_types(rig: &Rig) -> Outcome {
    const MISDECLARED_MAKE: RemoteFn<u64, AtomicU64> = RemoteFn::new("make");
    let (_, [a, _b, _c]) = with_cells(rig).await?;
    let cell = a.remote("b", MISDECLARED_MAKE, 1)?;
    fails_with(cell.call(ADD, 1).await, ErrorKind::Decode, &["Tracked", "Atomic"]);
    fails_with(cell.fetch().await, ErrorKind::Decode, &["Tracked", "Atomic"]);
    Ok(())
}

async fn cannot_be_saved(rig: &Rig) -> Outcome {
    const SAVE: RemoteFn<RRef<Tracked>, String> = RemoteFn::new("save");
    let (probe, [a, _b]) = probed_with(rig, |builder| {
        builder.serve(SAVE, |_, reference| async move { Ok(serde_json::to_string(&reference)?) })
    })
    .await?;
    for reference in [a.share(probe.track(1)), a.remote("b", MAKE, 1)?] {
        let error = serde_json::to_string(&reference).expect_err("the owner cannot count a file");
        assert!(error.to_string().contains("reference"), "{error}");
        fails_with(a.call("b", SAVE, reference).await, ErrorKind::Failed, &["reference"]);
    }
    Ok(())
}

async fn identities_are_unique(rig: &Rig) -> Outcome {
    let (probe, workers) = probed::<4>(rig).await?;
    let each = rig.size(8, 200);
    let makers = workers.iter().map(|worker| {
        let maker = worker.clone();
        worker.spawn(async move {
            let mut made = Vec::new();
            for n in 0..each {
                let reference = maker.remote(n % 4, MAKE, 0)?;
                maker.call((n + 1) % 4, KEEP, reference.clone()).await?;
                made.push(reference);
            }
            Ok(made)
        })
    });
    let mut copies = join_all(makers).await?.concat();
    let values = HashSet::<_>::from_iter(copies.iter().map(RRef::id));
    assert_eq!(values.len(), 4 * each as usize);
    copies.append(&mut probe.kept.lock());
    assert!(copies.iter().all(|copy| values.contains(&copy.id())));
    assert!(copies.iter().all(|copy| format!("{copy:?}").contains(&copy.id().to_string())));
    let printed = HashSet::<_>::from_iter(copies.iter().map(|copy| format!("{copy:?}")));
    assert_eq!(printed.len(), copies.len());
    Ok(())
}

async fn root_cause_survives_a_long_chain(rig: &Rig) -> Outcome {
    const ROOT: RemoteFn<(), u64> = RemoteFn::new("root");
    const NEXT: RemoteFn<RRef<u64>, u64> = RemoteFn::new("next");
    let probe = Probe::default();
    let [a, _b, _c] =
        (rig.workers(|builder| {
            (builder.serve(NEXT, |_, earlier| async move { Ok(earlier.fetch().await?) }))
                .serve_with(ROOT, &probe, |probe, _, ()| async move {
                    probe.gate.opened().await;
                    Err(format!("no such shard{}last words", "·".repeat(50_000)).into())
                })
        }))
        .await?;
    let mut last = a.remote("b", ROOT, ())?;
    for link in 0..rig.size(100, 1000) {
        last = a.remote(1 + link % 2, NEXT, last)?;
    }
    probe.gate.open();
    let words = ["no such shard", "last words", &format!("reference {} failed", last.id())];
    let error = fails_with(last.created().await, ErrorKind::Failed, &words);
    assert!(error.message().len() < 21 << 10, "{} bytes", error.message().len());
    Ok(())
}

async fn release_outlasts_many_broken_links(rig: &Rig) -> Outcome {
    let (probe, [a, b]) = probed(rig).await?;
    let lost = rig.faults().on_request("a", "gradwire.ref.release", Fault::Break, 18);
    a.remote("b", MAKE, 7)?.created().await?;
    sync_all(&[&a, &b]).await?;
    assert_eq!((lost.hits().get(), probe.freed.get()), (18, 1));
    Ok(())
}

/// If the passer stopped asking, it would free the value while the new holder's claim is on its way.
async fn passer_outlasts_many_broken_links(rig: &Rig) -> Outcome {
    const ORDER: RemoteFn<u64, RRef<Tracked>> = RemoteFn::new("order");
    let (probe, [a, b, c]) = probed_with(rig, |builder| {
        builder.serve(ORDER, |cx, value| async move { Ok(cx.worker().remote("c", MAKE, value)?) })
    })
    .await?;
    let claim = rig.faults().on_request("a", "gradwire.ref.claim", Fault::Hold, 1);
    // The question must not overtake the reply, or its broken link would take that along.
    let settled = Frames::Requests("gradwire.ref.settled");
    let first_question = rig.faults().on("b", settled, Fault::Hold, 1);
    let reference = a.call("b", ORDER, 7).await?;
    first_question.hits().reached(1).await;
    let lost = rig.faults().on("b", settled, Fault::Break, 18);
    let _cut = rig.faults().on_request("a", "who", Fault::Break, 1);
    fails_with(a.call("b", WHO, ()).await, ErrorKind::Connection, &[]);
    futures_util::future::select(
        Box::pin(lost.hits().reached(18)),
        Box::pin(probe.freed.reached(1)),
    )
    .await;
    assert_eq!(probe.freed.get(), 0);
    drop(claim);
    sync_all(&[&a, &b, &c]).await?;
    assert_eq!(reference.fetch().await?.value, 7);
    Ok(())
}

//! Calls that succeed, and calls that fail for a reason of their own.

mod values;

use std::collections::BTreeMap;
use std::{error, fmt, thread};

use gradwire_core::{Error, ErrorKind, RRef, RemoteFn, Result, Worker, block_on, join_all};
use serde::{Deserialize, Serialize, Serializer, ser};

use super::blob::{Blob, KIB};
use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "calls",
        [
            case!(future_says_when_it_has_finished, "CALL-2"),
            case!(name_rank_and_descriptor_reach_one_worker, "CALL-3"),
            case!(unknown_destinations_are_errors, "CALL-4"),
            case!(worker_calls_itself, "CALL-5"),
            case!(thousands_in_flight_from_several_threads, "CALL-6"),
            case!(heavy_calls_in_flight_from_several_threads, "CALL-6"),
            case!(messages_of_every_size_arrive_intact, "CALL-1"),
            case!(failure_keeps_its_kind_and_lines, "CALL-12"),
            case!(foreign_failure_keeps_its_name, "CALL-13"),
            case!(wrong_function_or_arguments, "CALL-14"),
            case!(values_that_cannot_be_sent, "CALL-15"),
            case!(panic_reaches_the_caller, "CALL-30"),
        ]
        .into_iter()
        .chain(values::cases()),
    )
}

async fn future_says_when_it_has_finished(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let (held, failing) = (a.call("b", HOLD, 7), a.call("b", FAIL, "no".into()));
    probe.started.reached(1).await;
    eventually("the failed call has finished", || failing.is_finished()).await?;
    assert!(!held.is_finished());
    probe.gate.open();
    eventually("the held call has finished", || held.is_finished()).await?;
    assert_eq!(held.await?, 7);
    fails_with(failing.await, ErrorKind::Failed, &["no"]);
    Ok(())
}

async fn name_rank_and_descriptor_reach_one_worker(rig: &Rig) -> Outcome {
    let (_, [a, b, _c]) = probed(rig).await?;
    let answers = [
        every_form(&a, "b", WHO, ()).await,
        every_form(&a, 1, WHO, ()).await,
        every_form(&a, b.info(), WHO, ()).await,
    ];
    for answer in answers.into_iter().flatten() {
        assert_eq!(answer?, "b");
    }
    Ok(())
}

async fn unknown_destinations_are_errors(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    for outcome in every_form(&a, "nobody", WHO, ()).await {
        assert!(!fails_with(outcome, ErrorKind::UnknownWorker, &["nobody"]).may_have_run());
    }
    for rank in [2, u32::MAX] {
        for outcome in every_form(&a, rank, WHO, ()).await {
            fails_with(outcome, ErrorKind::UnknownWorker, &[&rank.to_string()]);
        }
    }
    Ok(())
}

async fn worker_calls_itself(rig: &Rig) -> Outcome {
    let ((_, [alone]), (_, [_a, b])) = (probed(rig).await?, probed(rig).await?);
    for worker in [alone, b] {
        let blob = Blob::new(300 * KIB, 1);
        for outcome in every_form(&worker, worker.info(), MIRROR, blob.clone()).await {
            assert_eq!(outcome?, blob);
        }
        for outcome in every_form(&worker, worker.info(), FAIL, "no".into()).await {
            assert_eq!(
                fails_with(outcome, ErrorKind::Failed, &["no"]).origin(),
                Some(worker.info())
            );
        }
    }
    Ok(())
}

/// Runs `work` on several threads of each worker, and gives it a number that no other thread has.
fn on_threads(workers: &[Worker], work: impl Fn(&Worker, u64) -> Outcome + Sync) -> Outcome {
    thread::scope(|scope| {
        let (work, seats) = (&work, workers.iter().flat_map(|worker| [worker; THREADS]).zip(0..));
        let threads = Vec::from_iter(seats.map(|(worker, n)| scope.spawn(move || work(worker, n))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the thread has panicked"))
    })
}

const THREADS: usize = 4;

async fn thousands_in_flight_from_several_threads(rig: &Rig) -> Outcome {
    let (probe, workers) = probed::<3>(rig).await?;
    let each = rig.size(50, 250);
    thread::scope(|scope| {
        scope.spawn(|| {
            block_on(probe.started.reached(workers.len() * THREADS * each as usize));
            probe.gate.open();
        });
        on_threads(&workers, |worker, thread| {
            let values = Vec::from_iter(thread * each..(thread + 1) * each);
            let calls = values.iter().map(|&value| worker.call(value as u32 % 3, HOLD, value));
            assert_eq!(block_on(join_all(calls))?, values);
            Ok(())
        })
    })
}

async fn heavy_calls_in_flight_from_several_threads(rig: &Rig) -> Outcome {
    let (_, workers) = probed::<3>(rig).await?;
    let size = rig.size(100 * KIB, 4096 * KIB);
    on_threads(&workers, |worker, thread| {
        let blobs = Vec::from_iter((0..6).map(|n| Blob::new(size + n as usize, thread * 6 + n)));
        let calls = blobs.iter().zip(0..).map(|(blob, n)| worker.call(n % 3, MIRROR, blob.clone()));
        assert_eq!(block_on(join_all(calls))?, blobs);
        Ok(())
    })
}

/// Every threshold at which an agent changes its method is likely to be near a power of two.
async fn messages_of_every_size_arrive_intact(rig: &Rig) -> Outcome {
    const BOTH: RemoteFn<(String, Vec<Blob>), (String, Vec<Blob>)> = RemoteFn::new("both");
    let [a, _b] = rig.workers(|builder| builder.serve(BOTH, |_, x| async { Ok(x) })).await?;
    for size in (0..=rig.size(20, 25)).flat_map(|power| [(1 << power) - 1, (1 << power) + 1]) {
        let blob = Blob::new(size, size as u64);
        let messages = [
            ("x".repeat(size), vec![]),
            (String::new(), vec![blob.clone()]),
            ("y".repeat(size / 2), vec![Blob::new(3, 0), blob, Blob::new(0, 0)]),
        ];
        let calls = messages.iter().map(|message| a.call("b", BOTH, message.clone()));
        assert!(join_all(calls).await? == messages, "a message of {size} bytes was changed");
    }
    Ok(())
}

async fn failure_keeps_its_kind_and_lines(rig: &Rig) -> Outcome {
    const REFUSE: RemoteFn<(), ()> = RemoteFn::new("refuse");
    const TEXT: &str = "the shapes differ:\nleft is [2, 3]\nright is \"[4]\"";
    let (_, [a, b]) = probed_with(rig, |builder| {
        builder.serve(REFUSE, |_, ()| async { Err(Error::new(ErrorKind::Invalid, TEXT).into()) })
    })
    .await?;
    let error = fails_with(a.call("b", REFUSE, ()).await, ErrorKind::Invalid, &["`b`", "refuse"]);
    assert_eq!((error.message(), error.to_string().lines().count()), (TEXT, 3));
    assert_eq!((error.peer(), error.function()), (Some(b.info()), Some("refuse")));
    assert!(error.may_have_run());
    assert!(rig.logs().contains("left is [2, 3]"), "the callee has not logged the failure");

    let hostile =
        fails_with(a.call("b", FAIL, "\x1b[2J\nforged".into()).await, ErrorKind::Failed, &[]);
    for printed in [hostile.to_string(), rig.logs()] {
        assert!(!printed.contains('\x1b') && !printed.contains("\nforged"), "{printed:?}");
    }
    let endless = a.call("b", FAIL, "é".repeat(500 * KIB)).await;
    fails_with(endless, ErrorKind::Failed, &["ééé"]);
    assert_eq!(a.call("b", ECHO, 1).await?, 1);
    Ok(())
}

async fn foreign_failure_keeps_its_name(rig: &Rig) -> Outcome {
    #[derive(Debug)]
    struct OutOfCheese;
    impl fmt::Display for OutOfCheese {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the larder is empty")
        }
    }
    impl error::Error for OutOfCheese {}
    const EAT: RemoteFn<(), ()> = RemoteFn::new("eat");

    let [a, _b] =
        rig.workers(|builder| builder.serve_blocking(EAT, |_, ()| Err(OutOfCheese.into()))).await?;
    for outcome in every_form(&a, "b", EAT, ()).await {
        let error = fails_with(outcome, ErrorKind::Failed, &["the larder is empty", "OutOfCheese"]);
        assert!(error.type_name().is_some_and(|name| name.ends_with("OutOfCheese")));
    }
    Ok(())
}

async fn wrong_function_or_arguments(rig: &Rig) -> Outcome {
    const MISSING: RemoteFn<u64, u64> = RemoteFn::new("missing");
    const WRONG_ARGUMENTS: RemoteFn<(String, Blob), u64> = RemoteFn::new("echo");
    const WRONG_RESULT: RemoteFn<u64, BTreeMap<String, u64>> = RemoteFn::new("echo");
    let (_, [a, _b]) = probed(rig).await?;
    for outcome in every_form(&a, "b", MISSING, 1).await {
        fails_with(outcome, ErrorKind::UnknownFunction, &["missing"]);
    }
    for outcome in every_form(&a, "b", WRONG_ARGUMENTS, ("one".into(), Blob::new(9, 0))).await {
        fails_with(outcome, ErrorKind::Decode, &["does not fit"]);
    }
    assert!(
        !fails_with(a.call("b", MISSING, 1).await, ErrorKind::UnknownFunction, &[]).may_have_run()
    );
    assert!(fails_with(a.call("b", WRONG_RESULT, 1).await, ErrorKind::Decode, &[]).may_have_run());
    assert_eq!(a.call("b", ECHO, 1).await?, 1);
    Ok(())
}

async fn values_that_cannot_be_sent(rig: &Rig) -> Outcome {
    #[derive(Clone, Deserialize)]
    struct Unsendable;
    impl Serialize for Unsendable {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(ser::Error::custom("it is still pending"))
        }
    }
    const TAKE: RemoteFn<(RRef<u64>, Unsendable), ()> = RemoteFn::new("take");
    const GIVE: RemoteFn<(), (RRef<u64>, Unsendable)> = RemoteFn::new("give");
    const OPAQUE: RemoteFn<(), u64> = RemoteFn::opaque("opaque");

    let [a, _b] = rig
        .workers(|builder| {
            builder
                .serve(TAKE, |_, _| async { unreachable!("its argument cannot be sent") })
                .serve(GIVE, |cx, ()| async move { Ok((cx.worker().share(1), Unsendable)) })
                .serve(OPAQUE, |_, ()| async { Ok(1) })
        })
        .await?;
    // The references before the part that fails must not be left claimed.
    for to in ["a", "b"] {
        for outcome in every_form(&a, to, TAKE, (a.share(1), Unsendable)).await {
            assert!(!fails_with(outcome, ErrorKind::Encode, &["still pending"]).may_have_run());
        }
        for outcome in every_form(&a, to, GIVE, ()).await {
            fails_with(outcome, ErrorKind::Encode, &["still pending"]);
        }
        for outcome in every_form(&a, to, OPAQUE, ()).await {
            fails_with(outcome, ErrorKind::Encode, &[]);
        }
    }
    Ok(())
}

async fn panic_reaches_the_caller(rig: &Rig) -> Outcome {
    const AT_ONCE: RemoteFn<(), ()> = RemoteFn::new("at_once");
    const LATER: RemoteFn<(), ()> = RemoteFn::new("later");
    const BLOCKING: RemoteFn<(), ()> = RemoteFn::new("blocking");
    let (_, [a, _b]) = probed_with(rig, |builder| {
        builder
            .blocking_threads(1)
            .serve(AT_ONCE, |_, ()| -> std::future::Ready<_> { panic!("on purpose") })
            .serve(LATER, |cx, ()| async move {
                panic!("on purpose, at {}", cx.worker().call("a", ECHO, 1).await?)
            })
            .serve_blocking(BLOCKING, |_, ()| panic!("on purpose"))
    })
    .await?;
    for function in [AT_ONCE, LATER, BLOCKING] {
        for outcome in every_form(&a, "b", function, ()).await {
            fails_with(outcome, ErrorKind::Panic, &["on purpose", "`b`"]);
        }
    }
    assert_eq!(a.call("b", ECHO, 1).await?, 1);
    Ok(())
}

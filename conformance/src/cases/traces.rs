//! One trace across workers.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use gradwire_autograd::{Context, install};
use gradwire_core::trace::{Record, RecordKind, Trace, TraceId};
use gradwire_core::{Builder, Destination, ErrorKind, RemoteFn, Worker, join_all};
use serde_json::Value;
use tracing::{Instrument, info, info_span};

use super::probe::sync_all;
use crate::harness::{Case, Counter, Outcome, Rig, Seat, case, family};
use crate::tiny::{Tensor, Tiny};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(each_form_of_call_is_one_span, "OBS-5"),
        case!(both_spans_have_the_label, "OBS-10"),
        case!(handlers_nest_under_their_own_calls, "OBS-6"),
        case!(backward_pass_shows_its_steps, "OBS-8"),
        case!(export_has_every_process_on_one_clock, "OBS-9").with_process(member),
        case!(member_without_a_recorder_is_listed, "OBS-9"),
    ];
    family("traces", cases.map(Case::traced))
}

/// Gives the trace that its handler is in.
const WHICH: RemoteFn<(), Option<TraceId>> = RemoteFn::new("which");
const FAIL: RemoteFn<(), ()> = RemoteFn::new("fail");
/// Waits for all its like, and then reaches `c` from a span, a task and a blocking job.
const FAN_OUT: RemoteFn<usize, ()> = RemoteFn::new("fan_out");
const COMPUTE: RemoteFn<usize, ()> = RemoteFn::new("compute");
/// Squares on each of the workers that are named, and on this one.
const SQUARE: RemoteFn<(Tensor, Vec<String>), Tensor> = RemoteFn::new("square");

const AT_ONCE: usize = 16;

fn serve(rig: &Rig, builder: Builder) -> Builder {
    let arrived = Counter::new();
    (rig.recorder().attach(install::<Tiny>(builder)))
        .serve(WHICH, |_, ()| async { Ok(TraceId::current()) })
        .serve(FAIL, |_, ()| async { Err("as asked".into()) })
        .serve(FAN_OUT, move |call, number| {
            let arrived = arrived.clone();
            async move {
                arrived.add();
                arrived.reached(AT_ONCE).await;
                let [worker, task, job] = [call.worker(); 3].map(Worker::clone);
                async { worker.call("c", COMPUTE, number).await }
                    .instrument(info_span!("marked"))
                    .await?;
                worker.spawn(async move { Ok(task.call("c", COMPUTE, number).await?) }).await?;
                Ok(worker
                    .spawn_blocking(move || Ok(job.call_blocking("c", COMPUTE, number)?))
                    .await?)
            }
        })
        .serve_blocking(COMPUTE, |_, number| {
            let _span = info_span!("tensor work").entered();
            info!(number, sum = Tensor::constant([1.0, 2.0]).sum().values()[0], "computed");
            Ok(())
        })
        .serve(SQUARE, |call, (x, mut onward)| async move {
            let x = match onward.pop() {
                Some(next) => call.worker().call(next.as_str(), SQUARE, (x, onward)).await?,
                None => x,
            };
            Ok(x.mul(&x)?)
        })
}

async fn gather(rig: &Rig, workers: &[Worker]) -> Outcome<Trace> {
    sync_all(workers).await?;
    let trace = rig.recorder().gather(&workers[0]).await;
    assert!(trace.missing.is_empty() && trace.dropped == 0, "{:?}", trace.missing);
    Ok(trace)
}

fn named<'a>(trace: &'a Trace, kind: RecordKind, name: &str) -> Vec<&'a Record> {
    trace.records.iter().filter(|record| record.kind == kind && record.name() == name).collect()
}

/// `record` and all that it lies in, outermost first.
fn lineage<'a>(trace: &'a Trace, record: &'a Record) -> Vec<&'a Record> {
    let parent =
        |child: &&Record| trace.records.iter().find(|record| Some(record.id) == child.parent);
    let mut lineage = Vec::from_iter(std::iter::successors(Some(record), parent));
    lineage.reverse();
    assert!(lineage.iter().all(|outer| outer.trace == record.trace), "{lineage:#?}");
    lineage
}

fn path(trace: &Trace, record: &Record) -> String {
    let step = |record: &Record| match record.kind {
        RecordKind::Call => format!("{}:call", record.worker()),
        _ => format!("{}:{}", record.worker(), record.name()),
    };
    Vec::from_iter(lineage(trace, record).into_iter().map(step)).join(" > ")
}

fn lies_within(inner: &Record, outer: &Record, error: Duration) -> bool {
    outer.start <= inner.start + error && inner.end <= outer.end + error
}

async fn each_form_of_call_is_one_span(rig: &Rig) -> Outcome {
    let workers: [_; 2] = rig.workers(|builder| serve(rig, builder)).await?;
    let (a, mut expected) = (&workers[0], Vec::new());
    for callee in ["b", "a"] {
        expected.push(("call", callee, a.call(callee, WHICH, ()).await?));
        expected.push(("call_blocking", callee, a.call_blocking(callee, WHICH, ())?));
        expected.push(("remote", callee, a.remote(callee, WHICH, ())?.fetch().await?));
    }
    a.call("b", FAIL, ()).await.expect_err("it fails");

    let trace = gather(rig, &workers).await?;
    let (calls, handlers) =
        (named(&trace, RecordKind::Call, "which"), named(&trace, RecordKind::Handler, "which"));
    assert_eq!((calls.len(), handlers.len()), (expected.len(), expected.len()));
    for ((call, handler), (form, callee, id)) in calls.into_iter().zip(handlers).zip(expected) {
        let seen = (call.field("form"), call.worker(), call.field("callee"), Some(call.trace));
        assert_eq!(seen, (Some(form), "a", Some(callee), id));
        assert_eq!(
            (handler.parent, handler.worker(), handler.field("caller")),
            (Some(call.id), callee, Some("a"))
        );
        assert!(call.finished && call.field("error").is_none(), "{call:?}");
        assert!(lies_within(handler, call, Duration::ZERO), "{call:?} {handler:?}");
    }
    let failed = named(&trace, RecordKind::Call, "fail")[0];
    assert!(failed.field("error").is_some_and(|error| error.contains("as asked")), "{failed:?}");
    Ok(())
}

async fn both_spans_have_the_label(rig: &Rig) -> Outcome {
    let workers: [_; 2] = rig.workers(|builder| serve(rig, builder)).await?;
    workers[0].call("b".target().labelled("model.forward"), WHICH, ()).await?;
    let trace = gather(rig, &workers).await?;
    for (kind, worker) in [(RecordKind::Call, "a"), (RecordKind::Handler, "b")] {
        let spans = named(&trace, kind, "model.forward");
        assert_eq!(Vec::from_iter(spans.into_iter().map(Record::worker)), [worker]);
        assert!(named(&trace, kind, "which").is_empty());
    }
    Ok(())
}

async fn handlers_nest_under_their_own_calls(rig: &Rig) -> Outcome {
    let workers: [_; 3] = rig.workers(|builder| serve(rig, builder)).await?;
    let start =
        |number| info_span!("step", number).in_scope(|| workers[0].call("b", FAN_OUT, number));
    join_all(Vec::from_iter((0..AT_ONCE).map(start))).await?;

    let trace = gather(rig, &workers).await?;
    let steps = named(&trace, RecordKind::Span, "step");
    assert_eq!(HashSet::<_>::from_iter(steps.iter().map(|step| step.trace)).len(), AT_ONCE);
    let events = named(&trace, RecordKind::Event, "computed");
    for step in steps {
        let own = events.iter().filter(|event| event.field("number") == step.field("number"));
        let paths = own.map(|event| {
            assert_eq!(lineage(&trace, event)[0].id, step.id);
            path(&trace, event)
        });
        let expected = ["b:marked > ", "", ""].map(|marked| {
            format!("a:step > a:call > b:fan_out > {marked}b:call > c:compute > c:tensor work > c:computed")
        });
        assert_eq!(Vec::from_iter(paths), expected);
    }
    Ok(())
}

async fn backward_pass_shows_its_steps(rig: &Rig) -> Outcome {
    let workers: [_; 3] = rig.workers(|builder| serve(rig, builder)).await?;
    let (a, x) = (&workers[0], Tensor::parameter([2.0]));
    let step = async |context: Context<Tiny>| -> Outcome {
        let y = a.call("b", SQUARE, (x.clone(), vec!["c".to_owned()])).await?;
        context.backward(&y.sum()).await?;
        assert_eq!(context.gradient(&x)?.ok_or("no gradient")?.values(), [32.0]);
        Ok(())
    };
    Context::open(a, step).instrument(info_span!("around")).await?;
    Context::open(a, |context| step(context).instrument(info_span!("inside"))).await?;

    let trace = gather(rig, &workers).await?;
    let sweeps = named(&trace, RecordKind::Span, "sweep");
    let paths = BTreeSet::from_iter(sweeps.into_iter().map(|sweep| path(&trace, sweep)));
    for outer in ["around", "inside"] {
        let mut expected = format!("a:{outer} > a:backward");
        for (worker, next) in [("a", "b"), ("b", "c"), ("c", "")] {
            assert!(
                paths.contains(&format!("{expected} > {worker}:sweep")),
                "{expected}: {paths:#?}"
            );
            expected += &format!(" > {worker}:call > {next}:gradwire.grad.backward");
        }
    }
    Ok(())
}

async fn member(rig: &Rig, seat: Seat) -> Outcome {
    // More than one reply holds.
    (0..1500).for_each(|_| drop(info_span!("early")));
    rig.join(&seat, |builder| serve(rig, builder)).await.map(drop)
}

/// The other process's recorder starts later, so its clock is behind by that much.
async fn export_has_every_process_on_one_clock(rig: &Rig) -> Outcome {
    let [here, there] = rig.seats();
    let _b = rig.process(&there)?;
    let a = rig.join(&here, |builder| serve(rig, builder)).await?;
    a.call("b", COMPUTE, 7).await?;

    let trace = rig.recorder().gather(&a).await;
    let [call, handler] =
        [RecordKind::Call, RecordKind::Handler].map(|kind| named(&trace, kind, "compute")[0]);
    assert!(
        lies_within(handler, call, trace.clock_error),
        "{call:?} {handler:?} {:?}",
        trace.clock_error
    );
    let early = named(&trace, RecordKind::Span, "early");
    assert!(early.len() == 1500 && early.iter().all(|span| span.worker() == "b"));
    rig.report(format_args!("clocks agree within {:?}", trace.clock_error));

    let file = rig.dir().join("trace.json");
    trace.save(&file)?;
    let json: Value = serde_json::from_slice(&std::fs::read(file)?)?;
    let events = json["traceEvents"].as_array().ok_or("there are no events")?;
    let find = |phase: &str, name: &str| {
        events.iter().find(|event| event["ph"] == phase && event["name"] == name).expect(name)
    };
    let worker_of = |event: &Value| {
        let names =
            |other: &&Value| other["name"] == "process_name" && other["pid"] == event["pid"];
        events.iter().find(names).and_then(|process| process["args"]["name"].as_str())
    };
    let shown =
        [("X", "call compute"), ("s", "call"), ("f", "call"), ("X", "compute"), ("i", "computed")];
    let workers = shown.map(|(phase, name)| worker_of(find(phase, name)));
    assert_eq!(workers, ["a", "a", "b", "b", "b"].map(Some));
    assert_eq!(find("s", "call")["id"], find("f", "call")["id"]);

    let again = rig.recorder().gather(&a).await;
    assert!(named(&again, RecordKind::Handler, "compute").is_empty());
    Ok(())
}

async fn member_without_a_recorder_is_listed(rig: &Rig) -> Outcome {
    let workers = rig.group(2, |rank, builder| match rank {
        0 => serve(rig, builder),
        _ => builder.serve(WHICH, |_, ()| async { Ok(TraceId::current()) }),
    });
    let workers = workers.await?;
    assert_eq!(workers[0].call("b", WHICH, ()).await?, None);
    let trace = rig.recorder().gather(&workers[0]).await;
    let missing = trace.missing.iter().map(|(member, error)| (member.name(), error.kind()));
    assert_eq!(Vec::from_iter(missing), [("b", ErrorKind::UnknownFunction)]);
    assert_eq!(named(&trace, RecordKind::Call, "which").len(), 1);
    Ok(())
}

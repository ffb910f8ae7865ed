//! Calls that are shown under a label in place of their function's name.

use gradwire_core::{Destination, ErrorKind, MessageKind, Worker, join_all};

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(errors_name_the_label, "OBS-10"),
        case!(snapshots_show_the_label, "OBS-10"),
        case!(totals_of_labels_are_bounded, "OBS-10"),
    ];
    family("snapshots", cases)
}

async fn errors_name_the_label(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let to = "b".target().labelled("model.forward");
    for outcome in [a.call(to, FAIL, "no".into()).await, a.call_blocking(to, FAIL, "no".into())] {
        fails_with(outcome, ErrorKind::Failed, &["model.forward", "no"]);
    }
    let late = a.call(to.with_timeout(Some(BRIEF)), HOLD, 1).await;
    assert_eq!(fails_with(late, ErrorKind::Timeout, &[]).function(), Some("model.forward"));

    let long = "é".repeat(MessageKind::MAX_BYTES);
    let failed = a.call("b".target().labelled(&long), FAIL, "no".into()).await;
    let cut = "é".repeat(MessageKind::MAX_BYTES / 2);
    assert_eq!(fails_with(failed, ErrorKind::Failed, &[]).function(), Some(&*cut));
    Ok(())
}

fn totals(worker: &Worker) -> Vec<(String, u64)> {
    worker.snapshot().traffic.into_iter().map(|to| (to.function, to.calls)).collect()
}

async fn snapshots_show_the_label(rig: &Rig) -> Outcome {
    let (probe, [a, _b]) = probed(rig).await?;
    let labelled = ["one", "two", "two"].map(|it| a.call("b".target().labelled(it), HOLD, 1));
    let plain = a.call("b", HOLD, 1);
    let mut open = Vec::from_iter(a.snapshot().calls.into_iter().map(|call| call.function));
    open.sort();
    assert_eq!(open, ["hold", "one", "two", "two"]);
    probe.gate.open();
    join_all(labelled.into_iter().chain([plain])).await?;
    assert_eq!(totals(&a), [("hold".into(), 1), ("one".into(), 1), ("two".into(), 2)]);
    Ok(())
}

async fn totals_of_labels_are_bounded(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let call = |number: u64| a.call("b".target().labelled(&format!("f{number}")), ECHO, number);
    join_all((0..1024).map(call)).await?;
    join_all((1024..1100).chain([0]).map(call)).await?;
    let mut totals = totals(&a);
    assert_eq!(totals.len(), 1025);
    totals.retain(|(_, calls)| *calls > 1);
    assert_eq!(totals, [("(others)".into(), 76), ("f0".into(), 2)]);
    Ok(())
}

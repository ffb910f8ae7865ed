//! The README's table.

use super::plan::System::{self, *};
use super::results::Results;
use super::table::{markdown, quantity};

const HEADS: [&str; 4] = ["", "gradwire from Rust", "gradwire from Python", "torch RPC"];

const TRANSPORTS: [(&str, [System; 3]); 2] = [
    ("shared memory", [GradwireShm, PythonDefault, TorchDefault]),
    ("TCP", [GradwireTcp, PythonTcp, TorchTcp]),
];

const ROWS: [(&str, &str); 5] = [
    ("latency", "an empty call"),
    ("latency-multi-thread", "the same from `#[tokio::main]`"),
    ("inflight-256", "calls, 256 in flight"),
    ("echo-1m", "echoing a 1 MiB tensor"),
    ("mlp", "training steps, on three processes"),
];

pub(super) fn table(results: &Results) -> String {
    let mut rows = Vec::new();
    for (transport, systems) in TRANSPORTS {
        rows.push([format!("**{transport}**"), String::new(), String::new(), String::new()]);
        for (case, title) in ROWS {
            let [rust, python, torch] = systems.map(|system| {
                let series = results.find(case, system);
                series.map(|it| quantity(it.median(), it.case.unit)).unwrap_or_default()
            });
            rows.push([title.to_owned(), rust, python, torch]);
        }
    }
    markdown(HEADS, 1..4, rows).unwrap_or_default()
}

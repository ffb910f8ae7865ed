//! Trials in which rank 0 of `data_parallel` is killed, and its launcher starts only that one again.

use std::process::Command;

use super::job::{Job, Programs, summaries};
use crate::{Result, shell};

/// Far longer than a restart takes.
const FLAGS: [&str; 3] = ["--json", "--f64", "--epochs=30"];

pub(super) fn rejoin(programs: &Programs, launcher: &mut Command) -> Result {
    let mut job = Job::start(launcher.arg(&programs.data_parallel).args(FLAGS))?;
    let victim = job.wait_for("rank 0 has joined, as process ")?;
    job.wait_for("epoch 1/")?;
    shell::run(Command::new("sh").args(["-c", r#"kill -KILL "$0""#, &victim]))?;
    job.wait_for("rank 0 has joined")?;
    let ranks = Vec::from_iter(summaries(&job.end(true)?));

    let mut alone = Command::new(&programs.data_parallel);
    let alone = Job::start(alone.args(FLAGS).arg("--local"))?.end(true)?;
    let alone = summaries(&alone).find_map(|summary| summary["final_loss"].as_f64());
    let is_right = |rank: &serde_json::Value| {
        let losses = rank["final_loss"].as_f64().zip(alone);
        rank["digest"] == ranks[0]["digest"] && losses.is_some_and(|(a, b)| (a - b).abs() <= 1e-9)
    };
    if ranks.len() == 3 && ranks.iter().all(is_right) {
        return Ok(());
    }
    Err(format!("three ranks should have one digest and the loss {alone:?}, not {ranks:?}").into())
}

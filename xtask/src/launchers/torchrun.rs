//! Trials under torchrun.

use std::fs;
use std::process::Command;

use super::job::{ENDLESS, EPOCHS, Job, Programs, check_loss};
use crate::{Result, shell};

const STANDALONE: [&str; 2] = ["--standalone", "--nproc-per-node=3"];
const EPOCHS_WITH_RESTART: u32 = 8;

fn torchrun(programs: &Programs, options: &[&str]) -> Command {
    let mut torchrun = Command::new("torchrun");
    torchrun.args(["--no-python", "--local-addr=127.0.0.1"]).args(options);
    torchrun.env("TMPDIR", programs.scratch.path());
    torchrun
}

pub(super) fn one_agent_and_two(programs: &Programs, loss: &str) -> Result {
    let start = |options: &[&str]| {
        Job::start(programs.train_under(&mut torchrun(programs, options), EPOCHS))
    };
    start(&STANDALONE)?.reach(loss)?;

    let agent = |rank, workers| start(&["--nnodes=2", "--master-addr=127.0.0.1", rank, workers]);
    let first = agent("--node-rank=0", "--nproc-per-node=1")?;
    let second = agent("--node-rank=1", "--nproc-per-node=2")?;
    check_loss(&(first.end(true)? + &second.end(true)?), loss)
}

pub(super) fn restart(programs: &Programs) -> Result {
    // The first attempt cannot end before it is killed.
    let script = format!(
        r#"echo "rank $RANK is process $$"; exec "$@" --json --epochs=$(
           [ $TORCHELASTIC_RESTART_COUNT = 0 ] && echo {ENDLESS} || echo {EPOCHS_WITH_RESTART})"#
    );
    // A file, because torchrun expands `$` in its arguments.
    let file = programs.scratch.path().join("attempt.sh");
    fs::write(&file, script)?;
    let mut command = torchrun(programs, &STANDALONE);
    command.args(["--max-restarts=1", "sh"]).arg(file).arg(&programs.train);
    let mut job =
        Job::start(command.arg("--checkpoint").arg(programs.scratch.path().join("checkpoints")))?;

    let victim = job.wait_for("rank 1 is process ")?;
    job.wait_for("epoch 2/")?;
    shell::run(Command::new("sh").args(["-c", r#"kill -KILL "$0""#, &victim]))?;
    let saved: u32 = job.wait_for("resuming after epoch ")?.parse()?;
    if saved < 2 {
        return Err(format!("it went back to epoch {saved}, though epoch 2 had been saved").into());
    }
    check_loss(&job.end(true)?, &programs.loss_alone(saved.max(EPOCHS_WITH_RESTART))?)
}

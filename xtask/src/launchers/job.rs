//! Runs `train`, and follows what it prints.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Result, shell};

pub(super) const EPOCHS: u32 = 3;
/// More than any trial will wait for.
pub(super) const ENDLESS: u32 = 1_000_000;

const TIME_LIMIT: Duration = Duration::from_secs(300);

pub(super) struct Programs {
    pub(super) gradwire: PathBuf,
    pub(super) train: PathBuf,
    pub(super) data_parallel: PathBuf,
    pub(super) scratch: TempDir,
}

impl Programs {
    pub(super) fn in_dir(dir: &Path) -> Result<Self> {
        let (gradwire, train) = (dir.join("gradwire"), dir.join("examples/train"));
        let data_parallel = dir.join("examples/data_parallel");
        Ok(Self { gradwire, train, data_parallel, scratch: TempDir::new()? })
    }

    /// Adds `train` and its arguments to `launcher`'s.
    pub(super) fn train_under<'a>(
        &self,
        launcher: &'a mut Command,
        epochs: u32,
    ) -> &'a mut Command {
        launcher.arg(&self.train).args(["--json", &format!("--epochs={epochs}")])
    }

    /// The loss when `train` starts its own processes.
    pub(super) fn loss_alone(&self, epochs: u32) -> Result<String> {
        final_loss(&Job::start(self.train_under(&mut Command::new("env"), epochs))?.end(true)?)
    }
}

/// A running command, whose output is shown as it is read. Dropping it kills the command.
pub(super) struct Job {
    pub(super) child: Child,
    lines: Receiver<String>,
    output: String,
    deadline: Instant,
}

impl Job {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let (shown, (reader, writer)) = (shell::announce(command), io::pipe()?);
        let child =
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
        // Or else `command` would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child = child.map_err(|error| format!("cannot run `{shown}`: {error}"))?;
        let (sender, lines) = mpsc::sync_channel(4096);
        let read = BufReader::new(reader).lines().map_while(io::Result::ok);
        thread::spawn(move || {
            read.inspect(|line| eprintln!("  {line}")).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, output: String::new(), deadline: Instant::now() + TIME_LIMIT })
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        let left = self.deadline.checked_duration_since(Instant::now());
        match left.map_or(Err(RecvTimeoutError::Timeout), |left| self.lines.recv_timeout(left)) {
            Ok(line) => {
                self.output.extend([&line, "\n"]);
                Ok(Some(line))
            }
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => {
                Err(format!("it still runs after {TIME_LIMIT:?}").into())
            }
        }
    }

    /// Waits for a line with `words`, and gives what follows them.
    pub(super) fn wait_for(&mut self, words: &str) -> Result<String> {
        while let Some(line) = self.next_line()? {
            if let Some((_, rest)) = line.split_once(words) {
                return Ok(rest.to_owned());
            }
        }
        Err(format!("it ended without saying {words:?}").into())
    }

    /// Waits for its end, which must be a `success` or not, and gives all its output.
    pub(super) fn end(mut self, success: bool) -> Result<String> {
        while self.next_line()?.is_some() {}
        let status = self.child.wait()?;
        if status.success() != success {
            return Err(format!("it should not have ended with {status}").into());
        }
        Ok(std::mem::take(&mut self.output))
    }

    pub(super) fn reach(self, loss: &str) -> Result {
        check_loss(&self.end(true)?, loss)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(super) fn check_loss(output: &str, expected: &str) -> Result {
    match final_loss(output)? {
        loss if loss == expected => Ok(()),
        loss => Err(format!("the loss is {loss}, but {expected} alone").into()),
    }
}

/// The lines of JSON in `output`, each after whatever its launcher has put before it.
pub(super) fn summaries(output: &str) -> impl Iterator<Item = Value> {
    output.lines().filter_map(|line| serde_json::from_str(&line[line.find('{')?..]).ok())
}

/// There must be just one: ranks that did not notice their launcher would each train by themselves.
fn final_loss(output: &str) -> Result<String> {
    let summaries = summaries(output);
    match Vec::from_iter(summaries.filter_map(|summary| summary["final_loss"].as_f64()))[..] {
        [loss] => Ok(loss.to_string()),
        ref losses => Err(format!("there should be one final loss, not {losses:?}").into()),
    }
}

//! Keeps one Python running that forks fresh workers for each launch.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use super::launch::KEEP_PAGES;
use crate::python::Environment;
use crate::{Result, shell};

pub(super) struct Torch {
    python: Child,
    answers: BufReader<ChildStdout>,
    pub(super) version: String,
}

impl Torch {
    pub(super) fn start(environment: &Environment, arguments: &[&str]) -> Result<Self> {
        let mut command = environment.workers("python");
        command.args(arguments).envs(KEEP_PAGES);
        command.env("TORCH_CPP_LOG_LEVEL", "ERROR").stdin(Stdio::piped()).stdout(Stdio::piped());
        let shown = shell::announce(&command);
        let mut python =
            command.spawn().map_err(|error| format!("cannot run `{shown}`: {error}"))?;
        let answers = BufReader::new(python.stdout.take().ok_or("no output")?);
        let mut torch = Self { python, answers, version: String::new() };
        torch.version = serde_json::from_str(&torch.answer()?)?;
        Ok(torch)
    }

    /// The script has a time limit of its own.
    pub(super) fn launch(&mut self, arguments: &[OsString]) -> Result<String> {
        let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
        let requests = self.python.stdin.as_mut().ok_or("no input")?;
        writeln!(requests, "{}", serde_json::to_string(&words)?)?;
        self.answer()
    }

    fn answer(&mut self) -> Result<String> {
        let answer = (&mut self.answers).lines().next();
        Ok(answer.ok_or("torch's script has ended")??)
    }
}

impl Drop for Torch {
    // Waiting closes its input, at which it ends.
    fn drop(&mut self) {
        let _ = self.python.wait();
    }
}

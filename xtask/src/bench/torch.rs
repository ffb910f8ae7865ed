//! Installs torch, and keeps one Python running that forks fresh workers for each launch.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::launch::KEEP_PAGES;
use crate::{Result, shell};

const PACKAGES: [&str; 2] = ["torch==2.16.*", "numpy"];

pub(super) struct Torch {
    python: Child,
    answers: BufReader<ChildStdout>,
    pub(super) version: String,
}

impl Torch {
    pub(super) fn start(python: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(python.map_or_else(install, |given| Ok(given.into()))?);
        command.arg(shell::root().join("xtask/bench/torch_peer.py")).envs(KEEP_PAGES);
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
        Ok(answer.ok_or("torch_peer.py has ended: does this Python have torch and numpy?")??)
    }
}

impl Drop for Torch {
    // Waiting closes its input, at which it ends.
    fn drop(&mut self) {
        let _ = self.python.wait();
    }
}

/// The Python of a virtual environment in target/torch, which is made if need be.
fn install() -> Result<PathBuf> {
    let environment = shell::root().join("target/torch");
    let (python, receipt) = (environment.join("bin/python"), environment.join("installed"));
    if !fs::read_to_string(&receipt).is_ok_and(|installed| installed == PACKAGES.join(" ")) {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
        let mut pip = Command::new(&python);
        // Standard output is for results.
        shell::run(pip.args(["-m", "pip", "install"]).args(PACKAGES).stdout(std::io::stderr()))?;
        fs::write(receipt, PACKAGES.join(" "))?;
    }
    Ok(python)
}

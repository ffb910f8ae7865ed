//! Builds programs with cargo, and runs command lines that name them.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Result, shell};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Executables, by the names of their targets.
pub(super) struct Programs(BTreeMap<String, PathBuf>);

impl Programs {
    /// Runs `cargo`, and notes what it has built.
    pub(super) fn build(cargo: &mut Command) -> Result<Self> {
        cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
        let mut programs = BTreeMap::new();
        for line in shell::output(cargo)?.lines() {
            let message: serde_json::Value = serde_json::from_str(line)?;
            let (name, path) = (message["target"]["name"].as_str(), message["executable"].as_str());
            programs.extend(name.zip(path).map(|(name, path)| (name.to_owned(), path.into())));
        }
        Ok(Self(programs))
    }

    /// Runs a program with its arguments, and fails with its output if it does.
    pub(super) fn run(&self, words: &[&str]) -> Result {
        let (shown, start) = (words.join(" "), Instant::now());
        let program =
            self.0.get(words[0]).ok_or_else(|| format!("`{}` was not built", words[0]))?;
        // Unlike a pipe, a file never fills, and can be read while the program's children live.
        let mut log = tempfile::tempfile()?;
        let mut command = Command::new(program);
        command
            .args(&words[1..])
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?);
        // The examples' matrices are too small for several threads.
        let mut child = command.env("RAYON_NUM_THREADS", "1").spawn()?;
        while child.try_wait()?.is_none() && start.elapsed() < TIME_LIMIT {
            thread::sleep(Duration::from_millis(10));
        }
        let failure = match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => format!("failed: {status}"),
            None => {
                child.kill().and_then(|()| child.wait())?;
                format!("did not end within {TIME_LIMIT:?}")
            }
        };
        let mut output = Vec::new();
        log.rewind().and_then(|()| log.read_to_end(&mut output))?;
        Err(format!("`{shown}` {failure}\n{}", String::from_utf8_lossy(&output)).into())
    }

    /// As `run`. A line that ends in `--help` shows that its flags parse only if the program reads
    /// them before it helps, so that is checked too.
    pub(super) fn accepts(&self, words: &[&str]) -> Result {
        self.run(words)?;
        match words {
            [before @ .., "--help"]
                if self.run(&[before, &["--no-such-flag", "--help"]].concat()).is_ok() =>
            {
                Err(format!("`{}` shows nothing: any flag passes there", words.join(" ")).into())
            }
            _ => Ok(()),
        }
    }
}

/// The words of each line that is neither empty nor a comment.
pub(super) fn command_lines(text: &str) -> Vec<Vec<&str>> {
    let lines = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    lines.filter(|words| words.first().is_some_and(|word| !word.starts_with('#'))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_passes_only_if_its_program_read_it_and_succeeded() {
        let programs =
            Programs(["true", "false"].map(|name| (name.to_owned(), name.into())).into());
        let lines = command_lines("# none\n\ntrue\nfalse\nmissing\ntrue --flag --help");
        let passed = Vec::from_iter(lines.iter().map(|words| programs.accepts(words).is_ok()));
        assert_eq!(passed, [true, false, false, false]);
    }
}

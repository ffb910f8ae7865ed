//! Runs other programs, and shows each command first.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::Result;

/// The root of the repository.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the repository")
}

/// Where cargo builds.
pub(crate) fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The cargo that started this program, working in the root of the repository.
pub(crate) fn cargo() -> Command {
    command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// A program that may start cargo, working in the root of the repository.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // `cargo run` describes xtask in these. Build scripts watch some, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// Runs `command` to its end, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result {
    let shown = announce(command);
    let status = command.status().map_err(|error| format!("cannot run `{shown}`: {error}"))?;
    check(&shown, status)
}

/// The same, but kills it and fails once it has run for `limit`.
pub(crate) fn run_within(command: &mut Command, limit: Duration) -> Result {
    let (shown, start) = (announce(command), Instant::now());
    let mut child = command.spawn().map_err(|error| format!("cannot run `{shown}`: {error}"))?;
    while start.elapsed() < limit {
        match child.try_wait()? {
            Some(status) => return check(&shown, status),
            None => thread::sleep(Duration::from_millis(50)),
        }
    }
    child.kill()?;
    child.wait()?;
    Err(format!("`{shown}` was still running after {limit:?}").into())
}

fn check(shown: &str, status: ExitStatus) -> Result {
    if status.success() { Ok(()) } else { Err(format!("`{shown}` failed: {status}").into()) }
}

/// Runs `command` to its end, and gives what it has printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let (shown, output) = (announce(command), command.output()?);
    if !output.status.success() {
        return Err(format!("`{shown}` failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Prints `command` as one would type it, and returns that.
pub(crate) fn announce(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    eprintln!("$ {shown}");
    shown
}

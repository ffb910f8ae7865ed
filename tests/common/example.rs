//! Runs an example as its user would, with a time limit, and leaves no process behind.
#![allow(dead_code, reason = "each test uses a part of it")]

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process_group};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// The example `name`. `cargo test` builds it, unless it is told to build only certain tests.
pub(crate) fn command(name: &str) -> Command {
    let test = env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "build it first: cargo build --example {name}");
    Command::new(path)
}

/// A program in a process group of its own, with all that it starts.
pub(crate) struct Running {
    child: Child,
    deadline: Instant,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
    seen: Vec<String>,
}

pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: Vec<String>,
    pub(crate) stderr: Vec<String>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut running = Self::start_with_input(command);
        running.end_input();
        running
    }

    /// Its input stays open, to be [told](Self::tell) something.
    pub(crate) fn start_with_input(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.process_group(0).spawn().unwrap();
        let (stdout, stderr) =
            (lines(child.stdout.take().unwrap()), lines(child.stderr.take().unwrap()));
        Self { child, deadline: Instant::now() + TIME_LIMIT, stdout, stderr, seen: Vec::new() }
    }

    pub(crate) fn tell(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn end_input(&mut self) {
        self.child.stdin = None;
    }

    /// Also the id of its process group.
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Waits for a line of its output that begins with `start`, and gives it.
    pub(crate) fn wait_for(&mut self, start: &str) -> &str {
        while !self.seen.last().is_some_and(|line| line.starts_with(start)) {
            let line = next(&self.stdout, self.deadline);
            self.seen.push(line.unwrap_or_else(|| {
                panic!("no {start:?}: {:?}", Vec::from_iter(self.stderr.try_iter()))
            }));
        }
        self.seen.last().unwrap()
    }

    /// Waits for its next line of errors.
    pub(crate) fn next_error(&self) -> Option<String> {
        next(&self.stderr, self.deadline)
    }

    /// Waits until it, and every process that inherited its output, has ended.
    pub(crate) fn finish(mut self) -> Ended {
        let mut stdout = std::mem::take(&mut self.seen);
        stdout.extend(std::iter::from_fn(|| next(&self.stdout, self.deadline)));
        let stderr = std::iter::from_fn(|| self.next_error()).collect();
        Ended { status: self.child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn lines(output: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    receiver
}

fn next(lines: &Receiver<String>, deadline: Instant) -> Option<String> {
    let line = lines.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    assert_ne!(line, Err(RecvTimeoutError::Timeout), "it is still running");
    line.ok()
}

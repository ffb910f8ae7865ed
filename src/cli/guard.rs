//! A process group that cannot outlive the launcher, even one that is killed outright.
//!
//! Its leader is a second copy of this program, which does nothing but read a pipe from the launcher.
//! When the pipe closes it kills the group, with whatever the workers have started in it.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{self, Pid, Signal};
use signal_hook::iterator::Signals;

use super::{FAILURE, Result};

/// The signals that ask a program to end.
pub(super) const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// Catches every signal that is passed on to the workers.
pub(super) fn catch_signals() -> io::Result<Signals> {
    Signals::new(ENDING.into_iter().chain([Signal::USR1, Signal::USR2]).map(Signal::as_raw))
}

/// The launcher's end. Dropping it kills the group.
pub(super) struct Guard(Child);

impl Guard {
    /// `program` is the command line that starts this program.
    pub(super) fn start(program: &[OsString]) -> io::Result<Self> {
        let (name, arguments) = program.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(name);
        command
            .args(arguments)
            .arg("guard")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut guard = Self(command.spawn()?);
        guard.0.stdout.take().expect("it is piped").read_exact(&mut [0])?;
        Ok(guard)
    }

    /// Has `command` start its process in the group.
    pub(super) fn enlist(&self, command: &mut Command) {
        command.process_group(Pid::from_child(&self.0).as_raw_pid());
    }

    /// The leader is not waited for before the end, so the group's id cannot have passed to another.
    pub(super) fn signal(&self, signal: Signal) {
        // It fails only if nobody is left.
        let _ = process::kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.0.wait();
    }
}

/// The leader's end.
pub(super) fn stand() -> Result<u8> {
    if process::getpgrp() != process::getpid() {
        return Err("`guard` is only for `gradwire run` to start".into());
    }
    let _ignored = catch_signals()?;
    io::stdout().write_all(b"\n")?;
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    process::kill_current_process_group(Signal::KILL)?;
    Ok(FAILURE)
}

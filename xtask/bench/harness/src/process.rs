//! Peer processes, and what the kernel knows of them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

/// Has this process killed when the thread that started it ends, so that a failure leaves no orphan.
pub fn end_with_parent() -> Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// This program again, with the same arguments and `--peer RANK`. Dropping it kills it.
pub struct Peer {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(rank: u32, input: impl Into<Stdio>) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).args(["--peer", &rank.to_string()]);
        let mut child = command.stdin(input).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("the peer has no output")?);
        Ok(Self { child, output })
    }

    pub fn process(&self) -> Process {
        Process::of(&self.child)
    }

    /// Stops it where it is, with its connections open.
    pub fn freeze(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::STOP)?)
    }

    /// Sends a line to a peer whose input is piped.
    pub fn tell(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("the peer's input is no pipe")?;
        Ok(input.write_all(format!("{line}\n").as_bytes())?)
    }

    /// The next line that it prints.
    pub fn hear(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "the peer has ended");
        Ok(line.trim_end().to_owned())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A running process.
#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    pub fn this() -> Self {
        Self(std::process::id())
    }

    pub fn of(child: &Child) -> Self {
        Self(child.id())
    }

    /// The processor time of all its threads. `/proc` only counts it in hundredths of a second.
    #[allow(unsafe_code)]
    pub fn cpu_time(self) -> Result<Duration> {
        let mut clock = 0;
        // SAFETY: it writes only to `clock`.
        let found = unsafe { libc::clock_getcpuclockid(self.0.cast_signed(), &mut clock) } == 0;
        ensure!(found, "process {} has ended", self.0);
        read_clock(clock)
    }

    /// Its resident memory now, shared pages included.
    pub fn resident_mib(self) -> Result<f64> {
        self.memory_mib("VmRSS:")
    }

    /// The most resident memory that it has had.
    pub fn peak_mib(self) -> Result<f64> {
        self.memory_mib("VmHWM:")
    }

    fn memory_mib(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        Ok(kib.with_context(|| format!("no {field} in /proc"))?.trim().parse::<f64>()? / 1024.0)
    }
}

/// Unlike an `Instant`, this can be compared between processes.
pub fn machine_time() -> Result<Duration> {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// rustix's form crashes under valgrind.
#[allow(unsafe_code)]
fn read_clock(clock: libc::clockid_t) -> Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    ensure!(unsafe { libc::clock_gettime(clock, &mut time) } == 0, "cannot read a clock");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

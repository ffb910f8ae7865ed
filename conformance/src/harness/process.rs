//! Copies of the test binary, which never outlive the process that started them.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::pin::pin;
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use event_listener::Event;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Gate, Outcome, Seat};

const ORDERS: &str = "GRADWIRE_CONFORMANCE_ORDERS";

/// What a copy of the test binary is to do.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    /// `backend::runtime`.
    pub(crate) subject: String,
    /// `family::case`.
    pub(crate) case: String,
    pub(crate) dir: PathBuf,
    pub(crate) full: bool,
    /// What the subject has declared.
    pub(crate) death_timeout: Option<Duration>,
    /// Set in a process that a case has started.
    pub(crate) seat: Option<Seat>,
}

impl Orders {
    /// Long enough for a heavily loaded machine: only a hang reaches it.
    pub(crate) fn time_limit(&self) -> Duration {
        Duration::from_secs(if self.full { 600 } else { 60 })
            .saturating_add(self.death_timeout.unwrap_or_default())
    }

    pub(crate) fn of_this_process() -> Option<Self> {
        let orders = env::var(ORDERS).ok()?;
        Some(serde_json::from_str(&orders).expect("a copy of this binary wrote the orders"))
    }
}

#[derive(Serialize, Deserialize)]
enum Note {
    Value(serde_json::Value),
    /// Whether shutting down is bound to succeed.
    Finish(bool),
}

/// One end of the socket between a process and the one that started it.
pub(crate) struct Line {
    socket: UnixStream,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct Inbox {
    values: Mutex<VecDeque<serde_json::Value>>,
    changed: Event,
    finish: OnceLock<bool>,
    closed: Gate,
}

impl Line {
    fn new(socket: UnixStream, on_close: fn()) -> io::Result<Self> {
        let (reader, inbox) = (BufReader::new(socket.try_clone()?), Arc::new(Inbox::default()));
        let line = Self { socket, inbox: inbox.clone() };
        thread::Builder::new().name("line".into()).spawn(move || {
            for note in reader.lines().map_while(|text| serde_json::from_str(&text.ok()?).ok()) {
                match note {
                    Note::Value(value) => inbox.values.lock().push_back(value),
                    Note::Finish(all_there) => _ = inbox.finish.set(all_there),
                }
                inbox.changed.notify(usize::MAX);
            }
            on_close();
            inbox.closed.open();
            inbox.changed.notify(usize::MAX);
        })?;
        Ok(line)
    }

    /// Takes up the line to the parent, and ends this process when the parent ends.
    pub(super) fn to_parent() -> io::Result<Self> {
        // The signal reaches even a frozen process. The line covers a parent that is gone already.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        Self::new(io::stdin().as_fd().try_clone_to_owned()?.into(), || std::process::exit(1))
    }

    pub(crate) fn send(&self, value: &impl Serialize) -> Outcome {
        self.write(&Note::Value(serde_json::to_value(value)?))
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> Outcome<T> {
        loop {
            let (changed, closed) = (self.inbox.changed.listen(), self.inbox.closed.is_open());
            if let Some(value) = self.inbox.values.lock().pop_front() {
                return Ok(serde_json::from_value(value)?);
            }
            if closed {
                return Err("the process ended without sending what the case waits for".into());
            }
            changed.await;
        }
    }

    /// Sends `()` when `event` happens, unless the case ends first.
    pub(crate) async fn send_when(&self, event: impl Future<Output = ()>) -> Outcome {
        match select(pin!(event), pin!(self.told_to_finish())).await {
            Either::Left(_) => self.send(&()),
            Either::Right(_) => Ok(()),
        }
    }

    /// Waits for the case to end, and says whether all its workers are still there.
    pub(super) async fn told_to_finish(&self) -> bool {
        loop {
            let changed = self.inbox.changed.listen();
            if let Some(all_there) = self.inbox.finish.get() {
                return *all_there;
            }
            changed.await;
        }
    }

    fn write(&self, note: &Note) -> Outcome {
        Ok((&self.socket).write_all(format!("{}\n", serde_json::to_string(note)?).as_bytes())?)
    }
}

/// A running copy of the test binary. Dropping the last clone kills it.
#[derive(Clone)]
pub(crate) struct Process(Arc<Running>);

struct Running {
    name: String,
    child: Mutex<Child>,
    line: Line,
    harmed: Gate,
}

impl Process {
    /// The thread that calls this must outlive the process: Linux kills it when that thread ends.
    pub(crate) fn start(orders: &Orders, prepare: impl FnOnce(&mut Command)) -> Outcome<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let line = Line::new(ours, || ())?;
        let mut command = Command::new(env::current_exe()?);
        command.env(ORDERS, serde_json::to_string(orders)?).stdin(OwnedFd::from(theirs));
        // What a killed worker leaves there, such as a socket's file, then goes with the case.
        command.env("TMPDIR", &orders.dir);
        prepare(command.env_remove("GRADWIRE_KEY").env_remove("GRADWIRE_ALLOW_STRANGERS"));
        let name = orders.seat.as_ref().map_or_else(|| "the case".to_owned(), Seat::name);
        let child = Mutex::new(command.spawn()?);
        Ok(Self(Arc::new(Running { name, child, line, harmed: Gate::new() })))
    }

    pub(crate) fn send(&self, value: &impl Serialize) -> Outcome {
        self.0.line.send(value)
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> Outcome<T> {
        self.0.line.receive().await
    }

    /// Sends `SIGKILL`, and returns when the process is gone.
    pub(crate) fn kill(&self) {
        self.0.harmed.open();
        self.0.kill();
    }

    /// Sends `SIGSTOP`, and returns when every thread of the process has stopped.
    pub(crate) fn freeze(&self) {
        self.0.harmed.open();
        let pid = self.signal(Signal::STOP);
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).expect("it is a child of this process");
    }

    /// Sends `SIGCONT`.
    pub(crate) fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) -> Pid {
        let mut child = self.0.child.lock();
        // Once it has been waited for, its id may be another's.
        assert!(matches!(child.try_wait(), Ok(None)), "process {} has ended", self.0.name);
        let pid = Pid::from_child(&child);
        kill_process(pid, signal).expect("it is a child of this process");
        pid
    }

    /// Lets the process check and stop its workers, and fails unless it then ends in success.
    pub(crate) async fn finish(&self) -> Outcome {
        self.tell_to_finish(true);
        self.0.line.inbox.closed.opened().await;
        let status = self.0.child.lock().wait()?;
        if status.success() { Ok(()) } else { Err(format!("{}: {status}", self.0.name).into()) }
    }

    pub(super) fn tell_to_finish(&self, all_there: bool) {
        // If it has ended already, its status says how.
        let _ = self.0.line.write(&Note::Finish(all_there));
    }

    /// How it has ended, if that was in failure and not by the case's doing.
    pub(super) fn failure(&self) -> Option<String> {
        let status = self.0.child.try_lock()?.try_wait().ok()??;
        (!status.success() && !self.was_harmed()).then(|| format!("{}: {status}", self.0.name))
    }

    /// Whether the case has killed or frozen it.
    pub(super) fn was_harmed(&self) -> bool {
        self.0.harmed.is_open()
    }
}

impl Running {
    fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill().and_then(|()| child.wait());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

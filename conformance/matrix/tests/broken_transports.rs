//! The suite can fail: each transport here is broken on purpose, and the right rule must say so.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use gradwire::link::{Connection, Listener, MAX_SEND_BYTES, Transport};
use gradwire::runtime::Tokio;
use gradwire::tcp::Tcp;
use gradwire::{Endpoint, Runtime, async_trait};
use gradwire_conformance::{Subject, verdicts};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ReportsPortZero,
    Drops,
    Truncates,
    Reorders,
    Duplicates,
    Corrupts,
    BuffersWithoutBound,
    LosesDataAtClose,
    OutlivesItsDrop,
    TimesOutWhenRefused,
    LosesWakeUps,
}

/// Each fault, the rule that it breaks, and a case that must notice.
const FAULTS: [(Fault, &str, &str); 11] = [
    (Fault::ReportsPortZero, "T1", "each_connect_gives_one_connection"),
    (Fault::Drops, "T2", "nothing_is_lost"),
    (Fault::Truncates, "T2", "nothing_is_lost"),
    (Fault::Reorders, "T3", "order_is_kept"),
    (Fault::Duplicates, "T4", "nothing_is_repeated_or_changed"),
    (Fault::Corrupts, "T4", "nothing_is_repeated_or_changed"),
    (Fault::BuffersWithoutBound, "T5", "large_sends_wait_for_the_reader"),
    (Fault::LosesDataAtClose, "T6", "a_close_delivers_what_is_in_flight"),
    (Fault::OutlivesItsDrop, "T7", "a_drop_ends_receiving"),
    (Fault::TimesOutWhenRefused, "T8", "connecting_to_nobody_is_refused"),
    (Fault::LosesWakeUps, "T9", "no_wake_up_is_lost"),
];

/// These run on every transport that can connect, and must not blame a rule that it keeps.
const BYSTANDERS: [&str; 3] =
    ["nothing_is_lost", "order_is_kept", "nothing_is_repeated_or_changed"];

fn main() {
    let name = |fault: Fault, case: &str| format!("{fault:?}::tokio::transport::{case}");
    let mut expected = Vec::new();
    for (fault, rule, witness) in FAULTS {
        expected.push((name(fault, witness), Some(rule)));
        let others = BYSTANDERS.iter().filter(|case| **case != witness && rule != "T1");
        expected.extend(others.map(|case| (name(fault, case), None)));
    }
    let subjects = FAULTS.map(|(fault, ..)| {
        Subject::transport(&format!("{fault:?}"), move || Broken(fault)).on("tokio", Tokio::start)
    });
    let verdicts = verdicts(subjects, |name| expected.iter().any(|(wanted, _)| wanted == name));

    for (name, rule) in &expected {
        let verdict = verdicts.iter().find(|verdict| verdict.name == *name);
        match (&verdict.unwrap_or_else(|| panic!("{name} did not run")).failure, rule) {
            (None, None) => {}
            (None, Some(rule)) => panic!("{name} did not notice that {rule} is broken"),
            (Some(failure), None) => panic!("{name} blames a rule that is kept:\n{failure}"),
            (Some(failure), Some(rule)) => {
                let said =
                    failure.lines().find(|line| line.contains(&format!("rule {rule} is broken")));
                println!(
                    "{name}: {}",
                    said.unwrap_or_else(|| panic!("{name} omits {rule}:\n{failure}"))
                );
            }
        }
    }
}

struct Broken(Fault);

#[async_trait]
impl Transport for Broken {
    fn scheme(&self) -> &str {
        "broken"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let (inner, asked) = (Tcp::new().listen(runtime, at).await?, at.clone());
        Ok(Box::new(BrokenListener { inner, asked, fault: self.0 }))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        match Tcp::new().connect(runtime, to).await {
            Err(_) if self.0 == Fault::TimesOutWhenRefused => Err(io::ErrorKind::TimedOut.into()),
            connected => Ok(wrap(connected?, self.0)),
        }
    }
}

struct BrokenListener {
    inner: Box<dyn Listener>,
    asked: Endpoint,
    fault: Fault,
}

impl Listener for BrokenListener {
    fn endpoint(&self) -> Endpoint {
        if self.fault == Fault::ReportsPortZero {
            self.asked.clone()
        } else {
            self.inner.endpoint()
        }
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        self.inner.poll_accept(cx).map_ok(|accepted| wrap(accepted, self.fault))
    }
}

struct BrokenConnection {
    inner: Arc<std::sync::Mutex<Box<dyn Connection>>>,
    fault: Fault,
    sends: usize,
    outbox: Vec<u8>,
    overtaken: Vec<u8>,
}

fn wrap(inner: Box<dyn Connection>, fault: Fault) -> Box<dyn Connection> {
    let inner = Arc::new(std::sync::Mutex::new(inner));
    if fault == Fault::OutlivesItsDrop {
        std::mem::forget(inner.clone());
    }
    Box::new(BrokenConnection { inner, fault, sends: 0, outbox: Vec::new(), overtaken: Vec::new() })
}

impl BrokenConnection {
    fn drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(piece) = self.outbox.chunks(MAX_SEND_BYTES).next() {
            let taken = ready!(self.inner.lock().unwrap().poll_send(cx, &[IoSlice::new(piece)]))?;
            self.outbox.drain(..taken);
        }
        Poll::Ready(Ok(()))
    }
}

impl Connection for BrokenConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.fault != Fault::BuffersWithoutBound {
            ready!(self.drain(cx))?;
        }
        let mut batch = bytes[0].to_vec();
        self.sends += 1;
        match (self.sends, self.fault) {
            (10, Fault::Drops) => batch.clear(),
            (10, Fault::Truncates) => drop(batch.pop()),
            (10, Fault::Reorders) => self.overtaken = std::mem::take(&mut batch),
            (10, Fault::Duplicates) => batch.extend_from_within(..),
            (10, Fault::Corrupts) => batch[0] ^= 1,
            _ => batch.append(&mut self.overtaken),
        }
        self.outbox.append(&mut batch);
        Poll::Ready(Ok(bytes[0].len()))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // As in a messaging library, a large send is still on its way when the flush ends.
        if self.fault == Fault::LosesDataAtClose && self.outbox.len() == MAX_SEND_BYTES {
            return Poll::Ready(Ok(()));
        }
        self.drain(cx)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let waker = if self.fault == Fault::LosesWakeUps { Waker::noop() } else { cx.waker() };
        self.inner.lock().unwrap().poll_recv(&mut Context::from_waker(waker), into)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        self.inner.lock().unwrap().poll_close(cx)
    }
}

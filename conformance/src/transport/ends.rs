//! Blocking forms of a transport's operations, each of which gives up in the end.

use std::io::{self, IoSlice};
use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread;
use std::time::{Duration, Instant};

use gradwire_core::link::{Connection, Listener, MAX_SEND_BYTES};
use gradwire_core::{Endpoint, Runtime};

use super::ensure;
use crate::Place;
use crate::harness::{Outcome, Rig};

/// How long one operation that is bound to end may take.
const PATIENCE: Duration = Duration::from_secs(15);

/// How long to watch for something that must not happen.
pub(super) const A_WHILE: Duration = Duration::from_millis(50);

/// More than any transport may hold for one receiver.
const MAX_BUFFERED: usize = 128 << 20;

/// When an operation that is pending is polled again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Polling {
    /// When woken, and now and then anyway, so that a lost wake-up breaks only its own rule.
    Forgiving,
    /// Only when woken.
    Strict,
    /// All the time.
    Busy,
}

/// A waker, and a way to wait for it.
pub(super) struct Poller {
    pub(super) polling: Polling,
    pub(super) patience: Duration,
    waker: Waker,
    woken: Receiver<()>,
}

struct Bell(SyncSender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

impl Poller {
    pub(super) fn new(polling: Polling) -> Self {
        let (bell, woken) = mpsc::sync_channel(1);
        Self { polling, patience: PATIENCE, waker: Arc::new(Bell(bell)).into(), woken }
    }

    /// Polls until `poll` is ready, or for `limit`.
    pub(super) fn within<T>(
        &self,
        limit: Duration,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let deadline = Instant::now() + limit;
        loop {
            let left = deadline.checked_duration_since(Instant::now());
            if let Poll::Ready(output) = poll(&mut Context::from_waker(&self.waker)) {
                return Some(output);
            }
            let left = left?;
            match self.polling {
                Polling::Forgiving => drop(self.woken.recv_timeout(left.min(A_WHILE / 5))),
                Polling::Strict => self.woken.recv_timeout(left).ok()?,
                Polling::Busy => thread::yield_now(),
            }
        }
    }

    pub(super) fn wait<T>(
        &self,
        what: &str,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Outcome<T> {
        self.within(self.patience, &mut poll).ok_or_else(|| {
            match poll(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(_) => format!("{what} could go on, but was never woken").into(),
                Poll::Pending => {
                    format!("{what} was still pending after {:?}", self.patience).into()
                }
            }
        })
    }

    pub(super) fn finish<T>(&self, what: &str, future: impl Future<Output = T>) -> Outcome<T> {
        let mut future = pin!(future);
        self.wait(what, |cx| future.as_mut().poll(cx))
    }
}

/// A listener of the transport under test.
pub(super) struct Port {
    pub(super) listener: Box<dyn Listener>,
    pub(super) poller: Poller,
    runtime: Arc<dyn Runtime>,
}

impl Port {
    pub(super) fn open(rig: &Rig) -> Outcome<Self> {
        Self::open_at(rig, rig.runtime(), &rig.endpoint())
    }

    /// At an endpoint that nothing else is given while it is free.
    pub(super) fn open_reserved(rig: &Rig) -> Outcome<Self> {
        // Elsewhere what is left of a connection sees to that, and no address need be reused.
        let at =
            if rig.place() == Place::UdpPort { rig.reserved_endpoint()? } else { rig.endpoint() };
        Self::open_at(rig, rig.runtime(), &at)
    }

    pub(super) fn open_at(rig: &Rig, runtime: Arc<dyn Runtime>, at: &Endpoint) -> Outcome<Self> {
        let poller = Poller::new(Polling::Forgiving);
        let listener = poller.finish("`listen`", rig.transport()?.listen(&runtime, at))?;
        let listener = listener.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::InvalidInput => ". Say where it listens with `Subject::meeting_at`",
                io::ErrorKind::AddrInUse => {
                    ". By T8 a dropped listener's endpoint is free: for a path, see `SocketFile`"
                }
                _ => "",
            };
            format!("`listen` at {at:?} failed: {error}{advice}")
        })?;
        Ok(Self { listener, poller, runtime })
    }

    pub(super) fn accept(&mut self) -> Outcome<End> {
        Ok(End::new(self.poller.wait("`poll_accept`", |cx| self.listener.poll_accept(cx))??))
    }

    /// A new connection: the end that dialled, and the end that was accepted.
    pub(super) fn connect(&mut self, rig: &Rig) -> Outcome<[End; 2]> {
        let (transport, runtime) = (rig.transport()?, self.runtime.clone());
        let (to, polling) = (self.listener.endpoint(), self.poller.polling);
        let dial =
            || Ok(Poller::new(polling).finish("`connect`", transport.connect(&runtime, &to))??);
        let (dialled, accepted) = together(dial, || self.accept())?;
        Ok([End::new(dialled), accepted])
    }

    pub(super) fn expect_nobody(&mut self, time: Duration) -> Outcome {
        let came = self.poller.within(time, |cx| self.listener.poll_accept(cx));
        ensure(!matches!(came, Some(Ok(_))), || "a connection came that nobody asked for".into())
    }
}

/// One attempt to connect to `to`.
pub(super) fn dial(rig: &Rig, to: &Endpoint) -> Outcome<io::Result<End>> {
    let (transport, runtime) = (rig.transport()?, rig.runtime());
    let poller = Poller::new(Polling::Forgiving);
    Ok(poller.finish("`connect`", transport.connect(&runtime, to))?.map(End::new))
}

/// Runs `body` with the end that dialled first, and on a new connection with the other end first.
pub(super) fn each_way(rig: &Rig, body: impl Fn(End, End, &mut Port) -> Outcome) -> Outcome {
    let mut port = Port::open(rig)?;
    let [dialled, accepted] = port.connect(rig)?;
    body(dialled, accepted, &mut port).map_err(|how| format!("from the dialling end, {how}"))?;
    let [dialled, accepted] = port.connect(rig)?;
    Ok(body(accepted, dialled, &mut port).map_err(|how| format!("from the accepted end, {how}"))?)
}

/// Runs both at once. An error of the second is reported first.
pub(super) fn together<A: Send, B>(
    first: impl FnOnce() -> Outcome<A> + Send,
    second: impl FnOnce() -> Outcome<B>,
) -> Outcome<(A, B)> {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        let first = first.join().unwrap_or_else(|panic| resume_unwind(panic));
        second.and_then(|second| Ok((first?, second)))
    })
}

/// Bytes in which any loss, repeat or move shows.
pub(super) fn noise(length: usize) -> Vec<u8> {
    // A prime length, so that the pattern never lines up with a buffer.
    let mut pattern = vec![0; length.min(65_521)];
    fastrand::Rng::with_seed(length as u64).fill(&mut pattern);
    let mut bytes = pattern.repeat(length / pattern.len().max(1) + 1);
    bytes.truncate(length);
    bytes
}

pub(super) fn compare(sent: &[u8], received: &[u8]) -> Outcome {
    ensure(sent == received, || {
        let same = sent.iter().zip(received).take_while(|(one, other)| one == other).count();
        let (sent, received) = (sent.len(), received.len());
        format!("{sent} bytes were sent and {received} arrived, of which the first {same} match")
    })
}

pub(super) struct End {
    pub(super) connection: Box<dyn Connection>,
    pub(super) poller: Poller,
}

impl End {
    pub(super) fn new(connection: Box<dyn Connection>) -> Self {
        Self { connection, poller: Poller::new(Polling::Forgiving) }
    }

    pub(super) fn polled(mut self, polling: Polling) -> Self {
        self.poller.polling = polling;
        self
    }

    /// Sends and flushes all of `bytes`.
    pub(super) fn send(&mut self, bytes: &[u8]) -> Outcome {
        bytes.chunks(MAX_SEND_BYTES).try_for_each(|chunk| self.send_slices(&[chunk]))
    }

    pub(super) fn send_slices(&mut self, slices: &[&[u8]]) -> Outcome {
        let mut slices: Vec<_> = slices.iter().map(|slice| IoSlice::new(slice)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let taken =
                self.poller.wait("`poll_send`", |cx| self.connection.poll_send(cx, rest))??;
            let offered = rest.iter().map(|slice| slice.len()).sum();
            ensure((1..=offered).contains(&taken), || format!("took {taken} of {offered} bytes"))?;
            IoSlice::advance_slices(&mut rest, taken);
        }
        Ok(self.poller.wait("`poll_flush`", |cx| self.connection.poll_flush(cx))??)
    }

    /// Sends pieces of `size` bytes until it has to wait or has sent `most`. Gives what it sent.
    pub(super) fn fill(&mut self, size: usize, most: usize) -> Outcome<Vec<u8>> {
        let (source, mut sent) = (noise(2 * MAX_SEND_BYTES), Vec::new());
        for _ in 0..most {
            let piece = [IoSlice::new(&source[sent.len() % (MAX_SEND_BYTES - 3)..][..size])];
            let send = |cx: &mut Context<'_>| self.connection.poll_send(cx, &piece);
            let Some(taken) = self.poller.within(A_WHILE, send) else { break };
            sent.extend_from_slice(&piece[0][..taken?]);
            let _ = self.poller.within(Duration::ZERO, |cx| self.connection.poll_flush(cx));
            ensure(sent.len() <= MAX_BUFFERED, || format!("{} bytes went unread", sent.len()))?;
        }
        Ok(sent)
    }

    pub(super) fn close(&mut self) -> Outcome {
        Ok(self.poller.wait("`poll_close`", |cx| self.connection.poll_close(cx))??)
    }

    pub(super) fn receive(&mut self, into: &mut [u8]) -> Outcome<io::Result<usize>> {
        let polling = self.poller.polling;
        // A caller that is busy has two ways to receive, and may mix them.
        let mut uninit =
            Box::new_uninit_slice(if into.len().is_multiple_of(3) { 0 } else { into.len() });
        self.poller.wait("`poll_recv`", |cx| match polling {
            Polling::Busy if uninit.is_empty() => self.connection.try_recv(into),
            Polling::Busy => match ready!(self.connection.try_recv_uninit(&mut uninit))? {
                [] => self.connection.try_recv(into),
                filled => {
                    into[..filled.len()].copy_from_slice(filled);
                    Poll::Ready(Ok(filled.len()))
                }
            },
            _ => self.connection.poll_recv(cx, into),
        })
    }

    /// Receives as many bytes as were `sent`, at most `step` at a time, and compares them.
    pub(super) fn expect_in_steps(&mut self, sent: &[u8], step: usize) -> Outcome {
        let (mut received, mut filled) = (vec![0; sent.len()], 0);
        while filled < sent.len() {
            let into = &mut received[filled..][..step.min(sent.len() - filled)];
            let so_far = |how: &dyn std::fmt::Display| {
                format!("{filled} of {} bytes had arrived when {how}", sent.len())
            };
            match self.receive(into).map_err(|how| so_far(&how))?.map_err(|how| so_far(&how))? {
                0 => break,
                count => filled += count,
            }
        }
        compare(sent, &received[..filled])
    }

    pub(super) fn expect(&mut self, sent: &[u8]) -> Outcome {
        self.expect_in_steps(sent, usize::MAX)
    }

    /// Everything up to the peer's close.
    pub(super) fn receive_all(&mut self) -> Outcome<Vec<u8>> {
        let (mut received, mut buffer) = (Vec::new(), vec![0; 100_000]);
        loop {
            let failed = |how| format!("after {} bytes, {how}", received.len());
            match self.receive(&mut buffer)?.map_err(failed)? {
                0 => return Ok(received),
                count => received.extend_from_slice(&buffer[..count]),
            }
            ensure(received.len() <= MAX_BUFFERED, || "bytes keep arriving".into())?;
        }
    }

    /// Waits for receiving to end, with or without an error.
    pub(super) fn expect_end(&mut self) -> Outcome {
        let more = matches!(self.receive(&mut [0])?, Ok(1..));
        ensure(!more, || "a byte arrived that was never sent".into())
    }

    /// Sends `bytes` to `other`, which checks them.
    pub(super) fn pass(&mut self, other: &mut Self, bytes: &[u8]) -> Outcome {
        together(|| self.send(bytes), || other.expect(bytes)).map(drop)
    }
}

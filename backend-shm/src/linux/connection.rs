//! A connection: the rings, with a Unix socket as their doorbell.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use gradwire_core::link::{Connection, SocketConnection};
use gradwire_core::{BoxFuture, Runtime};

use super::duplex::{Doorbell, Duplex};
use super::file::{self, Rings};
use super::ring::Writer;
use super::sys::Mapping;

/// How long a ring's far pages must go unused before they are freed.
const UNUSED_FOR: Duration = Duration::from_millis(500);

pub(super) struct ShmConnection {
    socket: SocketConnection,
    state: State,
    shrinker: Shrinker,
}

enum State {
    /// Accepted, and the dialler's file has not been taken yet. This holds the task's waker.
    Awaiting(Waker),
    Open(Duplex<Mapping>),
}

impl ShmConnection {
    pub(super) fn dialled(
        runtime: Arc<dyn Runtime>,
        socket: SocketConnection,
        rings: Rings,
    ) -> Self {
        let state = State::Open(Duplex::new(rings.from_dialler, rings.to_dialler));
        Self { socket, state, shrinker: Shrinker { runtime, timer: None } }
    }

    pub(super) fn accepted(runtime: Arc<dyn Runtime>, socket: SocketConnection) -> Self {
        let state = State::Awaiting(Waker::noop().clone());
        Self { socket, state, shrinker: Shrinker { runtime, timer: None } }
    }
}

impl State {
    /// The rings. Until they have come, `task` is the one to wake, or else the last that was given.
    fn poll_open(
        &mut self,
        socket: &SocketConnection,
        task: Option<&Waker>,
    ) -> Poll<io::Result<&mut Duplex<Mapping>>> {
        loop {
            let waker = match self {
                Self::Open(duplex) => return Poll::Ready(Ok(duplex)),
                Self::Awaiting(waker) => waker,
            };
            let cx = &mut Context::from_waker(task.unwrap_or(waker));
            let Poll::Ready(file) = socket.poll_read_with(cx, file::receive) else {
                *waker = cx.waker().clone();
                return Poll::Pending;
            };
            // Whatever else was waiting for the file will get no event, now that it has been taken.
            waker.wake_by_ref();
            let rings = file::map(&file?)?;
            *self = Self::Open(Duplex::new(rings.to_dialler, rings.from_dialler));
        }
    }
}

impl Connection for ShmConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let duplex = ready!(self.state.poll_open(&self.socket, Some(cx.waker())))?;
        let taken = duplex.poll_send(&self.socket, cx, bytes)?;
        if self.shrinker.timer.is_none() {
            self.shrinker.poll(cx, &mut duplex.writer)?;
        }
        taken.map(Ok)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let duplex = ready!(self.state.poll_open(&self.socket, Some(cx.waker())))?;
        let filled = duplex.poll_recv(&self.socket, cx, into)?;
        if filled.is_pending() {
            self.shrinker.poll(cx, &mut duplex.writer)?;
        }
        filled.map(Ok)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        ready!(self.state.poll_open(&self.socket, None))?.try_recv(&self.socket, into)
    }

    fn try_recv_uninit<'a>(
        &mut self,
        into: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a mut [u8]>> {
        ready!(self.state.poll_open(&self.socket, None))?.try_recv_uninit(&self.socket, into)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let duplex = ready!(self.state.poll_open(&self.socket, Some(cx.waker())))?;
        Poll::Ready(duplex.close(&self.socket))
    }
}

impl Drop for ShmConnection {
    // A peer that sleeps hears the socket close. One that spins looks at the ring alone.
    fn drop(&mut self) {
        if let State::Open(duplex) = &mut self.state {
            let _ = duplex.writer.close(|| Ok(()));
        }
    }
}

impl Doorbell for SocketConnection {
    fn ring(&self) -> io::Result<()> {
        match self.socket().send_with_flags(&[0], libc::MSG_NOSIGNAL) {
            // A full socket holds rings enough.
            Err(error) if error.kind() != ErrorKind::WouldBlock && !is_gone(&error) => Err(error),
            _ => Ok(()),
        }
    }

    fn poll_gone(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        const READS_IN_ONE_TURN: usize = 4;
        for _ in 0..READS_IN_ONE_TURN {
            match ready!(self.poll_read_with(cx, |mut socket| socket.read(&mut [0; 64]))) {
                Ok(1..) => {}
                Err(error) if !is_gone(&error) => return Poll::Ready(Err(error)),
                _ => return Poll::Ready(Ok(())),
            }
        }
        // A peer that rings without end must not keep the thread.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

/// Frees the pages that large messages have touched, once they have stopped coming.
struct Shrinker {
    runtime: Arc<dyn Runtime>,
    /// With what `Writer::strayed` was when it was set.
    timer: Option<(BoxFuture<'static, ()>, u64)>,
}

impl Shrinker {
    fn poll(&mut self, cx: &mut Context<'_>, writer: &mut Writer<Mapping>) -> io::Result<()> {
        if let Some((timer, strayed)) = &mut self.timer {
            if timer.as_mut().poll(cx).is_pending() {
                return Ok(());
            }
            let unused = writer.strayed() == Some(*strayed);
            self.timer = None;
            if unused {
                writer.shrink()?;
            }
        }
        if let Some(strayed) = writer.strayed() {
            let mut timer = self.runtime.sleep_until(self.runtime.now() + UNUSED_FOR);
            // It can only have ended already if this process was stopped. The next turn sets another.
            self.timer = timer.as_mut().poll(cx).is_pending().then_some((timer, strayed));
        }
        Ok(())
    }
}

//! Two rings and one doorbell: when an end may sleep, and what wakes it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::task::{Context, Poll};

use super::ring::{Memory, Reader, Writer};
use super::sys::{self, Mapping};

/// How the two ends wake each other.
pub(super) trait Doorbell {
    /// Wakes the other end, unless it has gone.
    fn ring(&self) -> io::Result<()>;

    /// Swallows the rings so far, and is ready if the other end has gone. Otherwise the next ring,
    /// or its going, wakes the task.
    fn poll_gone(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

/// One end's view of both directions. Its methods mean what those of `Connection` do.
pub(super) struct Duplex<M> {
    pub(super) writer: Writer<M>,
    reader: Reader<M>,
    sending: Direction,
    receiving: Direction,
    closed: bool,
    peer_gone: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    /// Its caller will come again before it sleeps.
    Awake,
    /// Its caller was told `Pending`, and has to be woken.
    Asleep,
}

impl<M: Memory> Duplex<M> {
    pub(super) fn new(outgoing: M, incoming: M) -> Self {
        Self {
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            sending: Direction::Awake,
            receiving: Direction::Awake,
            closed: false,
            peer_gone: false,
        }
    }

    pub(super) fn poll_send(
        &mut self,
        bell: &impl Doorbell,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.sending = Direction::Awake;
        while self.sending == Direction::Awake {
            if self.closed || self.peer_gone {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            let taken = self.writer.write(bytes, || bell.ring())?;
            if taken > 0 || bytes.iter().all(|slice| slice.is_empty()) {
                return Poll::Ready(Ok(taken));
            }
            let receiving = self.receiving;
            self.sending = Direction::Asleep;
            self.prepare_to_sleep(bell, cx)?;
            if self.receiving != receiving {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    pub(super) fn poll_recv(
        &mut self,
        bell: &impl Doorbell,
        cx: &mut Context<'_>,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.receiving = Direction::Awake;
        while self.receiving == Direction::Awake {
            if let Poll::Ready(received) = self.try_recv(bell, into) {
                return Poll::Ready(received);
            }
            let sending = self.sending;
            self.receiving = Direction::Asleep;
            self.prepare_to_sleep(bell, cx)?;
            if self.sending != sending {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    /// Asks for no wake-up, and takes back none that was asked for: the task may be asleep while
    /// another thread calls this.
    pub(super) fn try_recv(
        &mut self,
        bell: &impl Doorbell,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match self.reader.read(into, || bell.ring())? {
            0 if !self.reader.is_closed() && !self.peer_gone && !into.is_empty() => Poll::Pending,
            filled => Poll::Ready(Ok(filled)),
        }
    }

    pub(super) fn close(&mut self, bell: &impl Doorbell) -> io::Result<()> {
        self.closed = true;
        self.writer.close(|| bell.ring())
    }

    /// Marks as awake each direction that can go on, and has the peer ring for the others.
    ///
    /// A ring does not say which direction it is for, so whoever swallows it looks at both.
    fn prepare_to_sleep(&mut self, bell: &impl Doorbell, cx: &mut Context<'_>) -> io::Result<()> {
        self.peer_gone |= bell.poll_gone(cx)?.is_ready();
        if self.sending == Direction::Asleep && (self.peer_gone || self.writer.await_room()?) {
            self.sending = Direction::Awake;
        }
        if self.receiving == Direction::Asleep && (self.peer_gone || self.reader.await_bytes()?) {
            self.receiving = Direction::Awake;
        }
        Ok(())
    }
}

impl Duplex<Mapping> {
    pub(super) fn try_recv_uninit<'a>(
        &mut self,
        bell: &impl Doorbell,
        into: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a mut [u8]>> {
        match sys::read_uninit(&mut self.reader, into, || bell.ring())? {
            [] if !self.reader.is_closed() && !self.peer_gone => Poll::Pending,
            filled => Poll::Ready(Ok(filled)),
        }
    }
}

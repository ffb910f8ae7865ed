//! Moves bytes between a link's session and its connection.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use super::effects::Handoffs;
use super::link::Link;
use super::peer::Ending;
use crate::kernel::deferral::Deferral;
use crate::kernel::settings::Limits;
use crate::link::Connection;
use crate::link::protocol::{Batch, Decoder, Effect};

/// How much is moved in one direction before the other, and other tasks, get their turn.
const TURN_BYTES: usize = 2 << 20;

pub(super) struct Io {
    connection: Box<dyn Connection>,
    decoder: Decoder,
    batch: Batch,
    needs_flush: bool,
    has_closed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// By the driver, which will look again unprompted.
    Polling,
    /// By the driver, which is to be woken if there is nothing.
    Waiting,
    /// By the watchdog, on whose thread no handler may run.
    Rescue,
    /// By the caller of this call, who will look again unprompted. No handler may run on that thread either.
    ByCaller(u64),
}

#[derive(Default)]
pub(super) struct Turn {
    /// Whether something happened, in which case no wake-up has been arranged.
    pub(super) needs_another_turn: bool,
    pub(super) handoffs: Handoffs,
}

#[derive(Default)]
struct Written {
    any: bool,
    all: bool,
}

impl Io {
    pub(super) fn new(connection: Box<dyn Connection>, limits: Limits) -> Self {
        Self {
            connection,
            decoder: Decoder::new(limits),
            batch: Batch::default(),
            needs_flush: false,
            has_closed: false,
        }
    }

    fn receive(&mut self, waker: &Waker, reading: Reading) -> Poll<io::Result<usize>> {
        let Self { connection, decoder, .. } = self;
        let will_look_again = matches!(reading, Reading::Polling | Reading::ByCaller(_));
        match decoder.fill_uninit(|room: &mut [_]| connection.try_recv_uninit(room)) {
            Poll::Ready(Ok(0)) => {}
            Poll::Pending if !will_look_again => {}
            polled => return polled,
        }
        let spare = decoder.spare();
        let polled = if will_look_again {
            connection.try_recv(spare)
        } else {
            connection.poll_recv(&mut Context::from_waker(waker), spare)
        };
        polled.map_ok(|received| received.min(spare.len()))
    }
}

impl Link {
    /// Writes and reads what can be without waiting, and acts on what has arrived.
    pub(super) fn pump(self: &Arc<Self>, reading: Reading) -> Turn {
        let deferral = Deferral::begin();
        let mut guard = self.io.lock();
        let Some(io) = guard.as_mut() else { return Turn::default() };
        let mut effects = Vec::new();
        let (written, read) = (self.write(io), self.read(io, reading, &mut effects));
        drop(guard);
        self.release_connection_if_closed();
        let mut session = self.session.lock();
        session.start_waiting(&self.waker, &mut effects);
        let is_own = matches!(reading, Reading::ByCaller(id) if session.is_for_its_caller(id))
            && !effects.iter().any(|effect| matches!(effect, Effect::PeerLeaves(_)))
            && effects.iter().filter(|effect| matches!(effect, Effect::Complete(..))).count()
                <= usize::from(session.latest_open_call().is_none());
        drop(session);

        let has_effects = !effects.is_empty();
        let handoffs = match reading {
            Reading::ByCaller(_) if is_own => {
                drop(deferral);
                self.perform(effects)
            }
            // Others' replies are decoded by helpers.
            Reading::Rescue | Reading::ByCaller(_) => self.perform(effects),
            Reading::Polling | Reading::Waiting => self.perform_in_place(deferral.end(), effects),
        };
        let has_moved = match (written, read) {
            // The peer's last words may still be there to read, and the write will fail again.
            (Err(_), Ok(true)) => true,
            (_, Err(error)) | (Err(error), _) => {
                // A caller may hold locks that those who hear of a departure need.
                let _deferral = matches!(reading, Reading::ByCaller(_)).then(Deferral::begin);
                self.close(Ending::Broken(error.to_string()));
                return Turn { needs_another_turn: false, handoffs };
            }
            (Ok(written), Ok(has_read)) => written.any || has_read,
        };
        if has_effects && self.session.lock().has_output() {
            self.try_write();
        }
        Turn { needs_another_turn: has_moved || has_effects, handoffs }
    }

    /// Only the driver may call this, and only while it is polling or standing by.
    pub(super) fn stop_watching(&self) {
        self.io.lock().iter_mut().for_each(|io| io.connection.stop_watching());
        self.release_connection_if_closed();
    }

    /// Only writes, and says whether there may be more that can be written at once.
    pub(super) fn write_turn(&self) -> bool {
        let written = self.io.lock().as_mut().and_then(|io| self.write(io).ok());
        self.release_connection_if_closed();
        written.is_some_and(|written| written.any && !written.all)
    }

    /// Says whether all that was queued has been written. Errors are left for the driver to meet.
    pub(super) fn try_write(&self) -> bool {
        let written = self.io.try_lock().and_then(|mut io| self.write(io.as_mut()?).ok());
        self.release_connection_if_closed();
        written.is_some_and(|written| written.all)
    }

    fn write(&self, io: &mut Io) -> io::Result<Written> {
        let (cx, mut total) = (&mut Context::from_waker(&self.waker), 0);
        let mut has_said_goodbye = false;
        while total < TURN_BYTES {
            if io.batch.is_empty() {
                has_said_goodbye = self.session.lock().fill(&mut io.batch);
                if io.batch.is_empty() {
                    break;
                }
            }
            let sent = match io.connection.poll_send(cx, &io.batch.slices())? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(sent) => sent,
                Poll::Pending => break,
            };
            io.batch.advance(sent);
            io.needs_flush = true;
            total = total.saturating_add(sent);
        }
        io.needs_flush = io.needs_flush && io.connection.poll_flush(cx)?.is_pending();
        if has_said_goodbye && !io.needs_flush && !io.has_closed {
            io.has_closed = io.connection.poll_close(cx)?.is_ready();
        }
        Ok(Written {
            any: total > 0,
            all: total < TURN_BYTES && io.batch.is_empty() && !io.needs_flush,
        })
    }

    /// Says whether anything was read.
    fn read(&self, io: &mut Io, reading: Reading, effects: &mut Vec<Effect>) -> io::Result<bool> {
        let violation = |how| io::Error::other(format!("the peer broke the protocol: {how}"));
        let mut total = 0;
        loop {
            let received = match io.receive(&self.waker, reading)? {
                Poll::Ready(0) => return Err(io::Error::other("the peer closed it")),
                Poll::Ready(received) => received,
                Poll::Pending => return Ok(total > 0),
            };
            self.heard.store(true, Relaxed);
            io.decoder.advance(received);
            while let Some(inbound) = io.decoder.next().map_err(violation)? {
                self.session.lock().receive(inbound, effects).map_err(violation)?;
            }
            total += received;
            // The watchdog comes too seldom to stop early.
            let is_done = !effects.is_empty() || !io.decoder.expects_more();
            if total >= TURN_BYTES || (is_done && reading != Reading::Rescue) {
                return Ok(true);
            }
        }
    }
}

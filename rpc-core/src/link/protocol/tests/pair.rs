//! Stands in for the agent: carries bytes between two sessions, and notes their effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_util::future::AbortHandle;
use parking_lot::Mutex;

pub(super) use super::super::frame::{FrameHeader, FrameType, Lane};
pub(super) use super::super::{Batch, Budgets, Decoder, Effect, Session, Violation};
pub(super) use crate::kernel::agent::Priority::{self, Control, Nested, TopLevel};
pub(super) use crate::kernel::agent::{Completion, Request};
pub(super) use crate::kernel::buffer::{Buffer, Width};
pub(super) use crate::kernel::error::{Error, ErrorKind, Result};
pub(super) use crate::kernel::identity::{Incarnation, WorkerInfo};
pub(super) use crate::kernel::message::{HeaderId, Message, MessageKind};
pub(super) use crate::kernel::settings::Limits;

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;
/// The credit in [`tight`] limits.
pub(super) const CREDIT: usize = 256 * KIB;
/// Two requests of this size fit into [`CREDIT`], and three do not.
pub(super) const LARGE: usize = 100 * KIB;

/// Little credit, and one running top-level handler for each lane.
pub(super) fn tight() -> Limits {
    Limits { credit_bytes: CREDIT, handler_bytes: 1, ..Limits::default() }
}

/// A message whose payload has `size` bytes, which repeat at no power of two.
pub(super) fn message(size: usize) -> Message {
    Message { payload: pattern(size), ..Message::new(MessageKind::new("f")) }
}

pub(super) fn pattern(size: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(size / 251 + 1);
    bytes.truncate(size);
    bytes
}

/// What a [`message`] of `size` costs: its description, its payload and the overhead.
pub(super) fn cost(size: usize) -> u64 {
    (18 + size + 512) as u64
}

pub(super) fn request(priority: Priority, message: Message) -> Request {
    let to = WorkerInfo::new("b", 1, Incarnation(1)).unwrap();
    Request { priority, ..Request::new(to, message) }
}

#[track_caller]
pub(super) fn assert_same(found: &Message, wanted: &Message) {
    let layout = |message: &Message| {
        let buffers = message.buffers.iter().map(|one| (one.width(), one.as_bytes().len()));
        (message.kind.clone(), message.headers.clone(), Vec::from_iter(buffers))
    };
    assert_eq!(layout(found), layout(wanted));
    assert!(found.payload == wanted.payload, "the payloads differ");
    let mut buffers = found.buffers.iter().zip(&wanted.buffers);
    assert!(buffers.all(|(one, other)| one.as_bytes() == other.as_bytes()), "a buffer differs");
}

pub(super) fn headers(mut bytes: &[u8]) -> Vec<FrameHeader> {
    let mut headers = Vec::new();
    while let Some((header, rest)) = bytes.split_first_chunk() {
        let header = FrameHeader::parse(header).unwrap();
        bytes = &rest[header.body_length..];
        headers.push(header);
    }
    headers
}

/// The type and id of each frame.
pub(super) fn frames(bytes: &[u8]) -> Vec<(FrameType, u64)> {
    headers(bytes).into_iter().map(|header| (header.frame_type, header.id)).collect()
}

pub(super) struct End {
    pub(super) session: Session,
    pub(super) decoder: Decoder,
    pub(super) waker: Waker,
    budgets: Arc<Budgets>,
    outcomes: BTreeMap<u64, Arc<Mutex<Option<Result<Message>>>>>,
    /// Every request whose handler has started, in that order.
    handlers: Vec<(u64, Message, AbortHandle)>,
    /// How often callers were told to look for room again.
    pub(super) reliefs: usize,
    pub(super) pongs: Vec<Duration>,
    /// The peer's goodbye, with its cause.
    pub(super) goodbye: Option<Option<Error>>,
}

impl End {
    /// An end whose peer has the same limits, after the handshake.
    pub(super) fn open(limits: Limits) -> Self {
        let mut end = Self::connecting(&Arc::new(Budgets::new(limits)));
        end.session.open(limits.credit_bytes, Duration::ZERO);
        end
    }

    /// An end before the handshake.
    pub(super) fn connecting(budgets: &Arc<Budgets>) -> Self {
        Self {
            session: Session::new(budgets.clone()),
            decoder: Decoder::new(budgets.limits),
            waker: Waker::noop().clone(),
            budgets: budgets.clone(),
            outcomes: BTreeMap::new(),
            handlers: Vec::new(),
            reliefs: 0,
            pongs: Vec::new(),
            goodbye: None,
        }
    }

    pub(super) fn call(&mut self, priority: Priority, size: usize) -> u64 {
        self.send(request(priority, message(size))).unwrap()
    }

    pub(super) fn send(&mut self, request: Request) -> Result<u64> {
        let slot = Arc::new(Mutex::new(None));
        let filled = slot.clone();
        let completion = Completion::new(move |outcome| *filled.lock() = Some(outcome));
        let id = self.session.call(request, completion).map_err(|(_, error)| error)?;
        assert!(self.outcomes.insert(id, slot).is_none(), "two calls have the id {id}");
        Ok(id)
    }

    pub(super) fn outcome(&self, id: u64) -> Option<Result<Message>> {
        self.outcomes[&id].lock().clone()
    }

    /// The kind of a call's error and whether it may have run, if it has failed.
    pub(super) fn failure(&self, id: u64) -> Option<(ErrorKind, bool)> {
        self.outcome(id)?.err().map(|error| (error.kind(), error.may_have_run()))
    }

    pub(super) fn started(&self) -> Vec<u64> {
        self.handlers.iter().map(|(id, ..)| *id).collect()
    }

    pub(super) fn aborted(&self) -> Vec<u64> {
        self.handlers.iter().filter(|(.., abort)| abort.is_aborted()).map(|(id, ..)| *id).collect()
    }

    pub(super) fn request(&self, id: u64) -> &Message {
        &self.handlers.iter().find(|(started, ..)| *started == id).expect("it has started").1
    }

    pub(super) fn reply(&mut self, id: u64, size: usize) {
        self.step(|session, _| session.reply(id, Ok(message(size))));
    }

    pub(super) fn cancel(&mut self, id: u64) {
        let why = Error::new(ErrorKind::Cancelled, "cancelled");
        self.step(|session, effects| session.give_up(id, &why, effects));
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.step(|session, effects| session.expire(now, effects));
    }

    pub(super) fn close(&mut self) {
        let why = Error::new(ErrorKind::Connection, "lost");
        self.step(|session, effects| session.close(&why, effects));
    }

    /// Gives the session an event, lets waiting requests start, and carries the effects out.
    pub(super) fn step<T>(&mut self, event: impl FnOnce(&mut Session, &mut Vec<Effect>) -> T) -> T {
        let mut effects = Vec::new();
        let output = event(&mut self.session, &mut effects);
        self.session.start_waiting(&self.waker, &mut effects);
        for effect in effects {
            match effect {
                Effect::Start { id, request } => {
                    let (abort, _) = AbortHandle::new_pair();
                    assert!(self.session.attach(id, abort.clone()));
                    self.handlers.push((id, *request, abort));
                }
                Effect::Complete(completion, outcome) => {
                    completion.complete(outcome.map(|reply| *reply))
                }
                Effect::Abort(handler) => handler.abort(),
                Effect::Relieve => self.reliefs += 1,
                Effect::Pong(sent) => self.pongs.push(sent),
                Effect::PeerLeaves(cause) => self.goodbye = Some(cause),
            }
        }
        self.budgets.wake_waiters();
        output
    }

    /// The bytes of one batch: all whole frames, and about one chunk.
    pub(super) fn write_batch(&mut self) -> Vec<u8> {
        let (mut batch, mut bytes) = (Batch::default(), Vec::new());
        self.session.fill(&mut batch);
        while !batch.is_empty() {
            let before = bytes.len();
            batch.slices().iter().for_each(|slice| bytes.extend_from_slice(slice));
            assert!(bytes.len() > before, "a batch that is not empty offers nothing");
            batch.advance(bytes.len() - before);
        }
        bytes
    }

    pub(super) fn write_all(&mut self) -> Vec<u8> {
        let batches = std::iter::repeat_with(|| self.write_batch());
        Vec::from_iter(batches.take_while(|batch| !batch.is_empty())).concat()
    }

    pub(super) fn read(&mut self, mut bytes: &[u8]) -> Result<(), Violation> {
        while !bytes.is_empty() {
            let spare = self.decoder.spare();
            assert!(!spare.is_empty(), "the decoder has no room");
            let (piece, rest) = bytes.split_at(spare.len().min(bytes.len()));
            spare[..piece.len()].copy_from_slice(piece);
            self.decoder.advance(piece.len());
            while let Some(inbound) = self.decoder.next()? {
                self.step(|session, effects| session.receive(inbound, effects))?;
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Hands all that this end has to send to `peer`, and says which frames that was.
    pub(super) fn send_to(&mut self, peer: &mut Self) -> Vec<(FrameType, u64)> {
        let bytes = self.write_all();
        peer.read(&bytes).unwrap();
        frames(&bytes)
    }

    /// The same for one batch.
    pub(super) fn send_batch_to(&mut self, peer: &mut Self) -> Vec<(FrameType, u64)> {
        let bytes = self.write_batch();
        peer.read(&bytes).unwrap();
        frames(&bytes)
    }
}

pub(super) fn pair(limits: Limits) -> (End, End) {
    (End::open(limits), End::open(limits))
}

/// Carries bytes both ways until neither end has any to send.
pub(super) fn exchange(a: &mut End, b: &mut End) {
    for _ in 0..1000 {
        if a.send_to(b).len() + b.send_to(a).len() == 0 {
            return;
        }
    }
    panic!("the ends never stop talking");
}

/// Asserts that no call is open and no credit for large requests is out, by making one that needs it all.
#[track_caller]
pub(super) fn assert_all_credit_is_back(a: &mut End, b: &mut End) {
    exchange(a, b);
    assert!(a.session.is_idle() && b.session.is_idle(), "a call is left");
    let id = a.call(TopLevel, b.budgets.limits.credit_bytes);
    exchange(a, b);
    assert_eq!(b.started().last(), Some(&id), "credit has been lost");
}

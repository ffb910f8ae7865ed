//! The settings that an agent is started with.

use super::error::{Error, ErrorKind, Result};
use super::message::{Headers, Message, MessageKind};

/// What a request costs in credit over its bytes: about what it takes to keep track of it.
pub(crate) const REQUEST_OVERHEAD: usize = 512;

/// No round number, so that it is not mistaken for one that a program has chosen.
const DEFAULT_CREDIT_BYTES: usize = (128 << 20) - 1;

/// What a short link uses of `credit_bytes`. A program that has chosen a number gets all of it.
pub(crate) fn base_credit(credit_bytes: usize) -> usize {
    if credit_bytes == DEFAULT_CREDIT_BYTES { 16 << 20 } else { credit_bytes }
}

/// Bounds on what a worker sends, queues and accepts.
///
/// Small and large requests are counted apart against `credit_bytes`, `queue_bytes` and
/// `handler_bytes`, so that a flood of tensors never holds up a small call.
///
/// ```
/// let mut limits = gradwire_core::Limits::default();
/// limits.queue_bytes = 64 << 20;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most bytes in one message. The default is 8 GiB.
    pub message_bytes: usize,
    /// The most buffers in one message. The default, which is also the greatest, is 65,536.
    pub buffers: usize,
    /// How many bytes of requests one peer may send ahead of their handlers' start. One larger
    /// request passes alone. The least is 256 KiB.
    ///
    /// The default is just under 128 MiB, of which a peer uses 16 MiB, and more only as far as a long
    /// link needs it. It uses all of any other value.
    pub credit_bytes: usize,
    /// How many bytes of requests may wait for one peer's credit before further calls fail as
    /// overloaded. The default is 512 MiB.
    pub queue_bytes: usize,
    /// How many bytes of requests, from all peers together, may be with running handlers before
    /// further ones wait. Each peer may always have one. The default is 128 MiB.
    pub handler_bytes: usize,
    /// The same for requests made by handlers. Past it they are refused as overloaded, since
    /// waiting could deadlock. The default is 1 GiB.
    pub nested_bytes: usize,
    /// How many connections may be in their handshake. One more closes the oldest. The default is 128.
    /// A member of a larger fixed or elastic group allows as many as that has founders.
    pub handshakes: usize,
    /// How many blocking handlers and jobs may be waiting for calls, each on a thread of its own.
    /// From half of that on, top-level ones wait to start. Past it, those made by handlers or by other jobs
    /// are refused
    /// as overloaded, since waiting could deadlock. The default is 1,024, and the least 2.
    pub waiting_threads: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_bytes: usize::try_from(8u64 << 30).unwrap_or(usize::MAX),
            buffers: Self::MAX_BUFFERS,
            credit_bytes: DEFAULT_CREDIT_BYTES,
            queue_bytes: 512 << 20,
            handler_bytes: 128 << 20,
            nested_bytes: 1 << 30,
            handshakes: 128,
            waiting_threads: 1024,
        }
    }
}

impl Limits {
    pub(crate) const MAX_BUFFERS: usize = 1 << 16;
    pub(crate) const MIN_CREDIT_BYTES: usize = 256 << 10;

    pub(crate) fn base_credit(&self) -> usize {
        base_credit(self.credit_bytes)
    }

    /// Fails, naming the limit, if `message` may not be sent or accepted.
    #[inline]
    pub fn check(&self, message: &Message) -> Result<()> {
        within(
            "a function's name",
            message.kind.as_str().len(),
            "MessageKind::MAX_BYTES",
            MessageKind::MAX_BYTES,
        )?;
        let headers = message.headers.as_bytes().len();
        within("the size of the headers", headers, "Headers::MAX_BYTES", Headers::MAX_BYTES)?;
        self.check_sizes(message.size(), message.buffers.len())
    }

    /// The same for a message that has only been announced, before memory is set aside for it.
    #[inline]
    pub fn check_sizes(&self, bytes: usize, buffers: usize) -> Result<()> {
        within("the number of buffers", buffers, "Limits::buffers", self.buffers)?;
        within("the size of the message", bytes, "Limits::message_bytes", self.message_bytes)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let ranges = [
            ("message_bytes", self.message_bytes, 1024..=usize::MAX),
            ("buffers", self.buffers, 0..=Self::MAX_BUFFERS),
            ("credit_bytes", self.credit_bytes, Self::MIN_CREDIT_BYTES..=usize::MAX),
            ("queue_bytes", self.queue_bytes, 1..=usize::MAX),
            ("handshakes", self.handshakes, 1..=usize::MAX),
            ("waiting_threads", self.waiting_threads, 2..=usize::MAX),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) if value < *range.start() => Err(Error::invalid(format!(
                "`Limits::{name}` is {value}, and must be at least {}",
                range.start()
            ))),
            Some((name, value, range)) => Err(Error::invalid(format!(
                "`Limits::{name}` is {value}, and must be at most {}",
                range.end()
            ))),
            None => Ok(()),
        }
    }
}

#[inline]
fn within(what: &str, value: usize, name: &str, limit: usize) -> Result<()> {
    if value > limit { Err(exceeded(what, value, name, limit)) } else { Ok(()) }
}

#[cold]
fn exceeded(what: &str, value: usize, name: &str, limit: usize) -> Error {
    let message = format!("{what} is {value}, which passes the limit `{name}` of {limit}");
    Error::new(ErrorKind::LimitExceeded, message)
}

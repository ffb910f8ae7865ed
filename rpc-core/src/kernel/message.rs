//! What workers send each other.

use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::backlog::Replies;
use super::buffer::Buffer;
use super::error::{Error, ErrorKind, Result};

/// A request or a reply. How it is put on a wire is the agent's own business.
///
/// ```
/// # use gradwire_core::{Buffer, Message, MessageKind};
/// let mut message = Message::new(MessageKind::new("sum"));
/// message.buffers.push(Buffer::from_vec(vec![0u32; 256]));
/// assert_eq!(message.size(), 1024);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// What is asked for: a function's name. Empty in a reply.
    pub kind: MessageKind,
    /// What the services and extensions add.
    pub headers: Headers,
    /// The arguments or the result, as CBOR.
    pub payload: Vec<u8>,
    /// The tensors, which the payload refers to by index.
    pub buffers: Vec<Buffer>,
    /// Where a link counts this reply while it waits to be written.
    pub(crate) backlog: Option<Arc<Replies>>,
}

// A larger value is moved by a call of `memcpy`, which would be a quarter of a small call's cost.
const _: () = assert!(size_of::<Message>() <= 128);

impl Message {
    /// An empty message of `kind`.
    pub fn new(kind: MessageKind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// How many bytes its headers, payload and buffers hold.
    #[inline]
    pub fn size(&self) -> usize {
        let buffers: usize = self.buffers.iter().map(|buffer| buffer.as_bytes().len()).sum();
        self.headers.0.len() + self.payload.len() + buffers
    }
}

/// Names what a request asks for. Kinds that begin with `gradwire.` are the library's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MessageKind(pub(crate) SmolStr);

impl MessageKind {
    /// The most bytes that a kind may have.
    pub const MAX_BYTES: usize = 255;

    /// The kind called `name`.
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// Its name. One that a peer sent is not escaped.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Tells one header from another. Ids below 256 are the library's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeaderId(pub u16);

/// Small values that ride along with a message, by id.
///
/// They are kept as they travel: a little-endian `u16` id, a `u32` length and the value, each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(SmallVec<[u8; 40]>);

impl Headers {
    /// The most bytes that the headers of one message may have together.
    pub const MAX_BYTES: usize = 2 << 20;

    /// Adds a header. If `id` is there already, the earlier value stands.
    #[inline]
    pub fn insert(&mut self, id: HeaderId, value: &[u8]) {
        // A longer value passes `MAX_BYTES`, so the message is refused before anyone reads it.
        let length = u32::try_from(value.len()).unwrap_or(u32::MAX);
        let ([i0, i1], [l0, l1, l2, l3]) = (id.0.to_le_bytes(), length.to_le_bytes());
        self.0.reserve(6 + value.len());
        self.0.extend_from_slice(&[i0, i1, l0, l1, l2, l3]);
        self.0.extend_from_slice(value);
    }

    /// The value of the header `id`.
    pub fn get(&self, id: HeaderId) -> Option<&[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(|| next_header(&mut rest)).find(|(found, _)| *found == id).map(|h| h.1)
    }

    /// All headers as one run of bytes, for an agent to send.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave on another worker.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut rest = bytes;
        while !rest.is_empty() {
            next_header(&mut rest)
                .ok_or_else(|| Error::new(ErrorKind::Decode, "a header is cut short"))?;
        }
        Ok(Self(SmallVec::from_slice(bytes)))
    }
}

fn next_header<'a>(bytes: &mut &'a [u8]) -> Option<(HeaderId, &'a [u8])> {
    let (id, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Some((HeaderId(u16::from_le_bytes(*id)), value))
}

//! How frames and messages are laid out. `docs/wire-format.md` describes the same.

use crate::kernel::agent::Priority;
use crate::kernel::buffer::Width;
use crate::kernel::message::Message;
use crate::kernel::settings::REQUEST_OVERHEAD;

/// Fits the largest description of a message: its headers and its table of buffers.
const MAX_BODY_BYTES: usize = 3 << 20;
/// A message up to this size is one frame. A larger one is a description and then chunks.
pub(super) const INLINE_BYTES: usize = 64 << 10;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FrameType {
    /// A step of the handshake.
    Handshake = 1,
    /// A request, or the description of one that follows in chunks.
    Request,
    /// The same for a reply.
    Reply,
    /// An error in place of a reply.
    Failure,
    /// The next bytes of a large message.
    Chunk,
    /// The caller has given a request up. With a stream, the callee sends no more of its reply.
    Cancel,
    /// The callee will take more requests.
    Credit,
    /// The sender is alive.
    Heartbeat,
    /// The sender is leaving, and sends nothing more.
    Goodbye,
}

/// The start of every frame. Only tools that look inside a link, such as fault injectors, need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameHeader {
    /// What the frame is for.
    pub frame_type: FrameType,
    /// The call that it belongs to, as numbered by the caller. In a credit, the number of bytes.
    pub id: u64,
    /// How many bytes follow the header.
    pub body_length: usize,
    pub(super) lane: Lane,
    pub(super) stream: Option<Stream>,
}

impl FrameHeader {
    /// The size of a header.
    pub const BYTES: usize = 16;

    pub(in crate::link) fn new(frame_type: FrameType, id: u64, body_length: usize) -> Self {
        Self { frame_type, id, body_length, lane: Lane::Control, stream: None }
    }

    /// Reads a header, if `bytes` are one.
    pub fn parse(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        use FrameType::*;
        let [l0, l1, l2, l3, frame_type, lane, stream, 0, id @ ..] = *bytes else { return None };
        let types = [Handshake, Request, Reply, Failure, Chunk, Cancel, Credit, Heartbeat, Goodbye];
        let stream = match usize::from(stream).checked_sub(1) {
            Some(index) => Some(*Stream::ALL.get(index)?),
            None => None,
        };
        let body_length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        (body_length <= MAX_BODY_BYTES).then_some(Self {
            frame_type: *types.get(usize::from(frame_type).checked_sub(1)?)?,
            id: u64::from_le_bytes(id),
            body_length,
            lane: *Lane::ALL.get(usize::from(lane))?,
            stream,
        })
    }

    /// Whether the frame is a whole message or notice, which may be delayed past later frames.
    pub fn stands_alone(&self) -> bool {
        self.stream.is_none()
    }

    pub(in crate::link) fn write(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&(self.body_length as u32).to_le_bytes());
        bytes[4] = self.frame_type as u8;
        bytes[5] = self.lane as u8;
        bytes[6] = self.stream.map_or(0, |stream| stream as u8 + 1);
        bytes[8..].copy_from_slice(&self.id.to_le_bytes());
        out.extend_from_slice(&bytes);
    }
}

/// The kind of the request whose frame has `body`.
pub fn request_kind(body: &[u8]) -> Option<&str> {
    Description::parse(body).map(|description| description.kind)
}

/// Requests in one lane never wait for those in another. Each lane but the first has its own credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::link) enum Lane {
    Control,
    TopLevelSmall,
    TopLevelLarge,
    NestedSmall,
    NestedLarge,
}

impl Lane {
    pub(super) const ALL: [Self; 5] = [
        Self::Control,
        Self::TopLevelSmall,
        Self::TopLevelLarge,
        Self::NestedSmall,
        Self::NestedLarge,
    ];

    pub(super) fn of(priority: Priority, size: usize) -> Self {
        match (priority, size <= INLINE_BYTES) {
            (Priority::Control, _) => Self::Control,
            (Priority::TopLevel, true) => Self::TopLevelSmall,
            (Priority::TopLevel, false) => Self::TopLevelLarge,
            (Priority::Nested, true) => Self::NestedSmall,
            (Priority::Nested, false) => Self::NestedLarge,
        }
    }

    pub(super) fn is_large(self) -> bool {
        matches!(self, Self::TopLevelLarge | Self::NestedLarge)
    }

    pub(super) fn is_top_level(self) -> bool {
        matches!(self, Self::TopLevelSmall | Self::TopLevelLarge)
    }

    /// The stream of a large request of `size` bytes.
    pub(super) fn stream(self, size: usize) -> Stream {
        match self {
            Self::Control => Stream::urgent(size),
            Self::TopLevelSmall | Self::TopLevelLarge => Stream::TopLevel,
            Self::NestedSmall | Self::NestedLarge => Stream::Nested,
        }
    }
}

/// Each stream carries one large message at a time, and the streams take turns by the chunk.
///
/// Replies and control requests have four, by size, so that none waits behind a much larger one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stream {
    UrgentSmall,
    Nested,
    TopLevel,
    UrgentMedium,
    UrgentLarge,
    UrgentHuge,
}

impl Stream {
    pub(super) const ALL: [Self; 6] = [
        Self::UrgentSmall,
        Self::Nested,
        Self::TopLevel,
        Self::UrgentMedium,
        Self::UrgentLarge,
        Self::UrgentHuge,
    ];

    pub(super) fn urgent(size: usize) -> Self {
        match size {
            _ if size <= 512 << 10 => Self::UrgentSmall,
            _ if size <= 8 << 20 => Self::UrgentMedium,
            _ if size <= 128 << 20 => Self::UrgentLarge,
            _ => Self::UrgentHuge,
        }
    }
}

const FIXED_DESCRIPTION_BYTES: usize = 1 + 4 + 8 + 4;
const TABLE_ENTRY_BYTES: usize = 1 + 8;

pub(super) fn description_size(message: &Message) -> usize {
    let variable = message.kind.as_str().len() + message.headers.as_bytes().len();
    FIXED_DESCRIPTION_BYTES + variable + TABLE_ENTRY_BYTES * message.buffers.len()
}

/// The size of a message's description, payload and buffers.
pub(super) fn wire_size(message: &Message) -> usize {
    description_size(message) + message.size() - message.headers.as_bytes().len()
}

pub(super) fn cost(wire_size: usize) -> usize {
    wire_size.saturating_add(REQUEST_OVERHEAD)
}

/// Describes a message that [`Limits::check`](crate::Limits::check) has passed, so that its lengths fit.
pub(super) fn write_description(message: &Message, out: &mut Vec<u8>) {
    let (kind, headers) = (message.kind.as_str().as_bytes(), message.headers.as_bytes());
    out.push(kind.len() as u8);
    out.extend_from_slice(&(headers.len() as u32).to_le_bytes());
    out.extend_from_slice(&(message.payload.len() as u64).to_le_bytes());
    out.extend_from_slice(&(message.buffers.len() as u32).to_le_bytes());
    out.extend_from_slice(kind);
    out.extend_from_slice(headers);
    for buffer in &message.buffers {
        out.push(buffer.width().bytes() as u8);
        out.extend_from_slice(&(buffer.as_bytes().len() as u64).to_le_bytes());
    }
}

/// A description as it lies in a frame's body.
pub(super) struct Description<'a> {
    pub(super) kind: &'a str,
    pub(super) headers: &'a [u8],
    pub(super) payload_length: usize,
    table: &'a [[u8; TABLE_ENTRY_BYTES]],
    /// The size of the payload and the buffers together.
    pub(super) content_length: usize,
    /// What follows in the body: the content, if the message is inline.
    pub(super) rest: &'a [u8],
}

impl<'a> Description<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Option<Self> {
        let (kind_length, rest) = body.split_first()?;
        let (headers_length, rest) = rest.split_first_chunk()?;
        let (payload_length, rest) = rest.split_first_chunk()?;
        let (buffer_count, rest) = rest.split_first_chunk()?;
        let (kind, rest) = rest.split_at_checked(usize::from(*kind_length))?;
        let (headers, rest) = rest.split_at_checked(u32::from_le_bytes(*headers_length) as usize)?;
        let table_length =
            TABLE_ENTRY_BYTES.checked_mul(u32::from_le_bytes(*buffer_count) as usize)?;
        let (table, rest) = rest.split_at_checked(table_length)?;
        let (table, payload_length) =
            (table.as_chunks().0, u64::from_le_bytes(*payload_length).try_into().ok()?);
        let add = |sum: usize, entry| sum.checked_add(table_entry(entry)?.1);
        let content_length = table.iter().try_fold(payload_length, add)?;
        Some(Self {
            kind: str::from_utf8(kind).ok()?,
            headers,
            payload_length,
            table,
            content_length,
            rest,
        })
    }

    pub(super) fn buffer_count(&self) -> usize {
        self.table.len()
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = (Width, usize)> {
        self.table.iter().filter_map(table_entry)
    }
}

fn table_entry([width, length @ ..]: &[u8; TABLE_ENTRY_BYTES]) -> Option<(Width, usize)> {
    Some((Width::from_bytes(usize::from(*width))?, u64::from_le_bytes(*length).try_into().ok()?))
}

//! Puts a received message together, in the allocations that become its tensors.

use std::io;
use std::ops::Range;
use std::task::Poll;

use super::Violation;
use super::decoder::Inbound;
use super::frame::{self, Description, FrameHeader, FrameType};
use crate::kernel::buffer::{Buffer, Width};
use crate::kernel::error::Result;
use crate::kernel::message::{Headers, Message, MessageKind};
use crate::kernel::settings::Limits;
use crate::kernel::uninit::Fill;

/// Memory is cleared only this far ahead of what is received, so that it is still in the cache then.
const CLEARED_AHEAD_BYTES: usize = 256 << 10;

/// A message that is all in one frame.
pub(super) fn decode_inline(
    header: FrameHeader,
    body: &[u8],
    limits: &Limits,
) -> Result<Inbound, Violation> {
    let description = parse_description(body)?;
    if description.rest.len() != description.content_length {
        return Err("a message is not as long as its description says");
    }
    let message = empty_message(&description, limits).and_then(|mut message| {
        let (payload, mut rest) = description.rest.split_at(description.payload_length);
        message.payload = payload.to_vec();
        message.buffers.reserve_exact(description.buffer_count());
        for (width, length) in description.buffers() {
            let (mut buffer, own) = (Buffer::zeroed(length, width)?, &rest[..length]);
            buffer.as_mut_bytes().copy_from_slice(own);
            message.buffers.push(buffer);
            rest = &rest[length..];
        }
        Ok(message)
    });
    Ok(inbound(header, frame::cost(body.len()), message))
}

/// A message whose content is arriving in chunks.
pub(super) struct PartialMessage {
    pub(super) header: FrameHeader,
    pub(super) cost: usize,
    /// How many bytes of content are to come.
    pub(super) remaining: usize,
    /// After an error the content is skipped.
    message: Result<Box<Message>>,
    /// The width and length of the payload, and then of each buffer.
    layout: Vec<(Width, usize)>,
    /// Those that have begun, and how much of the last has come.
    parts: Vec<Buffer>,
    filled: usize,
}

impl PartialMessage {
    /// Sets no memory aside for the content.
    pub(super) fn begin(
        header: FrameHeader,
        body: &[u8],
        limits: &Limits,
    ) -> Result<Self, Violation> {
        let description = parse_description(body)?;
        if !description.rest.is_empty() {
            return Err("a large message has content in its description");
        }
        let message = empty_message(&description, limits);
        let layout =
            [(Width::One, description.payload_length)].into_iter().chain(description.buffers());
        Ok(Self {
            header,
            cost: frame::cost(description.content_length.saturating_add(body.len())),
            remaining: description.content_length,
            layout: if message.is_ok() { layout.collect() } else { Vec::new() },
            message,
            parts: Vec::new(),
            filled: 0,
        })
    }

    /// Where up to `most` next bytes belong, unless the content is being skipped or is complete.
    pub(super) fn spare(&mut self, most: usize) -> Option<&mut [u8]> {
        let (part, room) = self.next_part(most.min(CLEARED_AHEAD_BYTES))?;
        part.grow_to(room.end);
        part.as_mut_bytes().get_mut(room)
    }

    /// Has `fill` write up to `most` bytes where nothing has been cleared, if the next belong there.
    pub(super) fn fill_uninit(&mut self, most: usize, fill: impl Fill) -> Poll<io::Result<usize>> {
        self.next_part(most).map_or(Poll::Ready(Ok(0)), |(part, room)| part.extend(room, fill))
    }

    fn next_part(&mut self, most: usize) -> Option<(&mut Buffer, Range<usize>)> {
        self.message.as_ref().ok()?;
        while self.filled == self.length_of_last_part() {
            let (width, length) = *self.layout.get(self.parts.len())?;
            match Buffer::reserved(length, width) {
                Ok(part) => self.parts.push(part),
                Err(error) => {
                    (self.message, self.parts) = (Err(error), Vec::new());
                    return None;
                }
            }
            self.filled = 0;
        }
        let end = self.length_of_last_part().min(self.filled + most);
        Some((self.parts.last_mut()?, self.filled..end))
    }

    fn length_of_last_part(&self) -> usize {
        self.parts.len().checked_sub(1).map_or(0, |last| self.layout[last].1)
    }

    /// Notes that `filled` bytes have been written to the front of [`spare`](Self::spare).
    pub(super) fn advance(&mut self, filled: usize) {
        self.filled += filled;
        self.remaining -= filled;
    }

    pub(super) fn fill(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let Some(room) = self.spare(bytes.len()) else { return self.remaining -= bytes.len() };
            let (piece, rest) = bytes.split_at(room.len());
            room.copy_from_slice(piece);
            self.advance(piece.len());
            bytes = rest;
        }
    }

    pub(super) fn finish(mut self) -> Inbound {
        // Makes the empty parts at the end, for which no bytes have come.
        self.next_part(0);
        let message = self.message.and_then(|mut message| {
            message.payload = self.parts.remove(0).into_vec()?;
            message.buffers = self.parts;
            Ok(message)
        });
        inbound(self.header, self.cost, message)
    }
}

#[inline]
fn parse_description(body: &[u8]) -> Result<Description<'_>, Violation> {
    Description::parse(body).ok_or("a message's description is malformed")
}

#[inline]
fn empty_message(description: &Description<'_>, limits: &Limits) -> Result<Box<Message>> {
    let size = description.content_length.saturating_add(description.headers.len());
    limits.check_sizes(size, description.buffer_count())?;
    let headers = Headers::from_bytes(description.headers)?;
    Ok(Box::new(Message { headers, ..Message::new(MessageKind::new(description.kind)) }))
}

#[inline]
fn inbound(header: FrameHeader, cost: usize, message: Result<Box<Message>>) -> Inbound {
    let FrameHeader { id, lane, stream, .. } = header;
    match header.frame_type {
        FrameType::Request => {
            Inbound::Request { id, lane, cost, was_announced: stream.is_some(), message }
        }
        _ => Inbound::Reply { id, outcome: message.map_err(|error| error.with_may_have_run(true)) },
    }
}

//! Turns received bytes into messages. It says where the next bytes are to go, which for the body of
//! a chunk is the buffer that will become the tensor.

use std::io;
use std::task::Poll;
use std::time::Duration;

use super::Violation;
use super::frame::{FrameHeader, FrameType, Lane, Stream};
use super::reassembly::{self, PartialMessage};
use crate::kernel::error::{Error, Result};
use crate::kernel::message::Message;
use crate::kernel::settings::Limits;
use crate::kernel::uninit::Fill;

/// How much is read at once when it is not known to belong to a chunk.
const READ_BYTES: usize = 32 << 10;

/// Messages are boxed, since they are handed on many times before they are read.
pub(in crate::link) enum Inbound {
    /// A large request is coming. No memory is set aside for it until bytes are next asked for.
    Announced {
        lane: Lane,
        cost: usize,
    },
    /// The message is an error if it passed a limit.
    Request {
        id: u64,
        lane: Lane,
        cost: usize,
        was_announced: bool,
        message: Result<Box<Message>>,
    },
    /// An announced request will not be completed.
    Abandoned {
        lane: Lane,
        cost: usize,
    },
    Reply {
        id: u64,
        outcome: Result<Box<Message>>,
    },
    Cancel {
        id: u64,
    },
    Credit {
        lane: Lane,
        bytes: u64,
    },
    Ping {
        id: u64,
    },
    Pong {
        sent: Duration,
    },
    Goodbye {
        cause: Option<Error>,
    },
}

pub(in crate::link) struct Decoder {
    limits: Limits,
    input: Vec<u8>,
    /// The part of `input` that has been received and not yet parsed.
    start: usize,
    end: usize,
    /// The chunk whose body is arriving, and how much of it is to come.
    chunk: Option<(Stream, usize)>,
    /// Whether the bytes last asked for were to go straight into a message.
    is_direct: bool,
    partials: [Option<PartialMessage>; Stream::ALL.len()],
}

impl Decoder {
    pub(in crate::link) fn new(limits: Limits) -> Self {
        let partials = Default::default();
        Self {
            limits,
            input: Vec::new(),
            start: 0,
            end: 0,
            chunk: None,
            is_direct: false,
            partials,
        }
    }

    /// Whether more bytes are certainly on their way.
    pub(in crate::link) fn expects_more(&self) -> bool {
        self.start < self.end || self.partials.iter().any(Option::is_some)
    }

    /// Where to receive next. It is not empty. Call [`next`](Self::next) until it gives `None` first.
    pub(in crate::link) fn spare(&mut self) -> &mut [u8] {
        if let Some((stream, left)) = self.chunk
            && let Some(room) =
                self.partials[stream as usize].as_mut().and_then(|partial| partial.spare(left))
            && room.len() >= READ_BYTES / 8
        {
            self.is_direct = true;
            return room;
        }
        self.is_direct = false;
        if self.start > 0 {
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let header = self.input[..self.end].first_chunk().and_then(FrameHeader::parse);
        let frame_end = header.map_or(0, |header| FrameHeader::BYTES + header.body_length);
        let wanted = frame_end.max(self.end + READ_BYTES);
        if self.input.len() < wanted {
            self.input.resize(wanted, 0);
        }
        &mut self.input[self.end..wanted]
    }

    /// Has `fill` receive in place of [`spare`](Self::spare), into memory that has not been cleared. Zero
    /// means that the next bytes cannot go there.
    pub(in crate::link) fn fill_uninit(&mut self, fill: impl Fill) -> Poll<io::Result<usize>> {
        self.is_direct = true;
        match self.chunk {
            Some((stream, left)) if let Some(partial) = &mut self.partials[stream as usize] => {
                partial.fill_uninit(left, fill)
            }
            _ => Poll::Ready(Ok(0)),
        }
    }

    /// Notes that `received` bytes have been written to the front of [`spare`](Self::spare).
    pub(in crate::link) fn advance(&mut self, received: usize) {
        match &mut self.chunk {
            Some((stream, left)) if self.is_direct => {
                *left -= received;
                self.partials[*stream as usize]
                    .iter_mut()
                    .for_each(|partial| partial.advance(received));
            }
            _ => self.end += received,
        }
    }

    pub(in crate::link) fn next(&mut self) -> Result<Option<Inbound>, Violation> {
        loop {
            if let Some((stream, left)) = &mut self.chunk {
                let (slot, taken) =
                    (&mut self.partials[*stream as usize], (*left).min(self.end - self.start));
                slot.iter_mut()
                    .for_each(|partial| partial.fill(&self.input[self.start..][..taken]));
                self.start += taken;
                *left -= taken;
                if *left > 0 {
                    return Ok(None);
                }
                self.chunk = None;
                if let Some(partial) = slot.take_if(|partial| partial.remaining == 0) {
                    return Ok(Some(partial.finish()));
                }
            }
            let Some((header, rest)) = self.input[self.start..self.end].split_first_chunk() else {
                return Ok(None);
            };
            let header = FrameHeader::parse(header).ok_or("a frame's header is malformed")?;
            if header.frame_type == FrameType::Chunk {
                let stream = header.stream.ok_or("a chunk has no stream")?;
                let partial =
                    self.partials[stream as usize].as_ref().ok_or("a chunk has no message")?;
                if header.body_length > partial.remaining {
                    return Err("a chunk is longer than its message");
                }
                self.start += FrameHeader::BYTES;
                self.chunk = Some((stream, header.body_length));
                continue;
            }
            let Some(body) = rest.get(..header.body_length) else { return Ok(None) };
            self.start += FrameHeader::BYTES + body.len();
            let error =
                || ciborium::from_reader::<Error, _>(body).map_err(|_| "an error is malformed");
            let id = header.id;
            return Ok(Some(match header.frame_type {
                FrameType::Request | FrameType::Reply => {
                    let Some(stream) = header.stream else {
                        return reassembly::decode_inline(header, body, &self.limits).map(Some);
                    };
                    let partial = PartialMessage::begin(header, body, &self.limits)?;
                    let (cost, slot) = (partial.cost, &mut self.partials[stream as usize]);
                    if slot.is_some() {
                        return Err("a large message begins in the middle of another");
                    }
                    // An empty chunk completes a message that has no content.
                    (*slot, self.chunk) = (Some(partial), Some((stream, 0)));
                    if header.frame_type == FrameType::Reply {
                        continue;
                    }
                    Inbound::Announced { lane: header.lane, cost }
                }
                FrameType::Failure => Inbound::Reply { id, outcome: Err(error()?) },
                FrameType::Cancel if let Some(stream) = header.stream => {
                    let is_withdrawn = |partial: &mut PartialMessage| {
                        partial.header.id == id && partial.header.frame_type == FrameType::Reply
                    };
                    let withdrawn = self.partials[stream as usize].take_if(is_withdrawn);
                    withdrawn.ok_or("a reply is withdrawn that has not begun")?;
                    continue;
                }
                FrameType::Cancel => {
                    let is_cancelled = |partial: &mut PartialMessage| {
                        partial.header.id == id && partial.header.frame_type == FrameType::Request
                    };
                    match self.partials.iter_mut().find_map(|slot| slot.take_if(is_cancelled)) {
                        Some(partial) => {
                            Inbound::Abandoned { lane: partial.header.lane, cost: partial.cost }
                        }
                        None => Inbound::Cancel { id },
                    }
                }
                FrameType::Credit => Inbound::Credit { lane: header.lane, bytes: id },
                FrameType::Goodbye => {
                    Inbound::Goodbye { cause: (!body.is_empty()).then(error).transpose()? }
                }
                FrameType::Heartbeat if id == 0 => continue,
                FrameType::Heartbeat if id % 2 == 1 => Inbound::Ping { id },
                FrameType::Heartbeat => Inbound::Pong { sent: Duration::from_micros(id / 2) },
                FrameType::Handshake | FrameType::Chunk => return Err("a frame is out of place"),
            }));
        }
    }
}

//! Turns received bytes into messages. It says where the next bytes are to go, which for the body of
//! a chunk is the buffer that will become the tensor.

use super::Violation;
use super::frame::{self, Description, FrameHeader, FrameType, Lane, Stream};
use crate::kernel::buffer::{Buffer, Width};
use crate::kernel::error::{Error, Result};
use crate::kernel::message::{Headers, Message, MessageKind};
use crate::kernel::settings::Limits;

/// How much is read at once when it is not known to belong to a chunk.
const READ_BYTES: usize = 32 << 10;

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
        message: Result<Message>,
    },
    /// An announced request will not be completed.
    Abandoned {
        lane: Lane,
        cost: usize,
    },
    Reply {
        id: u64,
        outcome: Result<Message>,
    },
    Cancel {
        id: u64,
    },
    Credit {
        lane: Lane,
        bytes: u64,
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
    arrivals: [Option<Arrival>; Stream::ALL.len()],
}

/// A message whose content is arriving.
struct Arrival {
    header: FrameHeader,
    cost: usize,
    /// After an error the content is skipped.
    message: Result<Message>,
    /// The lengths of its payload and buffers, until they have been allocated.
    layout: Option<(usize, Vec<(Width, usize)>)>,
    /// The payload is part 0, and the buffers follow.
    part: usize,
    offset: usize,
    remaining: usize,
}

impl Decoder {
    pub(in crate::link) fn new(limits: Limits) -> Self {
        let arrivals = Default::default();
        Self {
            limits,
            input: Vec::new(),
            start: 0,
            end: 0,
            chunk: None,
            is_direct: false,
            arrivals,
        }
    }

    /// Whether more bytes are certainly on their way.
    pub(in crate::link) fn expects_more(&self) -> bool {
        self.start < self.end || self.arrivals.iter().any(Option::is_some)
    }

    /// Where to receive next. It is not empty. Call [`next`](Self::next) until it gives `None` first.
    pub(in crate::link) fn spare(&mut self) -> &mut [u8] {
        if let Some((stream, left)) = self.chunk
            && let Some(room) = self.arrivals[stream as usize].as_mut().and_then(Arrival::room)
            && room.len().min(left) >= READ_BYTES / 8
        {
            self.is_direct = true;
            let length = room.len().min(left);
            return &mut room[..length];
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

    /// Notes that `received` bytes have been written to the front of [`spare`](Self::spare).
    pub(in crate::link) fn advance(&mut self, received: usize) {
        match &mut self.chunk {
            Some((stream, left)) if self.is_direct => {
                *left -= received;
                self.arrivals[*stream as usize]
                    .iter_mut()
                    .for_each(|arrival| arrival.advance(received));
            }
            _ => self.end += received,
        }
    }

    pub(in crate::link) fn next(&mut self) -> Result<Option<Inbound>, Violation> {
        loop {
            if let Some((stream, left)) = &mut self.chunk {
                let (slot, taken) =
                    (&mut self.arrivals[*stream as usize], (*left).min(self.end - self.start));
                slot.iter_mut()
                    .for_each(|arrival| arrival.fill(&self.input[self.start..][..taken]));
                self.start += taken;
                *left -= taken;
                if *left > 0 {
                    return Ok(None);
                }
                self.chunk = None;
                if let Some(arrival) = slot.take_if(|arrival| arrival.remaining == 0) {
                    return Ok(Some(arrival.finish()));
                }
            }
            let Some((header, rest)) = self.input[self.start..self.end].split_first_chunk() else {
                return Ok(None);
            };
            let header = FrameHeader::parse(header).ok_or("a frame's header is malformed")?;
            if header.frame_type == FrameType::Chunk {
                let stream = header.stream.ok_or("a chunk has no stream")?;
                let arrival =
                    self.arrivals[stream as usize].as_ref().ok_or("a chunk has no message")?;
                if header.body_length > arrival.remaining {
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
                    let (arrival, content) = Arrival::begin(header, body, &self.limits)?;
                    let Some(stream) = header.stream else {
                        return arrival.inline(content).map(Some);
                    };
                    let (cost, slot) = (arrival.cost, &mut self.arrivals[stream as usize]);
                    if slot.is_some() || !content.is_empty() {
                        return Err("a large message begins in the middle of another");
                    }
                    // An empty chunk completes a message that has no content.
                    (*slot, self.chunk) = (Some(arrival), Some((stream, 0)));
                    if header.frame_type == FrameType::Reply {
                        continue;
                    }
                    Inbound::Announced { lane: header.lane, cost }
                }
                FrameType::Failure => Inbound::Reply { id, outcome: Err(error()?) },
                FrameType::Cancel => {
                    let is_it = |a: &mut Arrival| {
                        a.header.id == id && a.header.frame_type == FrameType::Request
                    };
                    match self.arrivals.iter_mut().find_map(|slot| slot.take_if(is_it)) {
                        Some(arrival) => {
                            Inbound::Abandoned { lane: arrival.header.lane, cost: arrival.cost }
                        }
                        None => Inbound::Cancel { id },
                    }
                }
                FrameType::Credit => Inbound::Credit { lane: header.lane, bytes: id },
                FrameType::Goodbye => {
                    Inbound::Goodbye { cause: (!body.is_empty()).then(error).transpose()? }
                }
                FrameType::Heartbeat => continue,
                FrameType::Handshake | FrameType::Chunk => return Err("a frame is out of place"),
            }));
        }
    }
}

impl Arrival {
    fn begin<'a>(
        header: FrameHeader,
        body: &'a [u8],
        limits: &Limits,
    ) -> Result<(Self, &'a [u8]), Violation> {
        let description = Description::parse(body).ok_or("a message's description is malformed")?;
        let Description { kind, headers, payload_length, content_length, rest, .. } = description;
        let message = limits
            .check_sizes(content_length.saturating_add(headers.len()), description.buffer_count())
            .and_then(|()| Headers::from_bytes(headers))
            .map(|headers| Message { headers, ..Message::new(MessageKind::new(kind)) });
        let arrival = Self {
            header,
            cost: frame::cost(content_length.saturating_add(body.len() - rest.len())),
            layout: message.is_ok().then(|| (payload_length, description.buffers().collect())),
            message,
            part: 0,
            offset: 0,
            remaining: content_length,
        };
        Ok((arrival, rest))
    }

    fn inline(mut self, content: &[u8]) -> Result<Inbound, Violation> {
        if content.len() != self.remaining {
            return Err("a message is not as long as its description says");
        }
        match (&mut self.message, &self.layout) {
            (Ok(message), Some((_, buffers))) if buffers.is_empty() => {
                (message.payload, self.layout) = (content.to_vec(), None);
            }
            _ => self.fill(content),
        }
        Ok(self.finish())
    }

    fn allocate(&mut self) {
        let (Some((payload, buffers)), Ok(message)) = (self.layout.take(), &mut self.message)
        else {
            return;
        };
        let allocated =
            Buffer::zeroed(payload, Width::One).and_then(Buffer::into_vec).and_then(|payload| {
                message.payload = payload;
                message.buffers = buffers
                    .into_iter()
                    .map(|(width, bytes)| Buffer::zeroed(bytes, width))
                    .collect::<Result<_>>()?;
                Ok(())
            });
        if let Err(error) = allocated {
            self.message = Err(error);
        }
    }

    /// The rest of the part that is being filled, unless the content is being skipped.
    fn room(&mut self) -> Option<&mut [u8]> {
        self.allocate();
        let Message { payload, buffers, .. } = self.message.as_mut().ok()?;
        let length = |part: usize| match part.checked_sub(1) {
            None => Some(payload.len()),
            Some(index) => buffers.get(index).map(|buffer| buffer.as_bytes().len()),
        };
        while self.offset == length(self.part)? {
            (self.part, self.offset) = (self.part + 1, 0);
        }
        match self.part.checked_sub(1) {
            None => payload.get_mut(self.offset..),
            Some(index) => buffers.get_mut(index)?.as_mut_bytes().get_mut(self.offset..),
        }
    }

    fn advance(&mut self, filled: usize) {
        self.offset += filled;
        self.remaining -= filled;
    }

    fn fill(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let Some(room) = self.room() else { return self.remaining -= bytes.len() };
            let (piece, rest) = bytes.split_at(room.len().min(bytes.len()));
            room[..piece.len()].copy_from_slice(piece);
            self.advance(piece.len());
            bytes = rest;
        }
    }

    fn finish(mut self) -> Inbound {
        self.allocate();
        let (FrameHeader { id, lane, stream, .. }, cost) = (self.header, self.cost);
        match self.header.frame_type {
            FrameType::Request => Inbound::Request {
                id,
                lane,
                cost,
                was_announced: stream.is_some(),
                message: self.message,
            },
            _ => Inbound::Reply {
                id,
                outcome: self.message.map_err(|error| error.with_may_have_run(true)),
            },
        }
    }
}

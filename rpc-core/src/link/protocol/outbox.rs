//! What is cleared to be sent, and in which order it goes.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::batch::Batch;
use super::frame::{self, FrameHeader, FrameType, INLINE_BYTES, Lane, Stream};
use crate::kernel::backlog::{Replies, Unsent};
use crate::kernel::deferral::Deferred;
use crate::kernel::error::Error;
use crate::kernel::message::Message;

/// The most that a small message can find ahead of it, besides what the transport has buffered.
///
/// It fills eight segments on loopback and no ninth. It is no whole number of pages, since a copy to
/// just past the same place in a page, as after a header, is fifteen times slower on AMD's processors.
const CHUNK_BYTES: usize = (512 << 10) - 576;

#[derive(Default)]
pub(super) struct Outbox {
    /// Whole frames. They go ahead of every chunk.
    frames: Vec<u8>,
    messages_in_frames: usize,
    /// Those that the services count, and their bytes.
    replies_in_frames: Vec<Deferred<Option<Unsent>>>,
    counted_frame_bytes: usize,
    /// The way to their count, which the first such reply brings.
    backlog: Option<Arc<Replies>>,
    /// How much has gone into batches.
    sent_bytes: u64,
    streams: [VecDeque<Transfer>; Stream::ALL.len()],
    next_turn: usize,
    /// The large replies that are waiting, by the lane of their request, unless the services count them.
    replies: [Backlog; Lane::ALL.len()],
}

#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

struct Transfer {
    header: FrameHeader,
    size: usize,
    /// Taken when the transfer begins.
    description: Option<Vec<u8>>,
    content: VecDeque<Deferred<Bytes>>,
    remaining: usize,
    counted: Option<Deferred<Option<Unsent>>>,
}

/// How far a request had got when it was withdrawn.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    Unsent,
    PartlySent,
    Sent,
}

impl Outbox {
    pub(super) fn discard_all(&mut self) {
        *self = Self { sent_bytes: self.sent_bytes, ..Self::default() };
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.streams.iter().all(VecDeque::is_empty)
    }

    /// The bytes of whole frames, but for the replies that the services count.
    pub(super) fn frame_bytes(&self) -> usize {
        self.frames.len() - self.counted_frame_bytes
    }

    /// The bytes of the peer's requests that the services hold back until replies have gone.
    pub(super) fn held_bytes(&self) -> usize {
        self.backlog.as_ref().map_or(0, |backlog| backlog.held_bytes())
    }

    pub(super) fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    pub(super) fn unsent_bytes(&self) -> u64 {
        let large = self.streams.iter().flatten().map(|transfer| transfer.remaining as u64);
        self.frames.len() as u64 + large.sum::<u64>()
    }

    pub(super) fn small_messages(&self) -> usize {
        self.messages_in_frames
    }

    pub(super) fn replies(&self, lane: Lane) -> Backlog {
        self.replies[lane as usize]
    }

    pub(super) fn empty_frame(&mut self, frame_type: FrameType, id: u64, lane: Lane) {
        FrameHeader { lane, ..FrameHeader::new(frame_type, id, 0) }.write(&mut self.frames);
    }

    pub(super) fn error_frame(&mut self, frame_type: FrameType, id: u64, error: &Error) {
        let mut body = Vec::new();
        // It is made of strings and numbers, and goes to memory.
        let _ = ciborium::into_writer(error, &mut body);
        FrameHeader::new(frame_type, id, body.len()).write(&mut self.frames);
        self.frames.extend_from_slice(&body);
    }

    /// Queues a request in `lane`, or the reply to one.
    pub(super) fn message(
        &mut self,
        frame_type: FrameType,
        id: u64,
        lane: Lane,
        mut message: Message,
    ) {
        let size = frame::wire_size(&message);
        if self.backlog.is_none() {
            self.backlog.clone_from(&message.backlog);
        }
        let counted = message.backlog.take().map(|backlog| Deferred(Some(backlog.add(size))));
        let header = FrameHeader { lane, ..FrameHeader::new(frame_type, id, size) };
        if size <= INLINE_BYTES {
            self.messages_in_frames += 1;
            self.counted_frame_bytes +=
                if counted.is_some() { FrameHeader::BYTES + size } else { 0 };
            self.replies_in_frames.extend(counted);
            header.write(&mut self.frames);
            frame::write_description(&message, &mut self.frames);
            self.frames.extend_from_slice(&message.payload);
            message
                .buffers
                .iter()
                .for_each(|buffer| self.frames.extend_from_slice(buffer.as_bytes()));
            return;
        }
        let mut stream = lane.stream(size);
        if frame_type == FrameType::Reply {
            stream = Stream::urgent(size);
        }
        if frame_type == FrameType::Reply && counted.is_none() {
            self.replies[lane as usize].messages += 1;
            self.replies[lane as usize].bytes += size;
        }
        let mut description = Vec::new();
        frame::write_description(&message, &mut description);
        let buffers = message.buffers.into_iter().map(|buffer| Deferred(buffer.into_bytes()));
        self.streams[stream as usize].push_back(Transfer {
            header: FrameHeader { stream: Some(stream), body_length: description.len(), ..header },
            size,
            remaining: size - description.len(),
            description: Some(description),
            content: std::iter::once(Deferred(message.payload.into())).chain(buffers).collect(),
            counted,
        });
    }

    pub(super) fn withdraw_request(&mut self, id: u64, lane: Lane) -> Progress {
        if !lane.is_large() && lane != Lane::Control {
            return Progress::Sent;
        }
        match self.withdraw(FrameType::Request, id) {
            Some(Transfer { description: Some(_), .. }) => Progress::Unsent,
            Some(_) => Progress::PartlySent,
            None => Progress::Sent,
        }
    }

    /// Drops what is left of a large reply, and has the peer drop what it has of it.
    pub(super) fn withdraw_reply(&mut self, id: u64) {
        let Some(transfer) = self.withdraw(FrameType::Reply, id) else { return };
        self.count_out(&transfer);
        if transfer.description.is_none() {
            let header =
                FrameHeader { frame_type: FrameType::Cancel, body_length: 0, ..transfer.header };
            header.write(&mut self.frames);
        }
    }

    fn withdraw(&mut self, frame_type: FrameType, id: u64) -> Option<Transfer> {
        let is_withdrawn = |transfer: &Transfer| {
            transfer.header.id == id && transfer.header.frame_type == frame_type
        };
        self.streams
            .iter_mut()
            .find_map(|stream| stream.remove(stream.iter().position(is_withdrawn)?))
    }

    fn count_out(&mut self, transfer: &Transfer) {
        if transfer.header.frame_type == FrameType::Reply && transfer.counted.is_none() {
            self.replies[transfer.header.lane as usize].messages -= 1;
            self.replies[transfer.header.lane as usize].bytes -= transfer.size;
        }
    }

    /// Fills an empty batch with all whole frames and about one chunk.
    pub(super) fn fill(&mut self, batch: &mut Batch) {
        self.sent_bytes += self.frames.len() as u64;
        batch.restart(&mut self.frames);
        self.replies_in_frames.clear();
        self.counted_frame_bytes = 0;
        self.messages_in_frames = 0;
        let mut filled = 0;
        while filled < CHUNK_BYTES && self.streams.iter().any(|stream| !stream.is_empty()) {
            self.next_turn = (self.next_turn + 1) % self.streams.len();
            let stream = &mut self.streams[self.next_turn];
            let Some(transfer) = stream.front_mut() else { continue };
            filled += transfer.next_chunk(batch);
            if let Some(done) = stream.pop_front_if(|transfer| transfer.remaining == 0) {
                self.count_out(&done);
            }
        }
        self.sent_bytes += filled as u64;
    }
}

impl Transfer {
    fn next_chunk(&mut self, batch: &mut Batch) -> usize {
        let mut added = 0;
        if let Some(description) = self.description.take() {
            added += description.len();
            batch.append(|out| self.header.write(out));
            batch.append_bytes(Deferred(description.into()));
        }
        // A short tail, such as a tensor's size leaves after its payload, is not worth a write of its own.
        let length =
            if self.remaining <= CHUNK_BYTES + INLINE_BYTES { self.remaining } else { CHUNK_BYTES };
        if length > 0 {
            let header =
                FrameHeader { frame_type: FrameType::Chunk, body_length: length, ..self.header };
            batch.append(|out| header.write(out));
        }
        let mut wanted = length;
        while wanted > 0
            && let Some(Deferred(bytes)) = self.content.front_mut()
        {
            let piece = bytes.split_to(wanted.min(bytes.len()));
            wanted -= piece.len();
            batch.append_bytes(Deferred(piece));
            self.content.pop_front_if(|bytes| bytes.0.is_empty());
        }
        self.remaining -= length;
        added + length
    }
}

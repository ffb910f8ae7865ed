//! The bytes of the next few writes: small frames side by side, and tensors from where they lie.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use crate::kernel::deferral::Deferred;
use crate::link::MAX_SEND_BYTES;

/// Shorter runs are cheaper to copy than to hand to the kernel one by one.
const COPIED_BYTES: usize = 2 << 10;
const MAX_SLICES: usize = 64;
/// A buffer that a burst has grown past this is given back.
const RETAINED_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(in crate::link) struct Batch {
    copied: Vec<u8>,
    parts: VecDeque<Part>,
}

enum Part {
    Copied(Range<usize>),
    Shared(Deferred<Bytes>),
}

impl Batch {
    pub(in crate::link) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Starts afresh with `frames`, and leaves an empty buffer in their place.
    pub(super) fn restart(&mut self, frames: &mut Vec<u8>) {
        self.copied.clear();
        self.copied.shrink_to(RETAINED_BYTES);
        self.append(|copied| std::mem::swap(copied, frames));
    }

    pub(super) fn append(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.copied.len();
        write(&mut self.copied);
        match self.parts.back_mut() {
            Some(Part::Copied(last)) => last.end = self.copied.len(),
            _ if start < self.copied.len() => {
                self.parts.push_back(Part::Copied(start..self.copied.len()))
            }
            _ => {}
        }
    }

    pub(super) fn append_bytes(&mut self, bytes: Deferred<Bytes>) {
        if bytes.0.len() <= COPIED_BYTES {
            self.append(|copied| copied.extend_from_slice(&bytes.0));
        } else {
            self.parts.push_back(Part::Shared(bytes));
        }
    }

    pub(in crate::link) fn slices(&self) -> SmallVec<[IoSlice<'_>; 8]> {
        let mut room = MAX_SEND_BYTES;
        let slices = self.parts.iter().take(MAX_SLICES).map_while(|part| {
            let bytes = match part {
                Part::Copied(range) => &self.copied[range.clone()],
                Part::Shared(Deferred(bytes)) => bytes,
            };
            let taken = &bytes[..bytes.len().min(room)];
            room -= taken.len();
            (!taken.is_empty()).then(|| IoSlice::new(taken))
        });
        slices.collect()
    }

    pub(in crate::link) fn advance(&mut self, mut sent: usize) {
        while let Some(part) = self.parts.front_mut() {
            match part {
                Part::Copied(range) if sent < range.len() => return range.start += sent,
                Part::Shared(Deferred(bytes)) if sent < bytes.len() => return bytes.advance(sent),
                Part::Copied(range) => sent -= range.len(),
                Part::Shared(Deferred(bytes)) => sent -= bytes.len(),
            }
            self.parts.pop_front();
        }
    }
}

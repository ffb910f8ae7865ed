//! A ring of bytes with one writer and one reader, neither of which trusts the other.
//!
//! Each end keeps its own position to itself and only publishes a copy. What it loads from the other
//! is checked before use, so the worst that a peer can do is to send wrong bytes.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The numbers that a ring shares besides its bytes. All start at zero.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// How many bytes have been written in all, and [`CLOSED`].
    Written,
    /// A position that lies at the ring's first byte. It changes only while the ring is empty.
    Origin,
    /// How many bytes have been read in all.
    Read,
    /// Set by the reader to be woken by bytes, and cleared by the writer that wakes it.
    ReaderWaits,
    /// Set by the writer to be woken by room, and cleared by the reader that wakes it.
    WriterWaits,
}

/// Set in [`Word::Written`] when no more will come.
const CLOSED: u64 = 1 << 63;

/// Where a ring lives: in a shared mapping, or in the model checker.
pub(super) trait Memory {
    /// How many bytes the ring holds. A power of two.
    const CAPACITY: usize;
    /// How many bytes are copied before the other end is told, so that both ends copy at once.
    const PIECE: usize;
    /// A writer that would pass this offset starts again at the front if the ring is empty, so that
    /// light traffic touches few pages.
    const HOME: usize;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// Clears a flag, and says whether it was set.
    fn take(&self, word: Word) -> bool;
    /// A sequentially consistent fence.
    fn fence(&self);
    fn copy_in(&self, offset: usize, bytes: &[u8]);
    fn copy_out(&self, offset: usize, into: &mut [u8]);
    /// Frees the pages under the ring's bytes, whose contents are lost.
    fn discard(&self);
}

/// One end sets its flag and then looks at the other's position; the other moves its position and
/// then looks at the flag. With a fence on each side, at least one of them sees the other's store.
fn ask_to_be_woken(memory: &impl Memory, flag: Word) {
    memory.store(flag, 1, Relaxed);
    memory.fence();
}

/// The other half of [`ask_to_be_woken`].
fn wake_if_asked(
    memory: &impl Memory,
    flag: Word,
    wake: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    memory.fence();
    if memory.load(flag, Relaxed) != 0 && memory.take(flag) { wake() } else { Ok(()) }
}

fn offset<M: Memory>(position: u64, origin: u64) -> usize {
    position.wrapping_sub(origin) as usize % M::CAPACITY
}

fn checked(position: u64, least: u64, most: u64) -> io::Result<u64> {
    if (least..=most).contains(&position) {
        return Ok(position);
    }
    let why = format!("the peer's position in the ring is {position}, outside {least} to {most}");
    Err(io::Error::new(io::ErrorKind::InvalidData, why))
}

pub(super) struct Writer<M> {
    memory: M,
    written: u64,
    origin: u64,
    /// The reader's position when last seen.
    read: u64,
    /// The position after the last bytes that lay beyond [`Memory::HOME`], unless discarded since.
    strayed: Option<u64>,
}

impl<M: Memory> Writer<M> {
    pub(super) fn new(memory: M) -> Self {
        Self { memory, written: 0, origin: 0, read: 0, strayed: None }
    }

    /// Takes as much of `bytes` as there is room for, and calls `wake` if the reader has asked for it.
    pub(super) fn write(
        &mut self,
        bytes: &[IoSlice<'_>],
        wake: impl Fn() -> io::Result<()>,
    ) -> io::Result<usize> {
        let offered: usize = bytes.iter().map(|slice| slice.len()).sum();
        if self.offset() + offered > M::HOME && self.is_empty()? {
            self.origin = self.written;
            self.memory.store(Word::Origin, self.origin, Relaxed);
        }
        let mut taken = 0;
        'full: for mut rest in bytes.iter().map(|slice| &**slice) {
            while !rest.is_empty() {
                if self.room() == 0 && !self.has_room()? {
                    break 'full;
                }
                let offset = self.offset();
                let most = self.room().min(M::CAPACITY - offset).min(M::PIECE - taken % M::PIECE);
                let (piece, later) = rest.split_at(most.min(rest.len()));
                self.memory.copy_in(offset, piece);
                self.written += piece.len() as u64;
                if offset + piece.len() > M::HOME {
                    self.strayed = Some(self.written);
                }
                (taken, rest) = (taken + piece.len(), later);
                if taken % M::PIECE == 0 {
                    self.publish(self.written, &wake)?;
                }
            }
        }
        if taken % M::PIECE != 0 {
            self.publish(self.written, &wake)?;
        }
        Ok(taken)
    }

    /// Tells the reader that no more will come. Nothing may be written afterwards.
    pub(super) fn close(&mut self, wake: impl Fn() -> io::Result<()>) -> io::Result<()> {
        self.publish(self.written | CLOSED, wake)
    }

    /// Asks to be woken by room, and says whether there is some already.
    pub(super) fn await_room(&mut self) -> io::Result<bool> {
        ask_to_be_woken(&self.memory, Word::WriterWaits);
        self.has_room()
    }

    /// `Some` if there are pages to [`shrink`](Self::shrink) away. It changes whenever they are used.
    pub(super) fn strayed(&self) -> Option<u64> {
        self.strayed
    }

    /// Frees the ring's pages if all has been read.
    pub(super) fn shrink(&mut self) -> io::Result<()> {
        if self.is_empty()? {
            self.memory.discard();
            self.strayed = None;
        }
        Ok(())
    }

    fn publish(&self, written: u64, wake: impl Fn() -> io::Result<()>) -> io::Result<()> {
        self.memory.store(Word::Written, written, Release);
        wake_if_asked(&self.memory, Word::ReaderWaits, wake)
    }

    fn offset(&self) -> usize {
        offset::<M>(self.written, self.origin)
    }

    /// How much room there was when the reader was last seen.
    fn room(&self) -> usize {
        M::CAPACITY - (self.written - self.read) as usize
    }

    fn has_room(&mut self) -> io::Result<bool> {
        self.look_at_reader().map(|()| self.room() > 0)
    }

    fn is_empty(&mut self) -> io::Result<bool> {
        self.look_at_reader().map(|()| self.read == self.written)
    }

    fn look_at_reader(&mut self) -> io::Result<()> {
        self.read = checked(self.memory.load(Word::Read, Acquire), self.read, self.written)?;
        Ok(())
    }
}

pub(super) struct Reader<M> {
    memory: M,
    read: u64,
    /// The writer's position when last seen.
    written: u64,
    closed: bool,
}

impl<M: Memory> Reader<M> {
    pub(super) fn new(memory: M) -> Self {
        Self { memory, read: 0, written: 0, closed: false }
    }

    /// Fills `into` with as much as has been written, and calls `wake` if the writer has asked for it.
    pub(super) fn read(
        &mut self,
        into: &mut [u8],
        wake: impl Fn() -> io::Result<()>,
    ) -> io::Result<usize> {
        let room = into.len();
        self.read_with(room, |memory, offset, to| memory.copy_out(offset, &mut into[to]), wake)
    }

    /// The same with `copy`, which is given each piece's offset in the ring and its place within `room`.
    /// The places follow each other from zero, and end at the result.
    pub(super) fn read_with(
        &mut self,
        room: usize,
        mut copy: impl FnMut(&M, usize, Range<usize>),
        wake: impl Fn() -> io::Result<()>,
    ) -> io::Result<usize> {
        let mut filled = 0;
        while filled < room && self.has_bytes()? {
            let offset = offset::<M>(self.read, self.memory.load(Word::Origin, Relaxed));
            let most = self.backlog().min(M::CAPACITY - offset).min(M::PIECE);
            let length = most.min(room - filled);
            copy(&self.memory, offset, filled..filled + length);
            filled += length;
            self.read += length as u64;
            self.memory.store(Word::Read, self.read, Release);
            // Waking the writer for every piece would cost a system call for every piece.
            if self.backlog() <= M::CAPACITY / 2 {
                wake_if_asked(&self.memory, Word::WriterWaits, &wake)?;
            }
        }
        Ok(filled)
    }

    /// Whether the writer had closed when last seen.
    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Asks to be woken by bytes or their end, and says whether either has come already.
    pub(super) fn await_bytes(&mut self) -> io::Result<bool> {
        ask_to_be_woken(&self.memory, Word::ReaderWaits);
        Ok(self.has_bytes()? || self.closed)
    }

    fn backlog(&self) -> usize {
        (self.written - self.read) as usize
    }

    fn has_bytes(&mut self) -> io::Result<bool> {
        let word = self.memory.load(Word::Written, Acquire);
        self.written = checked(word & !CLOSED, self.written, self.read + M::CAPACITY as u64)?;
        self.closed |= word & CLOSED != 0;
        Ok(self.backlog() > 0)
    }
}

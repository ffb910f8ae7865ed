//! All of this crate's `unsafe`: a ring's mapping, and the user at the other end of a socket.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::fs::{SealFlags, fcntl_get_seals, fstat, fstatfs};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::ring::{Memory, Reader, Word};

/// One ring's part of a shared file: its bytes, and then its words.
///
/// The peer can change any of it at any time. So no reference to the bytes is ever made: they are
/// copied out once, as plain bytes of which every value is valid, and only the copy is looked at.
pub(super) struct Mapping(*mut u8);

// SAFETY: the mapping belongs to this value alone, and is tied to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// The words get 64 KiB, mostly untouched, so that a second ring is aligned at any page size.
    pub(super) const BYTES: usize = Self::CAPACITY + (64 << 10);

    /// Maps ring number `index` of `file`, if nothing that a peer does can make an access fault.
    pub(super) fn new(file: impl AsFd, index: u8) -> io::Result<Self> {
        let start = u64::from(index) * Self::BYTES as u64;
        // The size is read once it is known to stay. Huge pages can run out, which faults too.
        if !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            || fstatfs(&file)?.f_type as u64 != libc::TMPFS_MAGIC as u64
            || (fstat(&file)?.st_size as u64) < start + Self::BYTES as u64
        {
            let why = "the peer's shared memory is too small, or not sealed against shrinking";
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced. The advice changes no
        // contents: a child process gets no copy, and one byte in use does not take 2 MiB.
        unsafe {
            let base = mmap(ptr::null_mut(), Self::BYTES, access, MapFlags::SHARED, file, start)?;
            let _ = madvise(base, Self::BYTES, Advice::LinuxDontFork);
            let _ = madvise(base, Self::BYTES, Advice::LinuxNoHugepage);
            Ok(Self(base.cast()))
        }
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        // Words that are stored at different times lie on different cache lines.
        let offset = match word {
            Word::Written => 0,
            Word::Origin => 8,
            Word::Read => 128,
            Word::ReaderWaits => 256,
            Word::WriterWaits => 384,
        };
        // SAFETY: it is aligned, within the mapping, which outlives the borrow, and only used atomically.
        unsafe { AtomicU64::from_ptr(self.0.add(Self::CAPACITY + offset).cast()) }
    }

    fn range(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= Self::CAPACITY && length <= Self::CAPACITY - offset);
        self.0.wrapping_add(offset)
    }
}

impl Memory for Mapping {
    const CAPACITY: usize = 1 << 20;
    const PIECE: usize = 32 << 10;
    const HOME: usize = 16 << 10;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn take(&self, word: Word) -> bool {
        self.word(word).swap(0, Ordering::Relaxed) != 0
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        let to = self.range(offset, bytes.len());
        // SAFETY: `range` has checked the bounds, and no slice points into the mapping.
        unsafe { copy(bytes.as_ptr(), to, bytes.len()) }
    }

    fn copy_out(&self, offset: usize, into: &mut [u8]) {
        let from = self.range(offset, into.len());
        // SAFETY: as in `copy_in`.
        unsafe { copy(from, into.as_mut_ptr(), into.len()) }
    }

    fn discard(&self) {
        // SAFETY: the range stays mapped and reads as zeros. Failure only means that the pages stay.
        let _ = unsafe { madvise(self.0.cast(), Self::CAPACITY, Advice::LinuxRemove) };
    }
}

/// As [`Reader::read`], into memory that has not been cleared. Gives the part that it has filled.
pub(super) fn read_uninit<'a>(
    reader: &mut Reader<Mapping>,
    into: &'a mut [MaybeUninit<u8>],
    wake: impl Fn() -> io::Result<()>,
) -> io::Result<&'a mut [u8]> {
    let room = into.len();
    let copy_out = |mapping: &Mapping, offset, to: Range<usize>| {
        let to = &mut into[to];
        let from = mapping.range(offset, to.len());
        // SAFETY: as in `copy_in`.
        unsafe { copy(from, to.as_mut_ptr().cast(), to.len()) }
    };
    let filled = reader.read_with(room, copy_out, wake)?;
    // SAFETY: the pieces that have been copied cover exactly these bytes.
    Ok(unsafe { into[..filled].assume_init_mut() })
}

/// Copies in pieces if `to` lies just after `from` in its page, as after a frame's header. There, the
/// instruction that glibc uses for long copies is fifteen times slower on AMD's processors.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    const SHORT: usize = 2048;
    let lead = to.addr().wrapping_sub(from.addr()) % 4096;
    let piece = if (1..64).contains(&lead) { SHORT } else { usize::MAX };
    for done in (0..length).step_by(piece) {
        // SAFETY: each piece lies within what the caller vouches for.
        unsafe { ptr::copy_nonoverlapping(from.add(done), to.add(done), piece.min(length - done)) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is what `new` mapped, and every borrow of it has ended.
        let _ = unsafe { munmap(self.0.cast(), Self::BYTES) };
    }
}

/// The effective user of the process at the other end of a Unix socket, as the kernel knows it.
///
/// rustix's form cannot hold the process id 0, which a peer in another PID namespace has.
pub(super) fn peer_user(socket: impl AsFd) -> io::Result<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (socket, into) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `size` bytes, which `peer` has, and any bytes are valid there.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut size) }
    {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

//! The plainest shared-memory rings: both ends spin for ever, and each trusts the other.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::Result;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

const CAPACITY: usize = 2 << 20;
const PIECE: usize = 64 << 10;
const FILE_BYTES: usize = size_of::<[Ring; 2]>();

#[repr(C, align(128))]
struct Position(AtomicUsize);

#[repr(C)]
struct Ring {
    written: Position,
    read: Position,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

impl Ring {
    /// Waits until `available` is not zero, and gives where and how much of `wanted` to copy.
    fn piece(&self, at: usize, wanted: usize, available: impl Fn() -> usize) -> (*mut u8, usize) {
        let most = loop {
            match available() {
                0 => spin_loop(),
                bytes => break bytes.min(PIECE).min(CAPACITY - at % CAPACITY),
            }
        };
        (self.bytes.get().cast::<u8>().wrapping_add(at % CAPACITY), wanted.min(most))
    }
}

pub(crate) fn file() -> Result<OwnedFd> {
    let file = memfd_create("floor", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, FILE_BYTES as u64)?;
    Ok(file)
}

pub(crate) struct Rings {
    outgoing: &'static Ring,
    incoming: &'static Ring,
}

impl Rings {
    /// Maps a [`file`] as its end 0 or 1.
    pub(crate) fn map(file: &OwnedFd, end: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, never unmapped, of a file that is two rings long. Zeros are a ring.
        let rings: &[Ring; 2] = unsafe {
            &*mmap(ptr::null_mut(), FILE_BYTES, access, MapFlags::SHARED, file, 0)?.cast()
        };
        Ok(Self { outgoing: &rings[end], incoming: &rings[1 - end] })
    }
}

impl Write for Rings {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let ring = self.outgoing;
        let at = ring.written.0.load(Relaxed);
        let room = || CAPACITY - (at - ring.read.0.load(Acquire));
        let (to, length) = ring.piece(at, bytes.len(), room);
        // SAFETY: within the ring, in bytes that the reader has released.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), length) };
        ring.written.0.store(at + length, Release);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Rings {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let ring = self.incoming;
        let at = ring.read.0.load(Relaxed);
        let (from, length) = ring.piece(at, into.len(), || ring.written.0.load(Acquire) - at);
        // SAFETY: within the ring, in bytes that the writer has published.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), length) };
        ring.read.0.store(at + length, Release);
        Ok(length)
    }
}

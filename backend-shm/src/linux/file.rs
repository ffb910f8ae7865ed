//! The anonymous file that holds a connection's rings, and how it crosses the socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;

use super::sys::Mapping;

/// The byte that the file travels with. It changes when the layout of a ring does.
const LAYOUT_VERSION: u8 = 1;

pub(super) struct Rings {
    pub(super) from_dialler: Mapping,
    pub(super) to_dialler: Mapping,
}

pub(super) fn create() -> io::Result<OwnedFd> {
    let file = memfd_create("gradwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, 2 * Mapping::BYTES as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(super) fn map(file: &OwnedFd) -> io::Result<Rings> {
    Ok(Rings { from_dialler: Mapping::new(file, 0)?, to_dialler: Mapping::new(file, 1)? })
}

pub(super) fn send(socket: &Socket, file: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let files = [file.as_fd()];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[LAYOUT_VERSION])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn receive(socket: &Socket) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut version = [0];
    let into = &mut [IoSliceMut::new(&mut version)];
    if recvmsg(socket, into, &mut attached, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
        let why = "the peer closed the connection before it shared any memory";
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, why));
    }
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let why = match (version, file) {
        ([LAYOUT_VERSION], Some(file)) => return Ok(file),
        ([LAYOUT_VERSION], None) => {
            "the peer's memory did not arrive: it sent none, or too many files are open".to_owned()
        }
        ([other], _) => format!("the peer's rings have layout {other}, and ours {LAYOUT_VERSION}"),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, why))
}

//! The two things that the binding cannot do safely.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use nng::options::{Options, RecvFd};
// It links the C library.
use nng_sys as _;

use crate::socket::to_io;

/// A descriptor that is readable while a message waits. No other thread may have `socket` yet.
pub(crate) fn receive_signal(socket: &nng::Socket) -> io::Result<OwnedFd> {
    let signal = socket.get_opt::<RecvFd>().map_err(to_io)?;
    // SAFETY: NNG keeps it open until the socket closes, and nobody else can close that yet.
    unsafe { BorrowedFd::borrow_raw(signal) }.try_clone_to_owned()
}

/// `Pipe::close` panics if the pipe has gone, which it may do at any moment.
pub(crate) fn close_pipe(pipe: nng::Pipe) {
    // SAFETY: A pipe is an id that NNG looks up under its own lock. An unknown one is an error.
    unsafe { nng::ffi::nng_pipe_close(pipe.nng_pipe()) };
}

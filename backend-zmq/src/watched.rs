//! A ZeroMQ socket that never blocks, and that a runtime can wait on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::{Readiness, Runtime};
use parking_lot::Mutex;

pub(crate) struct Watched {
    readiness: Box<dyn Readiness>,
    source: Arc<Source>,
}

struct Source {
    socket: Mutex<zmq::Socket>,
    signal: RawFd,
}

impl AsFd for Source {
    #[expect(unsafe_code, reason = "libzmq gives a raw descriptor")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: libzmq keeps a socket's `ZMQ_FD` open until the socket closes, and `self` owns it.
        unsafe { BorrowedFd::borrow_raw(self.signal) }
    }
}

impl Watched {
    pub(crate) fn new(
        runtime: &dyn Runtime,
        context: &zmq::Context,
        kind: zmq::SocketType,
    ) -> io::Result<Self> {
        let socket = context.socket(kind)?;
        // Any linger could hang the context's end. What must arrive is confirmed before closing.
        socket.set_linger(0)?;
        let source = Arc::new(Source { signal: socket.get_fd()?, socket: Mutex::new(socket) });
        Ok(Self { readiness: runtime.watch(source.clone())?, source })
    }

    /// Runs `call`, and again if a signal interrupts it, as one may even when it does not block.
    pub(crate) fn call<T>(&self, call: impl Fn(&zmq::Socket) -> zmq::Result<T>) -> zmq::Result<T> {
        let socket = self.source.socket.lock();
        loop {
            match call(&socket) {
                Err(zmq::Error::EINTR) => {}
                done => return done,
            }
        }
    }

    /// Sends `parts`, joined, as one part of a message.
    pub(crate) fn send(&self, parts: &[&[u8]], flags: i32) -> io::Result<()> {
        let sent = self.call(|socket| socket.send(joined(parts), flags | zmq::DONTWAIT));
        sent.map_err(|error| match error {
            zmq::Error::EAGAIN => io::Error::other("the peer grants credit, but does not read"),
            zmq::Error::EHOSTUNREACH => io::ErrorKind::ConnectionReset.into(),
            other => other.into(),
        })
    }

    /// The next part of a message, if there is one.
    pub(crate) fn receive(&self) -> io::Result<Option<zmq::Message>> {
        match self.call(|socket| socket.recv_msg(zmq::DONTWAIT)) {
            Err(zmq::Error::EAGAIN) => Ok(None),
            part => Ok(Some(part?)),
        }
    }

    /// Any call may use the signal up, so this tells only of what came after `receive` gave `None`.
    pub(crate) fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.readiness.poll_readable(cx)
    }
}

/// A copy to just past the same place in a page is fifteen times slower on AMD's processors, unless it
/// is short. A `Vec` that starts a page would meet that here, and again after ZMTP's header.
fn joined(parts: &[&[u8]]) -> zmq::Message {
    let mut message = zmq::Message::with_size(parts.iter().map(|part| part.len()).sum());
    let mut rest = &mut message[..];
    for piece in parts.iter().flat_map(|part| part.chunks(2048)) {
        let (place, later) = rest.split_at_mut(piece.len());
        place.copy_from_slice(piece);
        rest = later;
    }
    message
}

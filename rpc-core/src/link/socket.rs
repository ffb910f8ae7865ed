//! Stream sockets on any runtime, for backends to build on.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice, Read};
use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use socket2::{SockAddr, Socket, Type};

use super::transport::{Connection, Listener};
use crate::kernel::address::Endpoint;
use crate::kernel::runtime::{Readiness, Runtime};

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// A host program need not ignore `SIGPIPE`. Elsewhere, socket2 sets an option to the same effect.
#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

/// A connected TCP or Unix socket that keeps the [`Transport`](super::Transport) rules.
pub struct SocketConnection {
    /// Absent while the socket is being polled. Else each packet would wake one of the runtime's threads.
    readiness: OnceLock<Box<dyn Readiness>>,
    runtime: Arc<dyn Runtime>,
    socket: Arc<Socket>,
}

impl SocketConnection {
    /// Takes over a socket that is connected or connecting, and makes it non-blocking.
    pub fn new(runtime: &Arc<dyn Runtime>, socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let socket = Arc::new(socket);
        let readiness = runtime.watch(socket.clone())?.into();
        Ok(Self { readiness, runtime: runtime.clone(), socket })
    }

    fn readiness(&self) -> io::Result<&dyn Readiness> {
        if let Some(readiness) = self.readiness.get() {
            return Ok(&**readiness);
        }
        let readiness = self.runtime.watch(self.socket.clone())?;
        Ok(&**self.readiness.get_or_init(|| readiness))
    }

    /// Connects a new stream socket to `address`, after `prepare` has set its options.
    ///
    /// Dropping the future closes the socket.
    pub async fn connect(
        runtime: &Arc<dyn Runtime>,
        address: &SockAddr,
        prepare: impl FnOnce(&Socket) -> io::Result<()>,
    ) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        prepare(&socket)?;
        socket.set_nonblocking(true)?;
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let connection = Self::new(runtime, socket)?;
        let established = |socket: &Socket| match (socket.peer_addr(), socket.take_error()?) {
            (_, Some(error)) => Err(error),
            (Ok(peer), None) => Ok(peer),
            (Err(_), None) => Err(io::ErrorKind::WouldBlock.into()),
        };
        let peer = poll_fn(|cx| connection.poll_write_with(cx, established)).await?;
        // TCP connects a socket to itself if it happens to be given the port that it is dialling.
        if peer.as_socket().is_some() && peer == connection.socket.local_addr()? {
            connection.socket.set_linger(Some(std::time::Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(connection)
    }

    /// The socket itself.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Tries `read`, and again whenever the socket has become readable, until it does not block.
    pub fn poll_read_with<T>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&Socket) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            match attempt(|| read(&self.socket)) {
                Poll::Pending => ready!(self.readiness()?.poll_readable(cx))?,
                done => return done,
            }
        }
    }

    /// Tries `write`, and again whenever the socket has become writable, until it does not block.
    pub fn poll_write_with<T>(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&Socket) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            match attempt(|| write(&self.socket)) {
                Poll::Pending => ready!(self.readiness()?.poll_writable(cx))?,
                done => return done,
            }
        }
    }
}

fn attempt<T>(mut operation: impl FnMut() -> io::Result<T>) -> Poll<io::Result<T>> {
    loop {
        match operation() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
            done => return Poll::Ready(done),
        }
    }
}

impl Connection for SocketConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket| match bytes {
            [only] => socket.send_with_flags(only, SEND_FLAGS),
            many => socket.send_vectored_with_flags(many, SEND_FLAGS),
        })
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_read_with(cx, |mut socket| socket.read(into))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        attempt(|| (&*self.socket).read(into))
    }

    fn stop_watching(&mut self) {
        self.readiness.take();
    }

    fn poll_close(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket.shutdown(Shutdown::Write))
    }
}

impl Drop for SocketConnection {
    // Closing is not enough while a child between `fork` and `exec` has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl fmt::Debug for SocketConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocketConnection").field("socket", &self.socket).finish_non_exhaustive()
    }
}

type Adopt = Box<dyn FnMut(SocketConnection) -> io::Result<Box<dyn Connection>> + Send>;

/// A listening TCP or Unix socket that keeps the [`Transport`](super::Transport) rules.
pub struct SocketListener {
    listening: SocketConnection,
    endpoint: Endpoint,
    adopt: Adopt,
}

impl SocketListener {
    /// Listens on `socket`, which is bound to `endpoint`. `adopt` turns each accepted socket into a
    /// connection; one for which it fails is closed.
    pub fn new(
        runtime: &Arc<dyn Runtime>,
        socket: Socket,
        endpoint: Endpoint,
        adopt: impl FnMut(SocketConnection) -> io::Result<Box<dyn Connection>> + Send + 'static,
    ) -> io::Result<Self> {
        socket.listen(BACKLOG)?;
        let listening = SocketConnection::new(runtime, socket)?;
        Ok(Self { listening, endpoint, adopt: Box::new(adopt) })
    }
}

impl Listener for SocketListener {
    fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        loop {
            let (socket, _) = ready!(self.listening.poll_read_with(cx, Socket::accept))?;
            match SocketConnection::new(&self.listening.runtime, socket).and_then(&mut self.adopt) {
                Ok(connection) => return Poll::Ready(Ok(connection)),
                Err(error) => tracing::debug!(%error, "closed a connection on accepting it"),
            }
        }
    }
}

impl fmt::Debug for SocketListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocketListener").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

//! What a backend implements.

use std::fmt;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use async_trait::async_trait;

use crate::kernel::address::Endpoint;
use crate::kernel::runtime::Runtime;

/// The most bytes that one [`Connection::poll_send`] is offered.
pub const MAX_SEND_BYTES: usize = 1 << 20;

/// Moves frames between two workers, as a stream of bytes.
///
/// A transport knows nothing of what it carries: [`LinkAgent`](super::LinkAgent) delimits the frames, and
/// adds the handshake, deadlines, cancellation, heartbeats and flow control. The conformance suite
/// checks these rules, and names the one that is broken:
///
/// - **T1.** A listener reports an endpoint at which it can be reached, and gives one connection for
///   each `connect`. Connections are independent of each other. Dropping a listener may end those
///   that it accepted.
/// - **T2.** Every byte that is sent and flushed arrives, in either direction, whatever the sizes.
/// - **T3.** Bytes arrive in the order in which they were sent.
/// - **T4.** No byte arrives twice, and none is changed.
/// - **T5.** When the receiver stops reading, the sender is made to wait. Nothing is dropped, buffering
///   is bounded, and other connections go on.
/// - **T6.** What was sent before [`poll_close`](Connection::poll_close) ended arrives, even if the
///   connection is dropped straight afterwards.
/// - **T7.** When one end is dropped or its process dies, receiving at the other ends, and so does a
///   send that is waiting. The connection is never made again behind the core's back.
/// - **T8.** Connecting where nobody listens fails with [`ConnectionRefused`](io::ErrorKind::ConnectionRefused)
///   or [`NotFound`](io::ErrorKind::NotFound). A listener's endpoint is its alone, and is free once it
///   has been dropped.
/// - **T9.** No method blocks, and each tries its operation before it waits: it makes progress when polled
///   from any thread, even while the runtime is too busy to deliver events. After `Pending`, the
///   waker is woken when progress is possible.
///
/// A panic counts as an error, and ends no more than its own connection. For a stream that is `AsyncRead`
/// and `AsyncWrite`, the crate `gradwire-io` implements this trait.
///
/// Write the impl under [`#[async_trait]`](macro@crate::async_trait). A transport that wraps another must
/// pass on the defaulted methods too, here and in [`Connection`]: the defaults know nothing of the inner one.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The scheme of its addresses, such as `tcp`: ASCII letters, digits, `+`, `-` and `.`.
    ///
    /// Two workers can use a transport if both have one of that scheme. A worker has one for each.
    fn scheme(&self) -> &str;

    /// Where to listen if the user has not said. The default is any free port of `interface`.
    ///
    /// A transport that only reaches this machine returns an [`Endpoint::Local`] made from
    /// `unique`, which differs for each worker. Its addresses must then be written with their scheme.
    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        let _ = unique;
        Endpoint::Ip(SocketAddr::new(interface, 0))
    }

    /// Starts to listen. Dropping the future leaves nothing listening.
    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>>;

    /// Makes one attempt to connect. Dropping the future abandons it.
    ///
    /// [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) and [`NotFound`](io::ErrorKind::NotFound) say
    /// that the peer is not there, and may be taken for its death. After any other error it is tried again.
    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>>;
}

/// Accepts connections until it is dropped.
pub trait Listener: Send + 'static {
    /// Where it listens, with the port that it was given.
    fn endpoint(&self) -> Endpoint;

    /// Takes the next connection. After an error it is polled again, a little later.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>>;
}

/// One end of a connection. Dropping it ends the connection at once, and never blocks for long.
///
/// All of its methods are given wakers of the same task, so it need remember only the latest.
pub trait Connection: Send + 'static {
    /// Takes one or more bytes from the front of `bytes`, which is not empty, and says how many.
    fn poll_send(&mut self, cx: &mut Context<'_>, bytes: &[IoSlice<'_>])
    -> Poll<io::Result<usize>>;

    /// Passes on whatever [`poll_send`](Self::poll_send) has taken and held back.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = cx;
        Poll::Ready(Ok(()))
    }

    /// Fills the front of `into`, which is not empty and is often a tensor's own storage, and says
    /// how many bytes that was. Zero means that the peer has closed.
    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>>;

    /// As [`poll_recv`](Self::poll_recv), for a caller that will try again without being woken.
    /// Implement it if arranging to be woken is costly.
    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_recv(&mut Context::from_waker(Waker::noop()), into)
    }

    /// As [`try_recv`](Self::try_recv), into memory that has not been cleared. It gives back the front that
    /// it has filled. If that is empty, as by default, the caller clears the memory and uses the methods above.
    /// Implement it if receiving is little more than a copy.
    fn try_recv_uninit<'a>(
        &mut self,
        into: &'a mut [MaybeUninit<u8>],
    ) -> Poll<io::Result<&'a mut [u8]>> {
        let _ = into;
        Poll::Ready(Ok(&mut []))
    }

    /// Hears that no wake-up asked for so far is needed, since the caller polls again before it sleeps.
    /// Implement it if staying ready to be woken is costly.
    fn stop_watching(&mut self) {}

    /// Ends once all that was sent is certain to arrive. Nothing more is sent, but receiving goes on.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl fmt::Debug for dyn Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("scheme", &self.scheme()).finish_non_exhaustive()
    }
}

impl fmt::Debug for dyn Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("endpoint", &self.endpoint()).finish_non_exhaustive()
    }
}

impl fmt::Debug for dyn Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

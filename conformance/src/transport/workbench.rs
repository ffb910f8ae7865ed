//! For a backend's own tests, which need a peer that the suite cannot supply.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{join, poll_fn};
use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime};

use super::ends::{Poller, Polling};

/// A transport's operations as blocking steps, for a backend's own tests, such as those that face
/// it with a raw socket of its library.
///
/// Each step panics if it takes longer than [`LIMIT`](Self::LIMIT).
pub struct Workbench {
    transport: Arc<dyn Transport>,
    runtime: Arc<dyn Runtime>,
    poller: Poller,
}

impl Workbench {
    /// Long enough for a heavily loaded machine: only a hang reaches it.
    pub const LIMIT: Duration = Duration::from_secs(60);

    /// Drives `transport` on `runtime`.
    pub fn new(transport: impl Transport, runtime: impl Runtime) -> Self {
        let poller = Poller::new(Polling::Strict);
        Self { transport: Arc::new(transport), runtime: Arc::new(runtime), poller }
    }

    /// Starts to listen.
    pub fn listen(&self, at: &Endpoint) -> io::Result<Box<dyn Listener>> {
        self.finish(self.transport.listen(&self.runtime, at))
    }

    /// A listener at a free port of loopback, and its address. It panics if that fails.
    pub fn listen_at_a_port(&self) -> (Box<dyn Listener>, SocketAddr) {
        let any_port = Endpoint::Ip((Ipv4Addr::LOCALHOST, 0).into());
        let listener = self.listen(&any_port).expect("it can listen on loopback");
        let Endpoint::Ip(address) = listener.endpoint() else { panic!("it has no port") };
        (listener, address)
    }

    /// Makes one attempt to connect.
    pub fn connect(&self, to: &Endpoint) -> io::Result<Box<dyn Connection>> {
        self.finish(self.transport.connect(&self.runtime, to))
    }

    /// Takes the next connection.
    pub fn accept(&self, listener: &mut dyn Listener) -> io::Result<Box<dyn Connection>> {
        self.wait(|cx| listener.poll_accept(cx))
    }

    /// The end that dialled and the end that was accepted. It panics unless a byte passes between them.
    pub fn pair(&self, listener: &mut dyn Listener) -> [Box<dyn Connection>; 2] {
        let to = listener.endpoint();
        let accept = poll_fn(|cx| listener.poll_accept(cx));
        let ends = self.finish(join(self.transport.connect(&self.runtime, &to), accept));
        let [mut dialled, mut accepted] = [ends.0, ends.1].map(|end| end.expect("they connect"));
        self.send(&mut *dialled, b"!").expect("a byte can be sent");
        assert_eq!(self.receive(&mut *accepted).expect("it can be received"), b"!");
        [dialled, accepted]
    }

    /// Offers `bytes` once, flushes, and says how many were taken.
    pub fn send(&self, end: &mut dyn Connection, bytes: &[u8]) -> io::Result<usize> {
        let taken = self.wait(|cx| end.poll_send(cx, &[IoSlice::new(bytes)]))?;
        self.wait(|cx| end.poll_flush(cx)).map(|()| taken)
    }

    /// The next few bytes, or none if the peer has closed.
    pub fn receive(&self, end: &mut dyn Connection) -> io::Result<Vec<u8>> {
        let mut bytes = [0; 64];
        let count = self.wait(|cx| end.poll_recv(cx, &mut bytes))?;
        Ok(bytes[..count].to_vec())
    }

    fn finish<T>(&self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        self.wait(|cx| step.as_mut().poll(cx))
    }

    fn wait<T>(&self, step: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        self.poller.within(Self::LIMIT, step).expect("a step has passed its time limit")
    }
}

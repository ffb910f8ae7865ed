//! The listener and the connections that a [`PacketSocket`] gives.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use smallvec::{SmallVec, smallvec};

use super::PacketSocket;
use super::channel::{Channel, HEADER_BYTES, MAX_DATA_BYTES};
use super::exchange::{Exchange, Owner, State};
use crate::kernel::address::Endpoint;
use crate::kernel::runtime::Runtime;
use crate::link::transport::{Connection, Listener};

/// Gives a connection for each peer of a [`PacketSocket`]. Dropping it ends them all.
pub struct PacketListener<S: PacketSocket> {
    owner: Owner<S>,
    endpoint: Endpoint,
}

impl<S: PacketSocket> PacketListener<S> {
    /// Takes over `socket`, which listens at `endpoint`.
    pub fn new(runtime: &dyn Runtime, socket: S, endpoint: Endpoint) -> Self {
        Self { owner: Owner::new(runtime, socket), endpoint }
    }
}

impl<S: PacketSocket> Listener for PacketListener<S> {
    fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let exchange = &self.owner.0;
        let peer = ready!(exchange.with(|state| state.poll_accept(cx)))?;
        let exchange = exchange.clone();
        Poll::Ready(Ok(Box::new(PacketConnection { exchange, peer, unread: None, _owner: None })))
    }
}

/// A stream of bytes to one peer of a [`PacketSocket`].
pub struct PacketConnection<S: PacketSocket> {
    exchange: Arc<Exchange<S>>,
    peer: S::Peer,
    /// A packet, and how far it has been read.
    unread: Option<(S::Packet, usize)>,
    _owner: Option<Owner<S>>,
}

impl<S: PacketSocket> PacketConnection<S> {
    /// Takes over `socket`, which is to have one peer, and waits for that to join.
    ///
    /// Dropping the future closes the socket.
    pub async fn new(runtime: &dyn Runtime, socket: S) -> io::Result<Self> {
        let owner = Owner::new(runtime, socket);
        let exchange = owner.0.clone();
        let peer = poll_fn(|cx| exchange.with(|state| state.poll_accept(cx))).await?;
        Ok(Self { exchange, peer, unread: None, _owner: Some(owner) })
    }

    fn read(&mut self, waker: Option<&Waker>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.unread.is_none() {
            let packet = ready!(self.exchange.with(|state| {
                let packet = attempt(state, &self.peer, waker, Channel::take_data);
                state.send_signals(&self.peer);
                packet
            }))?;
            self.unread = packet.map(|packet| (packet, HEADER_BYTES));
        }
        let Some((packet, position)) = &mut self.unread else { return Poll::Ready(Ok(0)) };
        let count = into.len().min(packet.len() - *position);
        into[..count].copy_from_slice(&packet[*position..][..count]);
        *position += count;
        if *position == packet.len() {
            self.unread = None;
        }
        Poll::Ready(Ok(count))
    }
}

/// Tries `step`, and again after reading the socket, before leaving `waker` to be woken.
fn attempt<S: PacketSocket, T>(
    state: &mut State<S>,
    peer: &S::Peer,
    waker: Option<&Waker>,
    step: impl Fn(&mut Channel<S::Packet>) -> Poll<io::Result<T>>,
) -> Poll<io::Result<T>> {
    if let done @ Poll::Ready(_) = step(&mut state.line(peer)?.channel) {
        return done;
    }
    state.sort_events();
    let line = state.line(peer)?;
    let outcome = step(&mut line.channel);
    if let (Poll::Pending, Some(waker)) = (&outcome, waker) {
        line.waker = Some(waker.clone());
    }
    outcome
}

impl<S: PacketSocket> Connection for PacketConnection<S> {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.exchange.with(|state| {
            let header = ready!(attempt(state, &self.peer, Some(cx.waker()), Channel::start_data))?;
            let mut parts: SmallVec<[&[u8]; 8]> = smallvec![&header[..]];
            let mut taken = 0;
            for slice in bytes {
                let part = &slice[..slice.len().min(MAX_DATA_BYTES - taken)];
                parts.push(part);
                taken += part.len();
            }
            Poll::Ready(state.send(&self.peer, &parts).map(|()| taken))
        })
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.read(Some(cx.waker()), into)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.read(None, into)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.exchange.with(|state| {
            let closed = attempt(state, &self.peer, Some(cx.waker()), Channel::close);
            state.send_signals(&self.peer);
            closed
        })
    }
}

impl<S: PacketSocket> Drop for PacketConnection<S> {
    fn drop(&mut self) {
        self.exchange.with(|state| state.hang_up(&self.peer));
    }
}

//! Connections over a messaging library's sockets, for backends to build on.
//!
//! Such a socket serves many peers and cannot pause one of them, drops what it has no room for,
//! and discards what is in flight when it closes. So packets are sent against credit, which keeps
//! its queues from filling; they are numbered, so that a loss ends the connection; and closing
//! waits for the peer's confirmation.

mod channel;
mod connection;
mod exchange;

use std::hash::Hash;
use std::io;
use std::ops::Deref;
use std::task::{Context, Poll};

pub use connection::{PacketConnection, PacketListener};

/// The most bytes in one packet.
pub const MAX_PACKET_BYTES: usize = channel::HEADER_BYTES + channel::MAX_DATA_BYTES;

/// The most packets that are ever on their way to one peer. A socket must have room for them.
pub const MAX_QUEUED_PACKETS: usize = channel::WINDOW as usize + 8;

/// A socket that carries whole packets, in order, to and from one or more peers.
///
/// [`PacketListener`] and [`PacketConnection`] make it keep the [`Transport`](super::Transport)
/// rules. No method may block. Dropping it frees its endpoint and disconnects every peer.
pub trait PacketSocket: Send + 'static {
    /// Tells one peer from another.
    type Peer: Clone + Eq + Hash + Send;

    /// A packet that has arrived.
    type Packet: Deref<Target = [u8]> + Send;

    /// Whether this is the end that dialled. The other sends nothing until it has had a packet.
    fn speaks_first(&self) -> bool;

    /// Queues one packet, made of `parts`. An error ends the connection to that peer.
    fn send(&mut self, to: &Self::Peer, parts: &[&[u8]]) -> io::Result<()>;

    /// Lets `peer` know that its connection has ended, and forgets it. It may have left already.
    fn disconnect(&mut self, peer: &Self::Peer);

    /// The next thing that has happened, if any. An error ends every connection.
    ///
    /// It is called until it gives `None` after each use of the other methods.
    fn next_event(&mut self) -> io::Result<Option<PacketEvent<Self::Peer, Self::Packet>>>;

    /// Ready if something may have happened since [`next_event`](Self::next_event) gave `None`.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

/// What happens on a [`PacketSocket`].
#[derive(Debug)]
#[non_exhaustive]
pub enum PacketEvent<Peer, Packet> {
    /// A peer has connected. This comes before its packets.
    Joined(Peer),
    /// A peer has sent a packet.
    Received(Peer, Packet),
    /// A peer has disconnected. This comes after its packets.
    Left(Peer),
    /// Something that concerns no connection has been discarded.
    Ignored,
}

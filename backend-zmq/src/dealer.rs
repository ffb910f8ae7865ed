//! The dialling end: one DEALER for each connection.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::Runtime;
use gradwire_core::link::packets::{PacketEvent, PacketSocket};
use zmq::SocketEvent::{CONNECT_RETRIED, DISCONNECTED, HANDSHAKE_SUCCEEDED};

use crate::Url;
use crate::monitored::Monitored;

/// Twelve days. With reconnection turned off, libzmq reports some failures to connect not at all,
/// and discards what has arrived when the peer hangs up. So it is put off, and then cancelled.
const RECONNECT_AFTER_MS: i32 = i32::MAX / 2;

pub(crate) struct Dealer {
    monitored: Monitored,
    url: String,
    /// Disconnected, but the last packets may not have been read.
    leaving: bool,
    _context: Arc<zmq::Context>,
}

impl Dealer {
    pub(crate) fn connect(
        runtime: &dyn Runtime,
        context: Arc<zmq::Context>,
        url: &Url,
    ) -> io::Result<Self> {
        let events = [HANDSHAKE_SUCCEEDED, CONNECT_RETRIED, DISCONNECTED];
        let monitored = Monitored::new(runtime, &context, zmq::DEALER, url, &events)?;
        monitored.socket.call(|socket| {
            socket.set_reconnect_ivl(RECONNECT_AFTER_MS)?;
            socket.set_probe_router(true)?;
            socket.connect(&url.text)
        })?;
        Ok(Self { monitored, url: url.text.clone(), leaving: false, _context: context })
    }

    fn hang_up(&self) -> io::Error {
        let _ = self.monitored.socket.call(|socket| socket.disconnect(&self.url));
        io::Error::new(io::ErrorKind::ConnectionReset, "the peer hung up, or is no ZeroMQ worker")
    }
}

impl PacketSocket for Dealer {
    type Peer = ();
    type Packet = zmq::Message;

    fn speaks_first(&self) -> bool {
        true
    }

    fn send(&mut self, (): &(), parts: &[&[u8]]) -> io::Result<()> {
        self.monitored.socket.send(parts, 0)
    }

    fn disconnect(&mut self, (): &()) {
        self.leaving = true;
    }

    fn next_event(&mut self) -> io::Result<Option<PacketEvent<(), zmq::Message>>> {
        match self.monitored.socket.receive()? {
            Some(packet) if packet.is_empty() || packet.get_more() => Err(self.hang_up()),
            Some(packet) => Ok(Some(PacketEvent::Received((), packet))),
            None if self.leaving => Err(self.hang_up()),
            None => Ok(self.monitored.next_report()?.map(|(event, _)| {
                self.leaving = event != HANDSHAKE_SUCCEEDED;
                if self.leaving { PacketEvent::Ignored } else { PacketEvent::Joined(()) }
            })),
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.monitored.poll_ready(cx)
    }
}

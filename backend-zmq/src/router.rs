//! The listening end: one ROUTER for all peers.
//!
//! A DEALER opens with an empty message. A ROUTER cannot disconnect a peer, so it sends an empty
//! message too, at which the DEALER hangs up. Whatever comes from anyone else is discarded.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::RawFd;
use std::task::{Context, Poll};

use gradwire_core::Runtime;
use gradwire_core::link::SocketFile;
use gradwire_core::link::packets::{PacketEvent, PacketSocket};
use zmq::SocketEvent::{ACCEPTED, DISCONNECTED};

use crate::Url;
use crate::monitored::Monitored;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

type RoutingId = Box<[u8]>;
type Event = PacketEvent<RoutingId, zmq::Message>;

pub(crate) struct Router {
    _file: Option<SocketFile>,
    monitored: Monitored,
    peers: HashSet<RoutingId>,
    /// The monitor knows a connection by its descriptor alone. A list has more than one peer only
    /// if the first message of a dead connection is read after its descriptor has been reused.
    descriptors: HashMap<RawFd, Vec<RoutingId>>,
    /// Disconnected, but their last packets may not have been read.
    leaving: Vec<RoutingId>,
}

impl Router {
    pub(crate) fn bind(
        runtime: &dyn Runtime,
        url: &Url,
        file: Option<SocketFile>,
    ) -> io::Result<Self> {
        // Closing a socket frees its port some time later. Ending its context waits for that.
        let context = zmq::Context::new();
        let events = [ACCEPTED, DISCONNECTED];
        let monitored = Monitored::new(runtime, &context, zmq::ROUTER, url, &events)?;
        monitored.socket.call(|socket| {
            socket.set_router_mandatory(true)?;
            socket.set_backlog(BACKLOG)?;
            // Without a domain, any bytes at all pass for ZMTP 1.0, and their sender stays connected.
            socket.set_zap_domain("gradwire")?;
            socket.bind(&url.text)
        })?;
        let (peers, descriptors, leaving) = Default::default();
        Ok(Self { _file: file, monitored, peers, descriptors, leaving })
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        let url = self.monitored.socket.call(zmq::Socket::get_last_endpoint)?.unwrap_or_default();
        let port = url.rsplit(':').next().and_then(|port| port.parse().ok());
        port.ok_or_else(|| io::Error::other(format!("libzmq bound {url:?}, which has no port")))
    }

    fn read_reports(&mut self) -> io::Result<()> {
        while let Some((event, descriptor)) = self.monitored.next_report()? {
            self.leaving.extend(self.descriptors.remove(&descriptor).into_iter().flatten());
            if event == ACCEPTED {
                self.descriptors.insert(descriptor, Vec::new());
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<Event>> {
        let socket = &self.monitored.socket;
        let Some(id) = socket.receive()? else { return Ok(None) };
        let Some(mut packet) = socket.receive()? else { return Ok(None) };
        let peer = RoutingId::from(&id[..]);
        if packet.get_more() {
            while socket.receive()?.is_some_and(|part| part.get_more()) {}
            self.disconnect(&peer);
            return Ok(Some(PacketEvent::Left(peer)));
        }
        Ok(Some(if self.peers.contains(&peer) {
            PacketEvent::Received(peer, packet)
        } else if packet.is_empty() {
            // The property behind `ZMQ_SRCFD`. Without it, a loss is noticed at the next send.
            if let Some(descriptor) = packet.gets("__fd").and_then(|text| text.parse().ok()) {
                self.read_reports()?;
                let list = self.descriptors.get_mut(&descriptor).unwrap_or(&mut self.leaving);
                if list.contains(&peer) {
                    return Ok(Some(PacketEvent::Ignored));
                }
                list.push(peer.clone());
            }
            self.peers.insert(peer.clone());
            PacketEvent::Joined(peer)
        } else {
            PacketEvent::Ignored
        }))
    }
}

impl PacketSocket for Router {
    type Peer = RoutingId;
    type Packet = zmq::Message;

    fn speaks_first(&self) -> bool {
        false
    }

    fn send(&mut self, to: &RoutingId, parts: &[&[u8]]) -> io::Result<()> {
        self.monitored.socket.send(&[to], zmq::SNDMORE)?;
        self.monitored.socket.send(parts, 0)
    }

    fn disconnect(&mut self, peer: &RoutingId) {
        if self.peers.remove(peer) {
            // It fails only if the peer has gone, or has stopped reading.
            let _ = self.send(peer, &[]);
        }
    }

    fn next_event(&mut self) -> io::Result<Option<Event>> {
        if let Some(event) = self.receive()? {
            return Ok(Some(event));
        }
        if let Some(peer) = self.leaving.pop() {
            self.peers.remove(&peer);
            return Ok(Some(PacketEvent::Left(peer)));
        }
        self.read_reports()?;
        // Those who have just been reported leave once the socket has been found empty again.
        Ok((!self.leaving.is_empty()).then_some(PacketEvent::Ignored))
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.monitored.poll_ready(cx)
    }
}

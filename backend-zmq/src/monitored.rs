//! A socket for packets, with the monitor that reports its connections.

use std::io;
use std::os::fd::RawFd;
use std::task::{Context, Poll};

use gradwire_core::Runtime;
use gradwire_core::link::packets::{MAX_PACKET_BYTES, MAX_QUEUED_PACKETS};
use zmq::SocketEvent;

use crate::Url;
use crate::watched::Watched;

pub(crate) struct Monitored {
    pub(crate) socket: Watched,
    monitor: Watched,
    name: String,
}

impl Monitored {
    /// A socket that is ready to be bound or connected to `url`, and reports `events`.
    pub(crate) fn new(
        runtime: &dyn Runtime,
        context: &zmq::Context,
        kind: zmq::SocketType,
        url: &Url,
        events: &[SocketEvent],
    ) -> io::Result<Self> {
        let mut unique = [0; 16];
        runtime.fill_random(&mut unique)?;
        let this = Self {
            socket: Watched::new(runtime, context, kind)?,
            monitor: Watched::new(runtime, context, zmq::PAIR)?,
            name: format!("inproc://monitor-{:x}", u128::from_le_bytes(unique)),
        };
        let events = events.iter().map(|event| i32::from(event.to_raw())).sum();
        this.socket.call(|socket| {
            socket.set_ipv6(url.address.is_ipv6())?;
            socket.set_maxmsgsize(MAX_PACKET_BYTES as i64)?;
            socket.set_rcvhwm(MAX_QUEUED_PACKETS as i32)?;
            // A sender hears of room only when half of its queue has drained, and then late.
            socket.set_sndhwm(8 * MAX_QUEUED_PACKETS as i32)?;
            socket.monitor(&this.name, events)
        })?;
        this.monitor.call(|monitor| {
            // A full monitor would block libzmq's I/O thread.
            monitor.set_rcvhwm(0)?;
            monitor.connect(&this.name)
        })?;
        Ok(this)
    }

    /// The next event, with the descriptor that it concerns, if any.
    pub(crate) fn next_report(&self) -> io::Result<Option<(SocketEvent, RawFd)>> {
        let Some(report) = self.monitor.receive()? else { return Ok(None) };
        let _endpoint = self.monitor.receive()?;
        let &[a, b, c, d, e, f] = &report[..] else {
            return Err(io::Error::other("libzmq's monitor sent a malformed event"));
        };
        let event = SocketEvent::from_raw(u16::from_ne_bytes([a, b]));
        Ok(Some((event, RawFd::from_ne_bytes([c, d, e, f]))))
    }

    pub(crate) fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match (self.socket.poll_ready(cx)?, self.monitor.poll_ready(cx)?) {
            (Poll::Pending, Poll::Pending) => Poll::Pending,
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl Drop for Monitored {
    // Reporting to a reader that has closed blocks libzmq's I/O thread for good. The binding cannot
    // stop a monitor, but starting one that reports nothing does, even if that fails.
    fn drop(&mut self) {
        let _ = self.socket.call(|socket| socket.monitor(&format!("{}-stopped", self.name), 0));
    }
}

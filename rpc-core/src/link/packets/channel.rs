//! The state of one connection: credit, packet numbers and closing. It does no I/O.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::task::Poll;

/// A packet begins with its kind, the credit that it grants and its little-endian `u16` number.
pub(super) const HEADER_BYTES: usize = 4;
pub(super) const MAX_DATA_BYTES: usize = 256 << 10;

/// How many packets of data may be sent ahead of the reader.
pub(super) const WINDOW: u8 = 16;

const DATA: u8 = 0;
const CREDIT: u8 = 1;
const CLOSE: u8 = 2;
const CONFIRM_CLOSE: u8 = 3;

type Header = [u8; HEADER_BYTES];

/// How far the close of one direction has come.
#[derive(Clone, Copy, PartialEq)]
enum Close {
    Open,
    Wanted,
    Asked,
    Confirmed,
}

pub(super) struct Channel<Packet> {
    inbox: VecDeque<Packet>,
    may_speak: bool,
    /// Packets of data that this end may still send.
    credit: u8,
    /// Packets of data that the peer may still send.
    granted: u8,
    /// Credit that the next packet will grant.
    owed: u8,
    sent: u16,
    received: u16,
    outgoing: Close,
    incoming: Close,
    ended: Option<(ErrorKind, String)>,
}

impl<Packet: Deref<Target = [u8]>> Channel<Packet> {
    /// A channel that takes no data until it is [opened](Self::open).
    pub(super) fn new(speaks_first: bool) -> Self {
        Self {
            inbox: VecDeque::new(),
            may_speak: speaks_first,
            credit: 0,
            granted: 0,
            owed: 0,
            sent: 0,
            received: 0,
            outgoing: Close::Open,
            incoming: Close::Open,
            ended: None,
        }
    }

    pub(super) fn open(&mut self) {
        self.owed = WINDOW;
    }

    /// Ends it, unless it has ended already. What has arrived can still be read.
    pub(super) fn end(&mut self, error: &io::Error) {
        self.ended.get_or_insert_with(|| (error.kind(), error.to_string()));
    }

    /// Takes a packet from the peer, or says how it breaks the protocol.
    pub(super) fn receive(&mut self, packet: Packet) -> io::Result<()> {
        let broken = |why| Err(io::Error::new(ErrorKind::InvalidData, why));
        let Some((&[kind, credit, low, high], data)) = packet.split_first_chunk() else {
            return broken("the peer sent a packet without a header");
        };
        if u16::from_le_bytes([low, high]) != self.received {
            return broken("a packet was lost, or the peer does not speak this protocol");
        }
        if credit > WINDOW - self.credit {
            return broken("the peer granted more credit than there is");
        }
        match (kind, data.len()) {
            (DATA, 1..=MAX_DATA_BYTES) if self.granted > 0 && self.incoming == Close::Open => {
                self.granted -= 1;
                self.inbox.push_back(packet);
            }
            (CREDIT, 0) => {}
            (CLOSE, 0) if self.incoming == Close::Open => self.incoming = Close::Asked,
            (CONFIRM_CLOSE, 0) if self.outgoing == Close::Asked => self.outgoing = Close::Confirmed,
            _ => return broken("the peer sent a packet that it had no right to send"),
        }
        self.received = self.received.wrapping_add(1);
        self.credit += credit;
        self.may_speak = true;
        Ok(())
    }

    /// The next packet without data that is due to be sent.
    pub(super) fn next_signal(&mut self) -> Option<Header> {
        if !self.may_speak || self.ended.is_some() {
            None
        } else if self.incoming == Close::Asked {
            self.incoming = Close::Confirmed;
            Some(self.header(CONFIRM_CLOSE))
        } else if self.outgoing == Close::Wanted {
            self.outgoing = Close::Asked;
            Some(self.header(CLOSE))
        } else {
            (self.owed >= WINDOW / 2).then(|| self.header(CREDIT))
        }
    }

    /// The header for one more packet of data, once there is credit for it.
    pub(super) fn start_data(&mut self) -> Poll<io::Result<Header>> {
        self.check()?;
        if self.outgoing != Close::Open {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let Some(rest) = self.credit.checked_sub(1) else { return Poll::Pending };
        self.credit = rest;
        Poll::Ready(Ok(self.header(DATA)))
    }

    /// The next packet of data, with its header, or `None` once the peer has closed.
    pub(super) fn take_data(&mut self) -> Poll<io::Result<Option<Packet>>> {
        let packet = self.inbox.pop_front();
        if packet.is_some() {
            self.owed += 1;
        } else if self.incoming == Close::Open {
            self.check()?;
            return Poll::Pending;
        }
        Poll::Ready(Ok(packet))
    }

    pub(super) fn close(&mut self) -> Poll<io::Result<()>> {
        match self.outgoing {
            Close::Open | Close::Wanted => {
                self.check()?;
                self.outgoing = Close::Wanted;
                Poll::Pending
            }
            Close::Asked if self.ended.is_none() => Poll::Pending,
            // A peer that reads the end and hangs up at once loses its own confirmation.
            Close::Asked | Close::Confirmed => Poll::Ready(Ok(())),
        }
    }

    fn check(&self) -> io::Result<()> {
        self.ended.as_ref().map_or(Ok(()), |(kind, why)| Err(io::Error::new(*kind, why.clone())))
    }

    fn header(&mut self, kind: u8) -> Header {
        let credit = std::mem::take(&mut self.owed);
        self.granted += credit;
        let [low, high] = self.sent.to_le_bytes();
        self.sent = self.sent.wrapping_add(1);
        [kind, credit, low, high]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type End = Channel<Vec<u8>>;

    fn pass_signals(from: &mut End, to: &mut End) {
        while let Some(signal) = from.next_signal() {
            to.receive(signal.to_vec()).unwrap();
        }
    }

    fn connected() -> (End, End) {
        let (mut dialler, mut acceptor) = (End::new(true), End::new(false));
        dialler.open();
        acceptor.open();
        assert_eq!(acceptor.next_signal(), None);
        pass_signals(&mut dialler, &mut acceptor);
        pass_signals(&mut acceptor, &mut dialler);
        (dialler, acceptor)
    }

    fn data(from: &mut End) -> Option<Vec<u8>> {
        let Poll::Ready(header) = from.start_data() else { return None };
        Some([&header.unwrap()[..], b"x"].concat())
    }

    #[test]
    fn a_sender_gets_one_window_ahead_of_the_reader_while_numbers_wrap() {
        let (mut sender, mut reader) = connected();
        for _ in 0..5000 {
            let window: Vec<_> = std::iter::from_fn(|| data(&mut sender)).collect();
            assert_eq!(window.len(), usize::from(WINDOW));
            window.into_iter().for_each(|packet| reader.receive(packet).unwrap());
            assert_eq!(reader.next_signal(), None);
            while reader.take_data().is_ready() {}
            pass_signals(&mut reader, &mut sender);
        }
    }

    #[test]
    fn a_lost_packet_is_noticed() {
        let (mut sender, mut reader) = connected();
        data(&mut sender);
        let error = reader.receive(data(&mut sender).unwrap()).unwrap_err();
        assert!(error.to_string().contains("lost"), "{error}");
    }

    #[test]
    fn closing_waits_for_the_peer_to_have_everything() {
        let (mut sender, mut reader) = connected();
        reader.receive(data(&mut sender).unwrap()).unwrap();
        assert!(sender.close().is_pending());
        pass_signals(&mut sender, &mut reader);
        assert!(sender.close().is_pending());
        pass_signals(&mut reader, &mut sender);
        assert!(matches!(sender.close(), Poll::Ready(Ok(()))));
        reader.end(&ErrorKind::ConnectionReset.into());
        assert!(matches!(reader.take_data(), Poll::Ready(Ok(Some(_)))));
        assert!(matches!(reader.take_data(), Poll::Ready(Ok(None))));
    }

    #[test]
    fn a_peer_that_breaks_the_protocol_is_refused() {
        let packets: [&[u8]; 6] = [
            &[CREDIT],
            &[DATA, 0, 0, 0, 1],
            &[CREDIT, WINDOW + 1, 0, 0],
            &[CREDIT, 0, 0, 0, 1],
            &[CONFIRM_CLOSE, 0, 0, 0],
            &[9, 0, 0, 0],
        ];
        for packet in packets {
            assert!(End::new(false).receive(packet.to_vec()).is_err(), "{packet:?}");
        }
    }
}

//! Ways in which ZeroMQ loses data, hangs or lets a stranger do harm, with raw sockets as the peer.
//!
//! The `transport` family of the conformance suite covers those that need no such peer: a full
//! ROUTER and a slow reader (T5), linger (T6), dead peers and redialling (T7), a port that stays
//! bound (T8) and the edge-triggered signal (T9).

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use gradwire::Endpoint;
use gradwire::link::packets::MAX_PACKET_BYTES;
use gradwire::link::{Connection, Listener};
use gradwire::runtime::Tokio;
use gradwire_conformance::Workbench;
use gradwire_zmq::Zmq;

const LIMIT: Duration = Workbench::LIMIT;

fn workbench() -> Workbench {
    Workbench::new(Zmq::new(), Tokio::start().unwrap())
}

/// A DEALER that has been accepted, and has granted no credit.
fn raw_peer(
    bench: &Workbench,
    listener: &mut dyn Listener,
    address: SocketAddr,
) -> (zmq::Socket, Box<dyn Connection>) {
    let dealer = raw_dealer(address);
    dealer.send(&b""[..], 0).unwrap();
    (dealer, bench.accept(listener).unwrap())
}

fn raw_dealer(address: SocketAddr) -> zmq::Socket {
    let dealer = zmq::Context::new().socket(zmq::DEALER).unwrap();
    dealer.set_linger(0).unwrap();
    dealer.set_rcvhwm(1).unwrap();
    dealer.set_reconnect_ivl(-1).unwrap();
    dealer.set_sndtimeo(LIMIT.as_millis() as i32).unwrap();
    dealer.connect(&format!("tcp://{address}")).unwrap();
    dealer
}

/// Sends large packets to a peer that grants credit for each and reads none, until one fails.
fn overfill(
    bench: &Workbench,
    dealer: &zmq::Socket,
    end: &mut dyn Connection,
) -> Option<std::io::Error> {
    let bytes = vec![0; 64 << 10];
    (0..5000u16).find_map(|number| {
        let [low, high] = number.to_le_bytes();
        dealer.send(&[1, 1, low, high][..], 0).unwrap();
        bench.send(end, &bytes).err()
    })
}

#[test]
fn a_full_router_fails_the_connection_and_still_closes_at_once() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    let (dealer, mut end) = raw_peer(&bench, &mut *listener, address);
    let error = overfill(&bench, &dealer, &mut *end).expect("packets were dropped in silence");
    assert!(error.to_string().contains("does not read"), "{error}");

    // With the default linger, this would wait for the queue to drain.
    let (closed, wait) = std::sync::mpsc::channel();
    let endpoint = listener.endpoint();
    std::thread::spawn(move || {
        drop((end, listener));
        closed.send(())
    });
    wait.recv_timeout(LIMIT).unwrap();
    bench.listen(&endpoint).unwrap();
}

#[test]
fn an_oversize_part_or_a_message_of_many_parts_ends_its_connection() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    for parts in [vec![vec![0; MAX_PACKET_BYTES + 1]], vec![vec![1, 1, 0, 0]; 3]] {
        let (dealer, mut end) = raw_peer(&bench, &mut *listener, address);
        dealer.send_multipart(parts, 0).unwrap();
        assert_eq!(bench.receive(&mut *end).unwrap_err().kind(), ErrorKind::ConnectionReset);
        bench.pair(&mut *listener);
    }
}

#[test]
fn a_peer_that_cannot_be_disconnected_is_ignored() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    let (dealer, end) = raw_peer(&bench, &mut *listener, address);
    drop(end);
    // More than every queue on the way holds, so it ends only if the packets are discarded.
    for _ in 0..3000 {
        dealer.send(&[7; 50_000][..], 0).unwrap();
    }
    dealer.send(&b""[..], 0).unwrap();
    bench.pair(&mut *listener);
}

#[test]
fn a_port_that_answers_is_not_reported_as_refusing() {
    let bench = workbench();
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (endpoint, hangs_up) =
        (Endpoint::Ip(other.local_addr().unwrap()), other.try_clone().unwrap());
    std::thread::spawn(move || drop(hangs_up.accept()));
    assert_eq!(bench.connect(&endpoint).err().unwrap().kind(), ErrorKind::ConnectionReset);
}

//! Ways in which NNG loses data, hangs or lets a stranger do harm, with raw sockets as the peer.
//!
//! The `transport` family of the conformance suite covers those that need no such peer: the port
//! that is reported (T1), a full REP (T5), data in flight at a close (T6), and a receive that
//! outlives its peer (T7).

use std::io::{ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use gradwire::Endpoint;
use gradwire::link::packets::MAX_PACKET_BYTES;
use gradwire::runtime::Tokio;
use gradwire_conformance::Workbench;
use gradwire_nng::Nng;
use nng::options::transport::tcp::BoundPort;
use nng::options::{Options, ReconnectMinTime, RecvTimeout};
use nng::{Message, PipeEvent, Protocol, RawSocket, Socket};

const LIMIT: Duration = Workbench::LIMIT;

fn workbench() -> Workbench {
    Workbench::new(Nng::new(), Tokio::start().unwrap())
}

fn raw(protocol: Protocol) -> Socket {
    let socket = RawSocket::new(protocol).unwrap().socket;
    socket.set_opt::<RecvTimeout>(Some(LIMIT)).unwrap();
    socket.set_opt::<ReconnectMinTime>(Some(1000 * LIMIT)).unwrap();
    socket
}

fn request(socket: &Socket, packet: &[u8]) {
    let mut message = Message::from(packet);
    message.as_mut_header().push_back(&[0x80, 0, 0, 0]);
    socket.send(message).unwrap();
}

#[test]
fn an_oversize_request_ends_its_connection() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    let stranger = raw(Protocol::Req0);
    stranger.dial(&format!("tcp://{address}")).unwrap();
    let mut end = bench.accept(&mut *listener).unwrap();
    request(&stranger, &vec![0; MAX_PACKET_BYTES + 1]);
    // Had it been let in, it would have been refused as invalid data.
    assert_eq!(bench.receive(&mut *end).unwrap_err().kind(), ErrorKind::ConnectionReset);
    bench.pair(&mut *listener);
}

#[test]
fn an_oversize_reply_ends_the_connection_for_good() {
    let (bench, server, (added, pipes)) = (workbench(), raw(Protocol::Rep0), mpsc::channel());
    let count = move |_, event| _ = (event == PipeEvent::AddPre).then(|| added.send(()));
    server.pipe_notify(count).unwrap();
    let listener = nng::Listener::new(&server, "tcp://127.0.0.1:0").unwrap();
    let port = listener.get_opt::<BoundPort>().unwrap();
    let mut end = bench.connect(&Endpoint::Ip(([127, 0, 0, 1], port).into())).unwrap();

    let mut reply = server.recv().unwrap();
    reply.push_back(&vec![0; MAX_PACKET_BYTES]);
    server.send(reply).unwrap();
    assert_eq!(bench.receive(&mut *end).unwrap_err().kind(), ErrorKind::ConnectionReset);
    pipes.recv().unwrap();
    // Left alone, NNG dials again within a second.
    assert!(pipes.recv_timeout(Duration::from_millis(1200)).is_err());
}

#[test]
fn a_peer_that_sends_without_credit_is_disconnected() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    let (stranger, (removed, gone)) = (raw(Protocol::Req0), mpsc::channel());
    let notice = move |_, event| _ = (event == PipeEvent::RemovePost).then(|| removed.send(()));
    stranger.pipe_notify(notice).unwrap();
    stranger.dial(&format!("tcp://{address}")).unwrap();
    request(&stranger, &[0, 0, 0, 0, 42]);
    gone.recv_timeout(LIMIT).unwrap();
    let mut end = bench.accept(&mut *listener).unwrap();
    assert_eq!(bench.receive(&mut *end).unwrap_err().kind(), ErrorKind::InvalidData);
}

/// NNG's greeting then fails with `EPIPE`, which before its version 1.6 passed for the listener's own close.
#[test]
fn connections_that_are_reset_as_they_are_accepted_do_not_stop_a_listener() {
    let bench = workbench();
    let (mut listener, address) = bench.listen_at_a_port();
    let [mut dialled, mut accepted] = bench.pair(&mut *listener);
    for _ in 0..3 {
        for _ in 0..10 {
            let stranger = socket2::Socket::from(TcpStream::connect(address).unwrap());
            stranger.set_linger(Some(Duration::ZERO)).unwrap();
            // NNG may have been quicker, and have hung up.
            _ = stranger.shutdown(Shutdown::Write);
        }
        bench.pair(&mut *listener);
    }
    bench.send(&mut *dialled, b"still").unwrap();
    assert_eq!(bench.receive(&mut *accepted).unwrap(), b"still");
}

#[test]
fn clients_that_hang_up_early_do_not_stop_an_ipc_listener() {
    let (bench, dir) = (workbench(), tempfile::tempdir().unwrap());
    let path = dir.path().join("job");
    let mut listener = bench.listen(&Endpoint::Local(path.display().to_string())).unwrap();
    for words in [&b""[..], b"garbage"].repeat(10) {
        UnixStream::connect(&path).unwrap().write_all(words).ok();
    }
    let ends = bench.pair(&mut *listener);
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
    drop((ends, listener));
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
}

/// A drop that races with a callback can hang one of NNG's few threads, or panic on a closed pipe.
#[test]
fn both_ends_can_be_dropped_while_packets_are_arriving() {
    let bench = workbench();
    let (mut listener, _) = bench.listen_at_a_port();
    for round in 0..200 {
        let mut ends = bench.pair(&mut *listener);
        for end in &mut ends {
            bench.send(&mut **end, &[0; 10_000]).unwrap();
        }
        ends.rotate_left(round % 2);
    }
}

//! What the conformance suite cannot see: other users, peers that lie, system calls and pages.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use gradwire::runtime::Tokio;
use gradwire_core::link::{Connection, Listener, SocketConnection, Transport};
use gradwire_core::{Endpoint, Runtime, block_on};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};

use super::duplex::{Doorbell, Duplex};
use super::file::{self, Rings};
use super::ring::{Memory, Reader, Word, Writer};
use super::sys::Mapping;
use super::{connect, listen, socket_address, this_user};
use crate::Shm;

struct Rig {
    runtime: Arc<dyn Runtime>,
    at: Endpoint,
}

impl Rig {
    fn new() -> Self {
        let at = Shm::new().default_endpoint([127, 0, 0, 1].into(), fastrand::u64(..));
        Self { runtime: Arc::new(Tokio::start().unwrap()), at }
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let mut limit = self.runtime.sleep_until(self.runtime.now() + Duration::from_secs(60));
        let mut future = pin!(future);
        block_on(poll_fn(|cx| {
            assert!(limit.as_mut().poll(cx).is_pending(), "the test's time is up");
            future.as_mut().poll(cx)
        }))
    }

    fn listen(&self) -> Box<dyn Listener> {
        listen(&self.runtime, &self.at, this_user()).unwrap()
    }

    fn accept(&self, listener: &mut dyn Listener) -> Box<dyn Connection> {
        self.wait(poll_fn(|cx| listener.poll_accept(cx))).unwrap()
    }

    fn receive(&self, connection: &mut dyn Connection) -> io::Result<usize> {
        self.wait(poll_fn(|cx| connection.poll_recv(cx, &mut [0; 16])))
    }

    /// A bare socket, for the test to play the dialler with, and the real end that accepted it.
    fn dial_by_hand(&self) -> (SocketConnection, Box<dyn Connection>) {
        let (mut listener, address) = (self.listen(), socket_address(&self.at).unwrap());
        let socket = self.wait(SocketConnection::connect(&self.runtime, &address, |_| Ok(())));
        (socket.unwrap(), self.accept(&mut *listener))
    }
}

fn shared() -> (OwnedFd, Rings, Rings) {
    let file = file::create().unwrap();
    let (ours, theirs) = (file::map(&file).unwrap(), file::map(&file).unwrap());
    (file, ours, theirs)
}

fn resident_bytes(file: &OwnedFd) -> usize {
    fstat(file).unwrap().st_blocks as usize * 512
}

fn nobody_waits() -> io::Result<()> {
    panic!("the doorbell was rung unasked")
}

#[test]
fn a_dialler_refuses_another_users_listener() {
    let rig = Rig::new();
    let _listener = rig.listen();
    let error = rig.wait(connect(&rig.runtime, &rig.at, this_user() + 1)).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(error.to_string().contains(&format!("runs as user {}", this_user())), "{error}");
}

#[test]
fn a_listener_turns_another_users_dialler_away() {
    let rig = Rig::new();
    let mut listener = listen(&rig.runtime, &rig.at, this_user() + 1).unwrap();
    let mut dialled = rig.wait(connect(&rig.runtime, &rig.at, this_user())).unwrap();
    assert!(listener.poll_accept(&mut Context::from_waker(Waker::noop())).is_pending());
    assert_eq!(rig.receive(&mut *dialled).unwrap(), 0);
}

#[test]
fn an_endpoint_that_is_no_short_name_is_refused() {
    let rig = Rig::new();
    let long = Endpoint::Local("x".repeat(99));
    for (at, says) in [(long, "at most 98"), (Endpoint::Ip(([127, 0, 0, 1], 0).into()), "a name")] {
        let error = listen(&rig.runtime, &at, this_user()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(says), "{error}");
    }
    let longest = Endpoint::Local(format!("{:098}", fastrand::u64(..)));
    listen(&rig.runtime, &longest, this_user()).unwrap();
}

#[test]
fn a_file_that_could_fault_is_refused() {
    let memory = |bytes: usize, seals| {
        let file = memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, bytes as u64).unwrap();
        fcntl_add_seals(&file, seals).unwrap();
        file
    };
    let unsealed = memory(2 * Mapping::BYTES, SealFlags::GROW);
    let short = memory(2 * Mapping::BYTES - 1, SealFlags::SHRINK);
    for file in [unsealed, short, io::pipe().unwrap().0.into()] {
        let rig = Rig::new();
        let (socket, mut accepted) = rig.dial_by_hand();
        file::send(socket.socket(), &file).unwrap();
        assert_eq!(rig.receive(&mut *accepted).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn a_greeting_without_a_file_or_of_another_version_is_refused() {
    for (greeting, says) in [(1, "did not arrive"), (7, "layout 7")] {
        let rig = Rig::new();
        let (socket, mut accepted) = rig.dial_by_hand();
        socket.socket().send(&[greeting]).unwrap();
        let error = rig.receive(&mut *accepted).unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
}

#[test]
fn a_position_that_goes_back_or_too_far_is_an_error() {
    for lie in [2, 4 + Mapping::CAPACITY as u64, u64::MAX] {
        let (_file, ours, theirs) = shared();
        let mut reader = Reader::new(ours.to_dialler);
        theirs.to_dialler.store(Word::Written, 3, Release);
        assert_eq!(reader.read(&mut [0; 8], nobody_waits).unwrap(), 3);
        theirs.to_dialler.store(Word::Written, lie, Release);
        let error = reader.read(&mut [0; 8], nobody_waits).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);

        let mut writer = Writer::new(ours.from_dialler);
        writer.write(&[IoSlice::new(&[0; 3])], nobody_waits).unwrap();
        theirs.from_dialler.store(Word::Read, 3, Release);
        assert!(writer.await_room().unwrap());
        theirs.from_dialler.store(Word::Read, lie, Release);
        assert_eq!(writer.await_room().unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn no_origin_leads_a_reader_out_of_the_ring() {
    let (_file, ours, theirs) = shared();
    let (mut reader, mut into) = (Reader::new(ours.to_dialler), vec![0; Mapping::CAPACITY]);
    theirs.to_dialler.copy_in(0, &vec![7; Mapping::CAPACITY]);
    for (round, origin) in (1..).zip([1, 12345, u64::MAX, 1 << 63]) {
        theirs.to_dialler.store(Word::Origin, origin, Relaxed);
        theirs.to_dialler.store(Word::Written, round * Mapping::CAPACITY as u64, Release);
        assert_eq!(reader.read(&mut into, nobody_waits).unwrap(), Mapping::CAPACITY);
        assert!(into == vec![7; Mapping::CAPACITY]);
    }
}

/// Counts what would be system calls.
#[derive(Default)]
struct Counted(Cell<u32>);

impl Doorbell for Counted {
    fn ring(&self) -> io::Result<()> {
        self.0.update(|calls| calls + 1);
        Ok(())
    }

    fn poll_gone(&self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.update(|calls| calls + 1);
        Poll::Pending
    }
}

#[test]
fn the_doorbell_is_used_only_for_an_end_that_sleeps() {
    let (_file, ours, theirs) = shared();
    let mut sender = Duplex::new(ours.from_dialler, ours.to_dialler);
    let mut receiver = Duplex::new(theirs.to_dialler, theirs.from_dialler);
    let (bell, cx) = (Counted::default(), &mut Context::from_waker(Waker::noop()));
    let mut exchange = |receiver: &mut Duplex<Mapping>| {
        assert!(receiver.try_recv(&bell, &mut [0]).is_pending());
        assert!(sender.poll_send(&bell, cx, &[IoSlice::new(&[1])]).is_ready());
        assert!(matches!(receiver.try_recv(&bell, &mut [0]), Poll::Ready(Ok(1))));
        bell.0.take()
    };
    assert_eq!(exchange(&mut receiver), 0);
    let asleep = &mut Context::from_waker(Waker::noop());
    assert!(receiver.poll_recv(&Counted::default(), asleep, &mut [0]).is_pending());
    assert_eq!(exchange(&mut receiver), 1);
    assert_eq!(exchange(&mut receiver), 0);
}

#[test]
fn slices_of_any_size_come_out_as_they_went_in() {
    let mut random = fastrand::Rng::with_seed(1);
    let (_file, ours, theirs) = shared();
    let mut writer = Writer::new(ours.from_dialler);
    let mut reader = Reader::new(theirs.from_dialler);
    let mut stream = vec![0; 16 * Mapping::CAPACITY];
    random.fill(&mut stream);
    let (mut copy, mut sent, mut received) = (vec![0; stream.len()], 0, 0);
    let mut size = |left: usize| {
        let scale = random.u32(0..22);
        random.usize(..=1 << scale).min(left)
    };
    while received < stream.len() {
        let (first, rest) = stream[sent..].split_at(size(stream.len() - sent));
        let slices = [IoSlice::new(first), IoSlice::new(&rest[..size(rest.len())])];
        sent += writer.write(&slices, nobody_waits).unwrap();
        for _ in 0..3 {
            let into = &mut copy[received..][..size(stream.len() - received)];
            received += reader.read(into, nobody_waits).unwrap();
        }
    }
    assert!(copy == stream);
}

#[test]
fn small_messages_stay_within_a_few_pages() {
    let (file, ours, theirs) = shared();
    let mut writer = Writer::new(ours.from_dialler);
    let mut reader = Reader::new(theirs.from_dialler);
    for _ in 0..2 * Mapping::CAPACITY / 100 {
        writer.write(&[IoSlice::new(&[1; 100])], nobody_waits).unwrap();
        assert_eq!(reader.read(&mut [0; 100], nobody_waits).unwrap(), 100);
    }
    assert!(resident_bytes(&file) <= Mapping::CAPACITY / 8, "{}", resident_bytes(&file));
}

#[test]
fn the_pages_of_a_large_message_are_freed_when_the_link_falls_idle() {
    let rig = Rig::new();
    let (socket, mut accepted) = rig.dial_by_hand();
    let (file, rings, _) = shared();
    file::send(socket.socket(), &file).unwrap();
    let mut message = vec![1; Mapping::CAPACITY];
    let sent = rig.wait(poll_fn(|cx| accepted.poll_send(cx, &[IoSlice::new(&message)])));
    assert_eq!(sent.unwrap(), message.len());
    assert!(resident_bytes(&file) >= message.len());
    Reader::new(rings.to_dialler).read(&mut message, nobody_waits).unwrap();
    // Only the connection's own timer wakes this.
    rig.wait(poll_fn(|cx| {
        assert!(accepted.poll_recv(cx, &mut [0]).is_pending());
        if resident_bytes(&file) <= Mapping::CAPACITY / 8 { Poll::Ready(()) } else { Poll::Pending }
    }));
}

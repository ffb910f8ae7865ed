//! The rings and their wake-ups under loom, which tries every order of the two ends' steps and every
//! stale value that the memory model allows. A lost wake-up is a deadlock there, and a byte that is
//! touched by both ends at once is a causality violation.

use std::io::{self, IoSlice};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use loom::cell::Cell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use super::duplex::{Doorbell, Duplex};
use super::ring::{Memory, Word};

#[derive(Default)]
struct Tiny {
    words: [AtomicU64; 5],
    bytes: [Cell<u8>; 2],
}

impl Memory for Rc<Tiny> {
    const CAPACITY: usize = 2;
    const PIECE: usize = 1;
    const HOME: usize = 1;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.words[word as usize].load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.words[word as usize].store(value, order);
    }

    fn take(&self, word: Word) -> bool {
        self.words[word as usize].swap(0, Ordering::Relaxed) != 0
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..].iter().zip(bytes).for_each(|(cell, byte)| cell.set(*byte));
    }

    fn copy_out(&self, offset: usize, into: &mut [u8]) {
        self.bytes[offset..].iter().zip(into).for_each(|(cell, byte)| *byte = cell.get());
    }

    fn discard(&self) {
        self.bytes.iter().for_each(|cell| cell.set(0));
    }
}

/// What the kernel keeps for one end of the socket.
#[derive(Default)]
struct Inbox {
    signals: Mutex<Signals>,
    changed: Condvar,
}

#[derive(Default)]
struct Signals {
    rung: bool,
    gone: bool,
}

impl Inbox {
    fn signal(&self, change: impl FnOnce(&mut Signals)) {
        change(&mut self.signals.lock().unwrap());
        self.changed.notify_one();
    }
}

struct Bell {
    own: Rc<Inbox>,
    peer: Rc<Inbox>,
}

impl Doorbell for Bell {
    fn ring(&self) -> io::Result<()> {
        self.peer.signal(|signals| signals.rung = true);
        Ok(())
    }

    fn poll_gone(&self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut signals = self.own.signals.lock().unwrap();
        signals.rung = false;
        if signals.gone { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

#[derive(Default)]
struct WokeItself(AtomicBool);

impl Wake for WokeItself {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct End {
    duplex: Duplex<Rc<Tiny>>,
    bell: Bell,
}

impl End {
    /// Polls `step` as a task would be: again only after a ring, a death, or its own waker.
    fn run<T>(&mut self, mut step: impl FnMut(&mut Self, &mut Context<'_>) -> Poll<T>) -> T {
        let woke = Arc::new(WokeItself::default());
        let waker = Waker::from(woke.clone());
        loop {
            if let Poll::Ready(output) = step(self, &mut Context::from_waker(&waker)) {
                return output;
            }
            if !woke.0.swap(false, Ordering::Relaxed) {
                let mut signals = self.bell.own.signals.lock().unwrap();
                while !signals.rung && !signals.gone {
                    signals = self.bell.own.changed.wait(signals).unwrap();
                }
            }
        }
    }

    fn poll_send_all(&mut self, cx: &mut Context<'_>, rest: &mut &[u8]) -> Poll<io::Result<()>> {
        while !rest.is_empty() {
            let sent = self.duplex.poll_send(&self.bell, cx, &[IoSlice::new(rest)]);
            *rest = &rest[std::task::ready!(sent)?..];
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.run(|end, cx| end.poll_send_all(cx, &mut bytes))
    }

    fn poll_byte(&mut self, cx: &mut Context<'_>) -> Poll<Option<u8>> {
        let mut byte = [0];
        let filled = self.duplex.poll_recv(&self.bell, cx, &mut byte);
        filled.map(|filled| (filled.unwrap() == 1).then_some(byte[0]))
    }

    fn receive(&mut self, most: usize) -> Vec<u8> {
        std::iter::from_fn(|| self.run(Self::poll_byte)).take(most).collect()
    }

    fn die(&self) {
        self.bell.peer.signal(|signals| signals.gone = true);
    }
}

fn check(near: fn(End), far: fn(End)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let [there, back] = [(); 2].map(|()| Rc::new(Tiny::default()));
        let [own, peer] = [(); 2].map(|()| Rc::new(Inbox::default()));
        let far_end = End {
            duplex: Duplex::new(back.clone(), there.clone()),
            bell: Bell { own: peer.clone(), peer: own.clone() },
        };
        let other = loom::thread::spawn(move || far(far_end));
        near(End { duplex: Duplex::new(there, back), bell: Bell { own, peer } });
        other.join().unwrap();
    });
}

#[test]
fn more_bytes_than_fit_arrive_in_order() {
    check(|mut end| end.send(&[1, 2, 3]).unwrap(), |mut end| assert_eq!(end.receive(3), [1, 2, 3]));
}

#[test]
fn rewinding_and_shrinking_lose_nothing() {
    let send = |mut end: End| {
        end.send(&[1]).unwrap();
        end.duplex.writer.shrink().unwrap();
        end.send(&[2]).unwrap();
    };
    check(send, |mut end| assert_eq!(end.receive(2), [1, 2]));
}

#[test]
fn the_end_comes_after_the_last_byte() {
    let receive = |mut end: End| assert_eq!(end.receive(2), [1]);
    let close = |mut end: End| {
        end.send(&[1]).unwrap();
        end.duplex.close(&end.bell).unwrap();
    };
    let die = |mut end: End| {
        end.send(&[1]).unwrap();
        end.die();
    };
    check(close, receive);
    check(die, receive);
}

#[test]
fn a_death_ends_a_send_that_waits() {
    check(|mut end| assert!(end.send(&[1, 2, 3]).is_err()), |end| end.die());
}

#[test]
fn a_send_that_swallows_the_ring_for_a_receive_wakes_it() {
    let receive_then_send = |mut end: End| {
        let mut rest = &[1, 2, 3][..];
        let byte = end.run(|end, cx| {
            let byte = end.poll_byte(cx);
            assert!(end.poll_send_all(cx, &mut rest).is_pending());
            byte
        });
        assert_eq!(byte, Some(9));
    };
    check(receive_then_send, |mut end| end.send(&[9]).unwrap());
}

#[test]
fn a_receive_that_swallows_the_ring_for_a_send_wakes_it() {
    let send_then_receive = |mut end: End| {
        let mut rest = &[1, 2, 3][..];
        let sent = end.run(|end, cx| {
            let sent = end.poll_send_all(cx, &mut rest);
            assert!(end.poll_byte(cx).is_pending());
            sent
        });
        sent.unwrap();
    };
    check(send_then_receive, |mut end| assert_eq!(end.receive(1), [1]));
}

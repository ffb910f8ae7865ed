//! T2 to T5: what arrives, and what happens while nobody reads.

use std::collections::HashSet;
use std::io::{self, IoSlice};
use std::task::Poll;

use gradwire_core::link::MAX_SEND_BYTES;

use super::ends::{End, Port, compare, each_way, noise, together};
use super::{cases, ensure};
use crate::harness::{Case, Outcome, Rig};

const RECORDS: u32 = 20_000;
const RECORD_BYTES: usize = 8;

pub(super) fn cases() -> Vec<Case> {
    cases![
        T2: nothing_is_lost,
        T2: every_size_arrives_once_flushed,
        T2: many_slices_arrive_in_small_steps,
        T2: both_ends_send_at_once,
        T3: order_is_kept,
        T4: nothing_is_repeated_or_changed,
        T5: large_sends_wait_for_the_reader,
        T5: small_sends_are_kept_for_the_reader,
    ]
}

/// A number, and the same scrambled.
fn record(number: u32) -> [u8; RECORD_BYTES] {
    let scrambled = (number ^ 0x5bd1_e995).wrapping_mul(0x9e37_79b1);
    (u64::from(scrambled) << 32 | u64::from(number)).to_le_bytes()
}

/// The numbers of the records in `bytes`, with `None` for one that is damaged.
fn numbers(bytes: &[u8]) -> impl Iterator<Item = Option<u32>> {
    bytes.as_chunks().0.iter().map(|found: &[u8; RECORD_BYTES]| {
        Some(u64::from_le_bytes(*found) as u32).filter(|number| record(*number) == *found)
    })
}

/// Sends numbered records in batches of many sizes. Each rule judges only its own side of the outcome.
fn send_records(rig: &Rig, judge: impl Fn(&[u8], &[u8]) -> Outcome) -> Outcome {
    let sent: Vec<u8> = (0..RECORDS).flat_map(record).collect();
    each_way(rig, |mut sender, mut receiver, _| {
        let send = || {
            let (mut sizes, mut rest) = (fastrand::Rng::with_seed(1), &sent[..]);
            while !rest.is_empty() {
                let batch;
                (batch, rest) = rest.split_at(rest.len().min(sizes.usize(1..200) * RECORD_BYTES));
                sender.send(batch)?;
            }
            sender.close()
        };
        judge(&sent, &together(send, || receiver.receive_all())?.1)
    })
}

fn nothing_is_lost(rig: &Rig) -> Outcome {
    send_records(rig, |sent, received| {
        let (sent, received) = (sent.len(), received.len());
        ensure(received >= sent, || format!("only {received} of {sent} bytes arrived"))
    })
}

fn order_is_kept(rig: &Rig) -> Outcome {
    send_records(rig, |_, received| {
        let (mut seen, mut latest) = (HashSet::new(), 0);
        for number in numbers(received).flatten().filter(|number| seen.insert(*number)) {
            ensure(number >= latest, || format!("record {number} came after record {latest}"))?;
            latest = number;
        }
        Ok(())
    })
}

fn nothing_is_repeated_or_changed(rig: &Rig) -> Outcome {
    send_records(rig, |sent, received| {
        let mut seen = HashSet::new();
        for (place, number) in numbers(received).enumerate() {
            match number {
                Some(number) => {
                    ensure(seen.insert(number), || format!("record {number} came twice"))
                }
                // A loss shifts the records that follow, and that is another rule's business.
                None => {
                    ensure(received.len() < sent.len(), || format!("record {place} is damaged"))
                }
            }?;
        }
        ensure(received.len() <= sent.len(), || "more bytes arrived than were sent".into())
    })
}

fn every_size_arrives_once_flushed(rig: &Rig) -> Outcome {
    let around = |power: u32| [(1 << power) - 1, 1 << power, (1 << power) + 1];
    each_way(rig, |mut sender, mut receiver, _| {
        let mut sizes =
            (1..=MAX_SEND_BYTES.ilog2()).flat_map(around).chain([rig.size(4, 256) << 20]);
        sizes.try_for_each(|size| sender.pass(&mut receiver, &noise(size)))
    })
}

fn many_slices_arrive_in_small_steps(rig: &Rig) -> Outcome {
    each_way(rig, |mut sender, mut receiver, _| {
        for (size, slice, step) in [(100, 1, 1), (5_000, 77, 13), (MAX_SEND_BYTES, 100_003, 4_099)]
        {
            let bytes = noise(size);
            let slices: Vec<_> = bytes.chunks(slice).collect();
            together(|| sender.send_slices(&slices), || receiver.expect_in_steps(&bytes, step))?;
        }
        Ok(())
    })
}

fn both_ends_send_at_once(rig: &Rig) -> Outcome {
    let bytes = noise(rig.size(16, 256) << 20);
    let mut port = Port::open(rig)?;
    let [mut one, mut other] = port.connect(rig)?;
    together(|| exchange(&mut one, &bytes), || exchange(&mut other, &bytes)).map(drop)
}

/// Sends `bytes` while it receives the same, from one task.
pub(super) fn exchange(end: &mut End, bytes: &[u8]) -> Outcome {
    let End { connection, poller } = end;
    let (mut sent, mut flushed, mut received, mut filled) = (0, false, vec![0; bytes.len()], 0);
    while !flushed || filled < bytes.len() {
        poller.wait("sending and receiving", |cx| {
            let before = (sent, flushed, filled);
            if let Some(piece) = bytes[sent..].chunks(MAX_SEND_BYTES).next() {
                let _ =
                    connection.poll_send(cx, &[IoSlice::new(piece)])?.map(|taken| sent += taken);
            } else if !flushed {
                flushed = connection.poll_flush(cx)?.is_ready();
            }
            if filled < bytes.len() {
                match connection.poll_recv(cx, &mut received[filled..])? {
                    Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
                    Poll::Ready(count) => filled += count,
                    Poll::Pending => {}
                }
            }
            if before == (sent, flushed, filled) {
                Poll::Pending
            } else {
                Poll::Ready(io::Result::Ok(()))
            }
        })??;
    }
    compare(bytes, &received)
}

fn large_sends_wait_for_the_reader(rig: &Rig) -> Outcome {
    stall(rig, MAX_SEND_BYTES, usize::MAX)
}

fn small_sends_are_kept_for_the_reader(rig: &Rig) -> Outcome {
    stall(rig, 16, 20_000)
}

fn stall(rig: &Rig, size: usize, most: usize) -> Outcome {
    each_way(rig, |mut sender, mut stalled, port| {
        sender.pass(&mut stalled, b"a transport may shake hands first")?;
        let sent = sender.fill(size, most)?;
        let [mut dialled, mut accepted] = port.connect(rig)?;
        let others = dialled.pass(&mut accepted, &noise(MAX_SEND_BYTES));
        let others = others.and_then(|()| accepted.pass(&mut dialled, &noise(MAX_SEND_BYTES)));
        others.map_err(|how| format!("another connection was held up: {how}"))?;
        compare(&sent, &together(|| sender.close(), || stalled.receive_all())?.1)
    })
}

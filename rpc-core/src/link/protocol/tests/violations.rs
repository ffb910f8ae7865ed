//! Peers that break the protocol.

use super::super::frame::Stream;
use super::pair::FrameType::{Chunk, Credit, Failure, Goodbye, Handshake, Request as RequestFrame};
use super::pair::*;

const STREAM: Option<Stream> = Some(Stream::TopLevel);

fn frame(frame_type: FrameType, stream: Option<Stream>, id: u64, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let header = FrameHeader::new(frame_type, id, body.len());
    FrameHeader { lane: Lane::TopLevelLarge, stream, ..header }.write(&mut bytes);
    [&bytes, body].concat()
}

/// The description of a message of kind `f`. Each buffer is a width and a length.
fn description(headers: &[u8], payload: u64, buffers: &[(u8, u64)]) -> Vec<u8> {
    let (length, count) = (headers.len() as u32, buffers.len() as u32);
    let lengths = [&length.to_le_bytes()[..], &payload.to_le_bytes(), &count.to_le_bytes()];
    let mut bytes = [&[1], &lengths.concat()[..], b"f", headers].concat();
    for (width, length) in buffers {
        bytes.push(*width);
        bytes.extend(length.to_le_bytes());
    }
    bytes
}

/// The start of a large request with a payload of `size` bytes.
fn announcement(id: u64, size: u64) -> Vec<u8> {
    frame(RequestFrame, STREAM, id, &description(&[], size, &[]))
}

#[track_caller]
fn assert_violation(bytes: &[u8], words: &str) {
    let mut b = End::open(tight());
    let violation = b.read(bytes).expect_err("it is a violation");
    assert!(violation.contains(words), "{violation}");
    assert_eq!(b.started(), [0; 0]);
}

#[test]
fn malformed_headers() {
    let heartbeat = frame(FrameType::Heartbeat, None, 0, &[]);
    End::open(tight()).read(&heartbeat).unwrap();
    // The length, the type twice, the lane, the stream and the reserved byte.
    for (place, byte) in [(2, 0x31), (4, 0), (4, 10), (5, 5), (6, 7), (7, 1)] {
        let mut bytes = heartbeat.clone();
        bytes[place] = byte;
        assert_violation(&bytes, "header is malformed");
    }
}

#[test]
fn malformed_descriptions() {
    let sound = description(&[], 0, &[(4, 0)]);
    let mut not_text = sound.clone();
    not_text[17] = 0xff;
    let wrong = [not_text, description(&[], 0, &[(3, 0)]), description(&[], 1, &[(1, u64::MAX)])];
    let cut_short = (0..sound.len()).map(|length| sound[..length].to_vec());
    for body in cut_short.chain(wrong) {
        for stream in [None, STREAM] {
            assert_violation(&frame(RequestFrame, stream, 1, &body), "description is malformed");
        }
    }
}

#[test]
fn content_that_differs_from_its_description() {
    let body = |content: &[u8]| [&description(&[], 2, &[]), content].concat();
    for content in [&[0][..], &[0; 3]] {
        assert_violation(&frame(RequestFrame, None, 1, &body(content)), "not as long as");
    }
    assert_violation(&frame(RequestFrame, STREAM, 1, &body(&[0; 2])), "content in its description");
}

#[test]
fn frames_out_of_place() {
    let after_announcement = |next: Vec<u8>| [announcement(1, 10), next].concat();
    assert_violation(&frame(Handshake, None, 0, &[]), "out of place");
    assert_violation(&frame(Chunk, None, 1, &[0]), "no stream");
    assert_violation(&frame(Chunk, STREAM, 1, &[0]), "no message");
    let elsewhere = frame(Chunk, Some(Stream::Nested), 1, &[0]);
    assert_violation(&after_announcement(elsewhere), "no message");
    assert_violation(&after_announcement(frame(Chunk, STREAM, 1, &[0; 11])), "longer than");
    assert_violation(&after_announcement(announcement(2, 10)), "in the middle of another");
}

#[test]
fn malformed_errors() {
    assert_violation(&frame(Failure, None, 1, &[]), "error is malformed");
    assert_violation(&frame(Goodbye, None, 0, &[0xff]), "error is malformed");
}

#[test]
fn more_credit_than_was_spent() {
    for (extra, is_allowed) in [(0, true), (1, false), (u64::MAX - cost(LARGE), false)] {
        let mut a = End::open(tight());
        a.call(TopLevel, LARGE);
        assert_eq!(a.read(&frame(Credit, None, cost(LARGE) + extra, &[])).is_ok(), is_allowed);
    }
}

#[test]
fn requests_beyond_the_credit() {
    for size in [60 * KIB, LARGE] {
        // The caller believes in far more credit than the callee gave.
        let (mut a, mut b) = (End::open(Limits::default()), End::open(tight()));
        let mut send = || {
            a.call(TopLevel, size);
            b.read(&a.write_all())
        };
        let violation = (1..=8).find_map(|sent| Some((sent, send().err()?)));
        // The credit for the one that has started has gone back only if it is large.
        assert_eq!(
            violation,
            Some((if size == LARGE { 4 } else { 5 }, "it sent more than its credit"))
        );
    }
}

#[test]
fn an_announcement_beyond_the_credit_is_refused_before_its_content() {
    let (mut a, mut b) = pair(tight());
    (0..2).for_each(|_| _ = a.call(TopLevel, LARGE));
    a.send_to(&mut b);
    assert_eq!(b.read(&announcement(3, 1 << 30)), Err("it sent more than its credit"));
}

#[test]
fn a_repeated_call_id_is_ignored_and_its_credit_comes_back() {
    let (mut a, mut b) = pair(Limits::default());
    let id = a.call(TopLevel, LARGE);
    let bytes = a.write_all();
    b.read(&bytes).unwrap();
    b.read(&bytes).unwrap();
    assert_eq!(b.started(), [id]);
    assert_eq!(frames(&b.write_all()), [(Credit, cost(LARGE)); 2]);
    a.cancel(id);
    a.send_to(&mut b);
    assert_eq!((b.aborted(), b.session.is_idle()), (vec![id], true));
}

#[test]
fn headers_that_are_cut_short_fail_only_their_request() {
    let (mut a, mut b) = pair(tight());
    let id = a.call(TopLevel, LARGE);
    a.write_all();
    b.read(&frame(RequestFrame, None, id, &description(&[0; 5], 0, &[]))).unwrap();
    b.send_to(&mut a);
    assert_eq!((a.failure(id), b.started()), (Some((ErrorKind::Decode, false)), vec![]));
}

#[test]
fn answers_and_cancellations_of_unknown_calls_are_ignored() {
    let mut a = End::open(tight());
    let id = a.call(TopLevel, 0);
    a.write_all();
    a.read(&frame(FrameType::Reply, None, id + 1, &description(&[], 0, &[]))).unwrap();
    a.read(&frame(FrameType::Cancel, None, id, &[])).unwrap();
    assert!(a.outcome(id).is_none() && !a.session.has_output());
}

//! Large messages: how they are cut, take turns, and are put together again.

use super::pair::FrameType::{Chunk, Reply, Request as RequestFrame};
use super::pair::*;
use crate::link::MAX_SEND_BYTES;

fn with_buffers(payload: usize, buffers: &[(Width, usize)]) -> Message {
    let buffer = |(width, size): &(Width, usize)| Buffer::from_bytes(pattern(*size).into(), *width);
    let mut message = Message { buffers: buffers.iter().map(buffer).collect(), ..message(payload) };
    message.headers.insert(HeaderId(300), b"value");
    message
}

#[test]
fn a_message_of_up_to_64_kib_is_one_frame() {
    let (mut a, largest) = (End::open(Limits::default()), 64 * KIB - 18);
    a.call(TopLevel, largest);
    assert_eq!(frames(&a.write_all()), [(RequestFrame, 1)]);
    a.call(TopLevel, largest + 1);
    assert_eq!(frames(&a.write_all()), [(RequestFrame, 2), (Chunk, 2)]);
}

#[test]
fn chunks_have_about_512_kib_and_no_short_tail() {
    for (size, chunks) in [(512 * KIB + 100, 1), (600 * KIB, 2), (2 * MIB, 4)] {
        let mut a = End::open(Limits::default());
        a.call(TopLevel, size);
        let sent = headers(&a.write_all());
        let lengths = Vec::from_iter(sent[1..].iter().map(|header| header.body_length));
        assert_eq!((lengths.len(), lengths.iter().sum()), (chunks, size));
        assert!(lengths.iter().all(|length| (64 * KIB..=576 * KIB).contains(length)));
    }
}

#[test]
fn every_shape_arrives_intact_however_the_bytes_are_cut() {
    use Width::*;
    let mut only_headers = message(0);
    only_headers.headers.insert(HeaderId(300), &pattern(LARGE));
    let shapes = [
        message(0),
        only_headers,
        with_buffers(3, &[(One, 1), (Eight, 0), (Two, 6)]),
        with_buffers(0, &[(Four, 0), (Eight, LARGE), (One, 0), (Two, 0)]),
        with_buffers(LARGE + 1, &[(One, 7), (Four, 600 * KIB), (Eight, 8)]),
        with_buffers(1, &[(Two, 3 * KIB); 100]),
    ];
    for shape in shapes {
        let mut a = End::open(Limits::default());
        let id = a.send(request(TopLevel, shape.clone())).unwrap();
        let bytes = a.write_all();
        let finest = if bytes.len() < KIB { 1 } else { 13 };
        for piece in [finest, 4099, bytes.len()] {
            let mut b = End::open(Limits::default());
            for piece in bytes.chunks(piece) {
                assert_eq!(b.started(), [0; 0]);
                b.read(piece).unwrap();
            }
            assert_same(b.request(id), &shape);
            assert!(!b.decoder.expects_more());
        }
    }
}

#[test]
fn whole_frames_overtake_a_transfer() {
    let (mut a, mut b) = pair(Limits::default());
    let large = a.call(TopLevel, 2 * MIB);
    a.send_batch_to(&mut b);
    let small = a.call(TopLevel, 1);
    assert_eq!(a.send_batch_to(&mut b), [(RequestFrame, small), (Chunk, large)]);
    assert_eq!((b.started(), b.decoder.expects_more()), (vec![small], true));
    a.send_to(&mut b);
    assert_same(b.request(large), &message(2 * MIB));
}

#[test]
fn streams_take_turns_by_the_chunk() {
    let (mut a, mut b) = pair(Limits::default());
    let theirs = b.call(TopLevel, 0);
    a.call(Control, 0);
    exchange(&mut a, &mut b);
    let sizes = [MIB, MIB + 1, MIB + 2, MIB + 3];
    let (top, behind, nested) =
        (a.call(TopLevel, sizes[0]), a.call(TopLevel, sizes[1]), a.call(Nested, sizes[2]));
    a.reply(theirs, sizes[3]);
    let mut sent = a.send_to(&mut b);
    assert!(sent.contains(&(Reply, theirs)));
    sent.retain(|(frame_type, _)| *frame_type == Chunk);
    let order = Vec::from_iter(sent.into_iter().map(|(_, id)| id));
    assert_eq!(order, [nested, top, theirs, nested, top, theirs, behind, behind]);
    for (id, size) in [top, behind, nested].into_iter().zip(sizes) {
        assert_same(b.request(id), &message(size));
    }
    assert_same(&b.outcome(theirs).unwrap().unwrap(), &message(sizes[3]));
}

#[test]
fn a_large_buffer_is_sent_from_its_place_and_received_into_its_place() {
    let (mut a, mut b) = pair(Limits::default());
    let message = with_buffers(0, &[(Width::Four, LARGE)]);
    let (source, mut batch) = (message.buffers[0].as_bytes().as_ptr(), Batch::default());
    let id = a.send(request(TopLevel, message)).unwrap();
    a.session.fill(&mut batch);
    let [start, content] = batch.slices()[..] else { panic!("it is not in two slices") };
    assert_eq!((content.as_ptr(), content.len()), (source, LARGE));
    b.read(&start).unwrap();
    let destination = b.decoder.spare().as_ptr();
    b.read(&content).unwrap();
    assert_eq!(b.request(id).buffers[0].as_bytes().as_ptr(), destination);
}

#[test]
fn a_batch_survives_short_writes_and_offers_a_bounded_amount() {
    let loaded = || {
        let mut a = End::open(Limits::default());
        (0..20).for_each(|_| _ = a.call(TopLevel, 60 * KIB));
        a.send(request(TopLevel, with_buffers(1, &[(Width::One, 3 * KIB); 100]))).unwrap();
        a
    };
    let (mut batch, mut written) = (Batch::default(), Vec::new());
    loaded().session.fill(&mut batch);
    while !batch.is_empty() {
        let slices = batch.slices();
        assert!(slices.iter().map(|slice| slice.len()).sum::<usize>() <= MAX_SEND_BYTES);
        let before = written.len();
        for slice in slices {
            written.extend_from_slice(&slice[..slice.len().min(before + 5000 - written.len())]);
        }
        assert!(written.len() > before);
        batch.advance(written.len() - before);
    }
    assert!(written.len() > MAX_SEND_BYTES && written == loaded().write_all());
}

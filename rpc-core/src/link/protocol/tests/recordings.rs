//! Every kind of frame against the recorded bytes in `frames-v2.hex`, both written and read.

use super::pair::*;

/// The bytes under the heading `[name]` in a file of recordings.
pub(in crate::link) fn recording(file: &str, name: &str) -> Vec<u8> {
    let heading = format!("[{name}]");
    let lines = file.lines().skip_while(|line| *line != heading).skip(1);
    let words = (lines.take_while(|line| !line.starts_with('[')))
        .flat_map(|line| line.split_whitespace().take_while(|word| *word != "#"));
    let bytes = Vec::from_iter(words.flat_map(|word| {
        let (digits, times) = word.split_once('*').unwrap_or((word, "1"));
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        Vec::from_iter((0..digits.len()).step_by(2).map(byte)).repeat(times.parse().unwrap())
    }));
    assert!(!bytes.is_empty(), "nothing is recorded under {heading}");
    bytes
}

fn recorded(name: &str) -> Vec<u8> {
    recording(include_str!("frames-v2.hex"), name)
}

/// Asserts that `sender` writes the recording `name`, and has `receiver` read it.
#[track_caller]
fn passes(name: &str, sender: &mut End, receiver: &mut End) {
    let (written, recorded) = (sender.write_all(), recorded(name));
    let start = &written[..written.len().min(128)];
    assert!(written == recorded, "[{name}] differs: what was written begins {start:02x?}");
    receiver.read(&recorded).unwrap();
}

fn small(kind: &str) -> Message {
    let mut message = Message::new(MessageKind::new(kind));
    message.headers.insert(HeaderId(256), &[0xab, 0xcd]);
    message.headers.insert(HeaderId(257), &[0xef]);
    message.payload = vec![0x18, 42];
    message.buffers = vec![
        Buffer::from_vec(vec![1u8, 2, 3]),
        Buffer::from_vec(vec![4u16.to_le()]),
        Buffer::from_vec(vec![5u32.to_le()]),
        Buffer::from_vec(vec![6u64.to_le()]),
    ];
    message
}

fn large(kind: &str) -> Message {
    let buffers = vec![Buffer::from_vec(vec![0x5a5a_5a5a_u32; 16 * KIB])];
    Message { payload: vec![0x18, 42], buffers, ..Message::new(MessageKind::new(kind)) }
}

/// A pair whose first call is running.
fn in_a_call() -> (End, End) {
    let (mut a, mut b) = pair(tight());
    a.call(TopLevel, 0);
    exchange(&mut a, &mut b);
    (a, b)
}

#[test]
fn every_type_of_frame_is_recorded() {
    let mut types = 0;
    for code in 0..=u8::MAX {
        let mut header = [0; FrameHeader::BYTES];
        header[4] = code;
        let Some(FrameHeader { frame_type, .. }) = FrameHeader::parse(&header) else { continue };
        // A new type fails to compile here until it names a recording.
        let bytes = match frame_type {
            FrameType::Handshake => {
                recording(include_str!("../../handshake/handshake-v2.hex"), "key: welcome")
            }
            FrameType::Request => recorded("request"),
            FrameType::Reply => recorded("reply"),
            FrameType::Failure => recorded("failure"),
            FrameType::Chunk => recorded("large request"),
            FrameType::Cancel => recorded("cancel"),
            FrameType::Credit => recorded("credit"),
            FrameType::Heartbeat => recorded("heartbeat"),
            FrameType::Goodbye => recorded("goodbye"),
        };
        assert!(frames(&bytes).iter().any(|(found, _)| *found == frame_type), "{frame_type:?}");
        assert_eq!(frame_type as u8, code);
        types += 1;
    }
    assert_eq!(types, 9);
}

#[test]
fn requests_in_every_lane() {
    let requests = [
        ("request", TopLevel, small("echo"), Lane::TopLevelSmall),
        ("nested request", Nested, message(0), Lane::NestedSmall),
        ("control request", Control, message(0), Lane::Control),
        ("large request", TopLevel, large("sink"), Lane::TopLevelLarge),
        ("large nested request", Nested, large("sink"), Lane::NestedLarge),
        ("large control request", Control, large("sink"), Lane::Control),
    ];
    for (name, priority, message, lane) in requests {
        let (mut a, mut b) = pair(tight());
        a.send(request(priority, message.clone())).unwrap();
        passes(name, &mut a, &mut b);
        assert_same(b.request(1), &message);
        assert!(headers(&recorded(name)).iter().all(|header| header.lane == lane), "{name}");
    }
}

#[test]
fn replies() {
    for (name, reply) in [("reply", small("")), ("large reply", large(""))] {
        let (mut a, mut b) = in_a_call();
        b.session.reply(1, Ok(reply.clone()));
        passes(name, &mut b, &mut a);
        assert_same(&a.outcome(1).unwrap().unwrap(), &reply);
    }
}

#[test]
fn failure() {
    let (mut a, mut b) = in_a_call();
    let origin = WorkerInfo::new("b", 1, Incarnation(0x2222_2222_2222_2222)).unwrap();
    let error = Error::new(ErrorKind::Failed, "no").raised_on(&origin).with_may_have_run(true);
    b.session.reply(1, Err(error));
    passes("failure", &mut b, &mut a);
    let error = a.outcome(1).unwrap().unwrap_err();
    assert_eq!((error.message(), error.origin(), error.type_name()), ("no", Some(&origin), None));
    assert_eq!(a.failure(1), Some((ErrorKind::Failed, true)));
}

#[test]
fn cancel() {
    let (mut a, mut b) = in_a_call();
    a.cancel(1);
    passes("cancel", &mut a, &mut b);
    assert_eq!(b.aborted(), [1]);
}

#[test]
fn withdrawn_reply() {
    let (mut a, mut b) = in_a_call();
    b.reply(1, 4 * MIB);
    b.send_batch_to(&mut a);
    a.cancel(1);
    a.send_to(&mut b);
    passes("withdrawn reply", &mut b, &mut a);
    assert!(!a.decoder.expects_more());
}

#[test]
fn credit() {
    let (mut a, mut b) = pair(tight());
    a.send(request(TopLevel, large("sink"))).unwrap();
    // This one leaves only when every byte of the first one's cost has come back.
    let second = a.call(TopLevel, CREDIT);
    passes("large request", &mut a, &mut b);
    passes("credit", &mut b, &mut a);
    assert_eq!(frames(&a.write_all())[0], (FrameType::Request, second));
}

#[test]
fn heartbeat() {
    let (mut a, mut b) = pair(tight());
    a.session.heartbeat();
    passes("heartbeat", &mut a, &mut b);
    assert!(!b.decoder.expects_more() && !b.session.has_output() && b.goodbye.is_none());
}

#[test]
fn goodbyes() {
    let full = Error::new(ErrorKind::Io, "full");
    for (name, cause) in [("goodbye", None), ("goodbye after an error", Some(full))] {
        let (mut a, mut b) = pair(tight());
        a.session.drain(cause.clone());
        passes(name, &mut a, &mut b);
        assert_eq!(format!("{:?}", b.goodbye), format!("{:?}", Some(cause)));
    }
}

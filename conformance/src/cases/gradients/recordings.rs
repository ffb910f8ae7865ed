//! The recorded bytes of tensors and of the library's headers. They change only with the wire's version.

use std::sync::Arc;
use std::time::Duration;

use gradwire_autograd::candle::candle_core::{DType, Device, Tensor, Var};
use gradwire_autograd::candle::{self, WorkerExt};
use gradwire_core::{
    Ambient, Buffer, CallInfo, Destination, ErrorKind, Extension, HeaderId, Message, RemoteFn,
    ReplyHook, Result, Width, Worker,
};
use parking_lot::Mutex;

use super::layouts::Array;
use crate::harness::{Case, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(tensors_are_written_and_read_as_recorded, "CALL-34"),
        case!(layouts_are_written_and_read_as_recorded, "CALL-34"),
        case!(headers_are_written_as_recorded, "CALL-34"),
    ];
    family("tensors", cases.map(Case::once))
}

/// The tensor `[[1], [2]]` in each element type: its payload, its buffer's width, and its buffer on
/// a little-endian machine. The payload is the CBOR of `{"$tensor": [type, [2, 1], 0, null]}`.
const TENSORS: [(DType, &[u8], usize, &[u8]); 10] = [
    (DType::U8, b"\xa1\x67$tensor\x84\x00\x82\x02\x01\x00\xf6", 1, b"\x01\x02"),
    (DType::U32, b"\xa1\x67$tensor\x84\x01\x82\x02\x01\x00\xf6", 4, b"\x01\0\0\0\x02\0\0\0"),
    (DType::I16, b"\xa1\x67$tensor\x84\x02\x82\x02\x01\x00\xf6", 2, b"\x01\0\x02\0"),
    (DType::I32, b"\xa1\x67$tensor\x84\x03\x82\x02\x01\x00\xf6", 4, b"\x01\0\0\0\x02\0\0\0"),
    (
        DType::I64,
        b"\xa1\x67$tensor\x84\x04\x82\x02\x01\x00\xf6",
        8,
        b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0",
    ),
    (DType::BF16, b"\xa1\x67$tensor\x84\x05\x82\x02\x01\x00\xf6", 2, b"\x80\x3f\x00\x40"),
    (DType::F16, b"\xa1\x67$tensor\x84\x06\x82\x02\x01\x00\xf6", 2, b"\x00\x3c\x00\x40"),
    (DType::F32, b"\xa1\x67$tensor\x84\x07\x82\x02\x01\x00\xf6", 4, b"\0\0\x80\x3f\0\0\0\x40"),
    (
        DType::F64,
        b"\xa1\x67$tensor\x84\x08\x82\x02\x01\x00\xf6",
        8,
        b"\0\0\0\0\0\0\xf0\x3f\0\0\0\0\0\0\0\x40",
    ),
    (DType::F8E4M3, b"\xa1\x67$tensor\x84\x09\x82\x02\x01\x00\xf6", 1, b"\x38\x40"),
];

/// A scalar 9, the transpose of `[[1, 2], [3, 4]]`, a tensor of shape `[0, 300]`, and the scalar again.
const LIST_PAYLOAD: &[u8] = b"\x84\xa1\x67$tensor\x84\x00\x80\x00\xf6\
      \xa1\x67$tensor\x84\x00\x82\x02\x02\x01\xf6\
      \xa1\x67$tensor\x84\x00\x82\x00\x19\x01\x2c\x02\xf6\
      \xa1\x67$tensor\x84\x00\x80\x00\xf6";
const LIST_BUFFERS: [&[u8]; 3] = [b"\x09", b"\x01\x03\x02\x04", b""];

/// [`Array::strided`], and [`Array::sparse`] of two elements, whose indices come first among the buffers.
const STRIDED_PAYLOAD: &[u8] =
    b"\xa1\x67$tensor\x84\x04\x82\x02\x02\x00\x82\xa1\x67Strided\x82\x01\x02\xf6";
const SPARSE_PAYLOAD: &[u8] = b"\xa1\x67$tensor\x84\x04\x82\x04\x19\x01\x2c\x01\
      \x82\xa1\x66Sparse\xa3\x6adimensions\x02\x65count\x02\x6cis_coalesced\xf5\x00";

const ARRAY: RemoteFn<Array, Array> = RemoteFn::new("array");

/// Each describes the tensors that it is given.
const ONE: RemoteFn<Tensor, String> = RemoteFn::new("one");
const LIST: RemoteFn<Vec<Tensor>, String> = RemoteFn::new("list");

/// Keeps the latest request as it was sent, and hands its handler other contents in its place.
#[derive(Default)]
struct Playback {
    sent: Mutex<Message>,
    contents: Mutex<Option<(Vec<u8>, Vec<Buffer>)>>,
}

impl Extension for Playback {
    fn on_call(&self, call: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        if !call.function.starts_with("gradwire.") {
            *self.sent.lock() = request.clone();
        }
        Ok(None)
    }

    fn on_request(
        &self,
        _: &CallInfo<'_>,
        request: &mut Message,
    ) -> Result<Option<Arc<dyn Ambient>>> {
        if let Some(contents) = self.contents.lock().take() {
            (request.payload, request.buffers) = contents;
        }
        Ok(None)
    }
}

impl Playback {
    #[track_caller]
    fn assert_sent(&self, payload: &[u8], width: usize, buffers: &[&[u8]]) {
        let sent = self.sent.lock();
        assert_eq!(sent.payload, payload);
        assert_eq!(Vec::from_iter(sent.buffers.iter().map(Buffer::as_bytes)), buffers);
        assert!(sent.buffers.iter().all(|buffer| buffer.width().bytes() == width));
    }

    fn play(&self, payload: &[u8], width: usize, buffers: &[&[u8]]) {
        let width = Width::from_bytes(width).expect("it is a width");
        let buffers = buffers.iter().map(|bytes| Buffer::from_bytes(bytes.to_vec().into(), width));
        *self.contents.lock() = Some((payload.to_vec(), buffers.collect()));
    }

    fn header(&self, id: u16) -> Vec<u8> {
        self.sent.lock().headers.get(HeaderId(id)).unwrap_or_default().to_vec()
    }
}

fn describe(tensors: &[Tensor]) -> Outcome<String> {
    let one = |tensor: &Tensor| {
        let values = match tensor.elem_count() {
            0 => Vec::new(),
            _ => tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?,
        };
        Ok(format!("{:?} {:?} {values:?}\n", tensor.dtype(), tensor.dims()))
    };
    tensors.iter().map(one).collect()
}

async fn start(rig: &Rig) -> Outcome<([Worker; 2], Arc<Playback>)> {
    let playback = Arc::new(Playback::default());
    let workers = rig.workers(|builder| {
        (candle::install(builder).extension(playback.clone()))
            .serve(ONE, |_, tensor| async move { describe(&[tensor]) })
            .serve(ARRAY, |_, array| async move { Ok(array) })
            .serve(LIST, |_, tensors| async move { describe(&tensors) })
    });
    Ok((workers.await?, playback))
}

async fn tensors_are_written_and_read_as_recorded(rig: &Rig) -> Outcome {
    let ([a, _b], playback) = start(rig).await?;
    let scalar = Tensor::new(9u8, &Device::Cpu)?;
    for (dtype, payload, width, buffer) in TENSORS {
        let tensor = Tensor::new(&[[1f32], [2.0]], &Device::Cpu)?.to_dtype(dtype)?;
        a.call("b", ONE, tensor).await?;
        playback.assert_sent(payload, width, &[buffer]);
        playback.play(payload, width, &[buffer]);
        assert_eq!(
            a.call("b", ONE, scalar.clone()).await?,
            format!("{dtype:?} [2, 1] [1.0, 2.0]\n")
        );
    }

    let view = Tensor::new(&[[1u8, 2], [3, 4]], &Device::Cpu)?.t()?;
    let empty = Tensor::zeros((0, 300), DType::U8, &Device::Cpu)?;
    let list = vec![scalar.clone(), view, empty, scalar];
    a.call("b", LIST, list.clone()).await?;
    playback.assert_sent(LIST_PAYLOAD, 1, &LIST_BUFFERS);
    playback.play(LIST_PAYLOAD, 1, &LIST_BUFFERS);
    assert_eq!(a.call("b", LIST, Vec::new()).await?, describe(&list)?);
    Ok(())
}

async fn layouts_are_written_and_read_as_recorded(rig: &Rig) -> Outcome {
    let ([a, _b], playback) = start(rig).await?;
    let bytes = |numbers: &[i64]| Vec::from_iter(numbers.iter().flat_map(|it| it.to_le_bytes()));
    let (values, indices) = (bytes(&[5, 6]), bytes(&[1, 2, 299, 298]));
    for (array, payload, buffers) in [
        (Array::strided(), STRIDED_PAYLOAD, &[&bytes(&[1, 2, 3, 4])[..]][..]),
        (Array::sparse(2), SPARSE_PAYLOAD, &[&indices, &values]),
    ] {
        a.call("b", ARRAY, array.clone()).await?;
        playback.assert_sent(payload, 8, buffers);
        playback.play(payload, 8, buffers);
        assert_eq!(a.call("b", ARRAY, Array::sparse(0)).await?, array);
    }
    playback.play(SPARSE_PAYLOAD, 8, &[&bytes(&[1, 2, 299, 300]), &values]);
    let outside = a.call("b", ARRAY, Array::sparse(0)).await;
    fails_with(outside, ErrorKind::Decode, &["index outside its shape"]);
    Ok(())
}

async fn headers_are_written_as_recorded(rig: &Rig) -> Outcome {
    let ([_a, b], playback) = start(rig).await?;
    let number = |bytes: &[u8]| bytes.try_into().map(u64::from_le_bytes);
    let stamp = || {
        let header = playback.header(0);
        let (serial, rest) = header.split_at(8);
        number(serial).map(|serial| (serial, rest.to_vec()))
    };
    b.call("a".without_timeout(), LIST, Vec::new()).await?;
    let (first, rest) = stamp()?;
    assert_eq!(rest, b"\xff\xff\xff\xff\xff\xff\xff\xff\x00\x00");
    b.call_blocking("a".without_timeout(), LIST, Vec::new())?;
    let (second, rest) = stamp()?;
    assert_eq!(rest, b"\xff\xff\xff\xff\xff\xff\xff\xff\x01\x00");
    assert!(first < second && second < 256, "the serial numbers are {first} and {second}");
    b.remote("a".within(Duration::from_micros(0x01_0203_0405)), LIST, Vec::new())?
        .created()
        .await?;
    assert_eq!(stamp()?.1, b"\x05\x04\x03\x02\x01\0\0\0\x02\0");
    assert_eq!(playback.header(1), b"");
    b.call("a".target().labelled("f\u{e9}"), LIST, Vec::new()).await?;
    assert_eq!(playback.header(1), b"f\xc3\xa9");

    let constant = Tensor::new(0f32, &Device::Cpu)?;
    let [x, y] =
        [Var::new(1f32, &Device::Cpu)?, Var::new(2f32, &Device::Cpu)?].map(Var::into_inner);
    b.autograd(async |_| Ok(())).await?;
    b.autograd(async |_| {
        b.call("a", ONE, x.clone()).await?;
        Ok(b.call("a", LIST, vec![x, constant, y]).await?)
    })
    .await?;
    let incarnation = b.info().incarnation().0.to_le_bytes();
    assert_eq!(
        playback.header(32),
        [&b"\x01\0\0\0\0\0\0\0"[..], &incarnation, b"\x01\0\0\0b"].concat()
    );
    assert_eq!(playback.header(33), b"\x01\0\0\0\0\0\0\0\0\0\0\0\x02\0\0\0");
    Ok(())
}

//! Feeds arbitrary bytes to a real worker, at each depth of its decoding.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use gradwire_conformance::tiny::{Tensor, Tiny};
use gradwire_core::link::{Connection, FrameHeader, FrameType, Listener, Transport};
use gradwire_core::{
    Buffer, Builder, CallInfo, Destination, Endpoint, Extension, Group, Headers, Limits, Message,
    MessageKind, RRef, RemoteFn, ReplyHook, Result, Runtime, Worker, async_trait, join_all,
};
use parking_lot::Mutex;

use crate::executor::Executor;
use crate::network::{Network, Simulated};

const SQUARE: RemoteFn<(Tensor, Vec<RRef<u8>>), Tensor> = RemoteFn::new("square");
const ECHO: RemoteFn<u8, u8> = RemoteFn::new("echo");
const PATIENCE: Duration = Duration::from_millis(5);

/// Where the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// To the listener, from a stranger.
    Handshake,
    /// Into an open link, as if its peer had sent them.
    Frames,
    /// Into a well-framed request: a function's name and then headers, each after a byte that gives
    /// its length, and then the payload.
    Payload,
}

impl Target {
    /// Every one.
    pub const ALL: [Self; 3] = [Self::Handshake, Self::Frames, Self::Payload];

    /// Sends `bytes` to a new worker, and fails unless it goes on serving another peer.
    pub fn feed(self, bytes: &[u8]) -> Result<(), String> {
        let bytes = bytes.to_vec();
        stage(move |[victim, forger, bystander], tap, network| async move {
            match self {
                Self::Handshake => {
                    let (transport, door) =
                        (network.transport(3), Endpoint::Local("meeting".to_owned()));
                    let mut stranger =
                        transport.connect(forger.runtime(), &door).await.expect("it listens");
                    let mut rest = bytes;
                    let _ = poll_fn(|cx| pour(&mut *stranger, cx, &mut rest)).await;
                    forger.sleep(PATIENCE).await;
                }
                Self::Frames => *tap.to_inject.lock() = bytes,
                Self::Payload => *tap.forged_request.lock() = Some(bytes),
            }
            let _ = forger.call(victim.info().within(PATIENCE), ECHO, 0).await;
            assert_eq!(bystander.call(victim.info(), ECHO, 7).await?, 7);
            Ok(())
        })
    }

    /// Sound inputs, taken from real traffic, to start mutating from.
    pub fn samples(self) -> Vec<Vec<u8>> {
        let traffic = stage(|workers, tap, _| async move {
            let [victim, forger, _] = &workers;
            let (to, x) = (victim.info(), Tensor::parameter([1.0, 2.0]));
            let kept = forger.remote(to, ECHO, 1)?;
            kept.fetch().await?;
            let lent = forger.call(
                to,
                SQUARE,
                (Tensor::constant(vec![0.0; 9000]), vec![kept, forger.share(2)]),
            );
            lent.await?;
            gradwire_autograd::Context::<Tiny>::open(forger, |context| async move {
                let y = forger.call(to, SQUARE, (x, Vec::new())).await?;
                Ok(context.backward(&y.sum()).await?)
            })
            .await?;
            forger.call(to.within(Duration::ZERO), ECHO, 1).await.ok();
            join_all(workers.iter().map(Worker::shutdown).collect::<Vec<_>>()).await?;
            Ok(std::mem::take(&mut *tap.sent.lock()))
        });
        let traffic = traffic.expect("sound traffic works");
        let frames: Vec<_> = traffic.iter().flat_map(|stream| frames(stream)).collect();
        let of_handshake =
            |(header, _): &&(FrameHeader, &[u8])| header.frame_type == FrameType::Handshake;
        let (handshakes, later): (Vec<_>, Vec<_>) = frames.iter().partition(of_handshake);
        let joined = |frames: &[&(FrameHeader, &[u8])]| {
            frames.iter().flat_map(|frame| frame.1).copied().collect()
        };
        match self {
            Self::Handshake => handshakes.chunks(2).map(joined).collect(),
            Self::Frames => later.windows(2).map(joined).collect(),
            Self::Payload => later.into_iter().filter_map(as_payload_input).collect(),
        }
    }
}

fn frames(mut stream: &[u8]) -> impl Iterator<Item = (FrameHeader, &[u8])> {
    std::iter::from_fn(move || {
        let header = FrameHeader::parse(stream.first_chunk()?)?;
        Some((header, stream.split_off(..FrameHeader::BYTES + header.body_length)?))
    })
}

/// Follows `docs/wire-format.md`.
fn as_payload_input((header, frame): &(FrameHeader, &[u8])) -> Option<Vec<u8>> {
    let body = &frame[FrameHeader::BYTES..];
    (header.frame_type == FrameType::Request && header.stands_alone()).then_some(())?;
    let number = |at: usize| usize::from(u16::from_le_bytes([body[at], body[at + 1]]));
    let (kind, rest) = body[17..].split_at(body[0].into());
    let (headers, rest) = rest.split_at(number(1));
    let payload = &rest[9 * number(13)..][..number(5)];
    Some([&[body[0]], kind, &[u8::try_from(headers.len()).ok()?], headers, payload].concat())
}

/// Runs `scene` with three fresh workers. The second's traffic goes through the tap.
fn stage<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
    scene: impl FnOnce([Worker; 3], Arc<Tap>, Network) -> F + Send + 'static,
) -> Result<T, String> {
    let executor = Executor::new(0);
    let (network, tap) =
        (Network::new(&executor, Duration::ZERO..=Duration::ZERO), Arc::new(Tap::default()));
    let mut limits = Limits::default();
    limits.message_bytes = 1 << 20;
    let joining = [0, 1, 2].map(|rank| {
        let builder = gradwire_autograd::install::<Tiny>(Builder::new(format!("w{rank}")))
            .runtime(executor.runtime(rank))
            .limits(limits)
            .polling(Duration::ZERO)
            .serve(ECHO, |_, byte| async move { Ok(byte) })
            .serve(SQUARE, |_, (x, _)| async move { Ok(x.mul(&x)?) });
        let builder = match rank {
            1 => builder
                .extension(tap.clone())
                .transport(Tapped(network.transport(rank), tap.clone())),
            _ => builder.transport(network.transport(rank)),
        };
        builder.join(Group::fixed("sim://meeting", rank as u32, 3))
    });
    let outcome = executor.run(Duration::from_secs(60), async move {
        let workers = join_all(joining).await?.try_into().expect("there are three");
        scene(workers, tap, network).await
    });
    executor.drop_tasks();
    outcome?.map_err(|error| error.to_string())
}

#[derive(Default)]
struct Tap {
    /// What went into each connection that was dialled.
    sent: Mutex<Vec<Vec<u8>>>,
    to_inject: Mutex<Vec<u8>>,
    forged_request: Mutex<Option<Vec<u8>>>,
}

impl Extension for Tap {
    fn on_call(&self, _: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        let Some(forged) = self.forged_request.lock().take() else { return Ok(None) };
        let mut rest = &forged[..];
        let mut field = || {
            let length =
                rest.split_off_first().map_or(0, |length| usize::from(*length)).min(rest.len());
            rest.split_off(..length).unwrap_or_default()
        };
        request.kind = MessageKind::new(&String::from_utf8_lossy(field()));
        if let Ok(headers) = Headers::from_bytes(field()) {
            request.headers = headers;
        }
        (request.payload, request.buffers) = (rest.to_vec(), vec![Buffer::from_vec(vec![1f64; 2])]);
        Ok(None)
    }
}

struct Tapped(Simulated, Arc<Tap>);

#[async_trait]
impl Transport for Tapped {
    fn scheme(&self) -> &str {
        self.0.scheme()
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.0.default_endpoint(interface, unique)
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        self.0.listen(runtime, at).await
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let inner = self.0.connect(runtime, to).await?;
        let mut sent = self.1.sent.lock();
        sent.push(Vec::new());
        Ok(Box::new(TappedConnection { inner, tap: self.1.clone(), index: sent.len() - 1 }))
    }
}

struct TappedConnection {
    inner: Box<dyn Connection>,
    tap: Arc<Tap>,
    index: usize,
}

impl Connection for TappedConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(pour(&mut *self.inner, cx, &mut self.tap.to_inject.lock()))?;
        let sent = ready!(self.inner.poll_send(cx, &bytes[..1]))?;
        if let Some(record) = self.tap.sent.lock().get_mut(self.index) {
            record.extend_from_slice(&bytes[0][..sent]);
        }
        Poll::Ready(Ok(sent))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.inner.poll_recv(cx, into)
    }
}

fn pour(
    connection: &mut dyn Connection,
    cx: &mut Context<'_>,
    bytes: &mut Vec<u8>,
) -> Poll<io::Result<()>> {
    while !bytes.is_empty() {
        let sent = ready!(connection.poll_send(cx, &[IoSlice::new(bytes)]))?;
        bytes.drain(..sent);
    }
    Poll::Ready(Ok(()))
}

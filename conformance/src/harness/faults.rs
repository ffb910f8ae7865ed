//! A transport around another, which delays chosen frames or breaks the link at them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use gradwire_core::link::{
    Connection, FrameHeader, FrameType, Listener, MAX_SEND_BYTES, Transport, request_kind,
};
use gradwire_core::{Endpoint, Runtime, async_trait};
use parking_lot::Mutex;

use super::{Counter, Gate};

/// Chooses among the frames that a worker sends.
#[derive(Clone, Copy)]
pub(crate) enum Frames {
    All,
    /// The requests for a function.
    Requests(&'static str),
    /// The replies to them, and the errors in place of replies.
    RepliesTo(&'static str),
    /// The pieces of large messages.
    Chunks,
}

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// Keeps the frame back, while later ones pass, until the rule is dropped. Only for small messages.
    Hold,
    /// Keeps the frame and all later ones back until the rule is dropped, as a full connection would.
    Stall,
    /// Loses the frame, and the connection with it.
    Break,
    Rewrite(fn(&mut [u8])),
    /// Only counts the frame and its bytes.
    Count,
    /// Also keeps a copy.
    Record,
}

/// The rules for all the workers of a case. Of those that would harm a frame, the oldest applies.
#[derive(Clone, Default)]
pub(crate) struct Faults {
    rules: Arc<Mutex<Vec<Arc<RuleState>>>>,
    connections: Counter,
}

/// It applies until it is dropped.
#[must_use]
pub(crate) struct Rule(Arc<RuleState>);

struct RuleState {
    sender: String,
    frames: Frames,
    fault: Fault,
    times: usize,
    hits: Counter,
    lifted: Gate,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    bytes: usize,
    by_connection: BTreeMap<usize, Vec<u8>>,
    /// Wake the connections that are keeping frames back.
    wakers: Vec<Waker>,
}

impl Faults {
    /// Applies `fault` to the next `times` of the `frames` that the worker called `sender` sends.
    pub(crate) fn on(&self, sender: &str, frames: Frames, fault: Fault, times: usize) -> Rule {
        let (sender, hits, lifted) = (sender.to_owned(), Counter::new(), Gate::new());
        let rule = Arc::new(RuleState {
            sender,
            frames,
            fault,
            times,
            hits,
            lifted,
            seen: Mutex::default(),
        });
        self.rules.lock().push(rule.clone());
        Rule(rule)
    }

    pub(crate) fn on_request(
        &self,
        sender: &str,
        function: &'static str,
        fault: Fault,
        times: usize,
    ) -> Rule {
        self.on(sender, Frames::Requests(function), fault, times)
    }

    pub(super) fn wrap(
        &self,
        worker: &str,
        transport: Arc<dyn Transport>,
    ) -> impl Transport + use<> {
        Faulty { inner: transport, worker: worker.into(), faults: self.clone() }
    }
}

impl Rule {
    pub(crate) fn hits(&self) -> &Counter {
        &self.0.hits
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.seen.lock().bytes
    }

    /// What has been [recorded](Fault::Record) on each connection.
    pub(crate) fn recordings(&self) -> Vec<Vec<u8>> {
        self.0.seen.lock().by_connection.values().cloned().collect()
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        self.0.lifted.open();
        let wakers = std::mem::take(&mut self.0.seen.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A transport or a listener, whose connections obey the rules.
struct Faulty<T> {
    inner: T,
    worker: Arc<str>,
    faults: Faults,
}

impl<T> Faulty<T> {
    fn around<U>(&self, inner: U) -> Faulty<U> {
        Faulty { inner, worker: self.worker.clone(), faults: self.faults.clone() }
    }

    fn connection(&self, inner: Box<dyn Connection>) -> Box<dyn Connection> {
        Box::new(FaultyConnection {
            link: self.around(Some(inner)),
            id: self.faults.connections.add(),
            waker: Waker::noop().clone(),
            outgoing: Vec::new(),
            incoming: Vec::new(),
            functions: HashMap::new(),
            queue: VecDeque::new(),
            held: Vec::new(),
        })
    }
}

#[async_trait]
impl Transport for Faulty<Arc<dyn Transport>> {
    fn scheme(&self) -> &str {
        self.inner.scheme()
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.inner.default_endpoint(interface, unique)
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(self.around(self.inner.listen(runtime, at).await?)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        Ok(self.connection(self.inner.connect(runtime, to).await?))
    }
}

impl Listener for Faulty<Box<dyn Listener>> {
    fn endpoint(&self) -> Endpoint {
        self.inner.endpoint()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        self.inner.poll_accept(cx).map_ok(|accepted| self.connection(accepted))
    }
}

struct FaultyConnection {
    /// Empty once it has been broken.
    link: Faulty<Option<Box<dyn Connection>>>,
    id: usize,
    waker: Waker,
    /// The beginnings of frames, in each direction.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// What each request that has arrived asks for, by its id.
    functions: HashMap<u64, String>,
    queue: VecDeque<Frame>,
    held: Vec<Frame>,
}

struct Frame {
    bytes: Vec<u8>,
    sent: usize,
    waits_for: Option<Gate>,
}

impl Frame {
    fn may_go(&self) -> bool {
        self.waits_for.as_ref().is_none_or(Gate::is_open)
    }
}

/// Takes the first frame off `bytes`, if it is all there.
fn take_frame(bytes: &mut Vec<u8>) -> Option<(FrameHeader, Vec<u8>)> {
    let header = FrameHeader::parse(bytes.first_chunk()?)?;
    let length = FrameHeader::BYTES + header.body_length;
    let rest = (bytes.len() >= length).then(|| bytes.split_off(length))?;
    Some((header, std::mem::replace(bytes, rest)))
}

impl Faulty<Option<Box<dyn Connection>>> {
    fn unbroken(&mut self) -> io::Result<&mut Box<dyn Connection>> {
        self.inner.as_mut().ok_or_else(|| io::Error::other("a fault has broken it"))
    }
}

impl FaultyConnection {
    fn is_among(&self, frames: Frames, header: &FrameHeader, body: &[u8]) -> bool {
        match (frames, header.frame_type) {
            (Frames::All, _) | (Frames::Chunks, FrameType::Chunk) => true,
            (Frames::Requests(function), FrameType::Request) => {
                request_kind(body) == Some(function)
            }
            (Frames::RepliesTo(function), FrameType::Reply | FrameType::Failure) => {
                self.functions.get(&header.id).is_some_and(|asked| asked == function)
            }
            _ => false,
        }
    }

    /// Notes the frame in the rules that it meets, and gives the one that harms it, if any.
    fn judge(&self, header: &FrameHeader, frame: &[u8]) -> Option<Arc<RuleState>> {
        let mut harmful = None;
        for rule in self.link.faults.rules.lock().iter() {
            let only_looks = matches!(rule.fault, Fault::Count | Fault::Record);
            let is_live = !rule.lifted.is_open() && rule.hits.get() < rule.times;
            let applies = rule.sender == *self.link.worker && (only_looks || harmful.is_none());
            if !(is_live
                && applies
                && self.is_among(rule.frames, header, &frame[FrameHeader::BYTES..]))
            {
                continue;
            }
            let mut seen = rule.seen.lock();
            seen.bytes += frame.len();
            match rule.fault {
                Fault::Record => {
                    seen.by_connection.entry(self.id).or_default().extend_from_slice(frame)
                }
                Fault::Hold | Fault::Stall => seen.wakers.push(self.waker.clone()),
                _ => {}
            }
            rule.hits.add();
            harmful = harmful.or((!only_looks).then(|| rule.clone()));
        }
        harmful
    }

    fn admit(&mut self, header: &FrameHeader, bytes: Vec<u8>) {
        let mut frame = Frame { bytes, sent: 0, waits_for: None };
        let Some(rule) = self.judge(header, &frame.bytes) else {
            return self.queue.push_back(frame);
        };
        match rule.fault {
            Fault::Hold => {
                return self.held.push(Frame { waits_for: Some(rule.lifted.clone()), ..frame });
            }
            Fault::Stall => frame.waits_for = Some(rule.lifted.clone()),
            Fault::Rewrite(rewrite) => rewrite(&mut frame.bytes),
            Fault::Break => {
                let _ = self.pass_on();
                self.link.inner = None;
                return self.waker.wake_by_ref();
            }
            Fault::Count | Fault::Record => {}
        }
        self.queue.push_back(frame);
    }

    /// Sends and flushes all that may go.
    fn pass_on(&mut self) -> Poll<io::Result<()>> {
        self.queue.extend(self.held.extract_if(.., |frame| frame.may_go()));
        let cx = &mut Context::from_waker(&self.waker);
        let inner = self.link.unbroken()?;
        while let Some(frame) = self.queue.front_mut().filter(|frame| frame.may_go()) {
            let rest = &frame.bytes[frame.sent..];
            let offered = IoSlice::new(&rest[..rest.len().min(MAX_SEND_BYTES)]);
            frame.sent += ready!(inner.poll_send(cx, &[offered]))?;
            self.queue.pop_front_if(|frame| frame.sent == frame.bytes.len());
        }
        ready!(inner.poll_flush(cx))?;
        if self.queue.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn note_requests(&mut self, received: &[u8]) {
        self.incoming.extend_from_slice(received);
        while let Some((header, frame)) = take_frame(&mut self.incoming) {
            if let (FrameType::Request, Some(function)) =
                (header.frame_type, request_kind(&frame[FrameHeader::BYTES..]))
            {
                self.functions.insert(header.id, function.to_owned());
            }
        }
    }
}

impl Connection for FaultyConnection {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        bytes.iter().for_each(|slice| self.outgoing.extend_from_slice(slice));
        while self.link.inner.is_some()
            && let Some((header, frame)) = take_frame(&mut self.outgoing)
        {
            self.admit(&header, frame);
        }
        Poll::Ready(Ok(bytes.iter().map(|slice| slice.len()).sum()))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.waker.clone_from(cx.waker());
        self.pass_on()
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.waker.clone_from(cx.waker());
        self.try_recv(into)
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        // Held frames leave here, since a worker with nothing more to send only receives.
        let _ = self.pass_on();
        let received =
            ready!(self.link.unbroken()?.poll_recv(&mut Context::from_waker(&self.waker), into))?;
        self.note_requests(&into[..received]);
        Poll::Ready(Ok(received))
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        self.link.unbroken()?.poll_close(cx)
    }
}

//! A raw REQ or REP socket that never blocks, and that a runtime can wait on.
//!
//! It waits on NNG's own descriptor and not with an `Aio`, which costs another thread hop for each
//! packet and hangs one of NNG's threads if it is dropped while its callback runs.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use gradwire_core::link::packets::{
    MAX_PACKET_BYTES, MAX_QUEUED_PACKETS, PacketEvent, PacketSocket,
};
use gradwire_core::{Readiness, Runtime};
use nng::options::transport::tcp::{BoundPort, NoDelay};
use nng::options::{Options, ReconnectMinTime, RecvBufferSize, RecvMaxSize, SendBufferSize};
use nng::{Message, Pipe, PipeEvent, Protocol, RawSocket};
use parking_lot::Mutex;

use crate::ffi::{close_pipe, receive_signal};

/// Every message needs a request id, which is any `u32` with its top bit set.
const REQUEST_ID: [u8; 4] = [0x80, 0, 0, 0];

/// A raw REP drops what does not fit into its queue for one peer.
const REP_QUEUE: usize = 64;
const _: () = assert!(MAX_QUEUED_PACKETS <= REP_QUEUE);

/// Dialling again cannot be turned off, so it is put off, and its pipe is never let in.
const REDIAL_WITHIN: Duration = Duration::from_millis(i32::MAX as u64);

pub(crate) struct Socket {
    readiness: Box<dyn Readiness>,
    socket: nng::Socket,
    dialled: bool,
    notices: Arc<Mutex<Notices>>,
    /// The header that leads to each peer. A REP learns it from the peer's first message.
    routes: HashMap<Pipe, Vec<u8>>,
    /// Received, but its pipe may not have been announced.
    held: Option<Message>,
    /// Disconnected, but their last packets may not have been read.
    leaving: Vec<Pipe>,
}

/// What NNG's threads have to tell.
#[derive(Default)]
struct Notices {
    queue: VecDeque<Notice>,
    any_added: bool,
    waker: Option<Waker>,
}

enum Notice {
    Added(Pipe),
    Removed(Pipe),
    DialFailed(nng::Error),
}

impl Socket {
    pub(crate) fn listen(runtime: &dyn Runtime, url: &str) -> io::Result<(Self, nng::Listener)> {
        let this = Self::open(runtime, Protocol::Rep0)?;
        let listener = nng::Listener::new(&this.socket, url).map_err(to_io)?;
        Ok((this, listener))
    }

    pub(crate) fn dial(runtime: &dyn Runtime, url: String) -> io::Result<Self> {
        let this = Self::open(runtime, Protocol::Req0)?;
        let (socket, notices) = (this.socket.clone(), this.notices.clone());
        // Only the blocking form reports a failure. Closing the socket ends it.
        runtime.spawn_blocking(Box::new(move || {
            if let Err(error) = socket.dial(&url) {
                post(&notices, Notice::DialFailed(error));
            }
        }))?;
        Ok(this)
    }

    fn open(runtime: &dyn Runtime, protocol: Protocol) -> io::Result<Self> {
        let dialled = protocol == Protocol::Req0;
        let notices = Arc::<Mutex<Notices>>::default();
        let socket = RawSocket::new(protocol).map_err(to_io)?.socket;
        configure(&socket).map_err(to_io)?;
        let board = notices.clone();
        let notify = move |pipe: Pipe, event| match event {
            PipeEvent::AddPre if dialled && board.lock().any_added => close_pipe(pipe),
            PipeEvent::AddPre => post(&board, Notice::Added(pipe)),
            PipeEvent::RemovePost => post(&board, Notice::Removed(pipe)),
            _ => {}
        };
        socket.pipe_notify(notify).map_err(to_io)?;
        let readiness = runtime.watch(Arc::new(receive_signal(&socket)?))?;
        let (routes, held, leaving) = Default::default();
        Ok(Self { readiness, socket, dialled, notices, routes, held, leaving })
    }

    fn route(&mut self, mut message: Message) -> PacketEvent<Pipe, Message> {
        let Some(pipe) = message.pipe() else { return PacketEvent::Ignored };
        let Some(route) = self.routes.get_mut(&pipe) else { return PacketEvent::Ignored };
        if route.is_empty() {
            route.extend_from_slice(message.as_header());
        }
        PacketEvent::Received(pipe, message)
    }
}

impl PacketSocket for Socket {
    type Peer = Pipe;
    type Packet = Message;

    fn speaks_first(&self) -> bool {
        self.dialled
    }

    fn send(&mut self, to: &Pipe, parts: &[&[u8]]) -> io::Result<()> {
        let route = self.routes.get(to).ok_or(io::ErrorKind::NotConnected)?;
        let mut message = Message::with_capacity(parts.iter().map(|part| part.len()).sum());
        message.as_mut_header().push_back(route);
        parts.iter().for_each(|part| message.push_back(part));
        // A REP's shared queue waits for no peer, so at worst this waits for one of NNG's threads.
        let sent =
            if self.dialled { self.socket.try_send(message) } else { self.socket.send(message) };
        sent.map_err(|(_, error)| match error {
            nng::Error::TryAgain => io::Error::other("the peer grants credit, but does not read"),
            other => to_io(other),
        })
    }

    fn disconnect(&mut self, peer: &Pipe) {
        if self.routes.remove(peer).is_some() {
            close_pipe(*peer);
        }
    }

    fn next_event(&mut self) -> io::Result<Option<PacketEvent<Pipe, Message>>> {
        loop {
            let notice = self.notices.lock().queue.pop_front();
            match (notice, self.held.take()) {
                (None, Some(message)) => return Ok(Some(self.route(message))),
                (None, None) => match self.socket.try_recv() {
                    Ok(message) => self.held = Some(message),
                    Err(nng::Error::TryAgain) => {
                        let left = self.leaving.pop();
                        left.inspect(|pipe| drop(self.routes.remove(pipe)));
                        return Ok(left.map(PacketEvent::Left));
                    }
                    Err(error) => return Err(to_io(error)),
                },
                (Some(notice), held) => {
                    self.held = held;
                    match notice {
                        Notice::Added(pipe) => {
                            let route = if self.dialled { REQUEST_ID.to_vec() } else { Vec::new() };
                            self.routes.insert(pipe, route);
                            return Ok(Some(PacketEvent::Joined(pipe)));
                        }
                        Notice::Removed(pipe) => self.leaving.push(pipe),
                        Notice::DialFailed(error) => return Err(to_io(error)),
                    }
                }
            }
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut notices = self.notices.lock();
        notices.waker = Some(cx.waker().clone());
        if notices.queue.is_empty() {
            self.readiness.poll_readable(cx)
        } else {
            Poll::Ready(Ok(()))
        }
    }
}

impl Drop for Socket {
    // A dial that is under way holds the socket too.
    fn drop(&mut self) {
        self.notices.lock().waker = None;
        self.socket.close();
    }
}

/// `LocalAddr` has the port's bytes swapped.
pub(crate) fn bound_port(listener: nng::Listener) -> io::Result<u16> {
    listener.get_opt::<BoundPort>().map_err(to_io)
}

fn configure(socket: &nng::Socket) -> nng::Result<()> {
    socket.set_opt::<NoDelay>(true)?;
    socket.set_opt::<ReconnectMinTime>(Some(REDIAL_WITHIN))?;
    socket.set_opt::<RecvMaxSize>(REQUEST_ID.len() + MAX_PACKET_BYTES)?;
    socket.set_opt::<RecvBufferSize>(MAX_QUEUED_PACKETS as i32)?;
    socket.set_opt::<SendBufferSize>(8 * MAX_QUEUED_PACKETS as i32)
}

/// Runs in NNG's callbacks, where a panic would abort the process.
fn post(notices: &Mutex<Notices>, notice: Notice) {
    let mut notices = notices.lock();
    notices.any_added |= matches!(notice, Notice::Added(_));
    notices.queue.push_back(notice);
    let waker = notices.waker.take();
    drop(notices);
    waker.into_iter().for_each(Waker::wake);
}

pub(crate) fn to_io(error: nng::Error) -> io::Error {
    let kind = match error {
        nng::Error::AddressInUse => io::ErrorKind::AddrInUse,
        nng::Error::AddressInvalid => io::ErrorKind::AddrNotAvailable,
        nng::Error::DestUnreachable => io::ErrorKind::HostUnreachable,
        nng::Error::EntryNotFound => io::ErrorKind::NotFound,
        nng::Error::Closed | nng::Error::ConnectionShutdown => io::ErrorKind::ConnectionReset,
        _ => return error.into(),
    };
    io::Error::new(kind, error)
}

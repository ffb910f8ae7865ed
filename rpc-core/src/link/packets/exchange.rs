//! Shares one socket among its connections, and sorts what arrives on it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::channel::Channel;
use super::{PacketEvent, PacketSocket};
use crate::kernel::runtime::Runtime;

/// How many peers may wait to be accepted. They cannot send data meanwhile.
const BACKLOG: usize = 4096;

/// How many events are sorted in one go, so that a flood cannot keep the lock.
const BATCH: usize = 256;

pub(super) struct Exchange<S: PacketSocket>(Mutex<State<S>>);

/// Closes the socket when it is dropped.
pub(super) struct Owner<S: PacketSocket>(pub(super) Arc<Exchange<S>>);

pub(super) struct Line<Packet> {
    pub(super) channel: Channel<Packet>,
    pub(super) waker: Option<Waker>,
}

pub(super) struct State<S: PacketSocket> {
    socket: Option<S>,
    failure: Option<io::Error>,
    lines: HashMap<S::Peer, Line<S::Packet>>,
    backlog: VecDeque<S::Peer>,
    acceptor: Option<Waker>,
    watcher: Option<Waker>,
    to_wake: SmallVec<[Waker; 2]>,
}

impl<S: PacketSocket> Owner<S> {
    /// Spawns the task that sorts what arrives while no connection is being polled.
    pub(super) fn new(runtime: &dyn Runtime, socket: S) -> Self {
        let exchange = Arc::new(Exchange(Mutex::new(State {
            socket: Some(socket),
            failure: None,
            lines: HashMap::new(),
            backlog: VecDeque::new(),
            acceptor: None,
            watcher: None,
            to_wake: SmallVec::new(),
        })));
        let watched = exchange.clone();
        runtime.spawn(Box::pin(poll_fn(move |cx| watched.with(|state| state.watch(cx)))));
        Self(exchange)
    }
}

impl<S: PacketSocket> Drop for Owner<S> {
    fn drop(&mut self) {
        let closed = io::Error::new(ErrorKind::ConnectionAborted, "the listener has been closed");
        // Closing may wait for the library's threads, so it is done outside the lock.
        drop(self.0.with(|state| {
            state.fail(closed);
            state.socket.take()
        }));
    }
}

impl<S: PacketSocket> Exchange<S> {
    /// Runs `work` under the lock, and wakes whom it concerns afterwards.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State<S>) -> T) -> T {
        let mut state = self.0.lock();
        let outcome = work(&mut state);
        let to_wake = std::mem::take(&mut state.to_wake);
        drop(state);
        to_wake.into_iter().for_each(Waker::wake);
        outcome
    }
}

impl<S: PacketSocket> State<S> {
    pub(super) fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<S::Peer>> {
        self.sort_events();
        if let Some(peer) = self.backlog.pop_front() {
            self.line(&peer)?.channel.open();
            self.send_signals(&peer);
            return Poll::Ready(Ok(peer));
        }
        if let Some(error) = &self.failure {
            return Poll::Ready(Err(io::Error::new(error.kind(), error.to_string())));
        }
        self.acceptor = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn line(&mut self, peer: &S::Peer) -> io::Result<&mut Line<S::Packet>> {
        self.lines.get_mut(peer).ok_or_else(|| ErrorKind::NotConnected.into())
    }

    pub(super) fn send(&mut self, peer: &S::Peer, parts: &[&[u8]]) -> io::Result<()> {
        let sent = self.queue(peer, parts);
        self.sort_events();
        sent
    }

    pub(super) fn send_signals(&mut self, peer: &S::Peer) {
        if self.queue_signals(peer) {
            self.sort_events();
        }
    }

    pub(super) fn hang_up(&mut self, peer: &S::Peer) {
        self.lines.remove(peer);
        if let Some(socket) = &mut self.socket {
            socket.disconnect(peer);
        }
        self.sort_events();
    }

    pub(super) fn sort_events(&mut self) {
        for _ in 0..BATCH {
            let (Some(socket), None) = (&mut self.socket, &self.failure) else { return };
            match socket.next_event() {
                Ok(None) => return,
                Ok(Some(PacketEvent::Ignored)) => {}
                Ok(Some(PacketEvent::Joined(peer))) => self.join(peer),
                Ok(Some(PacketEvent::Received(peer, packet))) => self.deliver(&peer, packet),
                Ok(Some(PacketEvent::Left(peer))) => {
                    let left = io::Error::new(ErrorKind::ConnectionReset, "the peer disconnected");
                    self.end(&peer, &left);
                }
                Err(error) => self.fail(error),
            }
        }
        self.to_wake.extend(self.watcher.take());
    }

    fn watch(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.watcher = Some(cx.waker().clone());
        // The first poll uses up the event that woke this task. The second waits for the next.
        let _ = self.poll_socket(cx);
        self.sort_events();
        let more = self.poll_socket(cx).is_ready();
        if self.failure.is_some() {
            self.watcher = None;
            return Poll::Ready(());
        }
        if more {
            self.to_wake.extend(self.watcher.take());
        }
        Poll::Pending
    }

    fn poll_socket(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(socket) = &mut self.socket else { return Poll::Ready(()) };
        socket.poll_ready(cx).map(|ready| ready.unwrap_or_else(|error| self.fail(error)))
    }

    fn join(&mut self, peer: S::Peer) {
        let Some(socket) = &mut self.socket else { return };
        match self.lines.entry(peer.clone()) {
            Entry::Vacant(entry) if self.backlog.len() < BACKLOG => {
                entry.insert(Line { channel: Channel::new(socket.speaks_first()), waker: None });
                self.backlog.push_back(peer);
                self.to_wake.extend(self.acceptor.take());
            }
            _ => socket.disconnect(&peer),
        }
    }

    fn deliver(&mut self, peer: &S::Peer, packet: S::Packet) {
        let Some(line) = self.lines.get_mut(peer) else { return };
        self.to_wake.extend(line.waker.take());
        if let Err(error) = line.channel.receive(packet) {
            line.channel.end(&error);
            self.socket.iter_mut().for_each(|socket| socket.disconnect(peer));
        }
        self.queue_signals(peer);
    }

    /// Says whether any were due.
    fn queue_signals(&mut self, peer: &S::Peer) -> bool {
        let mut any = false;
        while let Some(signal) = self.lines.get_mut(peer).and_then(|l| l.channel.next_signal()) {
            // A failure is kept by the channel.
            let _ = self.queue(peer, &[&signal]);
            any = true;
        }
        any
    }

    fn queue(&mut self, peer: &S::Peer, parts: &[&[u8]]) -> io::Result<()> {
        let socket = self.socket.as_mut().ok_or(ErrorKind::NotConnected)?;
        socket.send(peer, parts).inspect_err(|error| self.end(peer, error))
    }

    fn end(&mut self, peer: &S::Peer, error: &io::Error) {
        if let Some(line) = self.lines.get_mut(peer) {
            line.channel.end(error);
            self.to_wake.extend(line.waker.take());
        }
    }

    fn fail(&mut self, error: io::Error) {
        for line in self.lines.values_mut() {
            line.channel.end(&error);
            self.to_wake.extend(line.waker.take());
        }
        self.to_wake.extend(self.acceptor.take().into_iter().chain(self.watcher.take()));
        self.failure.get_or_insert(error);
    }
}

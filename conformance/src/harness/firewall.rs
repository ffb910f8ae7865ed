//! A transport around another, which parts chosen pairs of workers for good.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, async_trait};
use parking_lot::Mutex;

/// What becomes of the traffic between two that are parted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Policy {
    Drop,
    /// Connections are reset, and new ones refused.
    Reject,
}

/// It acts at the end that has dialled, in both directions.
#[derive(Clone, Default)]
pub(crate) struct Firewall(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    listeners: Vec<(Endpoint, u32)>,
    parted: Vec<([u32; 2], Policy)>,
    /// The last waker of each connection.
    wakers: Vec<Waker>,
}

impl Firewall {
    pub(crate) fn wrap(&self, rank: u32, inner: Arc<dyn Transport>) -> impl Transport + use<> {
        Guarded { inner, rank, firewall: self.clone() }
    }

    /// Parts each rank of one side from each of the other.
    pub(crate) fn part(&self, left: &[u32], right: &[u32], policy: Policy) {
        let mut state = self.0.lock();
        for (&a, &b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            state.parted.extend([([a, b], policy), ([b, a], policy)]);
        }
        state.wakers.iter().for_each(Waker::wake_by_ref);
    }
}

impl State {
    fn policy(&self, ranks: [u32; 2]) -> Option<Policy> {
        self.parted.iter().find(|(pair, _)| *pair == ranks).map(|(_, policy)| *policy)
    }
}

struct Guarded {
    inner: Arc<dyn Transport>,
    rank: u32,
    firewall: Firewall,
}

#[async_trait]
impl Transport for Guarded {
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
        let listener = self.inner.listen(runtime, at).await?;
        self.firewall.0.lock().listeners.push((listener.endpoint(), self.rank));
        Ok(listener)
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        let (ranks, policy, place) = {
            let mut state = self.firewall.0.lock();
            let callee = state.listeners.iter().rfind(|(endpoint, _)| endpoint == to);
            let ranks = [self.rank, callee.ok_or(io::ErrorKind::ConnectionRefused)?.1];
            state.wakers.push(Waker::noop().clone());
            (ranks, state.policy(ranks), state.wakers.len() - 1)
        };
        let inner = match policy {
            Some(Policy::Drop) => std::future::pending().await,
            Some(Policy::Reject) => return Err(io::ErrorKind::ConnectionRefused.into()),
            None => self.inner.connect(runtime, to).await?,
        };
        Ok(Box::new(Filtered { inner, ranks, place, firewall: self.firewall.clone() }))
    }
}

struct Filtered {
    inner: Box<dyn Connection>,
    ranks: [u32; 2],
    /// Among the wakers.
    place: usize,
    firewall: Firewall,
}

impl Filtered {
    fn filter<T>(
        &mut self,
        cx: &mut Context<'_>,
        pass: impl FnOnce(&mut dyn Connection, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut state = self.firewall.0.lock();
        state.wakers[self.place].clone_from(cx.waker());
        let policy = state.policy(self.ranks);
        drop(state);
        match policy {
            Some(Policy::Drop) => Poll::Pending,
            Some(Policy::Reject) => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            None => pass(&mut *self.inner, cx),
        }
    }
}

impl Connection for Filtered {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.filter(cx, |inner, cx| inner.poll_send(cx, bytes))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        self.filter(cx, |inner, cx| inner.poll_recv(cx, into))
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let is_parted = self.firewall.0.lock().policy(self.ranks).is_some();
        if is_parted { Poll::Pending } else { self.inner.try_recv(into) }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.filter(cx, |inner, cx| inner.poll_flush(cx))
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.filter(cx, |inner, cx| inner.poll_close(cx))
    }
}

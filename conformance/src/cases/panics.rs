//! A transport that panics.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Builder, Endpoint, ErrorKind, Runtime, async_trait, join_all};
use parking_lot::Mutex;

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, eventually, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family("faults", [case!(a_panic_in_a_transport_ends_one_link, "FAULT-21").needs_transport()])
}

/// The operations that are each to panic once.
#[derive(Clone, Default)]
struct Traps(Arc<Mutex<Vec<&'static str>>>);

impl Traps {
    fn set(&self, operation: &'static str) {
        self.0.lock().push(operation);
    }

    fn spring(&self, operation: &str) {
        let is_set = self.0.lock().extract_if(.., |set| *set == operation).next().is_some();
        assert!(!is_set, "in {operation}, on purpose");
    }

    fn around<T>(&self, inner: T) -> Trapped<T> {
        Trapped { inner, traps: self.clone() }
    }
}

struct Trapped<T> {
    inner: T,
    traps: Traps,
}

#[async_trait]
impl Transport for Trapped<Arc<dyn Transport>> {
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
        self.traps.spring("listen");
        Ok(Box::new(self.traps.around(self.inner.listen(runtime, at).await?)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        self.traps.spring("connect");
        Ok(Box::new(self.traps.around(self.inner.connect(runtime, to).await?)))
    }
}

impl Listener for Trapped<Box<dyn Listener>> {
    fn endpoint(&self) -> Endpoint {
        self.inner.endpoint()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        self.traps.spring("accept");
        self.inner.poll_accept(cx).map_ok(|accepted| Box::new(self.traps.around(accepted)) as _)
    }
}

/// Only a message with this in it springs a trap, so that a heartbeat does not.
const BAIT: &str = "the bait";

fn has_bait(bytes: &[u8]) -> bool {
    bytes.windows(BAIT.len()).any(|window| window == BAIT.as_bytes())
}

impl Connection for Trapped<Box<dyn Connection>> {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if bytes.iter().any(|slice| has_bait(slice)) {
            self.traps.spring("send");
        }
        self.inner.poll_send(cx, bytes)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_flush(cx)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let polled = self.inner.poll_recv(cx, into);
        if matches!(polled, Poll::Ready(Ok(count)) if has_bait(&into[..count])) {
            self.traps.spring("receive");
        }
        polled
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_close(cx)
    }
}

impl<T> Drop for Trapped<T> {
    fn drop(&mut self) {
        self.traps.spring("drop");
    }
}

async fn a_panic_in_a_transport_ends_one_link(rig: &Rig) -> Outcome {
    let (seats, probe, traps) = (rig.seats::<3>(), Probe::default(), Traps::default());
    let trapped = || -> Outcome<_> {
        let builder = Builder::new("b").runtime(rig.runtime());
        Ok(builder.transport(traps.around(rig.transport()?)))
    };
    traps.set("listen");
    let alone = rig.start(trapped()?, rig.seats::<1>()[0].group()).await;
    fails_with(alone, ErrorKind::Io, &["the transport panicked: in listen"]);

    let builders = [rig.builder("a"), trapped()?, rig.builder("c")].into_iter().zip(&seats);
    let joins = builders.map(|(builder, seat)| rig.start(probe.serve(builder), seat.group()));
    let [_a, b, c] = &join_all(joins).await?[..] else { unreachable!() };
    let bystander = b.call("a", HOLD, 7);
    for operation in ["send", "receive"] {
        assert_eq!(b.call("c", ECHO, 1).await?, 1);
        [operation, "drop", "connect", "accept"].into_iter().for_each(|it| traps.set(it));
        let cause = format!("the transport panicked: in {operation}");
        fails_with(b.call("c", FAIL, BAIT.to_owned()).await, ErrorKind::Connection, &[&cause]);
        eventually("every trap has been sprung", || traps.0.lock().is_empty()).await?;
        assert!(!b.is_gone(c.info()) && !c.is_gone(b.info()));
    }
    probe.gate.open();
    assert_eq!((bystander.await?, b.call("c", ECHO, 2).await?), (7, 2));
    Ok(())
}

//! Which transport and which address a worker is reached by.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{
    Address, Builder, Endpoint, ErrorKind, MeetingPoint, Result, Runtime, Worker, async_trait,
    join_all,
};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::probe::*;
use crate::harness::{Case, Gate, Outcome, Rig, case, fails_with, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(next_transport_is_used, "GROUP-6").needs_transport(),
            case!(advertises_its_way_to_the_meeting_point, "GROUP-9").needs_ports(),
            case!(a_caller_out_of_descriptors_says_so, "FAULT-1").needs_transport(),
            case!(a_callee_out_of_descriptors_says_so, "FAULT-1").needs_transport(),
            case!(a_host_out_of_descriptors_says_so, "GROUP-18").once(),
        ],
    )
}

/// The subject's transport under another scheme, with the places that it goes to under a case's control.
pub(super) struct Steered<L, C> {
    pub(super) scheme: &'static str,
    pub(super) inner: Arc<dyn Transport>,
    pub(super) listen: L,
    pub(super) connect: C,
}

#[async_trait]
impl<L, C> Transport for Steered<L, C>
where
    L: Fn(&Endpoint) -> io::Result<Endpoint> + Send + Sync + 'static,
    C: Fn(&Endpoint) -> io::Result<Endpoint> + Send + Sync + 'static,
{
    fn scheme(&self) -> &str {
        self.scheme
    }

    fn default_endpoint(&self, interface: IpAddr, unique: u64) -> Endpoint {
        self.inner.default_endpoint(interface, !unique)
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let inner = self.inner.listen(runtime, &(self.listen)(at)?).await?;
        Ok(Box::new(SteeredListener { inner, asked: at.clone() }))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        self.inner.connect(runtime, &(self.connect)(to)?).await
    }
}

/// Reports the host at which it was asked to listen, wherever it was steered.
struct SteeredListener {
    inner: Box<dyn Listener>,
    asked: Endpoint,
}

impl Listener for SteeredListener {
    fn endpoint(&self) -> Endpoint {
        match (self.inner.endpoint(), &self.asked) {
            (Endpoint::Ip(bound), Endpoint::Ip(asked)) => {
                Endpoint::Ip(SocketAddr::new(asked.ip(), bound.port()))
            }
            (bound, _) => bound,
        }
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        self.inner.poll_accept(cx)
    }
}

async fn next_transport_is_used(rig: &Rig) -> Outcome {
    let (seats, probe) = (rig.seats::<3>(), Probe::default());
    let mut joins = Vec::new();
    for seat in &seats {
        let as_given = |at: &Endpoint| Ok(at.clone());
        let no_card = |_: &Endpoint| Err(io::Error::other("no such card"));
        let no_route = |_: &Endpoint| Err(io::Error::other("no route that way"));
        let builder = (Builder::new(seat.name()).runtime(rig.runtime()))
            .transport(Steered {
                scheme: "best",
                inner: rig.transport()?,
                listen: no_card,
                connect: as_given,
            })
            .transport(Steered {
                scheme: "good",
                inner: rig.transport()?,
                listen: as_given,
                connect: no_route,
            })
            .transports([rig.transport()?]);
        joins.push(rig.start(probe.serve(builder), seat.group()));
    }
    let workers = join_all(joins).await?;
    assert_eq!(workers[1].call("c", WHO, ()).await?, "c");
    for reason in ["no such card", "no route that way"] {
        assert!(rig.logs().contains(reason), "the log does not say {reason:?}");
    }
    Ok(())
}

async fn advertises_its_way_to_the_meeting_point(rig: &Rig) -> Outcome {
    assert_advertised(rig, "localhost", Ipv4Addr::LOCALHOST.into()).await?;

    // This address never leaves the machine, but only the routing table says so. The way to it is
    // neither `127.0.0.1` nor `::1`, and no host's name resolves to it.
    let meeting = Ipv4Addr::new(127, 0, 0, 7).to_ipv6_mapped();
    let route = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .and_then(|socket| socket.connect((meeting, 0)).and_then(|()| socket.local_addr()));
    match route {
        Ok(source) => assert_advertised(rig, &format!("[{meeting}]"), source.ip()).await?,
        Err(error) => rig.report(format!("only `localhost` was tried, for want of IPv6: {error}")),
    }
    Ok(())
}

/// Asserts that members that meet at `meeting` are dialled at `expected`, unless they name another host.
async fn assert_advertised(rig: &Rig, meeting: &str, expected: IpAddr) -> Outcome {
    // Stands for a public address, which the transport below translates.
    const TOLD: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 9);
    fn on_loopback(endpoint: &Endpoint) -> io::Result<Endpoint> {
        let Endpoint::Ip(at) = endpoint else { return Err(io::ErrorKind::InvalidInput.into()) };
        Ok(Endpoint::Ip((Ipv4Addr::LOCALHOST, at.port()).into()))
    }
    let (mut seats, dialled) = (rig.seats::<4>(), Arc::new(Mutex::new(Vec::new())));
    let mut joins = Vec::new();
    for seat in &mut seats {
        seat.meeting.host_at = format!("steered://{meeting}:0").parse()?;
        let (dialled, is_watched) = (dialled.clone(), seat.rank == 1);
        let connect = move |to: &Endpoint| {
            if let (Endpoint::Ip(to), true) = (to, is_watched) {
                dialled.lock().push(to.ip());
            }
            on_loopback(to)
        };
        let transport =
            Steered { scheme: "steered", inner: rig.transport()?, listen: on_loopback, connect };
        let builder = Builder::new(seat.name()).runtime(rig.runtime()).transport(transport);
        let builder = if seat.rank == 3 { builder.advertise(TOLD.to_string()) } else { builder };
        joins.push(rig.start(Probe::default().serve(builder), seat.group()));
    }
    let workers = join_all(joins).await?;
    for (peer, host) in [("c", expected), ("d", TOLD.into())] {
        dialled.lock().clear();
        assert_eq!(workers[1].call(peer, WHO, ()).await?, peer);
        assert_eq!(*dialled.lock(), [host]);
    }
    Ok(())
}

/// A transport or a listener that has no descriptors while its flag is set.
struct Starved<T> {
    inner: T,
    is_short: Arc<AtomicBool>,
    /// Every other attempt to accept works, as it does when the worker has closed a spare descriptor.
    has_just_failed: bool,
}

impl<T> Starved<T> {
    fn new(inner: T, is_short: &Arc<AtomicBool>) -> Self {
        Self { inner, is_short: is_short.clone(), has_just_failed: false }
    }
}

#[async_trait]
impl Transport for Starved<Arc<dyn Transport>> {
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
        Ok(Box::new(Starved::new(self.inner.listen(runtime, at).await?, &self.is_short)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        if self.is_short.load(SeqCst) {
            return Err(Errno::MFILE.into());
        }
        self.inner.connect(runtime, to).await
    }
}

impl Listener for Starved<Box<dyn Listener>> {
    fn endpoint(&self) -> Endpoint {
        self.inner.endpoint()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        self.has_just_failed = !self.has_just_failed && self.is_short.load(SeqCst);
        if self.has_just_failed {
            return Poll::Ready(Err(Errno::MFILE.into()));
        }
        self.inner.poll_accept(cx)
    }
}

/// Has `c` call `b`, with which it has no link, while the worker of rank `starved` has no descriptors.
async fn assert_shortage_is_named(rig: &Rig, starved: u32) -> Outcome {
    let flags: [Arc<AtomicBool>; 3] = Default::default();
    let mut joins = Vec::new();
    for (seat, is_short) in rig.seats::<3>().iter().zip(&flags) {
        let builder = (Builder::new(seat.name()).runtime(rig.runtime()).silence_limit(SILENCE))
            .transport(Starved::new(rig.transport()?, is_short));
        joins.push(rig.start(Probe::default().serve(builder), seat.group()));
    }
    let workers: Vec<Worker> = join_all(joins).await?;
    let (b, c, starved) = (&workers[1], &workers[2], starved as usize);
    let words = ["open files", &format!("{} cannot", workers[starved].info())];
    flags[starved].store(true, SeqCst);
    // Together these last longer than the silence limit.
    for _ in 0..2 {
        let error = fails_with(c.call("b", WHO, ()).await, ErrorKind::Overloaded, &words);
        assert!(!error.may_have_run());
    }
    let both = [b.info().clone(), c.info().clone()];
    fails_with(c.barrier_among(&both, None).await, ErrorKind::Overloaded, &words);
    assert!(!c.is_gone(b.info()) && !b.is_gone(c.info()));

    flags[starved].store(false, SeqCst);
    b.barrier_among(&both, None).await?;
    assert_eq!(c.call("b", WHO, ()).await?, "b");
    Ok(())
}

async fn a_caller_out_of_descriptors_says_so(rig: &Rig) -> Outcome {
    assert_shortage_is_named(rig, 2).await
}

async fn a_callee_out_of_descriptors_says_so(rig: &Rig) -> Outcome {
    assert_shortage_is_named(rig, 1).await
}

/// Takes all of the process's descriptors as soon as the host listens.
struct Hoarding(Address, Arc<Mutex<Vec<io::PipeReader>>>);

#[async_trait]
impl MeetingPoint for Hoarding {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.0.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, _: &Address) -> Result<()> {
        let mut hoard = self.1.lock();
        while let Ok(copy) = hoard[0].try_clone() {
            hoard.push(copy);
        }
        Ok(())
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.0.clone())
    }
}

async fn a_host_out_of_descriptors_says_so(rig: &Rig) -> Outcome {
    // smol opens descriptors of its own before it runs its first task, and panics if it cannot.
    let running = Gate::new();
    let gate = running.clone();
    rig.runtime().spawn(Box::pin(async move { gate.open() }));
    running.opened().await;
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) })?;
    let ([seat, _], hoard) = (rig.seats(), Arc::new(Mutex::new(vec![io::pipe()?.0])));
    let meeting = Hoarding(seat.meeting.host_at.clone(), hoard.clone());
    let joined = rig.start(rig.builder("a"), seat.group_at(meeting).join_timeout(BRIEF)).await;
    hoard.lock().clear();
    fails_with(joined, ErrorKind::Timeout, &["rank 1", "open files"]);
    Ok(())
}

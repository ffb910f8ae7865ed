//! Which transport and which address a worker is reached by.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Builder, Endpoint, Runtime, async_trait, join_all};
use parking_lot::Mutex;

use super::probe::*;
use crate::harness::{Case, Outcome, Rig, case, family};

pub(super) fn cases() -> Vec<Case> {
    family(
        "groups",
        [
            case!(next_transport_is_used, "GROUP-6").needs_transport(),
            case!(advertises_its_way_to_the_meeting_point, "GROUP-9").needs_ports(),
        ],
    )
}

/// The subject's transport under another scheme, with the places that it goes to under a case's control.
struct Steered<L, C> {
    scheme: &'static str,
    inner: Arc<dyn Transport>,
    listen: L,
    connect: C,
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

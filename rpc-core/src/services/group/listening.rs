//! Where a worker is to listen, so that those who can reach the meeting point can reach it too.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::kernel::address::{Address, Endpoint};
use crate::kernel::agent::AgentConfig;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::Runtime;

/// An address with what its host has resolved to, unless it is a path or a name on this machine.
pub(super) struct Resolved {
    address: Address,
    ip: Option<SocketAddr>,
}

impl Resolved {
    pub(super) async fn new(address: Address, runtime: &dyn Runtime) -> Result<Self> {
        let ip = match address.resolve(runtime).await? {
            Endpoint::Ip(ip) => Some(ip),
            Endpoint::Local(_) => None,
        };
        Ok(Self { address, ip })
    }

    /// The same for an address to listen at. A new pod's name may lead to its predecessor for a while.
    pub(super) async fn own(address: Address, runtime: &dyn Runtime) -> Result<Self> {
        let this = Self::new(address, runtime).await?;
        let is_foreign = |ip| {
            UdpSocket::bind((ip, 0)).is_err_and(|it| it.kind() == io::ErrorKind::AddrNotAvailable)
        };
        match this.name().zip(this.ip) {
            Some((name, ip)) if is_foreign(ip.ip()) => Err(Error::new(
                ErrorKind::Connection,
                format!(
                    "it is to listen at `{name}`, which resolves to {}, no address of this machine's \
                     (behind a forwarded port, set `GRADWIRE_LISTEN`)",
                    ip.ip()
                ),
            )),
            _ => Ok(this),
        }
    }

    fn name(&self) -> Option<&str> {
        let (host, _) = self.address.host_and_port()?;
        host.parse::<IpAddr>().is_err().then_some(host)
    }

    /// The name, if it is this machine's own and means loopback only here, as Debian has it.
    pub(super) fn name_for_loopback(&self) -> Option<&str> {
        let is_own = |name: &&str| !name.to_ascii_lowercase().contains("localhost");
        self.name().filter(is_own).filter(|_| self.ip.is_some_and(|ip| ip.ip().is_loopback()))
    }

    /// Only other machines know which interface such a name stands for, so all will have to do.
    pub(super) fn widen(&mut self, config: &mut AgentConfig) {
        let Some(name) = self.name_for_loopback() else { return };
        config.advertise.get_or_insert_with(|| name.to_owned());
        if let Some(ip) = &mut self.ip {
            ip.set_ip(unspecified(ip));
            self.address = self.address.clone().on_host(&ip.ip().to_string());
        }
    }

    pub(super) fn interface(&self) -> Option<IpAddr> {
        self.ip.map(|ip| ip.ip())
    }

    pub(super) fn into_address(self) -> Address {
        self.address
    }

    /// This machine's address on the route there, which peers can reach whatever its name resolves to.
    pub(super) fn interface_towards(&self) -> Result<IpAddr> {
        let Some(to) = self.ip else { return Ok(Ipv4Addr::LOCALHOST.into()) };
        if to.ip().is_loopback() || to.ip().is_unspecified() {
            let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
            return Ok(loopback[usize::from(to.is_ipv6())]);
        }
        // Connecting a UDP socket only consults the routing table. Nothing is sent.
        let route = UdpSocket::bind((unspecified(&to), 0))
            .and_then(|socket| socket.connect(to).and(socket.local_addr()));
        let no_route =
            |error| Error::new(ErrorKind::Connection, format!("no route to {to}: {error}"));
        route.map(|local| local.ip()).map_err(no_route)
    }
}

fn unspecified(like: &SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Where to listen, for a worker that others look for at `known_as`. It takes what the user has given
/// for the same transport out of `config`.
///
/// That chooses the interface. It chooses the port only if one is advertised, and so forwarded.
pub(super) fn take_address(known_as: Address, config: &mut AgentConfig) -> Address {
    let same_transport = |other: &mut Address| {
        let schemes = other.scheme().zip(known_as.scheme());
        other.host_and_port().is_some()
            && known_as.host_and_port().is_some()
            && schemes.is_none_or(|(a, b)| a == b)
    };
    let chosen = config.listen.extract_if(.., same_transport).next();
    let Some((host, port)) = chosen.as_ref().and_then(Address::host_and_port) else {
        return known_as;
    };
    let is_any = |host: &str| host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    if let Some((public, _)) = known_as.host_and_port().filter(|_| is_any(host)) {
        config.advertise.get_or_insert_with(|| public.to_owned());
    }
    let address = known_as.on_host(host);
    if port != 0 && config.advertise_port.is_some() { address.on_port(port) } else { address }
}

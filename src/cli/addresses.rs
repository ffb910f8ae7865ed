//! Where the ranks of `gradwire run` listen.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

use super::Result;
use crate::Address;

/// The value of `GRADWIRE_ADDRESS`, whose ports are kept for the ranks for as long as this lasts.
pub(super) struct Addresses {
    pub(super) list: String,
    _reservations: Vec<Socket>,
}

impl Addresses {
    /// Adds to those that are `given` until there are `count`, with the first one's backend and host.
    pub(super) fn complete(given: &[Address], count: usize) -> Result<Self> {
        let mut all = Vec::from_iter(given.iter().map(Address::to_string));
        let first = given.first().cloned();
        let first = first.map_or_else(|| format!("{}:0", Ipv4Addr::LOCALHOST).parse(), Ok)?;
        let (text, mut reservations) = (first.to_string(), Vec::new());
        for rank in given.len()..count {
            let (Some((host, _)), Some((before_port, _))) =
                (first.host_and_port(), text.rsplit_once(':'))
            else {
                all.push(format!("{text}-{rank}"));
                continue;
            };
            let (port, socket) = reserve_port(host).map_err(|error| {
                format!("cannot find a port on {host} for rank {rank}: {error}")
            })?;
            all.push(format!("{before_port}:{port}"));
            reservations.push(socket);
        }
        // On Linux, a bound socket that does not listen keeps its port for a listener that asks for it.
        reservations.retain(|_| cfg!(target_os = "linux"));
        Ok(Self { list: all.join(","), _reservations: reservations })
    }
}

fn reserve_port(host: &str) -> io::Result<(u16, Socket)> {
    // The one that a worker would choose.
    let found = (host, 0).to_socket_addrs()?.min_by_key(|address| (address.is_ipv6(), *address));
    let address: SocketAddr = found.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    let port = socket.local_addr()?.as_socket().expect("it is an IP socket").port();
    Ok((port, socket))
}

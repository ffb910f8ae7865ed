//! Where a worker listens, as people write it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::error::{Error, ErrorKind, Result};
use super::future::oneshot;
use super::runtime::Runtime;

const MAX_ADDRESS_BYTES: usize = 1024;

/// A place to listen or to connect, and optionally the transport to do it with.
///
/// | written | means |
/// |---|---|
/// | `node1:29500`, `[::1]:29500` | a host and a port, on the worker's first transport that has ports |
/// | `zmq://127.0.0.1:29500` | the same on the transport whose scheme is `zmq` |
/// | `nng:///run/job.sock`, `shm://job` | a path or a name on this machine |
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    scheme: Option<String>,
    place: Place,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Place {
    Network { host: String, port: u16 },
    Local(String),
}

/// An [`Address`] without its scheme and with its host resolved: what a transport works with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Endpoint {
    /// An IP address and a port. To listen at port 0 is to ask for any free one.
    Ip(SocketAddr),
    /// A path or a name that only this machine can reach, so that listening at it needs no key.
    ///
    /// Unless it begins with `/` it must have no colon, or peers would read it as a host and a port.
    Local(String),
}

impl Endpoint {
    /// Its IP address and port, for a transport that can use nothing else.
    pub fn socket_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Ip(address) => Ok(*address),
            Self::Local(_) => Err(unsuitable("a host and a port")),
        }
    }

    /// Its path or name, for a transport that can use nothing else.
    pub fn local(&self) -> io::Result<&str> {
        match self {
            Self::Local(name) => Ok(name),
            Self::Ip(_) => Err(unsuitable("a path or a name")),
        }
    }
}

fn unsuitable(needed: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("the transport needs {needed}"))
}

impl Address {
    /// The address of `endpoint` on the transport whose scheme is `scheme`.
    pub fn new(scheme: &str, endpoint: &Endpoint) -> Self {
        let place = match endpoint {
            Endpoint::Ip(ip) => Place::Network { host: ip.ip().to_string(), port: ip.port() },
            Endpoint::Local(name) => Place::Local(name.clone()),
        };
        Self { scheme: Some(scheme.to_owned()), place }
    }

    pub(crate) fn any_loopback_port() -> Self {
        Self { scheme: None, place: Place::Network { host: "127.0.0.1".to_owned(), port: 0 } }
    }

    /// The transport that it asks for, if any.
    pub fn scheme(&self) -> Option<&str> {
        self.scheme.as_deref()
    }

    /// Its host and port, unless it is a path or a name on this machine.
    pub fn host_and_port(&self) -> Option<(&str, u16)> {
        match &self.place {
            Place::Network { host, port } => Some((host, *port)),
            Place::Local(_) => None,
        }
    }

    /// The same port on another host. A path or a name on this machine stays as it is.
    #[must_use]
    pub fn on_host(mut self, other: &str) -> Self {
        if let Place::Network { host, .. } = &mut self.place {
            other.trim_matches(['[', ']']).clone_into(host);
        }
        self
    }

    /// Another port on the same host. A path or a name on this machine stays as it is.
    #[must_use]
    pub fn on_port(mut self, other: u16) -> Self {
        if let Place::Network { port, .. } = &mut self.place {
            *port = other;
        }
        self
    }

    /// Looks the host up, off the executor. IPv4 is preferred, so that all workers agree.
    ///
    /// Dropping the future abandons the look-up.
    pub async fn resolve(&self, runtime: &dyn Runtime) -> Result<Endpoint> {
        let (host, port) = match &self.place {
            Place::Local(name) => return Ok(Endpoint::Local(name.clone())),
            Place::Network { host, port } => (host.clone(), *port),
        };
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(Endpoint::Ip((ip, port).into()));
        }
        let failed = |cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Connection, format!("cannot resolve {self}: {cause}"))
        };
        let (promise, found) = oneshot();
        let look_up = move || _ = promise.complete(Ok((host, port).to_socket_addrs()));
        runtime.spawn_blocking(Box::new(look_up)).map_err(|error| failed(&error))?;
        let found = found.await?.map_err(|error| failed(&error))?;
        let best = found.min_by_key(|address| (address.is_ipv6(), *address));
        best.map(Endpoint::Ip).ok_or_else(|| failed(&"the host has no address"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            let shown = &text[..text.floor_char_boundary(MAX_ADDRESS_BYTES)];
            Error::invalid(format!("{shown:?} is not an address: {why}"))
        };
        if text.len() > MAX_ADDRESS_BYTES || text.chars().any(char::is_control) {
            return Err(bad("it is too long, or has control characters"));
        }
        let (scheme, rest) = text.split_once("://").map_or((None, text), |(a, b)| (Some(a), b));
        let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        if scheme.is_some_and(|scheme| scheme.is_empty() || !scheme.chars().all(in_scheme)) {
            return Err(bad("a scheme is made of letters, digits, `+`, `-` and `.`"));
        }
        let place = match rest.rsplit_once(':').filter(|_| !rest.starts_with('/')) {
            Some((host, port)) => {
                let port = port.parse().map_err(|_| bad("a port is a number up to 65535"))?;
                let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
                let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
                    Some(ipv6) if ipv6.parse::<Ipv6Addr>().is_ok() => ipv6,
                    None if !host.is_empty() && host.chars().all(in_name) => host,
                    _ => return Err(bad("a host is a name, an IPv4 address or `[IPv6]`")),
                };
                Place::Network { host: host.to_owned(), port }
            }
            None if scheme.is_some() && !rest.is_empty() => Place::Local(rest.to_owned()),
            None => return Err(bad("write `host:port`, `scheme://host:port` or `scheme:///path`")),
        };
        Ok(Self { scheme: scheme.map(str::to_owned), place })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(scheme) = &self.scheme {
            write!(f, "{scheme}://")?;
        }
        match &self.place {
            Place::Network { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Place::Network { host, port } => write!(f, "{host}:{port}"),
            Place::Local(name) => f.write_str(name),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_they_were_written() {
        for text in ["a.b:1", "[::1]:0", "zmq://127.0.0.1:9", "nng:///run/a:b", "shm://job"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in ["", "host", "host:", "host:65536", "::1:80", "://a:1", "tcp://", "a b:1"] {
            assert_eq!(text.parse::<Address>().unwrap_err().kind(), ErrorKind::Invalid, "{text}");
        }
    }
}

//! Decides where each transport listens, and which address peers are given for it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::kernel::address::{Address, Endpoint};
use crate::kernel::agent::AgentConfig;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::link::{Listener, Transport};

pub(super) struct Listening {
    pub(super) address: Address,
    pub(super) listener: Box<dyn Listener>,
}

/// The transports that `address` may mean, best first. There is at least one.
pub(super) fn candidates<'a>(
    transports: &'a [Arc<dyn Transport>],
    address: &Address,
) -> Result<Vec<&'a Arc<dyn Transport>>> {
    let fits = |transport: &&Arc<dyn Transport>| match address.scheme() {
        Some(scheme) => transport.scheme() == scheme,
        None => matches!(
            transport.default_endpoint(IpAddr::V4(Ipv4Addr::LOCALHOST), 0),
            Endpoint::Ip(_)
        ),
    };
    let found: Vec<_> = transports.iter().filter(fits).collect();
    if found.is_empty() {
        let schemes: Vec<_> = transports.iter().map(|transport| transport.scheme()).collect();
        return Err(Error::invalid(format!(
            "{address} suits none of this worker's transports, which are {schemes:?}"
        )));
    }
    Ok(found)
}

pub(super) async fn start_all(
    config: &AgentConfig,
    transports: &[Arc<dyn Transport>],
) -> Result<Vec<Listening>> {
    let mut started: Vec<Listening> = Vec::new();
    let mut failure = Error::invalid("the worker has no transport");
    let is_idle = |started: &[Listening], transport: &dyn Transport| {
        started.iter().all(|listening| listening.address.scheme() != Some(transport.scheme()))
    };
    'addresses: for address in &config.listen {
        let endpoint = address.resolve(&*config.runtime).await?;
        failure = Error::invalid(format!(
            "cannot listen at {address}: its transport has an address already"
        ));
        for transport in candidates(transports, address)? {
            if is_idle(&started, &**transport) {
                match start(config, &**transport, &endpoint).await? {
                    Ok(listening) => {
                        started.push(listening);
                        continue 'addresses;
                    }
                    Err(error) => failure = error,
                }
            }
        }
        return Err(failure);
    }
    for transport in transports {
        if is_idle(&started, &**transport) {
            let endpoint =
                transport.default_endpoint(config.interface, config.worker.incarnation().0);
            match start(config, &**transport, &endpoint).await? {
                Ok(listening) => started.push(listening),
                Err(error) => failure = error,
            }
        }
    }
    let mut with_ports = started.iter_mut().filter(|it| it.address.host_and_port().is_some());
    if let Some((port, first)) = config.advertise_port.zip(with_ports.next()) {
        first.address = first.address.clone().on_port(port);
    }
    if started.is_empty() { Err(failure) } else { Ok(started) }
}

/// The outer error is a mistake that no other transport could make up for.
async fn start(
    config: &AgentConfig,
    transport: &dyn Transport,
    endpoint: &Endpoint,
) -> Result<Result<Listening>> {
    let wanted = Address::new(transport.scheme(), endpoint);
    let is_exposed = matches!(endpoint, Endpoint::Ip(ip) if !ip.ip().to_canonical().is_loopback());
    if is_exposed && config.key.is_none() && !config.allow_strangers {
        return Err(Error::invalid(format!(
            "listening at {wanted}, beyond loopback, needs a key: set `GRADWIRE_KEY` to the same secret on every \
             worker, or call `Builder::key`. To let in anyone who can connect, set `GRADWIRE_ALLOW_STRANGERS=1`, \
             or call `Builder::allow_strangers`"
        )));
    }
    let listener = match transport.listen(&config.runtime, endpoint).await {
        Ok(listener) => listener,
        Err(cause) => {
            let error = Error::new(ErrorKind::Io, format!("cannot listen at {wanted}: {cause}"));
            tracing::warn!(%error, "a transport failed to start");
            return Ok(Err(error.with_source(cause)));
        }
    };
    let mut bound = listener.endpoint();
    if let Endpoint::Ip(ip) = &mut bound
        && ip.ip().is_unspecified()
    {
        ip.set_ip(config.interface);
    }
    let address = Address::new(transport.scheme(), &bound);
    let address = config.advertise.iter().fold(address, |address, host| address.on_host(host));
    Ok(Ok(Listening { address, listener }))
}

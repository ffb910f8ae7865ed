//! The agent that drives the protocol over any transports.

mod accept;
mod contained;
mod dial;
mod dial_back;
mod driver;
mod effects;
mod helpers;
mod hub;
mod leaving;
mod link;
mod listen;
mod peer;
mod polling;
mod pump;
mod reading;
mod spares;
mod watchdog;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;

use self::contained::contain;
use self::hub::Hub;
use super::Transport;
use crate::kernel::address::Address;
use crate::kernel::agent::{
    AgentConfig, Canceller, Completion, Request, RequestCallback, RpcAgent,
};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, WorkerInfo};

/// Turns transports into an [`RpcAgent`], by adding the handshake, ids, deadlines, cancellation,
/// heartbeats and flow control.
///
/// `T` only names the transport in aliases such as `TcpAgent`, and gives them their `Default`.
///
/// ```
/// # use gradwire_core::Builder;
/// # use gradwire_core::link::{LinkAgent, Transport};
/// fn over(builder: Builder, transport: impl Transport) -> Builder {
///     builder.agent(LinkAgent::new(transport))
/// }
/// ```
pub struct LinkAgent<T = ()> {
    transports: Vec<Arc<dyn Transport>>,
    hub: OnceLock<Arc<Hub>>,
    transport_type: PhantomData<fn() -> T>,
}

impl LinkAgent {
    /// An agent that reaches each peer over the first of `transports` that can. One that fails to
    /// start is left out, and the reason is logged.
    pub fn with_transports(transports: Vec<Arc<dyn Transport>>) -> Self {
        Self { transports, hub: OnceLock::new(), transport_type: PhantomData }
    }
}

impl<T: Transport> LinkAgent<T> {
    /// An agent with one transport.
    pub fn new(transport: T) -> Self {
        Self {
            transports: vec![Arc::new(transport)],
            hub: OnceLock::new(),
            transport_type: PhantomData,
        }
    }
}

impl<T: Transport + Default> Default for LinkAgent<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> LinkAgent<T> {
    fn hub(&self) -> Result<&Arc<Hub>> {
        self.hub.get().ok_or_else(|| Error::new(ErrorKind::NotRunning, "the agent is not running"))
    }
}

#[async_trait]
impl<T: 'static> RpcAgent for LinkAgent<T> {
    async fn start(
        &self,
        config: AgentConfig,
        callback: Arc<dyn RequestCallback>,
    ) -> Result<Vec<Address>> {
        let mut transports = Vec::from_iter(self.transports.iter().cloned().map(contain));
        let mut listening = Vec::new();
        if !config.dial_only {
            listening = listen::start_all(&config, &transports).await?;
            transports.retain(|transport| {
                listening.iter().any(|it| it.address.scheme() == Some(transport.scheme()))
            });
        }
        let addresses = Vec::from_iter(listening.iter().map(|it| it.address.clone()));
        let hub = Hub::new(config, transports, addresses.clone(), callback);
        self.hub
            .set(hub.clone())
            .map_err(|_| Error::invalid("the agent has been started already"))?;
        hub.start(listening.into_iter().map(|listening| listening.listener))?;
        Ok(addresses)
    }

    async fn introduce(&self, address: &Address) -> Result<Contact> {
        let hub = self.hub()?;
        let contact = dial::introduce(hub, address).await?;
        hub.peer_for(contact.clone());
        Ok(contact)
    }

    fn add_contact(&self, contact: Contact) {
        if let Ok(hub) = self.hub() {
            hub.peer_for(contact);
        }
    }

    fn send(&self, request: Request, completion: Completion) -> Canceller {
        let link = self.hub().and_then(|hub| {
            hub.config.limits.check(&request.message)?;
            hub.peer(&request.to)?.link(hub)
        });
        match link {
            Ok(link) => link.call(request, completion),
            Err(error) => {
                completion.complete(Err(error));
                Canceller::default()
            }
        }
    }

    async fn ready(&self, peer: &WorkerInfo) {
        let links = self.hub().and_then(|hub| hub.peer(peer)).map(|peer| peer.links());
        for link in links.unwrap_or_default() {
            link.room().await;
        }
    }

    async fn leave(&self, cause: Option<Error>) {
        if let Ok(hub) = self.hub() {
            hub.leave(cause).await;
        }
    }

    fn stop(&self) {
        if let Ok(hub) = self.hub() {
            hub.stop();
        }
    }
}

impl<T> Drop for LinkAgent<T> {
    fn drop(&mut self) {
        self.hub.get().inspect(|hub| hub.stop());
    }
}

impl<T> fmt::Debug for LinkAgent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LinkAgent")?;
        f.debug_list().entries(self.transports.iter().map(|transport| transport.scheme())).finish()
    }
}

//! A gradwire agent with no message ids, written with the public API alone.
//!
//! Each call has a TCP connection to itself. Whatever comes back on it is the reply, and hanging up
//! cancels the call. Two workers that have talked also keep one idle connection, a lifeline, whose
//! end tells each of the other's.
//!
//! It shows what [`RpcAgent`] asks for, and no more: it has no key, so it stays on loopback; it has
//! no heartbeats, so it waits for a frozen peer; and only the limit on descriptors bounds its calls.

mod callee;
mod caller;
mod latch;
mod node;
mod wire;

use std::sync::Arc;

use gradwire_core::{
    Address, AgentConfig, Canceller, Completion, Contact, Error, ErrorKind, Request,
    RequestCallback, Result, RpcAgent, async_trait,
};
use parking_lot::Mutex;

use crate::latch::Latch;
use crate::node::Node;

/// The agent. Give one to each worker.
#[derive(Default)]
pub struct CallPerConnection(Mutex<Option<Arc<Node>>>);

impl CallPerConnection {
    fn node(&self) -> Result<Arc<Node>> {
        let node = self.0.lock().clone();
        node.ok_or_else(|| Error::new(ErrorKind::NotRunning, "the agent is not running"))
    }
}

#[async_trait]
impl RpcAgent for CallPerConnection {
    async fn start(
        &self,
        config: AgentConfig,
        callback: Arc<dyn RequestCallback>,
    ) -> Result<Vec<Address>> {
        let node = Node::listen(config, callback).await?;
        *self.0.lock() = Some(node.clone());
        node.spawn(callee::accept(node.clone()));
        Ok(node.contact.addresses.clone())
    }

    async fn introduce(&self, address: &Address) -> Result<Contact> {
        let node = self.node()?;
        let contact = caller::introduce(&node, address).await?;
        node.add_contact(contact.clone());
        Ok(contact)
    }

    fn add_contact(&self, contact: Contact) {
        if let Ok(node) = self.node() {
            node.add_contact(contact);
        }
    }

    fn send(&self, request: Request, completion: Completion) -> Canceller {
        let cancelled = Latch::default();
        match self.node() {
            Ok(node) => {
                node.spawn(caller::call(node.clone(), request, completion, cancelled.clone()))
            }
            Err(error) => completion.complete(Err(error)),
        }
        Canceller::new(move || _ = cancelled.set(()))
    }

    async fn leave(&self, cause: Option<Error>) {
        if let Ok(node) = self.node() {
            node.leave(cause).await;
        }
    }

    fn stop(&self) {
        let node = self.0.lock().take();
        node.inspect(|node| node.stop());
    }
}

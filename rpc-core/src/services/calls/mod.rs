//! Typed functions: declaring them, calling them and serving them.

mod blocking;
mod delivery;
pub(crate) mod destination;
pub(crate) mod function;
pub(crate) mod handler;
pub(crate) mod incoming;
mod inlining;
pub(crate) mod outgoing;
pub(crate) mod settling;
pub(crate) mod stamp;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;

use self::blocking::Abandoned;
use super::extension::Extensions;
use super::peers::Peers;
use super::wire::coding::Registry;
use crate::kernel::agent::RpcAgent;
use crate::kernel::settings::Limits;
use crate::kernel::tasks::Tasks;
use crate::worker::WeakWorker;

/// What a worker needs to make calls and to serve them.
pub(crate) struct Calls {
    agent: Arc<dyn RpcAgent>,
    tasks: Arc<Tasks>,
    peers: Arc<Peers>,
    extensions: Extensions,
    limits: Limits,
    default_timeout: RwLock<Option<Duration>>,
    abandoned: Arc<Abandoned>,
    /// For the references inside arguments and results.
    registry: Registry,
    /// For extensions.
    worker: WeakWorker,
}

/// What [`Calls`] is made from.
pub(crate) struct CallsConfig {
    pub(crate) agent: Arc<dyn RpcAgent>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) extensions: Extensions,
    pub(crate) limits: Limits,
    pub(crate) default_timeout: Option<Duration>,
}

impl Calls {
    pub(crate) fn new(config: CallsConfig, registry: Registry, worker: WeakWorker) -> Arc<Self> {
        let CallsConfig { agent, tasks, peers, extensions, limits, default_timeout } = config;
        let default_timeout = RwLock::new(default_timeout);
        Arc::new(Self {
            agent,
            tasks,
            peers,
            extensions,
            limits,
            default_timeout,
            abandoned: Arc::default(),
            registry,
            worker,
        })
    }

    pub(crate) fn default_timeout(&self) -> Option<Duration> {
        *self.default_timeout.read()
    }

    pub(crate) fn set_default_timeout(&self, timeout: Option<Duration>) {
        *self.default_timeout.write() = timeout;
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.registry
    }
}

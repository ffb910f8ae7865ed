//! Settings for a worker, and wiring it together.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join;

use super::callback::Callback;
use super::network::Network;
use super::node::{Node, NodeConfig, StopOnDrop};
use super::{WeakWorker, Worker};
use crate::kernel::address::Address;
use crate::kernel::agent::{AgentConfig, RpcAgent};
use crate::kernel::error::{Error, ErrorKind, Failure, Result};
use crate::kernel::identity::{Incarnation, WorkerInfo};
use crate::kernel::key::Key;
use crate::kernel::pool::Threads;
use crate::kernel::runtime::{Runtime, random_u64};
use crate::kernel::settings::Limits;
use crate::kernel::tasks::Tasks;
use crate::link::{LinkAgent, Transport};
use crate::services::calls::CallsConfig;
use crate::services::calls::function::RemoteFn;
use crate::services::calls::handler::{Call, Functions};
use crate::services::extension::{Extension, Extensions};
use crate::services::group::description::{Group, Membership};
use crate::services::group::joining;

const SILENCE_LIMITS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(365 * 86_400);

/// Makes the choices that a [`Builder`] was not told, as a facade that knows of runtimes and backends can.
pub trait Defaults: Send + Sync + 'static {
    /// The runtime, if none was given.
    fn runtime(&self) -> Result<Arc<dyn Runtime>>;

    /// The transports, best first, if neither they nor an agent were given. `scheme` is the meeting address's.
    fn transports(&self, scheme: Option<&str>) -> Result<Vec<Arc<dyn Transport>>>;
}

/// Describes a worker that is yet to join its group. Mistakes are reported by [`join`](Self::join).
///
/// ```
/// # use std::time::Duration;
/// # use gradwire_core::{Builder, Group, RemoteFn, Result, Worker};
/// const ADD: RemoteFn<(i64, i64), i64> = RemoteFn::new("add");
///
/// async fn start(builder: Builder) -> Result<Worker> {
///     builder
///         .serve(ADD, |_call, (a, b)| async move { Ok(a + b) })
///         .timeout(Duration::from_secs(30))
///         .join(Group::from_env()?)
///         .await
/// }
/// ```
#[must_use]
pub struct Builder {
    name: String,
    defaults: Option<Box<dyn Defaults>>,
    runtime: Option<Arc<dyn Runtime>>,
    transports: Vec<Arc<dyn Transport>>,
    agent: Option<Box<dyn RpcAgent>>,
    functions: Functions,
    extensions: Vec<Arc<dyn Extension>>,
    timeout: Option<Duration>,
    silence_limit: Duration,
    polling: Duration,
    limits: Limits,
    key: Option<Key>,
    allow_strangers: bool,
    network: Network,
    blocking_threads: usize,
    check_leaks: bool,
}

impl Builder {
    /// Describes a worker called `name`, with no runtime and no transport yet.
    ///
    /// Most programs begin with `gradwire::worker` instead, which adds the usual ones, traces and gradients.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            defaults: None,
            runtime: None,
            transports: Vec::new(),
            agent: None,
            functions: Functions::default(),
            extensions: Vec::new(),
            timeout: Some(Duration::from_secs(60)),
            silence_limit: Duration::from_secs(10),
            polling: Duration::from_micros(100),
            limits: Limits::default(),
            key: None,
            allow_strangers: false,
            network: Network::default(),
            blocking_threads: std::thread::available_parallelism().map_or(0, usize::from).max(16),
            check_leaks: false,
        }
    }

    /// Serves `function` with an async `handler`, which occupies no thread while it waits.
    pub fn serve<A, R, F>(
        mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        self.functions.add(function, handler);
        self
    }

    /// Serves `function` with a `handler` that may block or compute for long, on the pool.
    pub fn serve_blocking<A: Send + 'static, R: Send + Sync + 'static>(
        mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> Result<R, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.functions.add_blocking(function, handler);
        self
    }

    /// Serves `function` with a `handler` that begins on the pool, and gives the future of its result.
    ///
    /// The call occupies no thread while that future waits, as for the rest of a batch. It may be
    /// polled first on that thread.
    pub fn serve_deferred<A, R, F>(
        mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> Result<F, Failure> + Send + Sync + 'static,
    ) -> Self
    where
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        self.functions.add_deferred(function, handler);
        self
    }

    /// Adds an extension.
    pub fn extension(mut self, extension: Arc<impl Extension>) -> Self {
        self.extensions.push(extension);
        self
    }

    /// Runs the worker on `runtime`.
    pub fn runtime(mut self, runtime: Arc<dyn Runtime>) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Adds a transport. Each peer is reached over the first that can reach it.
    ///
    /// A worker that is given any has none of the default ones.
    pub fn transport(self, transport: impl Transport) -> Self {
        self.transports([Arc::new(transport) as Arc<dyn Transport>])
    }

    /// Adds several transports, best first.
    pub fn transports(mut self, transports: impl IntoIterator<Item = Arc<dyn Transport>>) -> Self {
        self.transports.extend(transports);
        self
    }

    /// Carries messages with `agent`, in place of transports.
    pub fn agent(self, agent: impl RpcAgent) -> Self {
        self.boxed_agent(Box::new(agent))
    }

    /// As [`agent`](Self::agent), for one that is chosen at run time.
    pub fn boxed_agent(mut self, agent: Box<dyn RpcAgent>) -> Self {
        self.agent = Some(agent);
        self
    }

    /// Says what to use if no runtime or no transport is given.
    #[doc(hidden)]
    pub fn defaults(mut self, defaults: impl Defaults) -> Self {
        self.defaults = Some(Box::new(defaults));
        self
    }

    /// The timeout of calls that name none, or `None`. The default is 60 seconds.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// How long a peer may be silent before it is declared dead. The default is 10 seconds.
    pub fn silence_limit(mut self, limit: Duration) -> Self {
        self.silence_limit = limit;
        self
    }

    /// How long a link polls for more traffic before it sleeps, yielding the core as it does. After
    /// a call it polls up to twenty times as long for the reply, and while polling does not pay, less often. The
    /// default is 100 µs, and zero turns it off.
    pub fn polling(mut self, duration: Duration) -> Self {
        self.polling = duration;
        self
    }

    /// Bounds on messages and queues.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// The secret that peers must prove. The default is the variable `GRADWIRE_KEY`, if that is set.
    pub fn key(mut self, key: Key) -> Self {
        self.key = Some(key);
        self
    }

    /// Lets the worker listen beyond loopback with no key, so that anyone who can reach it can call
    /// its functions. Setting the variable `GRADWIRE_ALLOW_STRANGERS` to 1 does the same.
    pub fn allow_strangers(mut self) -> Self {
        self.allow_strangers = true;
        self
    }

    /// Listens at `address` with the transport that it names; give one for each. The default is the variable
    /// `GRADWIRE_LISTEN`, or else any free port on the interface that leads to the meeting point.
    ///
    /// Rank 0 keeps the meeting point's port, unless it [advertises](Self::advertise) one.
    pub fn listen(mut self, address: Address) -> Self {
        self.network.listen.push(address);
        self
    }

    /// Where peers are to look for this worker, if not where it listens: `host`, or `host:port` if a port
    /// is forwarded to that of its first transport with ports. The default is the variable `GRADWIRE_ADVERTISE`.
    pub fn advertise(mut self, host: impl Into<String>) -> Self {
        self.network.advertise = Some(host.into());
        self
    }

    /// Says that nobody can connect to this worker, as behind NAT or a firewall. It listens nowhere, and
    /// dials back when a peer wants to call it. Setting the variable `GRADWIRE_DIAL_ONLY` to 1 does the same.
    ///
    /// Calls between two such workers fail. Its death is noticed only after the silence limit.
    pub fn dial_only(mut self) -> Self {
        self.network.dial_only = true;
        self
    }

    /// How many blocking handlers and jobs may run at once, not counting those that are waiting for
    /// a call ([`Limits::waiting_threads`]). The default is the number of cores, but at least 16.
    pub fn blocking_threads(mut self, threads: usize) -> Self {
        self.blocking_threads = threads;
        self
    }

    /// Whether shutdown fails if others still hold references to this worker's values. It is off by default.
    pub fn check_leaks(mut self, check: bool) -> Self {
        self.check_leaks = check;
        self
    }

    /// Starts the worker and joins `group`. In a fixed group it ends when all members have come.
    ///
    /// If it fails, or the future is dropped, nothing of the worker is left.
    pub async fn join(mut self, group: Group) -> Result<Worker> {
        WorkerInfo::new(&self.name, group.rank, Incarnation(0))?;
        group.validate()?;
        self.validate()?;
        self.network.complete(&group)?;
        let (advertise, advertise_port) = self.network.advertised()?;
        let runtime = match (self.runtime.take(), &self.defaults) {
            (Some(runtime), _) => runtime,
            (None, Some(defaults)) => defaults.runtime()?,
            (None, None) => {
                return Err(Error::invalid(
                    "the worker has no runtime: give it one with `runtime`",
                ));
            }
        };
        let agent = self.choose_agent(&group)?;
        let incarnation = random_u64(&*runtime)
            .map_err(|error| Error::new(ErrorKind::Io, format!("no random numbers: {error}")))?;
        let info = WorkerInfo::new(&self.name, group.rank, Incarnation(incarnation))?;
        let config = AgentConfig {
            worker: info.clone(),
            group: group.name.clone(),
            runtime: runtime.clone(),
            listen: self.network.listen,
            interface: Ipv4Addr::LOCALHOST.into(),
            advertise,
            advertise_port,
            dial_only: self.network.dial_only,
            key: self.key,
            allow_strangers: self.allow_strangers,
            limits: self.limits,
            silence_limit: self.silence_limit,
            polling: self.polling,
        };
        let extensions: Extensions = self.extensions.into();
        let capturing = extensions.clone();
        let capture =
            move || capturing.iter().filter_map(|extension| extension.capture()).collect();
        let threads =
            Threads { computing: self.blocking_threads, waiting: self.limits.waiting_threads };
        let calls = CallsConfig {
            agent: agent.into(),
            tasks: Tasks::new(runtime, info.clone(), threads, Box::new(capture)),
            peers: Arc::default(),
            extensions,
            limits: self.limits,
            default_timeout: self.timeout,
        };
        let node = Node::new(NodeConfig {
            info: info.clone(),
            calls,
            membership: group.membership,
            functions: self.functions,
            check_leaks: self.check_leaks,
        });
        // One of the program's functions may have taken a name that is the library's.
        node.functions.validate()?;
        let callback = Arc::new(Callback(WeakWorker { node: Arc::downgrade(&node), info }));
        let worker = Worker { _keep_running: Some(Arc::new(StopOnDrop(node.clone()))), node };
        let joining = joining::join(&worker.node.group, &group, config, callback);
        let is_founder = match group.membership {
            Membership::Fixed { .. } => joining.await.map(|()| true),
            Membership::Open | Membership::Visitor => joining.await.map(|()| group.is_host()),
            // Any rank may be coming back. The wait begins first, so that it sees the first view.
            Membership::Elastic { .. } => {
                let first = async { Ok(worker.view().await.is_ok_and(|it| it.number() == 0)) };
                try_join(first, joining).await.map(|(is_founder, ())| is_founder)
            }
        };
        worker.node.is_founder.store(is_founder?, Relaxed);
        Ok(worker)
    }

    fn validate(&mut self) -> Result<()> {
        self.functions.validate()?;
        self.limits.validate()?;
        self.key = self.key.take().or_else(Key::from_variable);
        self.allow_strangers |=
            std::env::var_os("GRADWIRE_ALLOW_STRANGERS").is_some_and(|value| value == "1");
        let mistakes = [
            (
                self.key.as_ref().is_some_and(|key| key.expose().is_empty()),
                "the key (`key` or `GRADWIRE_KEY`) is empty",
            ),
            (self.blocking_threads == 0, "`blocking_threads` must be at least 1"),
            (
                !SILENCE_LIMITS.contains(&self.silence_limit),
                "`silence_limit` must be between 10 ms and a year",
            ),
            (self.polling > Duration::from_secs(60), "`polling` must be at most a minute"),
            (
                self.agent.is_some() && !self.transports.is_empty(),
                "give either an `agent` or transports, not both",
            ),
        ];
        mistakes
            .into_iter()
            .find(|(made, _)| *made)
            .map_or(Ok(()), |(_, mistake)| Err(Error::invalid(mistake)))
    }

    fn choose_agent(&mut self, group: &Group) -> Result<Box<dyn RpcAgent>> {
        if let Some(agent) = self.agent.take() {
            return Ok(agent);
        }
        let transports = match &self.defaults {
            _ if !self.transports.is_empty() => std::mem::take(&mut self.transports),
            Some(defaults) => defaults.transports(group.meeting.scheme().as_deref())?,
            None => {
                return Err(Error::invalid(
                    "the worker has no transport: give it one with `transport`",
                ));
            }
        };
        Ok(Box::new(LinkAgent::with_transports(transports)))
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}

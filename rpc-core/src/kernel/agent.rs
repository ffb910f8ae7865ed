//! The seam between the services and whatever carries their messages.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::address::Address;
use super::error::{Error, ErrorKind, Result};
use super::identity::{Contact, WorkerInfo};
use super::key::Key;
use super::message::Message;
use super::runtime::Runtime;
use super::settings::Limits;

/// Carries requests to workers, and brings their replies back.
///
/// Typed calls, groups, references and gradients are built on this trait alone. Most backends
/// implement the much smaller [`Transport`](crate::link::Transport) and leave this one to
/// [`LinkAgent`](crate::link::LinkAgent). An agent of your own must keep these rules:
///
/// - **A1.** A request reaches the callback of the very incarnation it was sent to, at most once.
///   That may be this worker. Requests need not stay in order.
/// - **A2.** Every [`Completion`] is completed: with the reply or the callback's error; with
///   [`Timeout`](ErrorKind::Timeout) at the deadline; with [`Cancelled`](ErrorKind::Cancelled); with
///   [`Connection`](ErrorKind::Connection) if the link breaks or the peer is gone; or with
///   [`NotRunning`](ErrorKind::NotRunning) once the agent has stopped. The agent's own errors say
///   whether the request [may have run](Error::with_may_have_run).
/// - **A3.** When a call is cancelled, expires or loses its link, the callee drops the callback's future.
/// - **A4.** Receiving never waits for a callback's future, and [`Priority`] is honoured.
/// - **A5.** Once a request has passed between two workers, each reports the other's end to
///   [`RequestCallback::peer_gone`], once, and takes no more requests from it.
/// - **A6.** The callback, and a completion, are called and dropped with no lock of the agent held,
///   and the callback's future is never polled inside [`send`](Self::send).
#[async_trait]
pub trait RpcAgent: Send + Sync + 'static {
    /// Starts to listen, and says where, beginning with the addresses of [`AgentConfig::listen`] as
    /// they were bound. It is called once, before anything else.
    ///
    /// If the future is dropped or fails, [`stop`](Self::stop) follows.
    async fn start(
        &self,
        config: AgentConfig,
        callback: Arc<dyn RequestCallback>,
    ) -> Result<Vec<Address>>;

    /// Finds out, in one attempt, who listens at `address`, and makes it reachable.
    ///
    /// An error of kind [`Connection`](ErrorKind::Connection) or [`Overloaded`](ErrorKind::Overloaded)
    /// means that a later attempt may succeed. Dropping the future abandons the attempt.
    async fn introduce(&self, address: &Address) -> Result<Contact>;

    /// Learns where a worker listens. A worker that has sent a request here is reachable without this.
    fn add_contact(&self, contact: Contact);

    /// Starts a call without blocking. Its outcome goes to `completion`, possibly before this returns.
    fn send(&self, request: Request, completion: Completion) -> Canceller;

    /// Ends when a call to `peer` would not have to wait long for credit. Dropping it does nothing.
    async fn ready(&self, peer: &WorkerInfo) {
        let _ = peer;
    }

    /// Leaves in good order, in bounded time: lets running [`Priority::Control`] requests answer,
    /// delivers all replies, and tells the peers, with `cause` if this worker is leaving over an error.
    ///
    /// [`stop`](Self::stop) follows, whether or not the future is dropped first.
    async fn leave(&self, cause: Option<Error>);

    /// Stops at once: fails all calls, drops the callback and its futures, and frees the addresses.
    /// It may be called more than once, and from any thread.
    fn stop(&self);
}

/// What an agent hands requests to.
///
/// ```
/// # use gradwire_core::{Message, RequestCallback, Result, WorkerInfo, async_trait};
/// struct Echo;
///
/// #[async_trait]
/// impl RequestCallback for Echo {
///     async fn process(&self, _from: &WorkerInfo, request: Message) -> Result<Message> {
///         Ok(request)
///     }
/// }
/// ```
#[async_trait]
pub trait RequestCallback: Send + Sync + 'static {
    /// Turns a request into its reply. Dropping the future cancels the handler.
    ///
    /// The first poll is brief, so an agent may make it where it receives, and spawn only if pending.
    async fn process(&self, from: &WorkerInfo, request: Message) -> Result<Message>;

    /// Hears that `peer` has ended, or is to be treated so from now on.
    fn peer_gone(&self, peer: &WorkerInfo, how: Departure) {
        let _ = (peer, how);
    }
}

/// How a peer ended, and the error that calls to it now get.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Departure {
    /// It said goodbye.
    Left(Error),
    /// It refuses connections, or has been silent for too long.
    Died(Error),
}

impl Departure {
    /// The error, which names the peer and says how it ended.
    pub fn error(&self) -> &Error {
        let (Self::Left(error) | Self::Died(error)) = self;
        error
    }
}

/// What an agent is started with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentConfig {
    /// The worker that it serves.
    pub worker: WorkerInfo,
    /// The group's name. Peers that give another are refused.
    pub group: String,
    /// Where to spawn, sleep and watch sockets.
    pub runtime: Arc<dyn Runtime>,
    /// Addresses at which it must listen. On rank 0 the first is the meeting point.
    pub listen: Vec<Address>,
    /// Where to listen, at any free port, with a transport that `listen` does not mention.
    pub interface: IpAddr,
    /// The host to give to peers in place of the one that it listens on.
    pub advertise: Option<String>,
    /// The port to give to peers, in the first address that has one.
    pub advertise_port: Option<u16>,
    /// Whether nobody can connect to it. An agent that can do without then listens nowhere, and gives no address.
    pub dial_only: bool,
    /// The secret that peers must prove.
    pub key: Option<Key>,
    /// Whether it may listen beyond loopback without a key.
    pub allow_strangers: bool,
    /// Bounds on messages and queues.
    pub limits: Limits,
    /// How long a peer may be silent before it is dead.
    pub silence_limit: Duration,
    /// How long to poll for more traffic before sleeping.
    pub polling: Duration,
}

/// A request on its way to an agent.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// The callee.
    pub to: WorkerInfo,
    /// What to deliver.
    pub message: Message,
    /// When to give up.
    pub deadline: Option<Instant>,
    /// What it may be kept waiting by.
    pub priority: Priority,
    /// Whether the caller blocks a thread on it, and so waits where another would be overloaded.
    pub patient: bool,
    /// Whether its future will be polled, and so can [read the reply](OpenCall::read_reply).
    pub(crate) is_awaited: bool,
}

impl Request {
    /// A top-level request with no deadline.
    pub fn new(to: WorkerInfo, message: Message) -> Self {
        Self {
            to,
            message,
            deadline: None,
            priority: Priority::TopLevel,
            patient: false,
            is_awaited: false,
        }
    }
}

/// What a request may be kept waiting by. An agent treats one that it does not know as `Nested`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Made by the program itself. It may wait for running handlers to end.
    TopLevel,
    /// Made by a handler. It must not wait for a handler or a top-level request, but may be refused.
    Nested,
    /// The library's own. It neither waits for other requests nor is refused for load.
    Control,
}

/// Receives the outcome of one call. Dropping it reports that the agent has stopped.
#[must_use = "dropping it fails the call"]
pub struct Completion {
    receive: Option<Box<dyn FnOnce(Result<Message>) + Send>>,
    /// Where a link keeps the deadline, which outlasts its own record of the call.
    pub(crate) deadline: Option<Instant>,
}

impl Completion {
    /// Hands the outcome to `receive`.
    pub fn new(receive: impl FnOnce(Result<Message>) + Send + 'static) -> Self {
        Self { receive: Some(Box::new(receive)), deadline: None }
    }

    /// Ends the call.
    pub fn complete(mut self, outcome: Result<Message>) {
        if let Some(receive) = self.receive.take() {
            receive(outcome);
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(receive) = self.receive.take() {
            let error = Error::new(ErrorKind::NotRunning, "the worker's agent is not running");
            receive(Err(error.with_may_have_run(true)));
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

/// Cancels one call. Dropping it, or using it after the call has ended, does nothing.
#[derive(Default)]
pub struct Canceller(Option<Cancel>);

enum Cancel {
    By(Box<dyn FnOnce() + Send + Sync>),
    OnLink { link: Arc<dyn OpenCall>, id: u64, reads_reply: bool },
}

/// What a link does for the future of one of its calls.
pub(crate) trait OpenCall: Send + Sync {
    fn cancel(self: Arc<Self>, id: u64);

    /// Looks for the reply on this thread, briefly. It gives `true` if the call has ended or `waker` is
    /// to be woken for another look, and `false` if it leaves the rest to the link's own task.
    fn read_reply(self: Arc<Self>, id: u64, waker: &Waker) -> bool;

    /// Hears that the future will not look after all.
    fn leave_to_driver(&self);
}

impl Canceller {
    /// Cancels by calling `cancel`. The default cancels nothing.
    pub fn new(cancel: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Cancel::By(Box::new(cancel))))
    }

    pub(crate) fn on_link(link: Arc<dyn OpenCall>, id: u64, reads_reply: bool) -> Self {
        Self(Some(Cancel::OnLink { link, id, reads_reply }))
    }

    /// Cancels the call.
    pub fn cancel(self) {
        match self.0 {
            Some(Cancel::By(cancel)) => cancel(),
            Some(Cancel::OnLink { link, id, .. }) => link.cancel(id),
            None => {}
        }
    }

    pub(super) fn reads_reply(&self) -> bool {
        matches!(self.0, Some(Cancel::OnLink { reads_reply: true, .. }))
    }

    pub(super) fn read_reply(&mut self, waker: &Waker) {
        if let Some(Cancel::OnLink { link, id, reads_reply }) = &mut self.0 {
            *reads_reply = link.clone().read_reply(*id, waker);
        }
    }

    pub(super) fn leave_to_driver(&mut self) {
        if let Some(Cancel::OnLink { link, reads_reply, .. }) = &mut self.0
            && std::mem::take(reads_reply)
        {
            link.leave_to_driver();
        }
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

//! Agents whose callback is the case's own.

use std::future::pending;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, ThreadId};

use gradwire_core::{
    AgentConfig, Canceller, Completion, Contact, Departure, Error, ErrorKind, Incarnation, Message,
    MessageKind, Request, RequestCallback, Result, RpcAgent, WorkerInfo, async_trait,
};
use parking_lot::Mutex;

use crate::harness::{Counter, Gate, Outcome, Rig};

/// Replies with the caller's name.
pub(super) const ECHO: &str = "echo";
pub(super) const FAIL: &str = "fail";
/// Never replies.
pub(super) const HOLD: &str = "hold";
/// Never replies, and sends [`ECHO`] to its caller when it is dropped.
pub(super) const SEND_ON_DROP: &str = "send_on_drop";

pub(super) fn message(kind: &str) -> Message {
    Message::new(MessageKind::new(kind))
}

/// A running agent. Dropping it stops it.
pub(super) struct Bare {
    pub(super) agent: Arc<dyn RpcAgent>,
    pub(super) config: AgentConfig,
    pub(super) contact: Contact,
    pub(super) callback: Arc<Callback>,
}

pub(super) struct Callback {
    agent: Weak<dyn RpcAgent>,
    /// Requests of any kind, and the thread of each one's first poll.
    pub(super) started: Counter,
    pub(super) threads: Mutex<Vec<ThreadId>>,
    /// Requests for [`HOLD`] that have started, and that have been dropped.
    pub(super) held: Counter,
    pub(super) dropped: Counter,
    /// Requests for [`SEND_ON_DROP`] that have started.
    pub(super) sending_on_drop: Counter,
    departures: Mutex<Vec<(WorkerInfo, Departure)>>,
}

/// Agents named `a`, `b`, `c` and so on, which know where the others listen.
pub(super) async fn agents<const N: usize>(rig: &Rig) -> Outcome<[Bare; N]> {
    agents_with(rig, |_| ()).await
}

pub(super) async fn agents_with<const N: usize>(
    rig: &Rig,
    configure: impl Fn(&mut AgentConfig),
) -> Outcome<[Bare; N]> {
    // Only a worker can make an `AgentConfig`.
    let [_worker] = rig.workers(|builder| builder).await?;
    let mut agents = Vec::new();
    for seat in rig.seats::<N>() {
        let mut config = rig.tap().config();
        config.worker = WorkerInfo::new(&seat.name(), seat.rank, Incarnation(fastrand::u64(..)))?;
        config.listen.clear();
        configure(&mut config);
        agents.push(Bare::start(rig, config).await?);
    }
    for one in &agents {
        let others = agents.iter().filter(|other| other.info() != one.info());
        others.for_each(|other| one.agent.add_contact(other.contact.clone()));
    }
    Ok(agents.try_into().map_err(|_| "there is one for each seat")?)
}

impl Bare {
    pub(super) async fn start(rig: &Rig, config: AgentConfig) -> Outcome<Self> {
        let agent = Arc::<dyn RpcAgent>::from(rig.agent());
        let callback = Arc::new(Callback {
            agent: Arc::downgrade(&agent),
            started: Counter::new(),
            threads: Mutex::default(),
            held: Counter::new(),
            dropped: Counter::new(),
            sending_on_drop: Counter::new(),
            departures: Mutex::default(),
        });
        let addresses = agent.start(config.clone(), callback.clone()).await?;
        let contact = Contact::new(config.worker.clone(), addresses);
        Ok(Self { agent, config, contact, callback })
    }

    pub(super) fn info(&self) -> &WorkerInfo {
        &self.contact.worker
    }

    pub(super) fn departures(&self) -> Vec<(WorkerInfo, Departure)> {
        self.callback.departures.lock().clone()
    }

    pub(super) fn call(&self, to: &Self, kind: &str) -> Call {
        self.send(Request::new(to.info().clone(), message(kind)))
    }

    pub(super) fn send(&self, request: Request) -> Call {
        let (outcome, finished) = (Arc::new(OnceLock::new()), Gate::new());
        let (slot, gate) = (outcome.clone(), finished.clone());
        let completion = Completion::new(move |outcome| {
            slot.get_or_init(|| outcome);
            gate.open();
        });
        Call { canceller: self.agent.send(request, completion), outcome, finished }
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        self.agent.stop();
    }
}

/// Dropping it cancels nothing.
pub(super) struct Call {
    canceller: Canceller,
    outcome: Arc<OnceLock<Result<Message>>>,
    finished: Gate,
}

impl Call {
    pub(super) fn cancel(&mut self) {
        std::mem::take(&mut self.canceller).cancel();
    }

    pub(super) fn is_finished(&self) -> bool {
        self.finished.is_open()
    }

    pub(super) async fn outcome(self) -> Result<Message> {
        self.finished.opened().await;
        self.outcome.wait().clone()
    }
}

#[async_trait]
impl RequestCallback for Callback {
    async fn process(&self, from: &WorkerInfo, request: Message) -> Result<Message> {
        self.threads.lock().push(thread::current().id());
        self.started.add();
        match request.kind.as_str() {
            ECHO => {
                let mut reply = Message::default();
                reply.payload = from.name().into();
                Ok(reply)
            }
            HOLD => {
                let _running = self.dropped.on_drop();
                self.held.add();
                pending().await
            }
            SEND_ON_DROP => {
                let _running = SendOnDrop(&self.agent, from);
                self.sending_on_drop.add();
                pending().await
            }
            _ => Err(Error::new(ErrorKind::Failed, "on purpose")),
        }
    }

    fn peer_gone(&self, peer: &WorkerInfo, how: Departure) {
        self.departures.lock().push((peer.clone(), how));
    }
}

struct SendOnDrop<'a>(&'a Weak<dyn RpcAgent>, &'a WorkerInfo);

impl Drop for SendOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(agent) = self.0.upgrade() {
            agent.send(Request::new(self.1.clone(), message(ECHO)), Completion::new(drop));
        }
    }
}

//! An agent around another, through which a case sees what passes between the services and any agent.

use std::future::poll_fn;
use std::sync::Arc;

use gradwire_core::{
    Address, AgentConfig, Canceller, Completion, Contact, Departure, Error, ErrorKind, Message,
    MessageKind, Priority, Request, RequestCallback, Result, RpcAgent, WorkerInfo, async_trait,
};
use parking_lot::Mutex;

/// One is shared by all the workers of a case.
#[derive(Clone, Default)]
pub(crate) struct Tap(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    config: Option<AgentConfig>,
    sent: Vec<(MessageKind, Priority)>,
    lost: Vec<MessageKind>,
    waiting: Vec<MessageKind>,
    too_late: Option<MessageKind>,
}

impl Tap {
    /// What the latest agent was started with.
    pub(crate) fn config(&self) -> AgentConfig {
        self.0.lock().config.clone().expect("a worker has started")
    }

    /// The priorities of the requests for `function` that were sent since this was last asked.
    pub(crate) fn take_priorities(&self, function: &str) -> Vec<Priority> {
        let sent = &mut self.0.lock().sent;
        sent.extract_if(.., |(kind, _)| kind.as_str() == function).map(|sent| sent.1).collect()
    }

    /// Loses every request for `function` from now on, even one from a worker to itself.
    pub(crate) fn lose(&self, function: &str) {
        self.0.lock().lost.push(MessageKind::new(function));
    }

    /// Answers the next request for `function` as a worker does that is just stopping.
    pub(crate) fn answer_as_stopping(&self, function: &str) {
        self.0.lock().too_late = Some(MessageKind::new(function));
    }

    /// How many handlers of `function` have been polled, and have not ended.
    pub(crate) fn waiting(&self, function: &str) -> usize {
        self.0.lock().waiting.iter().filter(|kind| kind.as_str() == function).count()
    }

    pub(super) fn wrap(&self, inner: Box<dyn RpcAgent>) -> impl RpcAgent + use<> {
        Tapped { inner, tap: self.clone() }
    }
}

/// An agent or a callback.
struct Tapped<T> {
    inner: T,
    tap: Tap,
}

#[async_trait]
impl RpcAgent for Tapped<Box<dyn RpcAgent>> {
    async fn start(
        &self,
        config: AgentConfig,
        callback: Arc<dyn RequestCallback>,
    ) -> Result<Vec<Address>> {
        self.tap.0.lock().config = Some(config.clone());
        self.inner.start(config, Arc::new(Tapped { inner: callback, tap: self.tap.clone() })).await
    }

    async fn introduce(&self, address: &Address) -> Result<Contact> {
        self.inner.introduce(address).await
    }

    fn add_contact(&self, contact: Contact) {
        self.inner.add_contact(contact);
    }

    fn send(&self, request: Request, completion: Completion) -> Canceller {
        let mut state = self.tap.0.lock();
        state.sent.push((request.message.kind.clone(), request.priority));
        let is_lost = state.lost.contains(&request.message.kind);
        drop(state);
        if !is_lost {
            return self.inner.send(request, completion);
        }
        completion.complete(Err(Error::new(ErrorKind::Connection, "lost").with_may_have_run(true)));
        Canceller::default()
    }

    async fn ready(&self, peer: &WorkerInfo) {
        self.inner.ready(peer).await;
    }

    async fn leave(&self, cause: Option<Error>) {
        self.inner.leave(cause).await;
    }

    fn stop(&self) {
        self.inner.stop();
    }
}

#[async_trait]
impl RequestCallback for Tapped<Arc<dyn RequestCallback>> {
    async fn process(&self, from: &WorkerInfo, request: Message) -> Result<Message> {
        let (kind, mut waiting) = (request.kind.clone(), None);
        if self.tap.0.lock().too_late.take_if(|late| *late == kind).is_some() {
            return Err(Error::new(ErrorKind::NotRunning, "the worker is not running"));
        }
        let mut handler = self.inner.process(from, request);
        poll_fn(|cx| {
            let polled = handler.as_mut().poll(cx);
            if polled.is_pending() {
                waiting.get_or_insert_with(|| Waiting::new(&self.tap, &kind));
            }
            polled
        })
        .await
    }

    fn peer_gone(&self, peer: &WorkerInfo, how: Departure) {
        self.inner.peer_gone(peer, how);
    }
}

/// Counts a handler as waiting until it is dropped.
struct Waiting<'a>(&'a Tap, &'a MessageKind);

impl<'a> Waiting<'a> {
    fn new(tap: &'a Tap, kind: &'a MessageKind) -> Self {
        tap.0.lock().waiting.push(kind.clone());
        Self(tap, kind)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.0.lock().waiting.extract_if(.., |kind| kind == self.1).next();
    }
}

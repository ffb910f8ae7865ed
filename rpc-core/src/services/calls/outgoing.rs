//! The caller's side of a call.

use std::any::type_name;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smol_str::SmolStr;

use super::destination::{Destination, Target};
use super::function::{Class, RemoteFn};
use super::stamp::Stamp;
use crate::kernel::agent::{Canceller, Completion, Priority, Request};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::{RpcFuture, oneshot};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::{Message, MessageKind};
use crate::kernel::runtime::{Backoff, deadline_after};
use crate::kernel::scope::{Frame, guarded};
use crate::kernel::tasks::Activity;
use crate::services::extension::{CallForm, CallInfo, ReplyHook};
use crate::services::ledger::{Ledger, Tally};
use crate::services::node::Node;
use crate::services::references::{self, Handle};
use crate::services::wire::coding::{self, Coded};
use crate::worker::Worker;

/// How often a control message is sent before the links to a live peer are given up as hopeless.
const DELIVERY_ATTEMPTS: usize = 16;

/// A call that has been encoded, and can no longer fail on account of its arguments.
pub(crate) struct Prepared {
    pub(crate) open: Box<Open>,
    request: Request,
}

/// A call from its start until its outcome has been dealt with.
pub(crate) struct Open {
    pub(crate) node: Arc<Node>,
    pub(crate) ledger: Arc<Ledger>,
    function: SmolStr,
    started: Instant,
    bytes_sent: usize,
    bytes_received: usize,
    hooks: Vec<ReplyHook>,
    /// The references among the arguments. The callee claims its own before its handler starts, so
    /// these need last only as long as the call.
    _lent: Vec<Handle>,
    /// Last, so that whatever the other fields' destructors start is counted before this ends.
    activity: Option<Activity>,
}

/// Starts a call whose result comes back.
pub(crate) fn call<A, R: Send + 'static>(
    node: &Arc<Node>,
    to: Target<'_>,
    function: RemoteFn<A, R>,
    arguments: &A,
    form: CallForm,
) -> RpcFuture<R> {
    let Some((_, read_result)) = function.result else {
        let (name, result) = (function.name, type_name::<R>());
        let message = format!("`{name}` gives a `{result}`, which cannot be sent: use `remote`");
        return RpcFuture::finished(&node.tasks, Err(Error::new(ErrorKind::Encode, message)));
    };
    let prepared = match Prepared::new(node, to, function, arguments, form) {
        Ok(prepared) => prepared,
        Err(error) => return RpcFuture::finished(&node.tasks, Err(error)),
    };
    let (promise, receiver) = oneshot();
    let canceller = prepared.send(move |open, reply| {
        let decoded = reply.and_then(|reply| {
            let decoded = coding::decode(Some(&open.node), read_result, reply);
            decoded.map_err(|error| open.blame(error.with_may_have_run(true)))
        });
        open.tally(decoded.is_err());
        promise.complete(match decoded {
            Ok(Coded { value, references }) => {
                open.settle_after(references);
                Ok(value)
            }
            Err(error) => {
                open.settle();
                Err(error)
            }
        });
    });
    RpcFuture::new(&node.tasks, receiver, canceller)
}

/// Calls an idempotent function until a link lasts long enough to bring its answer, or the peer is
/// gone. Also says whether an attempt was lost, in which case a copy may yet arrive.
pub(crate) async fn deliver<A, R: Send + 'static>(
    node: &Arc<Node>,
    to: &WorkerInfo,
    function: RemoteFn<A, R>,
    arguments: A,
) -> (Result<R>, bool) {
    let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
    let mut attempts = 0;
    loop {
        let answer = call(node, to.without_timeout(), function, &arguments, CallForm::Future);
        let outcome = answer.await;
        attempts += 1;
        let link_broke =
            |error: &Error| error.kind() == ErrorKind::Connection && error.origin().is_none();
        let is_there =
            || node.peers.known(to.incarnation()).is_some_and(|peer| peer.check_present().is_ok());
        if !outcome.as_ref().is_err_and(link_broke) || !is_there() || attempts == DELIVERY_ATTEMPTS
        {
            return (outcome, attempts > 1);
        }
        drop(outcome);
        backoff.pause(node.runtime()).await;
    }
}

impl Prepared {
    pub(crate) fn new<A, R>(
        node: &Arc<Node>,
        to: Target<'_>,
        function: RemoteFn<A, R>,
        arguments: &A,
        form: CallForm,
    ) -> Result<Self> {
        let write = |payload: &mut Vec<u8>| (function.write_arguments)(arguments, payload);
        Self::untyped(node, to, function.name, function.class, &write, form)
    }

    fn untyped(
        node: &Arc<Node>,
        to: Target<'_>,
        function: &'static str,
        class: Class,
        write_arguments: &dyn Fn(&mut Vec<u8>) -> Result<()>,
        form: CallForm,
    ) -> Result<Self> {
        node.tasks.check_running()?;
        let (ledger, function) = (to.resolve(node)?, SmolStr::new_static(function));
        let Coded { value: mut message, references } = coding::encode(Some(node), write_arguments)
            .map_err(|error| error.with_may_have_run(false).in_call(&ledger.peer, &function))?;
        message.kind = MessageKind(function.clone());
        let (frame, started) = (Frame::current(), node.runtime().now());
        let deadline = deadline_after(started, to.timeout(node));
        let mut open = Box::new(Open {
            node: node.clone(),
            ledger,
            function,
            started,
            bytes_sent: content_size(&message),
            bytes_received: 0,
            hooks: Vec::new(),
            _lent: references,
            activity: (class != Class::Quiet).then(|| node.tasks.begin()),
        });
        let mut ready = Ok(());
        if let Some(serial) = open.serial() {
            // The inherited deadline only informs the callee. It takes effect when the request that
            // waits for this call is cancelled, so a call that is detached escapes it.
            let earliest = [deadline, frame.deadline].into_iter().flatten().min();
            let remaining = earliest.map(|deadline| deadline.saturating_duration_since(started));
            Stamp { serial, remaining, form }.write(&mut message);
            ready = open.consult_extensions(&mut message, form, class);
        }
        if let Err(error) = ready.and_then(|()| node.limits.check(&message)) {
            let error = open.blame(error);
            open.run_hooks(&mut Err(error.clone()));
            return Err(error);
        }
        message.buffers.iter_mut().for_each(|buffer| buffer.clear_tag());
        let priority = match class {
            Class::Control | Class::Quiet => Priority::Control,
            Class::Ordinary if frame.nested => Priority::Nested,
            Class::Ordinary => Priority::TopLevel,
        };
        let (to, patient) = (open.ledger.peer.clone(), form == CallForm::Blocking);
        Ok(Self { open, request: Request { to, message, deadline, priority, patient } })
    }

    /// Sends it. `finish` gets the outcome, and must [`settle`](Open::settle) the call.
    pub(crate) fn send(
        self,
        finish: impl FnOnce(&Open, Result<Message>) + Send + 'static,
    ) -> Canceller {
        let Self { mut open, request } = self;
        if let Some(serial) = open.serial() {
            open.ledger.open(serial, &open.function, open.started);
        }
        let node = open.node.clone();
        let completion = Completion::new(move |outcome| {
            open.bytes_received = outcome.as_ref().map_or(0, content_size);
            let mut outcome = outcome.map_err(|error| open.blame(error));
            open.run_hooks(&mut outcome);
            // Only a user's destructor can panic here, and it must not take the link along.
            drop(guarded(move || finish(&open, outcome)));
        });
        node.agent.send(request, completion)
    }
}

impl Open {
    pub(crate) fn serial(&self) -> Option<u64> {
        self.activity.as_ref().map(|activity| activity.serial)
    }

    fn blame(&self, error: Error) -> Error {
        error.in_call(&self.ledger.peer, &self.function)
    }

    fn consult_extensions(
        &mut self,
        request: &mut Message,
        form: CallForm,
        class: Class,
    ) -> Result<()> {
        if self.node.extensions.is_empty() {
            return Ok(());
        }
        let worker = &Worker::borrowed(self.node.clone());
        let (peer, function, control) =
            (&self.ledger.peer, &self.function, class == Class::Control);
        let call = CallInfo { worker, peer, function, form, control };
        for extension in self.node.extensions.iter() {
            self.hooks.extend(guarded(|| extension.on_call(&call, request))??);
        }
        Ok(())
    }

    fn run_hooks(&mut self, outcome: &mut Result<Message>) {
        for hook in std::mem::take(&mut self.hooks) {
            let verdict = guarded(|| hook(outcome.as_mut().map_err(|error| &*error)));
            if let (Ok(_), Err(error) | Ok(Err(error))) = (&*outcome, verdict) {
                *outcome = Err(self.blame(error.with_may_have_run(true)));
            }
        }
    }

    pub(crate) fn tally(&self, failed: bool) {
        if self.activity.is_some() {
            let took = self.node.runtime().now().saturating_duration_since(self.started);
            let (bytes_sent, bytes_received) = (self.bytes_sent, self.bytes_received);
            self.ledger.tally(&self.function, &Tally { failed, bytes_sent, bytes_received, took });
        }
    }

    pub(crate) fn settle(&self) {
        if let Some(serial) = self.serial() {
            self.ledger.settle(serial);
        }
    }

    /// Settles the call once the references in its reply are confirmed. The callee keeps its own until then.
    fn settle_after(&self, received: Vec<Handle>) {
        let Some(serial) = self.serial().filter(|_| !received.is_empty()) else {
            return self.settle();
        };
        let settle = SettleOnDrop(self.ledger.clone(), serial);
        self.node.tasks.spawn_chore(async move {
            references::all_confirmed(received).await;
            drop(settle);
        });
    }
}

/// Settles a call even if the worker stops first.
struct SettleOnDrop(Arc<Ledger>, u64);

impl Drop for SettleOnDrop {
    fn drop(&mut self) {
        self.0.settle(self.1);
    }
}

fn content_size(message: &Message) -> usize {
    message.size() - message.headers.as_bytes().len()
}

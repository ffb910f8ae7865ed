//! The caller's side of a call.

use std::any::type_name;
use std::sync::Arc;
use std::time::Instant;

use smol_str::SmolStr;

use super::Calls;
use super::destination::Target;
use super::function::{Class, RemoteFn};
use super::stamp::{Stamp, write_label};
use crate::kernel::activity::{Activity, ActivityId};
use crate::kernel::agent::{Canceller, Completion, Priority, Request};
use crate::kernel::deferral::Deferral;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::{RpcFuture, oneshot};
use crate::kernel::message::{Message, MessageKind};
use crate::kernel::runtime::deadline_after;
use crate::kernel::scope::{RequestState, guarded};
use crate::services::extension::{CallForm, CallInfo, ReplyHook};
use crate::services::peer_state::{CallStats, PeerState};
use crate::services::wire::coding::{self, Coded, Reference};

/// A call that has been encoded, and can no longer fail on account of its arguments.
pub(crate) struct Prepared {
    pub(crate) pending: Box<Pending>,
    request: Request,
}

/// A call from its start until its outcome has been dealt with.
pub(crate) struct Pending {
    calls: Arc<Calls>,
    pub(crate) callee: Arc<PeerState>,
    function: SmolStr,
    started: Instant,
    bytes_sent: usize,
    bytes_received: usize,
    hooks: Vec<ReplyHook>,
    /// The references among the arguments. The callee claims its own before its handler starts, so
    /// these need last only as long as the call.
    lent: Vec<Arc<dyn Reference>>,
    /// Last, so that whatever the other fields' destructors start is counted before this ends.
    activity: Option<Activity>,
}

impl Calls {
    /// Starts a call whose result comes back.
    pub(crate) fn call<A, R: Send + 'static>(
        self: &Arc<Self>,
        to: Target<'_>,
        function: RemoteFn<A, R>,
        arguments: &A,
        form: CallForm,
    ) -> RpcFuture<R> {
        let Some((_, read_result)) = function.result else {
            let (name, result) = (function.name, type_name::<R>());
            let message =
                format!("`{name}` gives a `{result}`, which cannot be sent: use `remote`");
            return RpcFuture::finished(&self.tasks, Err(Error::new(ErrorKind::Encode, message)));
        };
        let prepared = match Prepared::new(self, to, function, arguments, form) {
            Ok(prepared) => prepared,
            Err(error) => return RpcFuture::finished(&self.tasks, Err(error)),
        };
        let (promise, receiver) = oneshot();
        let canceller = prepared.send(move |pending, reply| {
            let decoded = reply.and_then(|mut reply| {
                let decoded =
                    coding::decode(Some(&pending.calls.registry), read_result, &mut reply);
                decoded.map_err(|error| pending.attribute(error.with_may_have_run(true)))
            });
            pending.record_stats(decoded.is_err());
            let outcome = match decoded {
                Ok(Coded { value, references }) => {
                    pending.settle_after(references);
                    Ok(value)
                }
                Err(error) => {
                    pending.settle();
                    Err(error)
                }
            };
            pending.calls.tasks.complete(promise, outcome);
        });
        RpcFuture::new(&self.tasks, receiver, canceller)
    }
}

impl Prepared {
    pub(crate) fn new<A, R>(
        calls: &Arc<Calls>,
        to: Target<'_>,
        function: RemoteFn<A, R>,
        arguments: &A,
        form: CallForm,
    ) -> Result<Self> {
        let write = |payload: &mut Vec<u8>| (function.write_arguments)(arguments, payload);
        Self::untyped(calls, to, function.name, function.class, &write, form)
    }

    fn untyped(
        calls: &Arc<Calls>,
        to: Target<'_>,
        function: &'static str,
        class: Class,
        write_arguments: &dyn Fn(&mut Vec<u8>) -> Result<()>,
        form: CallForm,
    ) -> Result<Self> {
        calls.tasks.check_running()?;
        let (callee, kind) = (to.resolve(&calls.peers)?, SmolStr::new_static(function));
        let function = to.label.map_or_else(|| kind.clone(), SmolStr::new);
        let Coded { value: mut message, references } =
            coding::encode(Some(&calls.registry), write_arguments)
                .map_err(|error| error.with_may_have_run(false).in_call(&callee.info, &function))?;
        message.kind = MessageKind(kind);
        to.label.inspect(|label| write_label(&mut message, label));
        let (parent, started) = (RequestState::current(), calls.tasks.runtime.now());
        let deadline = deadline_after(started, to.timeout_or(|| calls.default_timeout()));
        let mut pending = Box::new(Pending {
            calls: calls.clone(),
            callee,
            function,
            started,
            bytes_sent: content_size(&message),
            bytes_received: 0,
            hooks: Vec::new(),
            lent: references,
            activity: (class != Class::Quiet).then(|| calls.tasks.begin()),
        });
        let priority = match class {
            Class::Control | Class::Quiet => Priority::Control,
            Class::Ordinary if parent.nested => Priority::Nested,
            Class::Ordinary => Priority::TopLevel,
        };
        let mut ready = Ok(());
        if let Some(id) = pending.id() {
            // The inherited deadline only informs the callee. It takes effect when the request that
            // waits for this call is cancelled, so a call that is detached escapes it.
            let earliest = [deadline, parent.deadline].into_iter().flatten().min();
            let remaining = earliest.map(|deadline| deadline.saturating_duration_since(started));
            let priority =
                if class == Class::Ordinary { parent.thread_priority() } else { priority };
            Stamp { call: id, remaining, form, priority }.write(&mut message);
            ready = pending.consult_extensions(&mut message, form, class);
        }
        if let Err(error) = ready.and_then(|()| calls.limits.check(&message)) {
            let error = pending.attribute(error);
            pending.run_hooks(&mut Err(error.clone()));
            return Err(error);
        }
        calls.tasks.dispose_of_tags(&mut message);
        let (to, patient) = (pending.callee.info.clone(), form == CallForm::Blocking);
        // The group's own calls mostly wait for others, or have nobody waiting for them.
        let is_awaited = form != CallForm::Reference && class != Class::Quiet;
        Ok(Self {
            pending,
            request: Request { to, message, deadline, priority, patient, is_awaited },
        })
    }

    /// Sends it. `finish` gets the outcome, and must [`settle`](Pending::settle) the call.
    pub(crate) fn send(
        self,
        finish: impl FnOnce(&Pending, Result<Message>) + Send + 'static,
    ) -> Canceller {
        let Self { mut pending, request } = self;
        if let Some(id) = pending.id() {
            pending.callee.open(id, &pending.function, pending.started);
        }
        let calls = pending.calls.clone();
        let completion = Completion::new(move |outcome| {
            pending.bytes_received = outcome.as_ref().map_or(0, content_size);
            let mut outcome = outcome.map_err(|error| pending.attribute(error));
            pending.run_hooks(&mut outcome);
            // Only a foreign waker can panic here, and it must not take the link along.
            drop(guarded(move || finish(&pending, outcome)));
        });
        calls.agent.send(request, completion)
    }
}

impl Pending {
    pub(crate) fn id(&self) -> Option<ActivityId> {
        self.activity.as_ref().map(|activity| activity.id)
    }

    fn attribute(&self, error: Error) -> Error {
        error.in_call(&self.callee.info, &self.function)
    }

    fn consult_extensions(
        &mut self,
        request: &mut Message,
        form: CallForm,
        class: Class,
    ) -> Result<()> {
        if self.calls.extensions.is_empty() {
            return Ok(());
        }
        let worker = &self.calls.worker.upgrade()?;
        let (peer, function, control) =
            (&self.callee.info, &self.function, class == Class::Control);
        let call = CallInfo { worker, peer, function, form, control };
        for extension in self.calls.extensions.iter() {
            self.hooks.extend(guarded(|| extension.on_call(&call, request))??);
        }
        Ok(())
    }

    fn run_hooks(&mut self, outcome: &mut Result<Message>) {
        for hook in std::mem::take(&mut self.hooks) {
            let verdict = guarded(|| hook(outcome.as_mut().map_err(|error| &*error)));
            if let (Ok(_), Err(error) | Ok(Err(error))) = (&*outcome, verdict) {
                *outcome = Err(self.attribute(error.with_may_have_run(true)));
            }
        }
    }

    pub(crate) fn record_stats(&self, failed: bool) {
        if self.activity.is_some() {
            let took = self.calls.tasks.runtime.now().saturating_duration_since(self.started);
            let (bytes_sent, bytes_received) = (self.bytes_sent, self.bytes_received);
            self.callee
                .record(&self.function, &CallStats { failed, bytes_sent, bytes_received, took });
        }
    }

    pub(crate) fn settle(&self) {
        if let Some(id) = self.id() {
            self.callee.settle(id);
        }
    }

    fn settle_after(&self, received: Vec<Arc<dyn Reference>>) {
        if let Some(id) = self.id() {
            self.calls.settle_after(&self.callee, id, received);
        }
    }
}

impl Drop for Pending {
    // The other calls of a link that has broken are not to wait for these values' destructors.
    fn drop(&mut self) {
        if !self.lent.is_empty() {
            let _deferral = Deferral::begin();
            self.lent.clear();
        }
    }
}

fn content_size(message: &Message) -> usize {
    message.size() - message.headers.as_bytes().len()
}

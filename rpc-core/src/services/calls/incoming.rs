//! The callee's side of a call.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::Arc;

use super::Calls;
use super::function::Class;
use super::handler::{Call, Functions, Invocation, Returned, Served};
use super::stamp::{Stamp, shown_name};
use crate::kernel::activity::{Activity, ActivityId};
use crate::kernel::agent::Priority;
use crate::kernel::backlog::LEAST_COUNTED_BYTES;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::yield_once;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::{BoxFuture, deadline_after};
use crate::kernel::scope::{Ambients, RequestState, Scope, guarded};
use crate::kernel::tasks::Disposing;
use crate::services::extension::{CallForm, CallInfo};
use crate::services::peer_state::PeerState;
use crate::worker::Worker;

/// What becomes of a request as it arrives.
pub(crate) enum Arrival<'a> {
    Quiet(Quiet<'a>),
    Admitted(Admitted<'a>),
}

/// A request that is answered at once, whatever state the worker is in.
pub(crate) struct Quiet<'a> {
    calls: &'a Calls,
    served: &'a Served,
}

/// A request that counts as work from now until this is dropped.
pub(crate) struct Admitted<'a> {
    calls: &'a Calls,
    pub(crate) caller: Arc<PeerState>,
    served: Result<&'a Served>,
    stamp: Stamp,
    activity: Activity,
}

impl Calls {
    pub(crate) fn receive<'a>(
        &'a self,
        functions: &'a Functions,
        worker: &Worker,
        from: &WorkerInfo,
        request: &Message,
    ) -> Result<Arrival<'a>> {
        let served = functions.find(&request.kind);
        if let Ok(served @ Served { class: Class::Quiet, .. }) = served {
            return Ok(Arrival::Quiet(Quiet { calls: self, served }));
        }
        let stamp = Stamp::read(request)?;
        let (caller, activities) = (self.peers.get_or_insert(from), &self.tasks.activities);
        let activity = caller.admit(stamp.call, || {
            if stamp.priority != Priority::Control
                && from != worker.info()
                && activities.is_refusing()
            {
                return Err(Error::new(ErrorKind::Connection, "it is shutting down"));
            }
            Ok(activities.begin(|| true))
        })?;
        Ok(Arrival::Admitted(Admitted { calls: self, caller, served, stamp, activity }))
    }
}

impl<'a> Quiet<'a> {
    pub(crate) fn run(
        self,
        worker: &Worker,
        from: &WorkerInfo,
        request: &'a mut Message,
    ) -> BoxFuture<'a, Result<Returned>> {
        let Self { calls, served } = self;
        let call = Call { worker: worker.clone(), caller: from.clone(), scope: Scope::default() };
        let invocation = Invocation {
            calls,
            function: served.name,
            form: CallForm::Future,
            priority: Priority::Control,
            request_bytes: request.size(),
            backlog: None,
        };
        served.handler.run(invocation, call, request)
    }
}

impl Admitted<'_> {
    pub(crate) fn id(&self) -> ActivityId {
        self.stamp.call
    }

    pub(crate) fn form(&self) -> CallForm {
        self.stamp.form
    }

    pub(crate) async fn run(&self, worker: &Worker, request: &mut Message) -> Result<Returned> {
        let (calls, from, stamp) = (self.calls, &self.caller.info, &self.stamp);
        let served = self.served.clone()?;
        let has_reply = stamp.form != CallForm::Reference && stamp.priority != Priority::Control;
        let invocation = Invocation {
            calls,
            function: served.name,
            form: stamp.form,
            priority: stamp.priority,
            request_bytes: request.size(),
            backlog: has_reply.then_some(&self.caller.backlog),
        };
        if !served.inlining.allows(request) {
            yield_once().await;
        }
        if self.caller.backlog.is_full(&calls.limits)
            && let Some(replies) = invocation.replies()
        {
            replies.room(invocation.priority, invocation.request_bytes).await;
        }
        calls.tasks.check_running()?;
        let started = calls.tasks.runtime.now();
        let (deadline, is_late) = (deadline_after(started, stamp.remaining), self.activity.is_late);
        let state = RequestState { deadline, nested: true, is_late, ..calls.tasks.request_state() };
        let scope = Scope {
            request: state,
            ambients: self.consult_extensions(worker, served.class, request)?,
        };

        let call = Call { worker: worker.clone(), caller: from.clone(), scope: scope.clone() };
        let handler =
            pin!(Disposing::new(&*calls.tasks, served.handler.run(invocation, call, request)));
        let (mut handler, mut is_first_poll) = (pin!(scope.surround(handler)), true);
        let timed = poll_fn(|cx| {
            let polled = handler.as_mut().poll(cx);
            if std::mem::take(&mut is_first_poll) {
                served.inlining.record_first_poll(
                    calls.tasks.runtime.now().saturating_duration_since(started),
                );
            }
            polled
        });
        let ran = |error: Error| match error.kind() {
            ErrorKind::Panic => error.with_may_have_run(true),
            _ => error,
        };
        let mut returned = timed.await.map_err(ran)?;

        if let Returned::Reply(coded) = &mut returned {
            let reply = &mut coded.value;
            let mut on_reply =
                || scope.ambients.iter().try_for_each(|ambient| ambient.on_reply(from, reply));
            let checked = guarded(&mut on_reply)
                .and_then(|seen| seen)
                .and_then(|()| calls.limits.check(reply));
            calls.tasks.dispose_of_tags(reply);
            checked.map_err(|error| error.with_may_have_run(true))?;
            if reply.size() >= LEAST_COUNTED_BYTES {
                reply.backlog = invocation.replies();
            }
        }
        Ok(returned)
    }

    fn consult_extensions(
        &self,
        worker: &Worker,
        class: Class,
        request: &mut Message,
    ) -> Result<Ambients> {
        let (function, control) = (shown_name(request), class == Class::Control);
        let (peer, form) = (&self.caller.info, self.stamp.form);
        let call = CallInfo { worker, peer, function: function.as_str(), form, control };
        let mut ambients = Ambients::new();
        for extension in self.calls.extensions.iter() {
            if let Some(ambient) = guarded(|| extension.on_request(&call, request))?? {
                ambients.push(ambient);
            }
        }
        Ok(ambients)
    }
}

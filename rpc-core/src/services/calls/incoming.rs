//! The callee's side of a call.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Calls;
use super::function::Class;
use super::handler::{Call, Functions, Returned, Served};
use super::stamp::Stamp;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::future::yield_once;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::runtime::{BoxFuture, deadline_after};
use crate::kernel::scope::{Ambients, RequestState, Scope, guarded};
use crate::kernel::tasks::{Activity, ActivityId};
use crate::services::extension::{CallForm, CallInfo};
use crate::services::peer_state::PeerState;
use crate::services::wire::coding::Coded;
use crate::worker::Worker;

/// A handler whose first poll takes longer gets a task of its own, and does not hold up its link.
const QUICK_POLL: Duration = Duration::from_micros(50);
const QUICK_PAYLOAD_BYTES: usize = 16 << 10;

/// What becomes of a request as it arrives.
pub(crate) enum Arrival<'a> {
    /// It is answered at once, whatever state the worker is in.
    Quiet(BoxFuture<'a, Result<Returned>>),
    Admitted(Admitted<'a>, Message),
}

/// A request that counts as work from now until this is dropped.
pub(crate) struct Admitted<'a> {
    calls: &'a Calls,
    pub(crate) caller: Arc<PeerState>,
    served: Result<&'a Served>,
    stamp: Stamp,
    _activity: Activity,
}

impl Calls {
    pub(crate) fn receive<'a>(
        &'a self,
        functions: &'a Functions,
        worker: &Worker,
        from: &WorkerInfo,
        request: Message,
    ) -> Result<Arrival<'a>> {
        let served = functions.find(&request.kind);
        if let Ok(served @ Served { class: Class::Quiet, .. }) = served {
            let call =
                Call { worker: worker.clone(), caller: from.clone(), scope: Scope::default() };
            return Ok(Arrival::Quiet(served.handler.run(self, call, request, CallForm::Future)));
        }
        let stamp = Stamp::read(&request)?;
        let caller = self.peers.get_or_insert(from);
        let _activity = caller.admit(stamp.call, &self.tasks)?;
        Ok(Arrival::Admitted(Admitted { calls: self, caller, served, stamp, _activity }, request))
    }
}

impl Admitted<'_> {
    pub(crate) fn id(&self) -> ActivityId {
        self.stamp.call
    }

    pub(crate) fn form(&self) -> CallForm {
        self.stamp.form
    }

    pub(crate) async fn run(&self, worker: &Worker, mut request: Message) -> Result<Returned> {
        let (calls, from, stamp) = (self.calls, &self.caller.info, &self.stamp);
        let served = self.served.clone()?;
        if !served.is_quick.load(Relaxed) || request.payload.len() > QUICK_PAYLOAD_BYTES {
            yield_once().await;
        }
        calls.tasks.check_running()?;
        let started = calls.tasks.runtime.now();
        let deadline = deadline_after(started, stamp.remaining);
        let state = RequestState { deadline, nested: true, ..calls.tasks.request_state() };
        let scope = Scope {
            request: state,
            ambients: self.consult_extensions(worker, served.class, &mut request)?,
        };

        let call = Call { worker: worker.clone(), caller: from.clone(), scope: scope.clone() };
        let mut handler = served.handler.run(calls, call, request, stamp.form);
        let (mut handler, mut is_first_poll) = (pin!(scope.surround(handler.as_mut())), true);
        let timed = poll_fn(|cx| {
            let polled = handler.as_mut().poll(cx);
            if std::mem::take(&mut is_first_poll) {
                served.is_quick.store(calls.tasks.runtime.now() < started + QUICK_POLL, Relaxed);
            }
            polled
        });
        let ran = |error: Error| match error.kind() {
            ErrorKind::Panic => error.with_may_have_run(true),
            _ => error,
        };
        let mut returned = timed.await.map_err(ran)?;

        if let Returned::Reply(Coded { value: reply, .. }) = &mut returned {
            let mut on_reply =
                || scope.ambients.iter().try_for_each(|ambient| ambient.on_reply(from, reply));
            let checked = guarded(&mut on_reply)
                .and_then(|seen| seen)
                .and_then(|()| calls.limits.check(reply));
            checked.map_err(|error| error.with_may_have_run(true))?;
            reply.buffers.iter_mut().for_each(|buffer| buffer.clear_tag());
        }
        Ok(returned)
    }

    fn consult_extensions(
        &self,
        worker: &Worker,
        class: Class,
        request: &mut Message,
    ) -> Result<Ambients> {
        let (function, control) = (request.kind.clone(), class == Class::Control);
        let (peer, form) = (&self.caller.info, self.stamp.form);
        let call = CallInfo { worker, peer, function: function.as_str(), form, control };
        let mut ambients = Ambients::new();
        for extension in self.calls.extensions.iter() {
            ambients.extend(guarded(|| extension.on_request(&call, request))??);
        }
        Ok(ambients)
    }
}

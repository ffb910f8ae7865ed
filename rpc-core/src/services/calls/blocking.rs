//! Runs a blocking handler on the pool, within the worker's bounds on memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use event_listener::Event;

use super::handler::{Body, Call, Invocation, failed};
use crate::kernel::agent::Priority;
use crate::kernel::error::{Error, ErrorKind, Failure, Result};
use crate::kernel::settings::Limits;
use crate::kernel::tasks::Waiter;

/// The number of threads bounds what smaller requests can hold.
const LEAST_CHARGED_BYTES: usize = 64 << 10;

pub(super) struct Blocking<H>(pub(super) Arc<H>);

enum Attempt<A, R> {
    Ran(Result<R, Failure>),
    /// Replies piled up while it was queued.
    HeldBack(Call, A),
}

impl<A, R, H> Body<A, R> for Blocking<H>
where
    A: Send + 'static,
    R: Send + 'static,
    H: Fn(Call, A) -> Result<R, Failure> + Send + Sync + 'static,
{
    async fn run(&self, invocation: Invocation<'_>, mut call: Call, mut arguments: A) -> Result<R> {
        let (calls, replies, mut turn) = (invocation.calls, invocation.replies(), None);
        let awaited = calls.abandoned.admit(&invocation, &calls.limits).await?;
        loop {
            let (handler, scope, backlog) = (self.0.clone(), call.scope.clone(), replies.clone());
            let (charge, own_turn) =
                (awaited.as_ref().map(|awaited| awaited.0.clone()), turn.take());
            let job =
                calls.tasks.submit(scope, invocation.priority, Waiter::GoesOnInPool, move || {
                    let (_charge, has_room) =
                        (charge, backlog.is_none_or(|backlog| backlog.has_room()));
                    drop(own_turn);
                    Ok(if has_room {
                        Attempt::Ran(handler(call, arguments))
                    } else {
                        Attempt::HeldBack(call, arguments)
                    })
                });
            // The pool refuses a job before it runs, and a panic is marked further up.
            (call, arguments) = match job.await? {
                Attempt::Ran(outcome) => return outcome.map_err(failed),
                Attempt::HeldBack(call, arguments) => (call, arguments),
            };
            if let Some(replies) = &replies {
                turn = Some(replies.room(invocation.priority, invocation.request_bytes).await);
            }
        }
    }
}

/// The bytes of requests whose calls have been given up, but whose blocking handlers run on. Their
/// links no longer count them.
#[derive(Default)]
pub(super) struct Abandoned {
    bytes: AtomicUsize,
    freed: Event,
}

/// A request's bytes. They are abandoned from when its [`Awaited`] is dropped until this is.
struct Charge(Arc<Abandoned>, usize);

struct Awaited(Arc<Charge>);

impl Abandoned {
    async fn admit(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        limits: &Limits,
    ) -> Result<Option<Awaited>> {
        if invocation.request_bytes < LEAST_CHARGED_BYTES {
            return Ok(None);
        }
        let passes = |limit| self.bytes.load(SeqCst) > limit;
        if invocation.priority == Priority::Nested && passes(limits.nested_bytes) {
            let message = "handlers whose calls were given up hold `Limits::nested_bytes` already, \
                           and a nested call cannot wait";
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        while invocation.priority == Priority::TopLevel && passes(limits.handler_bytes) {
            let freed = self.freed.listen();
            if passes(limits.handler_bytes) {
                freed.await;
            }
        }
        Ok(Some(Awaited(Arc::new(Charge(self.clone(), invocation.request_bytes)))))
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let Charge(abandoned, bytes) = &*self.0;
        abandoned.bytes.fetch_add(*bytes, SeqCst);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.bytes.fetch_sub(self.1, SeqCst);
        self.0.freed.notify(usize::MAX);
    }
}

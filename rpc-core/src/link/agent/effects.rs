//! Carries out what a session asks for: it starts handlers and completes calls.
//!
//! Both run foreign code. The driver does that in place, which spares a hop. Should it take long, the
//! watchdog takes over the effects that are left, and gives the link another driver.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, AbortRegistration, Abortable};
use parking_lot::Mutex;

use super::dial_back;
use super::link::{Link, Queued};
use super::peer::Ending;
use crate::kernel::deferral::{self, Garbage};
use crate::kernel::error::{Error, Result};
use crate::kernel::message::Message;
use crate::kernel::resumable::Resumable;
use crate::kernel::runtime::BoxFuture;
use crate::link::protocol::Effect;

/// Where a handler is first polled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstPoll {
    /// On this thread, which is an executor's, with no request's scope around it.
    Inline,
    InTask,
}

/// What came of carrying effects out.
#[derive(Default)]
pub(super) struct Handoffs {
    pub(super) spawned: bool,
    pub(super) completed: bool,
    /// The watchdog has given the link another driver meanwhile.
    pub(super) replaced: bool,
}

/// The effects that a driver is performing.
#[derive(Default)]
pub(super) struct InPlace {
    runs: AtomicU64,
    /// The number of the run that is under way, or zero. Whoever clears it is in charge of the link.
    current: AtomicU64,
    /// Nothing else is locked while this is.
    remaining: Mutex<VecDeque<Effect>>,
}

/// A request that has been let in, and has no task yet.
pub(super) struct Unstarted {
    id: u64,
    request: Box<Message>,
    abort: AbortRegistration,
}

impl Link {
    /// Performs `effects` on any thread. Handlers get tasks.
    pub(super) fn perform(self: &Arc<Self>, effects: impl IntoIterator<Item = Effect>) -> Handoffs {
        self.perform_all(effects, FirstPoll::InTask)
    }

    /// Frees `garbage` and performs `effects`, as the driver.
    pub(super) fn perform_in_place(
        self: &Arc<Self>,
        garbage: Garbage,
        effects: Vec<Effect>,
    ) -> Handoffs {
        if garbage.is_empty() && effects.is_empty() {
            self.hub.budgets.wake_waiters();
            return Handoffs::default();
        }
        let (InPlace { runs, current, remaining }, mut effects) =
            (&self.in_place, effects.into_iter());
        // Whatever comes after foreign code must lie where the watchdog can reach it.
        let first = if garbage.is_empty() { effects.next() } else { None };
        let has_more = effects.len() > 0;
        if has_more {
            remaining.lock().extend(effects);
        }
        let run = runs.fetch_add(1, SeqCst) + 1;
        current.store(run, SeqCst);
        deferral::free(garbage);
        let is_in_charge = || has_more && current.load(SeqCst) == run;
        let rest = std::iter::from_fn(|| is_in_charge().then(|| remaining.lock().pop_front())?);
        let handoffs = self.perform_all(first.into_iter().chain(rest), FirstPoll::Inline);
        Handoffs { replaced: current.compare_exchange(run, 0, SeqCst, SeqCst).is_err(), ..handoffs }
    }

    /// If the driver is in foreign code, takes the link away from it.
    pub(super) fn replace_driver_if_held_up(self: &Arc<Self>) {
        if self.in_place.current.swap(0, SeqCst) != 0 {
            let remaining = std::mem::take(&mut *self.in_place.remaining.lock());
            self.spawn_driver();
            self.perform(remaining);
        }
    }

    fn perform_all(
        self: &Arc<Self>,
        effects: impl IntoIterator<Item = Effect>,
        first_poll: FirstPoll,
    ) -> Handoffs {
        let (mut handoffs, mut has_aborted) = (Handoffs::default(), false);
        for effect in effects {
            match effect {
                Effect::Start { id, request } if first_poll == FirstPoll::Inline => {
                    handoffs.spawned |= self.start_in_place(id, request);
                }
                Effect::Start { id, request } => self.start_later(id, request),
                Effect::Complete(completion, outcome) => {
                    handoffs.completed = true;
                    self.hub.helpers.complete(completion, outcome);
                }
                Effect::Abort(handler) => {
                    has_aborted = true;
                    handler.abort();
                }
                Effect::Relieve => _ = self.relieved.notify(usize::MAX),
                Effect::Pong(sent) => {
                    if let Some(round_trip) = self.age().checked_sub(sent) {
                        self.session.lock().note_round_trip(round_trip);
                    }
                }
                Effect::PeerLeaves(cause) => self.close(Ending::Goodbye(cause)),
            }
        }
        if has_aborted && let Some(unstarted) = &mut *self.unstarted.lock() {
            unstarted.retain(|request| !request.abort.handle().is_aborted());
        }
        self.hub.budgets.wake_waiters();
        handoffs
    }

    fn handler(self: &Arc<Self>, request: Box<Message>) -> BoxFuture<'static, Result<Message>> {
        let link = self.clone();
        if request.kind.as_str() == dial_back::KIND {
            return Box::pin(async move { dial_back::serve(&link.hub, *request).await });
        }
        Box::pin(async move {
            let processing =
                AssertUnwindSafe(link.callback.process(&link.peer.contact.worker, *request));
            let reply = processing
                .catch_unwind()
                .await
                .map_err(|panic| Error::from_panic(&*panic).with_may_have_run(true))??;
            link.hub.config.limits.check(&reply).map_err(|error| error.with_may_have_run(true))?;
            Ok(reply)
        })
    }

    /// Says whether the handler needed a task.
    fn start_in_place(self: &Arc<Self>, id: u64, request: Box<Message>) -> bool {
        let mut handler = self.handler(request);
        let Poll::Ready(outcome) = handler.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        else {
            return self.attach(id).map(|abort| self.spawn_handler(id, handler, abort)).is_some();
        };
        let mut session = self.session.lock();
        session.reply(id, outcome);
        if session.has_full_write() {
            drop(session);
            self.try_write();
        }
        false
    }

    /// The executor may be busy for long, and a request in a task could not be freed until it is not.
    fn start_later(self: &Arc<Self>, id: u64, request: Box<Message>) {
        let Some(abort) = self.attach(id) else { return };
        let mut unstarted = self.unstarted.lock();
        let needs_task = unstarted.is_none();
        unstarted.get_or_insert_default().push(Unstarted { id, request, abort });
        drop(unstarted);
        if needs_task {
            let link = self.clone();
            self.hub.runtime().spawn(Box::pin(async move {
                let unstarted = link.unstarted.lock().take();
                for Unstarted { id, request, abort } in unstarted.into_iter().flatten() {
                    link.spawn_handler(id, link.handler(request), abort);
                }
            }));
        }
    }

    /// Makes a request's handler one that can be aborted, unless it has been cancelled already.
    fn attach(&self, id: u64) -> Option<AbortRegistration> {
        let (handle, abort) = AbortHandle::new_pair();
        self.session.lock().attach(id, handle).then_some(abort)
    }

    fn spawn_handler(
        self: &Arc<Self>,
        id: u64,
        handler: BoxFuture<'static, Result<Message>>,
        abort: AbortRegistration,
    ) {
        let link = self.clone();
        self.hub.runtime().spawn(Box::pin(Resumable::new(async move {
            let Ok(outcome) = Abortable::new(handler, abort).await else { return };
            let mut session = link.session.lock();
            session.reply(id, outcome);
            let (write_now, needs_driver) =
                (session.should_write(), session.has_waiting_requests());
            drop(session);
            link.send_queued(Queued { write_now, needs_driver });
            link.hub.budgets.wake_waiters();
        })));
    }
}

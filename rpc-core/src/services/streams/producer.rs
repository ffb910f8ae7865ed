//! One stream on its producer's worker: what the code that makes items shares with the pulls.

use std::mem;
use std::sync::Arc;

use event_listener::Event;
use parking_lot::Mutex;

use super::item::Item;
use super::window::{Batch, Kept, Pull, Window, check_size};
use crate::kernel::activity::Activity;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::tasks::Tasks;
use crate::services::references::References;
use crate::services::wire::cbor::WriteFn;
use crate::services::wire::coding::{self, Coded};

/// Sets the user's code going. It owns that code until the first pull.
pub(super) type Start = Box<dyn FnOnce(Running) + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Async,
    /// It cannot be stopped while it makes an item.
    Blocking,
}

/// Nothing of the user's is run or dropped under the lock.
pub(super) struct Producer {
    references: Arc<References>,
    kind: Kind,
    state: Mutex<State>,
    /// Wakes the user's code: there is room, or the stream is closed.
    pulled: Event,
    /// Wakes pulls: there is an item or an end, or the stream is closed.
    made: Event,
}

struct State {
    window: Window,
    phase: Phase,
    is_closed: bool,
    /// Has `sync` wait until the user's code has been dropped, with the references that it holds.
    closing: Option<Activity>,
}

enum Phase {
    Unstarted(Start),
    Making,
    Waiting,
    Ended,
}

impl Producer {
    pub(super) fn new(references: Arc<References>, kind: Kind, start: Start) -> Arc<Self> {
        let (window, phase) = (Window::new(*references.calls().limits()), Phase::Unstarted(start));
        let state = Mutex::new(State { window, phase, is_closed: false, closing: None });
        Arc::new(Self { references, kind, state, pulled: Event::new(), made: Event::new() })
    }

    fn tasks(&self) -> &Arc<Tasks> {
        self.references.tasks()
    }

    /// Waits for the items that `pull` asks for. It gives `None` if the stream is closed first.
    pub(super) async fn answer(self: Arc<Self>, pull: Pull) -> Result<Option<Batch>> {
        let (taken, start) = {
            let mut state = self.state.lock();
            if state.is_closed {
                return Ok(None);
            }
            (state.window.note(pull)?, state.take_start(Phase::Making))
        };
        self.pulled.notify(usize::MAX);
        self.tasks().dispose(taken);
        if let Some(start) = start {
            start(Running { producer: self.clone(), outcome: None });
        }
        self.wait_for(&self.made, |state| state.window.batch(pull)).await.transpose()
    }

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let will_stop = match state.phase {
            Phase::Waiting => true,
            Phase::Making => self.kind == Kind::Async,
            Phase::Unstarted(_) | Phase::Ended => false,
        };
        if will_stop && self.tasks().check_running().is_ok() {
            state.closing = Some(self.tasks().activities.begin(|| true));
        }
        let (items, start) = (state.window.clear(), state.take_start(Phase::Ended));
        drop(state);
        self.pulled.notify(usize::MAX);
        self.made.notify(usize::MAX);
        self.tasks().dispose(items);
        self.tasks().dispose(start);
    }

    /// Waits until `check` gives something, or else until the stream is closed.
    async fn wait_for<T>(
        &self,
        change: &Event,
        check: impl Fn(&mut State) -> Option<T>,
    ) -> Option<T> {
        loop {
            let changed = {
                let mut state = self.state.lock();
                if state.is_closed {
                    return None;
                }
                if let Some(found) = check(&mut state) {
                    return Some(found);
                }
                change.listen()
            };
            changed.await;
        }
    }
}

impl State {
    fn take_start(&mut self, next: Phase) -> Option<Start> {
        match mem::replace(&mut self.phase, next) {
            Phase::Unstarted(start) => Some(start),
            other => {
                self.phase = other;
                None
            }
        }
    }
}

/// The end at which the user's code puts items in. Dropping it ends the stream, and so comes after
/// dropping that code.
pub(super) struct Running {
    producer: Arc<Producer>,
    outcome: Option<Result<()>>,
}

impl Running {
    pub(super) fn tasks(&self) -> &Arc<Tasks> {
        self.producer.tasks()
    }

    /// Waits until another item is wanted, or says that none ever will be.
    pub(super) async fn is_wanted(&self) -> bool {
        let begin =
            |state: &mut State| state.window.has_room().then(|| state.phase = Phase::Making);
        self.producer.wait_for(&self.producer.pulled, begin).await.is_some()
    }

    pub(super) async fn closed(&self) {
        self.producer.wait_for(&self.producer.pulled, |_| None::<()>).await;
    }

    pub(super) fn push<T>(&self, value: T, write: WriteFn<T>) -> Result<()> {
        let (tasks, calls) = (self.tasks(), self.producer.references.calls());
        let encoded = coding::encode(Some(calls.registry()), |payload| write(&value, payload));
        tasks.try_dispose_here(value)?;
        let Coded { value: mut message, references } = encoded?;
        tasks.dispose_of_tags(&mut message);
        let kept = Kept { item: Item::shared(message), _references: references };
        check_size(calls.limits(), &kept.item)?;
        let mut state = self.producer.state.lock();
        if state.is_closed {
            drop(state);
            tasks.dispose(kept);
            return Ok(());
        }
        state.window.push(kept);
        state.phase = Phase::Waiting;
        drop(state);
        self.producer.made.notify(usize::MAX);
        Ok(())
    }

    pub(super) fn finish(mut self, outcome: Result<()>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let lost = || Err(Error::new(ErrorKind::Cancelled, "the runtime dropped the producer"));
        let worker = self.producer.references.info();
        let outcome = (self.outcome.take().unwrap_or_else(lost))
            .map_err(|error| error.raised_on(worker).with_may_have_run(true));
        if let Err(error) = &outcome {
            tracing::warn!(%error, "a stream's producer failed");
        }
        let mut state = self.producer.state.lock();
        state.window.end(outcome);
        state.phase = Phase::Ended;
        let _closing = state.closing.take();
        drop(state);
        self.producer.made.notify(usize::MAX);
    }
}

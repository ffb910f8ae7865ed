//! The gradients with which a sweep begins, some of which may be yet to come.

use std::ops::ControlFlow;

use event_listener::{Event, EventListener};
use gradwire_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::protocol::EdgeGradient;
use crate::engine::Engine;

pub(super) struct Seeds<E: Engine> {
    state: Mutex<State<E>>,
    /// A seed has come, or none will.
    changed: Event,
}

struct State<E: Engine> {
    /// By the place of their root.
    seeds: Vec<Option<EdgeGradient<E>>>,
    missing: usize,
    is_abandoned: bool,
}

/// What was asked for, or else what to await before asking again.
pub(super) type Attempt<T> = Result<ControlFlow<T, EventListener>>;

impl<E: Engine> Seeds<E> {
    pub(super) fn new(seeds: Vec<Option<EdgeGradient<E>>>) -> Self {
        let missing = seeds.iter().filter(|seed| seed.is_none()).count();
        let state = Mutex::new(State { seeds, missing, is_abandoned: false });
        Self { state, changed: Event::new() }
    }

    pub(super) fn are_complete(&self) -> bool {
        self.state.lock().missing == 0
    }

    /// Gives one of the seeds that were missing, once.
    pub(super) fn supply(&self, place: usize, seed: EdgeGradient<E>) {
        let mut state = self.state.lock();
        state.seeds[place] = Some(seed);
        state.missing -= 1;
        drop(state);
        self.changed.notify(usize::MAX);
    }

    /// Ends every wait for a seed, also on another thread.
    pub(super) fn abandon(&self) {
        let mut state = self.state.lock();
        state.is_abandoned = true;
        let may_be_awaited = state.missing > 0;
        drop(state);
        if may_be_awaited {
            self.changed.notify(usize::MAX);
        }
    }

    pub(super) fn try_take(&self, place: usize) -> Attempt<EdgeGradient<E>> {
        self.attempt(|state| match state.seeds.get_mut(place).and_then(Option::take) {
            Some(seed) => Ok(Some(seed)),
            None if state.missing > 0 => Ok(None),
            None => {
                Err(Error::new(ErrorKind::Invalid, format!("the sweep has no seed {place} left")))
            }
        })
    }

    pub(super) fn try_complete(&self) -> Attempt<()> {
        self.attempt(|state| Ok((state.missing == 0).then_some(())))
    }

    fn attempt<T>(&self, find: impl FnOnce(&mut State<E>) -> Result<Option<T>>) -> Attempt<T> {
        let mut state = self.state.lock();
        if state.is_abandoned {
            return Err(Error::new(ErrorKind::Cancelled, "the backward pass has ended"));
        }
        Ok(match find(&mut state)? {
            Some(found) => ControlFlow::Break(found),
            None => ControlFlow::Continue(self.changed.listen()),
        })
    }
}

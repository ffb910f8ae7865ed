//! A worker's views from its first to its last, and which of them each collective belongs to.

use std::collections::VecDeque;
use std::sync::Arc;

use event_listener::Event;

use super::agreement::message::{Change, Removal, Rounds, ViewId};
use super::list;
use super::set::{Purpose, Set, SetName};
use super::view::{View, WeakView};
use crate::kernel::deferral::DeferringMutex;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;

/// For how many changes a collective that all have begun may go on.
const EARLIER_KEPT: usize = 64;

/// The set in which rounds take place, but for those that a change has made void.
#[derive(Clone)]
struct Stage {
    set: Arc<Set>,
    void: Option<(Rounds, Error)>,
}

/// Where a round takes place, once that is settled.
#[derive(Clone, Default)]
pub(super) struct Placement(Arc<Latch<Result<Stage>>>);

impl Placement {
    pub(super) fn among(set: Arc<Set>) -> Self {
        Self::at(Stage { set, void: None })
    }

    fn at(stage: Stage) -> Self {
        let placement = Self::default();
        placement.0.set(Ok(stage));
        placement
    }

    pub(super) fn root(&self) -> Option<&WorkerInfo> {
        Some(self.0.get()?.as_ref().ok()?.set.at(0))
    }

    pub(super) async fn set_for(&self, purpose: Purpose, number: u64) -> Result<Arc<Set>> {
        match self.0.wait().await.clone()? {
            Stage { void: Some((through, cause)), .. } if number <= through[purpose.index()] => {
                Err(cause)
            }
            Stage { set, .. } => Ok(set),
        }
    }
}

pub(super) struct Views {
    state: DeferringMutex<State>,
    changed: Event,
}

#[derive(Default)]
struct State {
    current: Option<(View, Stage)>,
    /// The serial of the current view, which a change that keeps the view does not raise.
    serial: u64,
    earlier_sets: VecDeque<Arc<Set>>,
    earlier_views: Vec<WeakView>,
    /// The rounds that this worker has entered, those that are held included.
    entered: Rounds,
    /// While a change is under way or called for, rounds wait here.
    held: Option<Placement>,
    /// Why there is no further view.
    end: Option<Error>,
}

impl Default for Views {
    fn default() -> Self {
        Self { state: DeferringMutex::new(State::default()), changed: Event::new() }
    }
}

impl Views {
    pub(super) async fn current(&self) -> Result<View> {
        self.when(|state| {
            let (view, _) = state.current.as_ref().filter(|_| state.held.is_none())?;
            Some(view.check().map(|()| view.clone()))
        })
        .await
    }

    /// The set of `view`, which a peer may have installed sooner than this worker.
    pub(super) async fn set_of(&self, view: ViewId) -> Result<Arc<Set>> {
        let find = |state: &State| {
            let mut sets = state.current.iter().map(|(_, it)| &it.set).chain(&state.earlier_sets);
            sets.find(|set| set.name == SetName::View(view)).cloned()
        };
        if let Some(set) = find(&self.state.lock()) {
            return Ok(set);
        }
        let other =
            || Error::new(ErrorKind::Connection, "the workers that are to meet have parted");
        self.when(|state| (state.serial >= view.serial).then(|| find(state).ok_or_else(other)))
            .await
    }

    async fn when<T>(&self, look: impl Fn(&State) -> Option<Result<T>>) -> Result<T> {
        loop {
            let changed = self.changed.listen();
            let found = {
                let state = self.state.lock();
                state.end.clone().map(Err).or_else(|| look(&state))
            };
            match found {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    /// Counts a round of the whole group, and gives its number.
    pub(super) fn enter(&self, purpose: Purpose) -> Result<(u64, Placement)> {
        let state = &mut *self.state.lock();
        state.check()?;
        let entered = &mut state.entered[purpose.index()];
        *entered = entered.saturating_add(1);
        let placement = match (&state.held, &state.current) {
            (None, Some((_, stage))) => Placement::at(stage.clone()),
            _ => state.held.get_or_insert_default().clone(),
        };
        Ok((*entered, placement))
    }

    /// Holds further rounds. Gives those that have been begun, unless rounds were held already.
    pub(super) fn hold(&self) -> Option<Rounds> {
        let mut state = self.state.lock();
        state.held.is_none().then(|| {
            state.held = Some(Placement::default());
            state.entered
        })
    }

    /// Lets the rounds that were held begin in the current view.
    pub(super) fn settle(&self) {
        let state = &mut *self.state.lock();
        if let Some((_, stage)) = &state.current
            && let Some(held) = state.held.take()
        {
            held.0.set(Ok(stage.clone()));
            self.changed.notify(usize::MAX);
        }
    }

    /// Starts with a view that `change` has made, or with the group's first.
    pub(super) fn begin(&self, serial: u64, set: Arc<Set>, change: Option<&Change>) {
        let state = &mut *self.state.lock();
        state.entered = change.map(|change| change.resume_after).unwrap_or_default();
        state.start(serial, set, change);
        self.changed.notify(usize::MAX);
    }

    /// Ends the current view. The next has `set`, unless this worker is not in it.
    pub(super) fn replace(&self, change: &Change, set: Option<Arc<Set>>) {
        let (state, cause) = (&mut *self.state.lock(), describe(change));
        if let Some((view, stage)) = state.current.take() {
            view.end(&cause);
            stage.set.end(change.finish_through, &cause);
            state.earlier_views.retain(|view| view.upgrade().is_some());
            state.earlier_views.push(view.downgrade());
            state.earlier_sets.push_front(stage.set);
        }
        let lost = change.removed.iter().filter(|(_, removal)| *removal != Removal::Left);
        lost.for_each(|(member, _)| state.break_all(Some(member), &cause));
        let kept = EARLIER_KEPT.min(state.earlier_sets.len());
        state.earlier_sets.drain(kept..).for_each(|set| set.end(Rounds::default(), &cause));
        set.into_iter().for_each(|set| state.start(change.id().serial, set, Some(change)));
        self.changed.notify(usize::MAX);
    }

    /// Breaks the views in which this worker now waits for `member` in vain. One that has left in good
    /// order finishes its part in them before it says goodbye.
    pub(super) fn lose(&self, member: &WorkerInfo, said_goodbye: bool, cause: &Error) {
        let state = self.state.lock();
        let has_it = |view: &View| view.members().binary_search(member).is_ok();
        if !said_goodbye || state.current.as_ref().is_some_and(|(view, _)| has_it(view)) {
            state.views().filter(has_it).for_each(|view| view.break_off(cause));
        }
    }

    /// There is no further view. What all members have begun may still finish only `in_good_order`.
    pub(super) fn close(&self, cause: &Error, in_good_order: bool) {
        let state = &mut *self.state.lock();
        let cause = &state.end.get_or_insert_with(|| cause.clone()).clone();
        state.held.take().inspect(|held| _ = held.0.set(Err(cause.clone())));
        if !in_good_order {
            state.break_all(None, cause);
        }
        self.changed.notify(usize::MAX);
    }

    /// Fails if this worker is out of the group.
    pub(super) fn check(&self) -> Result<()> {
        self.state.lock().check()
    }

    /// Waits until it is.
    pub(super) async fn closed(&self) {
        drop(self.when(|_| None::<Result<()>>).await);
    }
}

impl State {
    fn check(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    fn start(&mut self, serial: u64, set: Arc<Set>, change: Option<&Change>) {
        let view = View::new(serial, set.members.iter().map(|it| it.info.clone()).collect());
        let void = change.map(|change| (change.void_through, describe(change)));
        (self.serial, self.current) = (serial, Some((view, Stage { set, void })));
    }

    fn views(&self) -> impl Iterator<Item = View> {
        let current = self.current.iter().map(|(view, _)| view.clone());
        current.chain(self.earlier_views.iter().filter_map(WeakView::upgrade))
    }

    /// Breaks each view that has `member`, or all of them.
    fn break_all(&self, member: Option<&WorkerInfo>, cause: &Error) {
        let has_it = |view: &View| member.is_none_or(|member| view.members().contains(member));
        self.views().filter(has_it).for_each(|view| view.break_off(cause));
        for set in self.current.iter().map(|(_, stage)| &stage.set).chain(&self.earlier_sets) {
            if member.is_none_or(|member| set.members.iter().any(|it| it.info == *member)) {
                set.end(Rounds::default(), cause);
            }
        }
    }
}

fn describe(change: &Change) -> Error {
    let removed = change.removed.iter().map(|(member, removal)| match removal {
        Removal::Left | Removal::Abandoned => format!("{member} has left"),
        Removal::Died => format!("{member} is dead"),
    });
    let joined = change.joined.iter().map(|member| format!("{} has joined", member.info()));
    let parted = change.breaks_tree.then(|| "some members cannot reach each other".to_owned());
    let message = format!("the group has changed: {}", list(removed.chain(joined).chain(parted)));
    Error::new(ErrorKind::Connection, message)
}

//! The members that a group has agreed on, as a program sees them.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::latch::Latch;

/// A set of members that all of them have agreed on, and its number.
///
/// A fixed group has one view for all its life. Any other gets a new one whenever members come or go.
///
/// ```
/// # use gradwire_core::{Result, Worker};
/// async fn follow(worker: &Worker) -> Result<()> {
///     loop {
///         let view = worker.view().await?;
///         println!("view {} has {} members", view.number(), view.members().len());
///         println!("{}", view.ended().await);
///     }
/// }
/// ```
#[derive(Clone)]
pub struct View(Arc<State>);

struct State {
    number: u64,
    members: Vec<WorkerInfo>,
    ended: Latch<Error>,
    broken: Latch<Error>,
}

impl View {
    pub(super) fn new(number: u64, members: Vec<WorkerInfo>) -> Self {
        Self(Arc::new(State { number, members, ended: Latch::default(), broken: Latch::default() }))
    }

    /// Its number, which is the same on all its members. Later views have greater ones.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    /// Its members by rank, this worker among them.
    pub fn members(&self) -> &[WorkerInfo] {
        &self.0.members
    }

    /// Fails if it has [ended](Self::ended).
    pub fn check(&self) -> Result<()> {
        self.0.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until a later view has replaced it, it is [broken](Self::broken), or this worker stops.
    /// The error says who came or went.
    ///
    /// Dropping the future ends only the wait.
    pub async fn ended(&self) -> Error {
        self.0.ended.wait().await.clone()
    }

    /// Waits until one of its members has died, or this worker is out of the group. Until then work that
    /// all its members have begun can still finish, even if it has ended.
    ///
    /// Dropping the future ends only the wait.
    pub async fn broken(&self) -> Error {
        self.0.broken.wait().await.clone()
    }

    pub(super) fn downgrade(&self) -> WeakView {
        WeakView(Arc::downgrade(&self.0))
    }

    pub(super) fn end(&self, cause: &Error) {
        self.0.ended.set(cause.clone());
    }

    pub(super) fn break_off(&self, cause: &Error) {
        self.end(cause);
        self.0.broken.set(cause.clone());
    }
}

pub(super) struct WeakView(Weak<State>);

impl WeakView {
    pub(super) fn upgrade(&self) -> Option<View> {
        self.0.upgrade().map(View)
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("View").field("number", &self.0.number))
            .field("members", &self.0.members)
            .finish_non_exhaustive()
    }
}

//! The ids of values, and of the copies of references to them.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::kernel::activity::ActivityId;
use crate::kernel::identity::Incarnation;

/// A value that a call creates takes that call's id. Other numbers count up from here.
const FIRST_OWN_NUMBER: u64 = 1 << 63;
/// Added to a value's number to give that of its creator's copy.
const CREATORS_COPY: u64 = 1 << 62;

/// Identifies a referenced value. It is unique in the group.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RefId(Incarnation, u64);

/// Identifies a copy of a reference among those that one worker holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct CopyNumber(u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CopyId {
    pub(super) holder: Incarnation,
    pub(super) number: CopyNumber,
}

/// One sequence serves values and copies, so that no two are printed alike.
#[derive(Default)]
pub(super) struct Ids(AtomicU64);

impl Ids {
    pub(super) fn next_value(&self, owner: Incarnation) -> RefId {
        RefId(owner, self.next_copy().0)
    }

    pub(super) fn next_copy(&self) -> CopyNumber {
        CopyNumber(FIRST_OWN_NUMBER | self.0.fetch_add(1, Ordering::Relaxed))
    }
}

impl RefId {
    pub(super) fn created_by(caller: Incarnation, call: ActivityId) -> Self {
        Self(caller, call.0)
    }

    pub(super) fn creator(self) -> Incarnation {
        self.0
    }

    /// The call that creates the value, if a call does.
    pub(super) fn creating_call(self) -> Option<ActivityId> {
        (self.1 < CREATORS_COPY).then_some(ActivityId(self.1))
    }

    pub(super) fn creators_copy(self) -> CopyNumber {
        CopyNumber(self.1 | CREATORS_COPY)
    }
}

impl fmt::Display for RefId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:x}", self.0, self.1)
    }
}

impl fmt::Debug for RefId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for CopyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        RefId(self.holder, self.number.0).fmt(f)
    }
}

//! How workers name contexts, edges and passes to each other.

use std::fmt;

use gradwire_core::{Error, ErrorKind, Incarnation, WorkerInfo};
use serde::{Deserialize, Serialize};

/// Names a context. It is unique in its group, and valid until the context closes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(Incarnation, u64)", into = "(Incarnation, u64)")]
pub struct ContextId {
    pub(crate) opener: Incarnation,
    pub(crate) serial: ContextSerial,
}

impl ContextId {
    /// The id as one number, for a host language whose contexts have numbers.
    pub fn to_bits(self) -> u128 {
        u128::from(self.opener.0) << 64 | u128::from(self.serial.0)
    }

    /// The id whose number is `bits`.
    pub fn from_bits(bits: u128) -> Self {
        Self { opener: Incarnation((bits >> 64) as u64), serial: ContextSerial(bits as u64) }
    }

    pub(crate) fn stale(self) -> Error {
        Error::new(ErrorKind::Stale, format!("the gradient context {self} is unknown or closed"))
    }
}

#[doc(hidden)]
impl From<(Incarnation, u64)> for ContextId {
    fn from((opener, serial): (Incarnation, u64)) -> Self {
        Self { opener, serial: ContextSerial(serial) }
    }
}

#[doc(hidden)]
impl From<ContextId> for (Incarnation, u64) {
    fn from(id: ContextId) -> Self {
        (id.opener, id.serial.0)
    }
}

impl fmt::Display for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.opener, self.serial.0)
    }
}

impl fmt::Debug for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Numbers the contexts that one worker opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ContextSerial(pub(crate) u64);

/// Numbers the backward passes that one worker begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct PassSerial(pub(crate) u64);

/// The worker that has the losses, and which of its passes this is.
pub(crate) type PassId = (Incarnation, PassSerial);

/// Numbers the edges that begin on one worker in one context, in the order of time.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(transparent)]
pub(crate) struct EdgeSerial(pub(crate) u64);

impl EdgeSerial {
    /// A pass treats its losses as edges that are later than any other, numbered from here.
    const FIRST_LOSS: u64 = 1 << 63;

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(crate) fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub(crate) fn of_loss(index: usize) -> Self {
        Self(Self::FIRST_LOSS + index as u64)
    }

    pub(crate) fn is_loss(self) -> bool {
        self.0 >= Self::FIRST_LOSS
    }

    /// Which of its pass's losses this stands for, if any.
    pub(crate) fn loss_index(self) -> Option<usize> {
        usize::try_from(self.0.checked_sub(Self::FIRST_LOSS)?).ok()
    }
}

/// Where a received tensor came from.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(crate) sender: WorkerInfo,
    /// The serial of the first edge of the message that brought it.
    pub(crate) message: EdgeSerial,
    pub(crate) serial: EdgeSerial,
}

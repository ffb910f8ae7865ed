//! What the members of an operation must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element::ElementType;
use crate::reduction::Reduction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    AllReduce(Reduction),
    /// From the member at this position.
    Broadcast(usize),
    ReduceScatter(Reduction),
    AllGather,
    AllToAll,
}

/// An operation, with the type and the number of the elements that each member puts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature(pub(crate) Kind, pub(crate) ElementType, pub(crate) usize);

impl Signature {
    /// Says what is wrong, if it cannot have `output` elements of output among so many `members`.
    pub(crate) fn check(&self, output: usize, members: usize) -> Result<(), String> {
        let Self(kind, _, input) = *self;
        let needed = match kind {
            Kind::Broadcast(root) if root >= members => {
                return Err(format!("there are only {members} members"));
            }
            Kind::ReduceScatter(_) | Kind::AllToAll if input % members != 0 => {
                return Err(format!("that size does not divide among {members} members"));
            }
            Kind::AllReduce(_) | Kind::Broadcast(_) | Kind::AllToAll => input,
            Kind::ReduceScatter(_) => input / members,
            Kind::AllGather => input.saturating_mul(members),
        };
        if output == needed {
            return Ok(());
        }
        Err(format!("the size of its output is {output}, and must be {needed}"))
    }

    /// The first thing in which it differs from `other`, in a word.
    pub(crate) fn difference(&self, other: &Self) -> Option<&'static str> {
        match (self.0, other.0) {
            (Kind::Broadcast(ours), Kind::Broadcast(theirs)) if ours != theirs => Some("root"),
            (ours, theirs) if ours != theirs => Some("operation"),
            _ if self.1 != other.1 => Some("type"),
            _ if self.2 != other.2 => Some("size"),
            _ => None,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(kind, element, count) = self;
        match kind {
            Kind::AllReduce(reduction) => write!(f, "all_reduce ({reduction})"),
            Kind::Broadcast(root) => write!(f, "broadcast (from position {root})"),
            Kind::ReduceScatter(reduction) => write!(f, "reduce_scatter ({reduction})"),
            Kind::AllGather => write!(f, "all_gather"),
            Kind::AllToAll => write!(f, "all_to_all"),
        }?;
        write!(f, " of {count} × {element}")
    }
}

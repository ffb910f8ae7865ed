//! What members say to each other to agree on a view.

use serde::{Deserialize, Serialize};

use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};

/// A count of barriers, one of all-gathers and one of `sync`s.
pub(crate) type Rounds = [u64; 3];

/// A member makes at most one proposal for each serial, so this tells apart the sides of a split too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ViewId {
    pub(crate) serial: u64,
    pub(crate) author: Incarnation,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) contact: Contact,
    /// In an elastic group, its [process](crate::Runtime::process).
    pub(crate) process: Option<String>,
}

impl Member {
    pub(crate) fn info(&self) -> &WorkerInfo {
        &self.contact.worker
    }
}

/// Why a member is not in the next view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Removal {
    /// It asked for that, and finishes what it has begun.
    Left,
    /// It said goodbye without having asked.
    Abandoned,
    Died,
}

/// The difference between one view and the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) parent: ViewId,
    pub(crate) author: Incarnation,
    pub(crate) removed: Vec<(WorkerInfo, Removal)>,
    pub(crate) joined: Vec<Member>,
    /// Applicants, each with the member that has its name or rank.
    pub(crate) refused: Vec<(WorkerInfo, WorkerInfo)>,
    /// Members that stay, although some other takes them for dead.
    pub(crate) vouched: Vec<Incarnation>,
    /// Whether those are the first such, in a view that meets along a tree and so may rely on their links.
    pub(crate) breaks_tree: bool,
    /// The rounds that every member has begun, which may finish in the old view.
    pub(crate) finish_through: Rounds,
    /// The rounds that count as begun by a newcomer.
    pub(crate) resume_after: Rounds,
    /// The rounds that some member has begun, which therefore fail in the new view.
    pub(crate) void_through: Rounds,
}

impl Change {
    pub(crate) fn id(&self) -> ViewId {
        ViewId { serial: self.parent.serial.saturating_add(1), author: self.author }
    }

    pub(crate) fn keeps_the_view(&self) -> bool {
        self.removed.is_empty() && self.joined.is_empty() && !self.breaks_tree
    }

    pub(crate) fn removal_of(&self, member: &WorkerInfo) -> Option<Removal> {
        self.removed.iter().find(|(removed, _)| removed == member).map(|(_, removal)| *removal)
    }
}

/// A member's answer to its leader: all that the next view has to take into account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Promise {
    /// What it has accepted from an earlier leader, and that leader's rank.
    pub(crate) accepted: Option<(u32, Change)>,
    pub(crate) begun: Rounds,
    pub(crate) void_through: Rounds,
    pub(crate) suspects: Vec<Incarnation>,
    pub(crate) applicants: Vec<Member>,
    pub(crate) is_leaving: bool,
}

/// How many members a leader could reach, and of how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Minority {
    pub(crate) reached: usize,
    pub(crate) of: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// The view that it is about. An answer repeats the question's.
    pub(crate) view: ViewId,
    pub(crate) body: Body,
}

/// `last` is the change that made the view, for a receiver that has missed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    /// Asks the leader to begin a change.
    Request {
        last: Option<Change>,
    },
    Prepare {
        last: Option<Change>,
    },
    Promise(Promise),
    Accept(Change),
    Accepted,
    Install(Change),
    Installed,
    Welcome {
        members: Vec<Member>,
        last: Option<Change>,
    },
    /// The sender is yet to be welcomed, and will answer then.
    Unwelcomed,
    /// The sender takes no part in that view with the receiver.
    Parted,
    NoQuorum(Minority),
}

impl Body {
    /// The decided change that it carries.
    pub(super) fn decided(&self) -> Option<&Change> {
        match self {
            Self::Request { last } | Self::Prepare { last } => last.as_ref(),
            Self::Install(change) => Some(change),
            _ => None,
        }
    }
}

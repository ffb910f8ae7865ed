//! Which group to join, and as what.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::meeting_point::MeetingPoint;
use crate::kernel::address::Address;
use crate::kernel::error::{Error, Result};

const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_GROUP_NAME_BYTES: usize = 255;

/// A group to join, and this worker's place in it. Rank 0 hosts the meeting point.
///
/// ```
/// # use std::time::Duration;
/// # use gradwire_core::Group;
/// let group = Group::fixed("127.0.0.1:29500", 1, 4).join_timeout(Duration::from_secs(30));
/// assert_eq!((group.rank(), group.size()), (1, Some(4)));
/// assert_eq!(Group::open("127.0.0.1:29500", 7).size(), None);
/// ```
#[derive(Clone)]
pub struct Group {
    pub(crate) meeting: Arc<dyn MeetingPoint>,
    pub(crate) rank: u32,
    pub(crate) membership: Membership,
    pub(crate) name: String,
    pub(crate) join_timeout: Duration,
    /// Whether this worker founds the group, if that does not go by rank.
    pub(crate) is_founder: Option<bool>,
    /// Where else a member of an elastic group may be.
    pub(crate) through: Vec<Address>,
    /// Which of those a launcher has given to this worker.
    pub(crate) own_address: Option<Address>,
    /// Whether the launcher says that the ranks are on several machines.
    pub(crate) spans_hosts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Membership {
    Fixed { size: u32 },
    Open,
    Visitor,
    Elastic { size: u32 },
}

impl Membership {
    /// Whether this worker is a member of a group whose members come and go.
    pub(crate) fn changes(self) -> bool {
        matches!(self, Self::Open | Self::Elastic { .. })
    }

    /// Fails unless an applicant means this kind of group.
    pub(super) fn check_same(self, theirs: Self) -> Result<()> {
        let describe = |membership| match membership {
            Self::Fixed { .. } => ("fixed-size", "has a fixed size"),
            Self::Elastic { .. } => ("elastic", "is elastic"),
            Self::Open | Self::Visitor => ("open", "is open"),
        };
        match (self, theirs) {
            _ if self == theirs => Ok(()),
            (Self::Fixed { size: ours }, Self::Fixed { size })
            | (Self::Elastic { size: ours }, Self::Elastic { size }) => {
                Err(Error::invalid(format!("the group has size {ours}, not {size}")))
            }
            _ => {
                let ((ours, what), (theirs, _)) = (describe(self), describe(theirs));
                let (a, b) = (ours.max(theirs), ours.min(theirs));
                Err(Error::invalid(format!("cannot mix {a} and {b} groups, and this one {what}")))
            }
        }
    }
}

impl Group {
    fn new(meeting: impl MeetingPoint, rank: u32, membership: Membership) -> Self {
        let (meeting, name) = (Arc::new(meeting), String::new());
        Self {
            meeting,
            rank,
            membership,
            name,
            join_timeout: DEFAULT_JOIN_TIMEOUT,
            is_founder: None,
            through: Vec::new(),
            own_address: None,
            spans_hosts: false,
        }
    }

    /// A group of `size` workers with the ranks from 0 up. They start together and stop together.
    pub fn fixed(meeting: impl MeetingPoint, rank: u32, size: u32) -> Self {
        Self::new(meeting, rank, Membership::Fixed { size })
    }

    /// A group whose members come and go, each with a rank that no other has at the time.
    /// Nobody can join once rank 0 has gone.
    pub fn open(meeting: impl MeetingPoint, rank: u32) -> Self {
        Self::new(meeting, rank, Membership::Open)
    }

    /// A group that the ranks below `size` found together, and in which any member may then die, leave
    /// or come back, rank 0 too. Higher ranks may join it later.
    ///
    /// Only a side with a quorum goes on to the next [`View`](crate::View): one that has more than half
    /// of the last view, or exactly half and its lowest rank. None is needed to drop members that have
    /// left, or whose processes ran on this machine and have ended.
    ///
    /// ```
    /// # use gradwire_core::Group;
    /// let others = ["node1:29500".parse()?, "node2:29500".parse()?];
    /// let group = Group::elastic("node0:29500", 0, 3).seeds(others);
    /// # Ok::<(), gradwire_core::Error>(())
    /// ```
    pub fn elastic(meeting: impl MeetingPoint, rank: u32, size: u32) -> Self {
        Self::new(meeting, rank, Membership::Elastic { size })
    }

    /// Makes a fixed group, such as [a launcher's](Self::from_env), [elastic](Self::elastic).
    /// Any other stays as it is.
    #[must_use]
    pub fn into_elastic(mut self) -> Self {
        if let Membership::Fixed { size } = self.membership {
            self.membership = Membership::Elastic { size };
        }
        self
    }

    /// Adds addresses at which members of an [elastic](Self::elastic) group [listen](crate::Builder::listen),
    /// so that this worker can join while rank 0 is away. Other kinds of group ignore them.
    #[must_use]
    pub fn seeds(mut self, addresses: impl IntoIterator<Item = Address>) -> Self {
        self.through.extend(addresses);
        self
    }

    /// A running group of any kind, to look at from outside. The visitor gets the roster as it
    /// stands and can call the members, but is not one of them.
    pub fn visit(meeting: impl MeetingPoint) -> Self {
        Self::new(meeting, u32::MAX, Membership::Visitor)
    }

    /// Names the group, so that workers of another job are refused should they come to its address.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How long joining may take. The default is five minutes.
    ///
    /// After five seconds, and then less and less often, the worker says for whom it is waiting: as a
    /// warning, or on standard error if the program has no `tracing` subscriber.
    #[must_use]
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// Has this worker found an [open](Self::open) group, which is otherwise for rank 0 to do. All
    /// others must then be [admitting newcomers](Self::admitting_newcomers), as this one is.
    #[must_use]
    pub fn as_founder(self) -> Self {
        Self { is_founder: Some(true), ..self }
    }

    /// Has this worker join an [open](Self::open) group whatever its rank, [announce](MeetingPoint::announce)
    /// itself, and admit those who come to it. So the group can grow after its founder has gone.
    ///
    /// The meeting point must send all newcomers to one member for as long as that is there, such as to the oldest.
    #[must_use]
    pub fn admitting_newcomers(self) -> Self {
        Self { is_founder: Some(self.is_founder.unwrap_or(false)), ..self }
    }

    /// This worker's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many members it has, if that is fixed.
    pub fn size(&self) -> Option<u32> {
        match self.membership {
            Membership::Fixed { size } => Some(size),
            Membership::Open | Membership::Visitor | Membership::Elastic { .. } => None,
        }
    }

    pub(crate) fn is_host(&self) -> bool {
        self.is_founder.unwrap_or(self.rank == 0)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(size) = self.size().filter(|size| self.rank >= *size) {
            let rank = self.rank;
            return Err(Error::invalid(format!("rank {rank} is outside a group of size {size}")));
        }
        if self.membership == (Membership::Elastic { size: 0 }) {
            return Err(Error::invalid("an elastic group needs a size of at least 1"));
        }
        if self.is_founder.is_some() && self.membership != Membership::Open {
            return Err(Error::invalid(
                "`as_founder` and `admitting_newcomers` are only for open groups",
            ));
        }
        if self.name.len() > MAX_GROUP_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a group's name has at most {MAX_GROUP_NAME_BYTES} bytes"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Group").field("name", &self.name).field("rank", &self.rank))
            .field("membership", &self.membership)
            .finish_non_exhaustive()
    }
}

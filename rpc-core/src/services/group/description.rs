//! Which group to join, where it meets, and as what.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::kernel::address::Address;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::Runtime;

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Membership {
    Fixed { size: u32 },
    Open,
    Visitor,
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

    /// A running group of either kind, to look at from outside. The visitor gets the roster as it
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
    #[must_use]
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// Says whether this worker founds an [open](Self::open) group, which is otherwise for rank 0 to do.
    ///
    /// A member that says so, either way, [announces](MeetingPoint::announce) itself and admits those
    /// who come to it, so the group can grow after its founder has gone. The meeting point must send
    /// all newcomers to one member for as long as that is there, such as to the oldest.
    #[must_use]
    pub fn founding(self, is_founder: bool) -> Self {
        Self { is_founder: Some(is_founder), ..self }
    }

    /// This worker's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many members it has, if that is fixed.
    pub fn size(&self) -> Option<u32> {
        match self.membership {
            Membership::Fixed { size } => Some(size),
            Membership::Open | Membership::Visitor => None,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(size) = self.size().filter(|size| self.rank >= *size) {
            let rank = self.rank;
            return Err(Error::invalid(format!("rank {rank} is outside a group of size {size}")));
        }
        if self.is_founder.is_some() && self.membership != Membership::Open {
            return Err(Error::invalid("`founding` is only for open groups"));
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

/// How the members of a group find rank 0.
///
/// An [`Address`] is one, and so is the text of one. Implement this to let rank 0 take any free port
/// and publish it elsewhere. An error of kind [`Connection`](ErrorKind::Connection) means "not
/// yet", and is tried again. The futures are dropped when the join timeout ends.
#[async_trait]
pub trait MeetingPoint: Send + Sync + 'static {
    /// Where rank 0 is to listen. Port 0 asks for any free one.
    async fn host_at(&self, runtime: &Arc<dyn Runtime>) -> Result<Address>;

    /// Publishes where rank 0 listens, now that it does.
    async fn announce(&self, runtime: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        let _ = (runtime, address);
        Ok(())
    }

    /// Where another member is to look for rank 0. It is asked before each attempt.
    async fn locate(&self, runtime: &Arc<dyn Runtime>) -> Result<Address> {
        self.host_at(runtime).await
    }

    /// The transport that its addresses ask for, if any. A worker that was given none uses that.
    fn scheme(&self) -> Option<String> {
        None
    }
}

#[async_trait]
impl MeetingPoint for Address {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.clone())
    }

    fn scheme(&self) -> Option<String> {
        Address::scheme(self).map(str::to_owned)
    }
}

#[async_trait]
impl MeetingPoint for String {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.parse()
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.parse::<Address>().ok()?)
    }
}

#[async_trait]
impl MeetingPoint for &'static str {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.parse()
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.parse::<Address>().ok()?)
    }
}

/// A meeting point for workers of one process, on any free port. Give each of them a clone.
#[derive(Clone, Debug)]
pub struct LocalMeeting {
    host_at: Address,
    announced: Arc<parking_lot::Mutex<Option<Address>>>,
}

impl LocalMeeting {
    /// Meets on loopback, over the first of rank 0's transports that has ports.
    ///
    /// If none has, use [`at`](Self::at) with an address such as `shm://job`.
    pub fn new() -> Self {
        Self::at(Address::any_loopback_port())
    }

    /// Meets at `address`, whose port may be 0.
    pub fn at(address: Address) -> Self {
        Self { host_at: address, announced: Arc::default() }
    }

    /// Where rank 0 listens, once it does. Other processes can join there.
    pub fn address(&self) -> Option<Address> {
        self.announced.lock().clone()
    }
}

impl Default for LocalMeeting {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl MeetingPoint for LocalMeeting {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.host_at.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        *self.announced.lock() = Some(address.clone());
        Ok(())
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.address().ok_or_else(|| Error::new(ErrorKind::Connection, "rank 0 has not started"))
    }

    fn scheme(&self) -> Option<String> {
        MeetingPoint::scheme(&self.host_at)
    }
}

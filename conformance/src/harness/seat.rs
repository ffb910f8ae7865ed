//! A place in a group, and how the group's members find each other with no race for a port.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use gradwire_core::{Address, Error, ErrorKind, Group, MeetingPoint, Result, Runtime, async_trait};
use serde::{Deserialize, Serialize};

/// All that a worker needs to join a case's group, in any process.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) rank: u32,
    /// `None` in an open group.
    pub(crate) size: Option<u32>,
    pub(crate) is_elastic: bool,
    /// Tells a process what to do, if the case has more than one use for processes.
    pub(crate) part: String,
    pub(crate) meeting: Noticeboard,
}

impl Seat {
    /// `a`, `b`, `c` and so on.
    pub(crate) fn name(&self) -> String {
        ('a'..='z').nth(self.rank as usize).map_or_else(|| format!("w{}", self.rank), String::from)
    }

    pub(crate) fn playing(&self, part: &str) -> Self {
        Self { part: part.to_owned(), ..self.clone() }
    }

    /// The same rank at the same meeting point, with no group size.
    pub(crate) fn open(self) -> Self {
        Self { size: None, ..self }
    }

    pub(crate) fn elastic(self) -> Self {
        Self { is_elastic: true, ..self }
    }

    pub(crate) fn group(&self) -> Group {
        self.group_at(self.meeting.clone())
    }

    pub(crate) fn group_at(&self, meeting: impl MeetingPoint) -> Group {
        let group = match self.size {
            Some(size) if self.is_elastic => Group::elastic(meeting, self.rank, size),
            Some(size) => Group::fixed(meeting, self.rank, size),
            None => Group::open(meeting, self.rank),
        };
        group.named(self.group_name())
    }

    /// Each group has its own, since a port that a dead worker gave up may go to another case.
    pub(crate) fn group_name(&self) -> String {
        self.meeting.file.file_name().unwrap_or_default().display().to_string()
    }
}

/// Rank 0 listens wherever it can, and writes the address to a file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Noticeboard {
    pub(crate) host_at: Address,
    pub(super) file: PathBuf,
}

impl Noticeboard {
    /// Where rank 0 listens, once it does.
    pub(crate) fn address(&self) -> Result<Address> {
        let text = fs::read_to_string(&self.file);
        text.map_err(|_| Error::new(ErrorKind::Connection, "rank 0 has not started"))?.parse()
    }
}

#[async_trait]
impl MeetingPoint for Noticeboard {
    async fn host_at(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        Ok(self.host_at.clone())
    }

    async fn announce(&self, _: &Arc<dyn Runtime>, address: &Address) -> Result<()> {
        let draft = self.file.with_extension("draft");
        (fs::write(&draft, address.to_string()).and_then(|()| fs::rename(draft, &self.file)))
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
    }

    async fn locate(&self, _: &Arc<dyn Runtime>) -> Result<Address> {
        self.address()
    }
}

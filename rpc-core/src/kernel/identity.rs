//! Who a worker is.

use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::address::Address;
use super::error::{Error, Result};

const MAX_NAME_LENGTH: usize = 127;

/// One life of one worker: a random number drawn when it starts.
///
/// A worker that starts again under its old name has a new incarnation, so nothing meant for its
/// predecessor reaches it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Incarnation(pub u64);

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Describes a worker. Descriptors of one worker are equal wherever they came from, and they
/// sort by rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Parts", into = "Parts")]
pub struct WorkerInfo {
    rank: u32,
    name: SmolStr,
    incarnation: Incarnation,
}

#[derive(Serialize, Deserialize)]
struct Parts(SmolStr, u32, Incarnation);

impl WorkerInfo {
    /// Describes a worker, or fails if `name` breaks the rule for names.
    pub fn new(name: &str, rank: u32, incarnation: Incarnation) -> Result<Self> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_:-".contains(&byte);
        if name.is_empty() || name.len() > MAX_NAME_LENGTH || !name.bytes().all(allowed) {
            let shown = &name[..name.floor_char_boundary(2 * MAX_NAME_LENGTH)];
            return Err(Error::invalid(format!(
                "{shown:?} cannot name a worker: a name has 1 to {MAX_NAME_LENGTH} characters, \
                 each an ASCII letter, a digit, an underscore, a colon or a dash"
            )));
        }
        Ok(Self { rank, name: name.into(), incarnation })
    }

    /// The name that it started with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The rank that it started with.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// Tells it from earlier and later workers of the same name.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }
}

impl fmt::Display for WorkerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (rank {})", self.name, self.rank)
    }
}

impl TryFrom<Parts> for WorkerInfo {
    type Error = Error;

    fn try_from(Parts(name, rank, incarnation): Parts) -> Result<Self> {
        Self::new(&name, rank, incarnation)
    }
}

impl From<WorkerInfo> for Parts {
    fn from(info: WorkerInfo) -> Self {
        Self(info.name, info.rank, info.incarnation)
    }
}

/// A worker, and where it can be reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Contact {
    /// Who it is.
    pub worker: WorkerInfo,
    /// Where it listens: one address for each of its transports.
    pub addresses: Vec<Address>,
    /// Whether it has said that it listens nowhere.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) dial_only: bool,
}

impl Contact {
    /// Says that `worker` listens at `addresses`.
    pub fn new(worker: WorkerInfo, addresses: Vec<Address>) -> Self {
        Self { worker, addresses, dial_only: false }
    }
}

//! A reference without its type, and how it travels.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::cell::{self, Cell};
use super::claim::Claim;
use super::{RefId, References};
use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::services::wire::coding::{Reference, note_reference};
use crate::services::wire::value::Value;

#[derive(Clone)]
pub(crate) enum Handle {
    Owned(Arc<Cell>),
    Claimed(Arc<Claim>),
}

impl Handle {
    pub(super) fn references(&self) -> &Arc<References> {
        match self {
            Self::Owned(cell) => &cell.references,
            Self::Claimed(claim) => &claim.references,
        }
    }

    pub(super) fn id(&self) -> RefId {
        match self {
            Self::Owned(cell) => cell.id,
            Self::Claimed(claim) => claim.id,
        }
    }

    pub(super) fn owner(&self) -> &WorkerInfo {
        match self {
            Self::Owned(cell) => &cell.references.info,
            Self::Claimed(claim) => &claim.owner,
        }
    }

    /// What is known here of the value's creation, or of this copy's claim.
    pub(super) fn status(&self) -> Option<Result<()>> {
        match self {
            Self::Owned(cell) => cell.outcome().map(|outcome| outcome.map(drop)),
            Self::Claimed(claim) => claim.status.get().cloned(),
        }
    }

    /// The value itself, once it exists. Only the owner can have that.
    pub(super) async fn value(&self) -> Result<Value> {
        match self {
            Self::Owned(cell) => cell.value().await,
            Self::Claimed(claim) => Err(Error::invalid(format!(
                "{} only holds reference {}: its value is with its owner {}, so fetch it or call there",
                claim.references.info, claim.id, claim.owner
            ))),
        }
    }

    fn lend(&self, sender: &Arc<References>) -> Result<Self> {
        self.references().tasks.check_running()?;
        if !Arc::ptr_eq(self.references(), sender) {
            let (id, ours, theirs) = (self.id(), &self.references().info, &sender.info);
            return Err(Error::invalid(format!(
                "reference {id} belongs to {ours}, not to {theirs}"
            )));
        }
        self.status().transpose()?;
        if let Self::Owned(cell) = self {
            sender.table.register(cell);
        }
        Ok(self.clone())
    }
}

impl From<Handle> for Arc<dyn Reference> {
    fn from(handle: Handle) -> Self {
        match handle {
            Handle::Owned(cell) => cell,
            Handle::Claimed(claim) => claim,
        }
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        note_reference(|sender| self.lend(sender)).map_err(ser::Error::custom)?;
        (self.id(), self.owner()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (id, owner): (RefId, WorkerInfo) = Deserialize::deserialize(deserializer)?;
        let receive = |references: &Arc<References>| {
            if owner == references.info {
                return Ok(Self::Owned(cell::find(references, id)));
            }
            Ok(Self::Claimed(Claim::make(references, id, owner)))
        };
        note_reference(receive).map_err(de::Error::custom)
    }
}

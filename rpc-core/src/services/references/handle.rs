//! A reference without its type, and how it travels.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::cell::{self, Cell};
use super::claim::Claim;
use super::{RefId, Value};
use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::services::node::Node;
use crate::services::wire::coding::note_reference;

#[derive(Clone)]
pub(crate) enum Handle {
    Owned(Arc<Cell>),
    Claimed(Arc<Claim>),
}

impl Handle {
    pub(super) fn node(&self) -> &Arc<Node> {
        match self {
            Self::Owned(cell) => &cell.node,
            Self::Claimed(claim) => &claim.node,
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
            Self::Owned(cell) => &cell.node.info,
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
                claim.node.info, claim.id, claim.owner
            ))),
        }
    }

    fn lend(&self, sender: &Arc<Node>) -> Result<Self> {
        self.node().tasks.check_running()?;
        if !Arc::ptr_eq(self.node(), sender) {
            let (id, ours, theirs) = (self.id(), &self.node().info, &sender.info);
            return Err(Error::invalid(format!(
                "reference {id} belongs to {ours}, not to {theirs}"
            )));
        }
        self.status().transpose()?;
        if let Self::Owned(cell) = self {
            sender.references.register(cell);
        }
        Ok(self.clone())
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
        let receive = |node: &Arc<Node>| {
            if owner == node.info {
                return Ok(Self::Owned(cell::find(node, id)));
            }
            Ok(Self::Claimed(Claim::make(node, id, owner)))
        };
        note_reference(receive).map_err(de::Error::custom)
    }
}

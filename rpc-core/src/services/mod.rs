//! Typed calls, groups and remote references, built on [`RpcAgent`](crate::RpcAgent) alone.

pub(crate) mod calls;
pub(crate) mod extension;
pub(crate) mod group;
pub(crate) mod ledger;
pub(crate) mod node;
pub(crate) mod peers;
pub(crate) mod references;
pub(crate) mod snapshot;
pub mod wire;

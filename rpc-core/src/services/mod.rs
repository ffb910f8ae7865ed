//! Typed calls, groups and remote references, built on [`RpcAgent`](crate::RpcAgent).
//!
//! Each service has its own state, and holds only those below it:
//!
//! ```text
//! streams                is built on references
//! group | references     know nothing of each other
//! calls                  sends requests, and runs handlers
//! peers | wire           who is there; how values become messages
//! ```
//!
//! What involves all of them, such as a request's arrival or a peer's death, is in `worker`. They
//! hand a `Worker` to handlers and extensions, but cannot look inside it.

pub(crate) mod calls;
pub(crate) mod extension;
pub(crate) mod group;
pub(crate) mod peer_state;
pub(crate) mod peers;
pub(crate) mod references;
pub(crate) mod snapshot;
pub(crate) mod streams;
pub mod wire;

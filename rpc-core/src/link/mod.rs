//! The [`Transport`] trait, and the one agent that turns any transport into an [`RpcAgent`](crate::RpcAgent).

mod socket;
mod transport;

pub use socket::{SocketConnection, SocketListener};
pub use transport::{Connection, Listener, MAX_SEND_BYTES, Transport};

//! The [`Transport`] trait, and the one agent that turns any transport into an [`RpcAgent`](crate::RpcAgent).

pub mod packets;
mod socket;
mod socket_file;
mod transport;

pub use socket::{SocketConnection, SocketListener};
pub use socket_file::SocketFile;
pub use transport::{Connection, Listener, MAX_SEND_BYTES, Transport};

//! The [`Transport`] trait, and the one agent that turns any transport into an [`RpcAgent`](crate::RpcAgent).

mod agent;
mod handshake;
pub mod packets;
mod pipe;
mod protocol;
mod socket;
mod socket_file;
mod transport;

pub use agent::LinkAgent;
pub use handshake::PROTOCOL_VERSION;
pub use pipe::pipe;
// For the conformance suite, which injects faults by the frame.
#[doc(hidden)]
pub use protocol::{FrameHeader, FrameType, request_kind};
pub use socket::{SocketConnection, SocketListener};
pub use socket_file::SocketFile;
pub use socket2;
pub use transport::{Connection, Listener, MAX_SEND_BYTES, Transport};

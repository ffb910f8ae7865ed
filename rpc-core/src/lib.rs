//! The kernel of gradwire, and the services that every backend shares.
//!
//! Programs use the `gradwire` crate, which re-exports this one and adds backends, runtimes and
//! gradients. Depend on this one to write a [`link::Transport`], an [`RpcAgent`], a [`Runtime`] or an
//! [`Extension`].

mod kernel;
pub mod link;
mod services;
pub mod trace;
mod worker;

pub use async_trait::async_trait;
pub use bytemuck::Pod;
pub use bytes::Bytes;
pub use kernel::address::{Address, Endpoint};
pub use kernel::agent::{
    AgentConfig, Canceller, Completion, Departure, Priority, Request, RequestCallback, RpcAgent,
};
pub use kernel::buffer::{Buffer, Width};
pub use kernel::error::{Error, ErrorKind, Failure, Result};
pub use kernel::future::{RpcFuture, SharedFuture, block_on, block_within, join_all, try_block_on};
pub use kernel::identity::{Contact, Incarnation, WorkerInfo};
pub use kernel::key::Key;
pub use kernel::message::{HeaderId, Headers, Message, MessageKind};
pub use kernel::runtime::{BoxFuture, Readiness, Runtime};
pub use kernel::scope::Ambient;
pub use kernel::settings::Limits;
pub use services::calls::destination::{Destination, Target};
pub use services::calls::function::RemoteFn;
pub use services::calls::handler::Call;
pub use services::extension::{CallForm, CallInfo, Extension, ReplyHook};
pub use services::group::description::Group;
pub use services::group::events::{GroupEvent, GroupEvents};
pub use services::group::meeting_point::{LocalMeeting, MeetingPoint};
pub use services::group::view::View;
pub use services::references::{RRef, RefId};
pub use services::snapshot::{OpenCall, Snapshot, Traffic};
pub use services::streams::RemoteStream;
pub use services::wire::{self, Wire};
#[doc(hidden)]
pub use worker::Defaults;
pub use worker::{Builder, Worker};

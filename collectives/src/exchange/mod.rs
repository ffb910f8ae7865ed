//! Carries the messages of an operation between its members: in order, once each, a window ahead.
//!
//! Whoever waits for a member's first message has sent it one. So a member that has failed, or will
//! never begin, learns who waits for it: it tells those whose messages it has, and answers later ones.

mod mailboxes;
mod protocol;
mod sending;
mod service;
mod session;
mod topology;

pub(crate) use protocol::{Body, Claim, Segment};
pub(crate) use service::{Service, install};
pub(crate) use session::{Session, Team};
pub(crate) use topology::Butterfly;

//! The ways of saying whom to call, and for how long.

use std::sync::Arc;
use std::time::Duration;

use crate::kernel::error::Result;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::MessageKind;
use crate::services::peer_state::PeerState;
use crate::services::peers::Peers;

/// A callee: a name, a rank, a [`WorkerInfo`], or a reference, which stands for its owner.
pub trait Destination {
    /// The callee, with the worker's default timeout.
    fn target(&self) -> Target<'_>;

    /// The callee, with a timeout for this call in place of the default.
    fn within(&self, timeout: Duration) -> Target<'_> {
        self.target().with_timeout(Some(timeout))
    }

    /// The callee, with no timeout. The call still ends if the callee dies.
    fn without_timeout(&self) -> Target<'_> {
        self.target().with_timeout(None)
    }
}

/// A callee and a choice of timeout, made by a [`Destination`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Target<'a> {
    who: Who<'a>,
    timeout: Timeout,
    pub(super) label: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
enum Who<'a> {
    Named(&'a str),
    Ranked(u32),
    Described(&'a WorkerInfo),
}

#[derive(Clone, Copy, Debug)]
enum Timeout {
    Default,
    Chosen(Option<Duration>),
}

impl<'a> Target<'a> {
    fn new(who: Who<'a>) -> Self {
        Self { who, timeout: Timeout::Default, label: None }
    }

    /// The same callee with `timeout`, or with none.
    pub fn with_timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout: Timeout::Chosen(timeout), ..self }
    }

    /// Has errors, snapshots, traces and extensions show `label` in place of the function's name.
    ///
    /// It is for a function that runs others, such as an interpreter's. Only its first
    /// [`MessageKind::MAX_BYTES`] count.
    pub fn labelled(self, label: &'a str) -> Self {
        Self { label: Some(&label[..label.floor_char_boundary(MessageKind::MAX_BYTES)]), ..self }
    }

    pub(crate) fn resolve(&self, peers: &Peers) -> Result<Arc<PeerState>> {
        match self.who {
            Who::Named(name) => peers.named(name),
            Who::Ranked(rank) => peers.ranked(rank),
            Who::Described(peer) => peers.described(peer),
        }
    }

    pub(super) fn timeout_or(
        &self,
        default: impl FnOnce() -> Option<Duration>,
    ) -> Option<Duration> {
        match self.timeout {
            Timeout::Default => default(),
            Timeout::Chosen(timeout) => timeout,
        }
    }
}

impl Destination for Target<'_> {
    fn target(&self) -> Target<'_> {
        *self
    }
}

impl Destination for str {
    fn target(&self) -> Target<'_> {
        Target::new(Who::Named(self))
    }
}

impl Destination for String {
    fn target(&self) -> Target<'_> {
        Target::new(Who::Named(self))
    }
}

impl Destination for u32 {
    fn target(&self) -> Target<'_> {
        Target::new(Who::Ranked(*self))
    }
}

impl Destination for WorkerInfo {
    fn target(&self) -> Target<'_> {
        Target::new(Who::Described(self))
    }
}

impl<D: Destination + ?Sized> Destination for &D {
    fn target(&self) -> Target<'_> {
        (**self).target()
    }
}

//! The messages between members.

use gradwire_core::wire::Numbers;
use gradwire_core::{Error, RemoteFn};
use serde::{Deserialize, Serialize};

use crate::signature::Signature;

/// Hands a member the next message of an operation. It is idempotent.
pub(super) const POST: RemoteFn<Message, Receipt> =
    RemoteFn::new("gradwire.collectives.post").control();
/// Tells a member that an operation has failed on the caller. It is idempotent.
pub(super) const ABORT: RemoteFn<(OperationId, Error), ()> =
    RemoteFn::new("gradwire.collectives.abort").control();

/// How many messages of an operation may be on their way from a member, and how many from one member
/// may wait in a mailbox before the receipt is held back.
pub(super) const WINDOW: u64 = 8;

pub(crate) type Segment = Numbers<u8>;

/// Names an operation alike on all its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub(super) struct OperationId {
    pub(super) view: u64,
    /// The digest of the communicator's name and members.
    pub(super) channel: u64,
    /// How many operations came before it on that channel.
    pub(super) sequence: u64,
}

impl From<[u64; 3]> for OperationId {
    fn from([view, channel, sequence]: [u64; 3]) -> Self {
        Self { view, channel, sequence }
    }
}

impl From<OperationId> for [u64; 3] {
    fn from(id: OperationId) -> Self {
        [id.view, id.channel, id.sequence]
    }
}

/// A body, and how many the caller has sent the callee in this operation before.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Message(pub(super) OperationId, pub(super) u64, pub(super) Body);

/// What a message carries. Only those of the agreement have a claim.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Body(pub(crate) Option<Claim>, pub(crate) Option<Segment>);

/// What all the members that the sender has heard of are doing, or else how they disagree.
pub(crate) type Claim = Result<Signature, Error>;

/// The answer to a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Receipt {
    Accepted,
    /// The operation has not begun there, and too much waits already. Send it again later.
    Full,
    /// The operation is over there, or will never begin. The cause is given if it is still known.
    Over(Option<Error>),
}

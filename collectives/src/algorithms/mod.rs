//! What each operation sends to whom.
//!
//! Every operation opens with the same agreement, whatever its kind and size, so members that disagree
//! still meet. It carries a small all-reduce or broadcast whole. Other data follows in segments.

mod agreement;
mod direct;
mod ring;

use gradwire_core::Result;

use self::agreement::{Cargo, agree};
use crate::exchange::Session;
use crate::reduction::Reducer;
use crate::signature::{Kind, Signature};

/// Up to this many bytes travel with the agreement.
const SMALL_BYTES: usize = 32 << 10;
/// The most data in one message. Less costs more in messages than it saves in the caches.
const SEGMENT_BYTES: usize = 512 << 10;
/// How many segments a member sends ahead of those that it receives. It must not exceed the window.
const AHEAD: usize = 2;

/// A member's memory. Without an input of its own, the operation is in place.
pub(crate) struct Buffers<'a> {
    pub(crate) input: Option<&'a [u8]>,
    pub(crate) output: &'a mut [u8],
}

impl Buffers<'_> {
    fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }
}

/// Performs the operation, whose buffers have the sizes that its signature asks for.
pub(crate) async fn run(mut session: Session, buffers: Buffers<'_>) -> Result<()> {
    let outcome = perform(&mut session, buffers).await;
    session.end(outcome)?
}

/// The inner error is a disagreement, which all members have learnt of already.
async fn perform(session: &mut Session, buffers: Buffers<'_>) -> Result<Result<()>> {
    if session.size() == 1 {
        buffers.input.inspect(|input| buffers.output.copy_from_slice(input));
        return Ok(Ok(()));
    }
    let (Signature(kind, element, _), input) = (session.signature, buffers.input());
    let cargo = match kind {
        Kind::AllReduce(reduction) => {
            let reducer = Reducer::new(element, reduction);
            let is_small = reducer.partial_bytes(input.len()) <= SMALL_BYTES;
            is_small.then(|| Cargo::Partial(reducer, reducer.begin(input).into()))
        }
        Kind::Broadcast(root) if input.len() <= SMALL_BYTES => {
            let data = (root == session.position()).then(|| input.to_vec().into());
            Some(Cargo::Broadcast { bytes: input.len(), data })
        }
        _ => None,
    };
    match agree(session, cargo).await? {
        Err(disagreement) => return Ok(Err(disagreement)),
        Ok(Some(cargo)) => cargo.unload(session, buffers.output)?,
        // Boxed, so that the future of a small operation is small.
        Ok(None) => Box::pin(transfer(session, buffers)).await?,
    }
    Ok(Ok(()))
}

async fn transfer(session: &mut Session, buffers: Buffers<'_>) -> Result<()> {
    let Signature(kind, element, _) = session.signature;
    match kind {
        Kind::AllReduce(how) => {
            ring::all_reduce(session, Reducer::new(element, how), buffers).await
        }
        Kind::ReduceScatter(how) => {
            ring::reduce_scatter(session, Reducer::new(element, how), buffers).await
        }
        Kind::AllGather => ring::all_gather(session, buffers).await,
        Kind::Broadcast(root) => direct::broadcast(session, root, buffers.output).await,
        Kind::AllToAll => direct::all_to_all(session, buffers).await,
    }?;
    // The caller may go on to compute on the very thread that is to write the last segments.
    session.confirm_all_but(0).await
}

//! Finds the edges that a pass's losses reach.
//!
//! It runs at most once in a pass, and only when some worker cannot go on without knowing. The
//! worker with the losses asks the others and keeps the answer, so they keep nothing that would have
//! to be cleared afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::{FutureExt, Shared};
use futures_util::stream::{FuturesUnordered, StreamExt};
use gradwire_core::{BoxFuture, Incarnation, Result};
use rustc_hash::FxHashSet;

use super::protocol::{FOLLOW, Frontier};
use crate::context::state::LocalContext;
use crate::context::tape::{Sent, Tape};
use crate::engine::{Engine, Held};
use crate::ids::{Edge, EdgeSerial};

type Live = FxHashSet<(Incarnation, EdgeSerial)>;

/// It makes progress while any group is waiting for it.
pub(super) type Discovery = Shared<BoxFuture<'static, Result<Arc<Live>>>>;

pub(super) fn start<E: Engine>(context: &LocalContext<E>, losses: &[E::Tensor]) -> Discovery {
    discover(context.clone(), Held::from(losses)).boxed().shared()
}

async fn discover<E: Engine>(context: LocalContext<E>, losses: Held<E>) -> Result<Arc<Live>> {
    let mut live = Live::default();
    let mut frontier = by_sender(context.tape.edges_under(&losses)?);
    let mut asking = FuturesUnordered::new();
    loop {
        while let Some((sender, mut serials)) = frontier.pop() {
            serials.retain(|&serial| live.insert((sender.incarnation(), serial)));
            if serials.is_empty() {
                continue;
            }
            if sender == *context.worker.info() {
                frontier.extend(follow(&context.tape, &serials)?);
            } else {
                asking.push(context.worker.call(&sender, FOLLOW, (context.tape.id, serials)));
            }
        }
        match asking.next().await {
            Some(further) => frontier = further?,
            None => return Ok(Arc::new(live)),
        }
    }
}

/// The edges to which gradients of `serials` would go next.
pub(super) fn follow<E: Engine>(tape: &Tape<E>, serials: &[EdgeSerial]) -> Result<Frontier> {
    let (mut roots, mut edges) = (Held::<E>::default(), Vec::new());
    // The edges of one sweep share a list.
    let mut lists = FxHashSet::default();
    tape.with(|recorded| {
        serials.iter().try_for_each(|&serial| {
            match recorded.sent(serial)? {
                Sent::Held { tensor, .. } => roots.extend(tensor),
                Sent::Spent(onward) if lists.insert(onward.as_ptr()) => {
                    edges.extend_from_slice(onward)
                }
                Sent::Spent(_) => {}
            }
            Result::<()>::Ok(())
        })
    })??;
    edges.extend(tape.edges_under(&roots)?);
    Ok(by_sender(edges))
}

fn by_sender(edges: Vec<Edge>) -> Frontier {
    let mut senders = BTreeMap::<_, Vec<_>>::new();
    for edge in edges {
        senders.entry(edge.sender).or_default().push(edge.serial);
    }
    senders.into_iter().collect()
}

//! Finds the edges that a pass's losses reach.
//!
//! It runs at most once in a pass, and only when some worker cannot go on without knowing. The
//! worker with the losses asks the others and keeps the answer, so they keep nothing that would have
//! to be cleared afterwards.
//!
//! A worker may answer in part, from its [samples](crate::context::samples). When no answer leads any
//! further, it is asked for the rest of all such answers at once, which costs it one walk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::{FutureExt, Shared};
use futures_util::stream::{FuturesUnordered, StreamExt};
use gradwire_core::{BoxFuture, Incarnation, Result, WorkerInfo};
use rustc_hash::FxHashSet;

use super::protocol::{Answer, FOLLOW, Followed, Frontier};
use crate::context::record::{Roots, Sent};
use crate::context::state::LocalContext;
use crate::context::tape::Tape;
use crate::engine::{Engine, Held, contain_step};
use crate::ids::{Edge, EdgeSerial};

type Live = BTreeSet<(Incarnation, EdgeSerial)>;

/// It makes progress while any group is waiting for it.
pub(super) type Discovery = Shared<BoxFuture<'static, Result<Arc<Live>>>>;

pub(super) fn start<E: Engine>(context: &LocalContext<E>, losses: &Roots<E>) -> Discovery {
    contain_step(discover(context.clone(), losses.clone())).boxed().shared()
}

async fn discover<E: Engine>(context: LocalContext<E>, losses: Roots<E>) -> Result<Arc<Live>> {
    let ask = async |sender: WorkerInfo, serials: Vec<EdgeSerial>, answer| {
        let followed = if sender == *context.worker.info() {
            follow(&context.tape, &serials, answer)
        } else {
            context.worker.call(&sender, FOLLOW, (context.tape.id, serials, answer)).await
        };
        followed.map(|followed| (sender, followed))
    };
    let (mut live, mut asking) = (Live::new(), FuturesUnordered::new());
    let mut unfinished = BTreeMap::<WorkerInfo, Vec<EdgeSerial>>::new();
    let mut frontier = by_sender(walk(&context.tape, &losses)?.0);
    loop {
        for (sender, mut serials) in frontier {
            serials.retain(|&serial| live.insert((sender.incarnation(), serial)));
            if !serials.is_empty() {
                asking.push(ask(sender, serials, Answer::MayBePartial));
            }
        }
        if asking.is_empty() {
            let rest = std::mem::take(&mut unfinished).into_iter();
            asking.extend(rest.map(|(sender, serials)| ask(sender, serials, Answer::Whole)));
        }
        let Some(answer) = asking.next().await else { return Ok(Arc::new(live)) };
        let (sender, (further, partial)) = answer?;
        if !partial.is_empty() {
            unfinished.entry(sender).or_default().extend(partial);
        }
        frontier = further;
    }
}

/// The edges to which gradients of `serials` would go next.
pub(super) fn follow<E: Engine>(
    tape: &Tape<E>,
    serials: &[EdgeSerial],
    answer: Answer,
) -> Result<Followed> {
    let (mut roots, mut edges, mut partial) = (Vec::new(), Vec::new(), Vec::new());
    // The edges of one sweep share a list.
    let mut lists = FxHashSet::default();
    tape.with(|recorded| {
        serials.iter().try_for_each(|&serial| {
            match (recorded.sent(serial)?, recorded.samples.under(serial)) {
                (Sent::Spent(onward), _) if lists.insert(onward.as_ptr()) => {
                    edges.extend_from_slice(onward);
                }
                _ if !recorded.overlaps.held().contains(&serial) => {}
                (_, Some(known)) if answer == Answer::MayBePartial => {
                    edges.extend(known.filter_map(|tensor| recorded.edge_of(tensor)).cloned());
                    partial.push(serial);
                }
                (Sent::Held { tensor, .. }, _) => roots.push(tensor.clone()),
                (Sent::Spent(_), _) => {}
            }
            Result::<()>::Ok(())
        })
    })??;
    if !roots.is_empty() {
        let (under, visits) = walk(tape, &Held::concat(&roots))?;
        edges.extend(under);
        sample_if_due(tape, visits)?;
    }
    Ok((by_sender(edges), partial))
}

/// The edges at which gradients of `roots` would leave this worker, and how many operations it visited.
fn walk<E: Engine>(tape: &Tape<E>, roots: &[E::Tensor]) -> Result<(Vec<Edge>, usize)> {
    let mut reached = Vec::new();
    E::trace(roots, |_, tensor| reached.push(tensor))?;
    let edges = tape.with(|recorded| {
        reached.iter().filter_map(|&tensor| recorded.edge_of(tensor)).cloned().collect()
    })?;
    Ok((edges, reached.len()))
}

fn sample_if_due<E: Engine>(tape: &Tape<E>, visits: usize) -> Result<()> {
    // That counts the operations, and the first gradient to come would have it done anyway.
    tape.find_overlaps(2)?;
    let due = tape.with(|recorded| {
        let (operations, held) = (recorded.overlaps.operations(), recorded.overlaps.held());
        let order = recorded.samples.count(visits, operations, held)?;
        Some((recorded.roots(&order), order))
    })?;
    let Some((roots, order)) = due else { return Ok(()) };
    let mut reached = Vec::new();
    E::trace(&Held::concat(&roots), |root, tensor| reached.push((order[root], tensor)))?;
    tape.with(|recorded| {
        reached.retain(|(_, tensor)| recorded.edge_of(*tensor).is_some());
        recorded.samples.add(&order, reached.into_iter(), recorded.received_count());
    })
}

fn by_sender(edges: Vec<Edge>) -> Frontier {
    let mut senders = BTreeMap::<_, Vec<_>>::new();
    for edge in edges {
        senders.entry(edge.sender).or_default().push(edge.serial);
    }
    senders.into_iter().collect()
}

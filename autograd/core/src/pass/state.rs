//! One worker's part in one pass.
//!
//! `Pass::progress` is locked first, and the context's tape under it. The engine runs under neither.
//! A pass locks the tape when it is dropped, so none is dropped under that lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};
use parking_lot::Mutex;

use super::discovery::{self, Discovery};
use super::progress::Progress;
use super::protocol::Graph;
use crate::context::overlaps::{Plan, Span};
use crate::context::record::{Recorded, Roots, Sent};
use crate::context::state::LocalContext;
use crate::engine::{Engine, Held};
use crate::ids::{EdgeSerial, PassId, PassSerial};
use crate::parameter::Moment;

/// Away from the losses it lasts only while it has work.
pub(super) struct Pass<E: Engine> {
    pub(super) context: LocalContext<E>,
    /// The worker with the losses.
    pub(super) origin: WorkerInfo,
    pub(super) serial: PassSerial,
    pub(super) graph: Graph,
    losses: Option<Roots<E>>,
    /// Whether the tape's overlaps have been brought up to date. Later edges are not this pass's.
    knows_overlaps: AtomicBool,
    pub(super) succeeded: AtomicBool,
    discovery: OnceLock<Discovery>,
    pub(super) progress: Mutex<Progress<E>>,
}

impl<E: Engine> Pass<E> {
    /// This worker's part in the pass, which is made if it has none.
    pub(super) fn join(
        context: &LocalContext<E>,
        origin: WorkerInfo,
        serial: PassSerial,
        graph: Graph,
        losses: Option<&Roots<E>>,
    ) -> Result<Arc<Self>> {
        let id = (origin.incarnation(), serial);
        context.tape.with(|recorded| {
            Self::running(recorded, id).unwrap_or_else(|| {
                context.state.passes_running.fetch_add(1, Ordering::SeqCst);
                let pass = Arc::new(Self {
                    context: context.clone(),
                    origin,
                    serial,
                    graph,
                    losses: losses.cloned(),
                    knows_overlaps: AtomicBool::new(false),
                    succeeded: AtomicBool::new(false),
                    discovery: OnceLock::new(),
                    progress: Mutex::default(),
                });
                recorded.passes.insert(id, Arc::<Self>::downgrade(&pass));
                pass
            })
        })
    }

    /// A pass that began on this worker.
    pub(super) fn own(context: &LocalContext<E>, serial: PassSerial) -> Result<Arc<Self>> {
        let id = (context.worker.info().incarnation(), serial);
        let pass = context.tape.with(|recorded| Self::running(recorded, id))?;
        pass.ok_or_else(|| Error::new(ErrorKind::Stale, "the backward pass has ended"))
    }

    fn running(recorded: &Recorded<E>, id: PassId) -> Option<Arc<Self>> {
        recorded.passes.get(&id)?.upgrade()?.downcast().ok()
    }

    fn losses(&self) -> &[E::Tensor] {
        self.losses.as_ref().map_or(&[], |losses| losses)
    }

    /// The edges in `span`, of those that begin on `sender`, that the losses reach. Those must be here.
    pub(super) async fn live(&self, sender: Incarnation, span: Span) -> Result<Vec<EdgeSerial>> {
        let Some(losses) = self.losses.as_ref().filter(|_| !span.is_empty()) else {
            return Ok(Vec::new());
        };
        let discovery = self.discovery.get_or_init(|| discovery::start(&self.context, losses));
        let live = discovery.clone().await?;
        let edges = live.range((sender, *span.start())..=(sender, *span.end()));
        let losses = (0..losses.len()).map(EdgeSerial::of_loss).filter(|loss| span.contains(loss));
        Ok(edges.map(|(_, serial)| *serial).chain(losses).collect())
    }

    /// Makes one group of the losses and of the edges that they overlap, unless one loss stands alone.
    pub(super) fn group_losses(&self) -> Result<()> {
        let (tape, losses) = (&self.context.tape, self.losses());
        let (mut first, last) = (EdgeSerial::of_loss(0), EdgeSerial::of_loss(losses.len() - 1));
        if tape.with(|recorded| !recorded.overlaps.held().is_empty())? {
            tape.find_overlaps(1)?;
            let mut operations = Vec::new();
            E::trace(losses, |_, tensor| operations.push(tensor))?;
            first = tape.with(|it| it.overlaps.earliest_over(&operations))?.unwrap_or(first);
        }
        self.knows_overlaps.store(true, Ordering::Release);
        if first < last {
            self.progress.lock().gather(first..=last);
        }
        Ok(())
    }

    pub(super) fn find_overlaps(&self) -> Result<()> {
        if !self.knows_overlaps.load(Ordering::Acquire) {
            self.context.tape.find_overlaps(2)?;
            self.knows_overlaps.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// The tensors at which `serials` begin, which ascend, and when the oldest was sent.
    pub(super) fn roots(&self, serials: &[EdgeSerial]) -> Result<(Held<E>, Moment)> {
        let (edges, losses) = serials.split_at(serials.partition_point(|it| !it.is_loss()));
        let (mut sent, mut oldest) = (Vec::with_capacity(edges.len()), Moment::MAX);
        self.context.tape.with(|recorded| {
            edges.iter().try_for_each(|&serial| {
                let Sent::Held { tensor, at } = recorded.sent(serial)? else {
                    let message = "an earlier backward pass has freed this part of the graph: \
                                   give that pass `Graph::Keep`";
                    return Err(Error::new(ErrorKind::Stale, message));
                };
                sent.push(tensor.clone());
                oldest = oldest.min(*at);
                Ok(())
            })
        })??;
        Ok((self.and_losses(&sent, losses)?, oldest))
    }

    /// Groups those of `live` that can overlap: not the parameters, and not the freed.
    pub(super) fn plan(&self, mut live: Vec<EdgeSerial>) -> Result<Plan> {
        if !live.is_sorted_by(|earlier, later| earlier < later) {
            return Err(Error::new(ErrorKind::Decode, "a pass's live edges are out of order"));
        }
        let sent = self.context.tape.with(|recorded| {
            live.retain(|serial| serial.is_loss() || recorded.overlaps.held().contains(serial));
            recorded.roots(&live)
        })?;
        Plan::new(&live, self.and_losses(&sent, &live[sent.len()..])?)
    }

    fn and_losses(&self, sent: &[Roots<E>], losses: &[EdgeSerial]) -> Result<Held<E>> {
        let mut roots = Held::concat(sent);
        for serial in losses {
            let loss = serial.loss_index().and_then(|index| self.losses().get(index));
            let unknown = || Error::new(ErrorKind::Decode, "a pass names an unknown loss");
            roots.extend(std::slice::from_ref(loss.ok_or_else(unknown)?));
        }
        Ok(roots)
    }
}

impl<E: Engine> Drop for Pass<E> {
    fn drop(&mut self) {
        let key = (self.origin.incarnation(), self.serial);
        // A closed context has nothing left to tidy.
        let _ = self.context.tape.with(|recorded| {
            if recorded.passes.get(&key).is_some_and(|pass| pass.strong_count() == 0) {
                recorded.passes.remove(&key);
            }
            // No sweep may have seen them, so nobody knows how deep their graphs are.
            if !self.succeeded.load(Ordering::Relaxed) {
                recorded.kept.extend(self.losses.clone());
            }
        });
        self.context.state.passes_running.fetch_sub(1, Ordering::SeqCst);
    }
}

//! One worker's part in one pass.
//!
//! `Pass::progress` is locked first. Under it come the context's tape and a sweep's state, but never
//! both at once. A pass locks the tape when it is dropped, so none is dropped under that lock.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use event_listener::Event as Signal;
use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::discovery::{self, Discovery};
use super::protocol::Graph;
use super::sweep::SweepState;
use crate::context::plan::Plan;
use crate::context::state::LocalContext;
use crate::context::tape::{Recorded, Sent};
use crate::engine::{Engine, Held, Role};
use crate::ids::{EdgeSerial, PassId, PassSerial};
use crate::parameter::Moment;

/// Away from the losses it lasts only while it has work.
pub(super) struct Pass<E: Engine> {
    pub(super) context: LocalContext<E>,
    /// The worker with the losses.
    pub(super) origin: WorkerInfo,
    pub(super) serial: PassSerial,
    pub(super) graph: Graph,
    losses: Held<E>,
    pub(super) succeeded: AtomicBool,
    discovery: OnceLock<Discovery>,
    pub(super) progress: Mutex<Progress<E>>,
}

/// The edges for which a sweep has begun, and their places in it.
pub(super) type Awaited<E> = FxHashMap<EdgeSerial, (Arc<SweepState<E>>, usize)>;

/// What a pass is waiting for on this worker.
pub(super) struct Progress<E: Engine> {
    pub(super) plan: Option<Arc<Plan>>,
    /// By the serial of their first edge.
    pub(super) groups: FxHashMap<EdgeSerial, Group<E>>,
    pub(super) awaited: Awaited<E>,
}

pub(super) enum Group<E: Engine> {
    /// Nobody knows yet whether the other gradients will come.
    Gathering { arrived: BTreeMap<EdgeSerial, E::Tensor>, complete: Option<Signal> },
    /// The plan of just those edges that the losses reach.
    Settled(Plan),
}

impl<E: Engine> Default for Progress<E> {
    fn default() -> Self {
        Self { plan: None, groups: FxHashMap::default(), awaited: FxHashMap::default() }
    }
}

impl<E: Engine> Pass<E> {
    /// This worker's part in the pass, which is made if it has none.
    pub(super) fn join(
        context: &LocalContext<E>,
        origin: WorkerInfo,
        serial: PassSerial,
        graph: Graph,
        losses: &[E::Tensor],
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
                    losses: losses.into(),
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

    /// Those of `serials`, which begin on `sender`, that the losses reach. The losses must be here.
    pub(super) async fn live(
        &self,
        sender: Incarnation,
        mut serials: Vec<EdgeSerial>,
    ) -> Result<Vec<EdgeSerial>> {
        let discovery =
            self.discovery.get_or_init(|| discovery::start(&self.context, &self.losses));
        let live = discovery.clone().await?;
        serials.retain(|&serial| serial.is_loss() || live.contains(&(sender, serial)));
        Ok(serials)
    }

    /// Visits the tensor at which each of `serials` begins, and when it was sent; `None` if freed.
    pub(super) fn each_root(
        &self,
        serials: impl IntoIterator<Item = EdgeSerial>,
        mut visit: impl FnMut(EdgeSerial, Option<(&[E::Tensor], Moment)>),
    ) -> Result<()> {
        let loss =
            |serial: EdgeSerial| self.losses.get(serial.loss_index()?).map(std::slice::from_ref);
        self.context.tape.with(|recorded| {
            for serial in serials {
                let root = match loss(serial) {
                    Some(loss) => Some((loss, Moment::MAX)),
                    None => match recorded.sent(serial)? {
                        Sent::Held { tensor, at } => Some((&**tensor, *at)),
                        Sent::Spent(_) => None,
                    },
                };
                visit(serial, root);
            }
            Ok(())
        })?
    }

    /// Groups those of `serials` that can overlap: not the parameters, and not the freed.
    pub(super) fn partition(&self, serials: impl IntoIterator<Item = EdgeSerial>) -> Result<Plan> {
        let (mut members, mut roots) = (Vec::new(), Held::<E>::default());
        self.each_root(serials, |serial, root| {
            if let Some((root, _)) = root.filter(|(root, _)| E::role(&root[0]) == Role::Computed) {
                members.push(serial);
                roots.extend(root);
            }
        })?;
        Plan::new(&members, roots)
    }

    /// Groups all of this worker's edges and losses.
    pub(super) fn plan(&self) -> Result<Arc<Plan>> {
        let tape = &self.context.tape;
        let known = tape.with(|recorded| match &recorded.plan {
            Some((edges, plan)) if *edges == recorded.sent.len() && self.losses.is_empty() => {
                Ok(plan.clone())
            }
            _ => Err((recorded.sent.len(), recorded.unspent())),
        })?;
        known.or_else(|(edges, serials)| {
            let losses = (0..self.losses.len()).map(EdgeSerial::of_loss);
            let plan = Arc::new(self.partition(serials.into_iter().chain(losses))?);
            if self.losses.is_empty() {
                tape.with(|recorded| recorded.plan = Some((edges, plan.clone())))?;
            }
            Ok(plan)
        })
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
                recorded.kept.extend(&self.losses);
            }
        });
        self.context.state.passes_running.fetch_sub(1, Ordering::SeqCst);
    }
}

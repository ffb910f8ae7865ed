//! The distributed backward pass.
//!
//! A gradient for an edge is differentiated as soon as it arrives, unless the edge's graph overlaps
//! that of others on the same worker (see [`plan`]). Such a group waits until it is complete, or
//! until [`discovery`] has told which of its edges the loss reaches; those then share one [`sweep`].
//! A gradient message is answered when all the work that it caused has ended (see [`drive`]), so the
//! pass is over when the first worker has its answers.

mod discovery;
mod drive;
pub(crate) mod plan;
pub(crate) mod protocol;
pub(crate) mod sweep;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use gradwire_core::{Error, ErrorKind, Incarnation, Result, WorkerInfo};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{Instrument, debug_span};

use self::discovery::Discovery;
use self::drive::Progress;
use self::plan::Plan;
use crate::context::Context;
use crate::context::tape::{Sent, Serial};
use crate::engine::{Engine, Held, Role, Wired};
use crate::parameter::Moment;

/// A pass treats its losses as edges that are later than any other, numbered from here.
const FIRST_LOSS: Serial = 1 << 63;

/// What a backward pass does with the edges that it has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Graph {
    /// Frees them and the activations behind them. Another pass through them fails.
    Free,
    /// Keeps them, on every worker, until the context closes.
    Keep,
}

/// The worker that has the losses, and which of its passes this is.
pub(crate) type PassKey = (Incarnation, u64);

/// Gradients for edges that begin on one worker.
type Gradients<E> = Vec<(Serial, Wired<E>)>;

/// One worker's part in one pass. Away from the losses it lasts only while it has work.
pub(crate) struct Pass<E: Engine> {
    context: Context<E>,
    origin: WorkerInfo,
    serial: u64,
    graph: Graph,
    losses: Held<E>,
    succeeded: AtomicBool,
    discovery: OnceLock<Discovery>,
    progress: Mutex<Progress<E>>,
}

pub(crate) async fn run<E: Engine>(
    context: &Context<E>,
    losses: &[E::Tensor],
    graph: Graph,
) -> Result<()> {
    context.check_open()?;
    let seeds = seeds::<E>(losses)?;
    let serial = context.autograd.passes_begun.fetch_add(1, Ordering::Relaxed);
    let pass = Pass::join(context, context.worker().info().clone(), serial, graph, losses)?;
    let span = debug_span!("backward", worker = pass.origin.name(), context = %context.id());
    pass.drive(seeds, None).instrument(span).await?;
    pass.succeeded.store(true, Ordering::Relaxed);
    Ok(())
}

fn seeds<E: Engine>(losses: &[E::Tensor]) -> Result<Gradients<E>> {
    let refuse = |message: String| Err(Error::new(ErrorKind::Invalid, message));
    if losses.is_empty() {
        return refuse("a backward pass needs at least one loss".into());
    }
    let mut seeds = Vec::with_capacity(losses.len());
    for (index, loss) in (0..).zip(losses) {
        let fault = match (E::role(loss), E::unit(loss)?) {
            (_, None) => "is not a scalar: sum or average it first",
            (Role::Constant, _) => "needs no gradient: no parameter went into it",
            (Role::Parameter, _) => "was not computed from anything: it is itself a parameter",
            (Role::Computed, Some(unit)) => {
                seeds.push((FIRST_LOSS + index, Wired(unit)));
                continue;
            }
        };
        return refuse(format!("loss {index} {fault}"));
    }
    Ok(seeds)
}

impl<E: Engine> Pass<E> {
    /// This worker's part in the pass, which is made if it has none.
    fn join(
        context: &Context<E>,
        origin: WorkerInfo,
        serial: u64,
        graph: Graph,
        losses: &[E::Tensor],
    ) -> Result<Arc<Self>> {
        context.tape.with(|recorded| {
            let entry = recorded.passes.entry((origin.incarnation(), serial)).or_default();
            entry.upgrade().unwrap_or_else(|| {
                context.autograd.passes_running.fetch_add(1, Ordering::SeqCst);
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
                *entry = Arc::downgrade(&pass);
                pass
            })
        })
    }

    /// Visits the tensor at which each of `serials` begins, and when it was sent; `None` if freed.
    fn each_root(
        &self,
        serials: impl IntoIterator<Item = Serial>,
        mut visit: impl FnMut(Serial, Option<(&[E::Tensor], Moment)>),
    ) -> Result<()> {
        let loss = |serial: Serial| {
            let index = usize::try_from(serial.checked_sub(FIRST_LOSS)?).ok()?;
            self.losses.get(index).map(std::slice::from_ref)
        };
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
    fn partition(&self, serials: impl IntoIterator<Item = Serial>) -> Result<Plan> {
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
    fn plan(&self) -> Result<Arc<Plan>> {
        let tape = &self.context.tape;
        let known = tape.with(|recorded| match &recorded.plan {
            Some((edges, plan)) if *edges == recorded.sent.len() && self.losses.is_empty() => {
                Ok(plan.clone())
            }
            _ => Err((recorded.sent.len(), recorded.unspent())),
        })?;
        known.or_else(|(edges, serials)| {
            let losses = (FIRST_LOSS..).take(self.losses.len());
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
        self.context.autograd.passes_running.fetch_sub(1, Ordering::SeqCst);
    }
}

//! One worker's record of one context, and the work on it that needs the engine.
//!
//! The engine never runs under the lock. So each job takes what it needs from the record, works on
//! that, and then brings its result to a record that others may have changed meanwhile.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use event_listener::Event;
use futures_util::future::select;
use gradwire_core::{Error, ErrorKind, Result, WorkerInfo};
use parking_lot::Mutex;

use super::overlaps::Walk;
use super::record::{Recorded, Roots};
use super::total::{Arithmetic, Total};
use crate::engine::{
    EdgeRecorder, Engine, Guarded, Held, Receipt, ReceiptIssuer, TensorId, contain,
};
use crate::ids::{ContextId, ContextSerial, Edge, EdgeSerial};
use crate::parameter::{Moment, UpdateLog};

/// The program may be left with the last handle to a graph of this many operations, and drop it on
/// any thread's own stack.
const SHALLOW_OPERATIONS: usize = 4096;

/// Why a context has closed on this worker.
#[derive(Clone, Copy)]
pub(crate) enum Closing {
    BodyEnded,
    OpenerLost,
    WorkerStopped,
}

pub(crate) struct Tape<E: Engine> {
    pub(crate) id: ContextId,
    pub(crate) opener: WorkerInfo,
    /// When the context reached this worker.
    pub(crate) since: Moment,
    pub(crate) update_log: Arc<UpdateLog>,
    recorded: Mutex<Result<Recorded<E>, Closing>>,
    closed: Event,
    /// How many of the next unused edges are kept without a look at their depth, and how many were.
    unmeasured: AtomicUsize,
    last_unmeasured: AtomicUsize,
    this: Weak<Self>,
}

impl<E: Engine> Tape<E> {
    const ARITHMETIC: Arithmetic<E::Gradient> =
        Arithmetic { add: E::accumulate, size: E::gradient_size };

    pub(crate) fn new(
        opener: WorkerInfo,
        serial: ContextSerial,
        update_log: &Arc<UpdateLog>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            id: ContextId { opener: opener.incarnation(), serial },
            opener,
            since: update_log.now(),
            update_log: update_log.clone(),
            recorded: Mutex::new(Ok(Recorded::default())),
            closed: Event::new(),
            unmeasured: AtomicUsize::new(0),
            last_unmeasured: AtomicUsize::new(0),
            this: this.clone(),
        })
    }

    /// Works on the record, or fails if the context has closed. `work` must keep the engine out of it.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Recorded<E>) -> T) -> Result<T> {
        let closing = match &mut *self.recorded.lock() {
            Ok(recorded) => return Ok(work(recorded)),
            Err(closing) => *closing,
        };
        let cause = match closing {
            Closing::BodyEnded => format!("its body on {} has ended", self.opener),
            Closing::OpenerLost => format!("its opener {} is gone", self.opener),
            Closing::WorkerStopped => "this worker has stopped".into(),
        };
        Err(Error::new(ErrorKind::Stale, format!("{}: {cause}", self.id.stale().message())))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.with(|_| ())
    }

    pub(crate) fn is_open(&self) -> bool {
        self.recorded.lock().is_ok()
    }

    /// Takes the record, if nobody has before, and ends what waits [`while_open`](Self::while_open).
    pub(crate) fn close(&self, closing: Closing) -> Option<Recorded<E>> {
        let mut recorded = self.recorded.lock();
        recorded.as_ref().ok()?;
        let taken = std::mem::replace(&mut *recorded, Err(closing));
        drop(recorded);
        self.closed.notify(usize::MAX);
        taken.ok()
    }

    /// Runs `work`, unless the context closes while that waits.
    pub(crate) async fn while_open<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let closed = async {
            loop {
                let closed = self.closed.listen();
                self.check_open()?;
                closed.await;
            }
        };
        select(pin!(work), pin!(closed)).await.factor_first().0
    }

    /// Brings the overlaps up to date, unless fewer than `fewest` edges are held.
    pub(crate) fn find_overlaps(&self, fewest: usize) -> Result<()> {
        let batch = self.with(|recorded| {
            let overlaps = &recorded.overlaps;
            let batch = (overlaps.held().len() >= fewest).then(|| overlaps.next_batch())??;
            Some((recorded.roots(&batch.serials), batch))
        })?;
        let Some((roots, batch)) = batch else { return Ok(()) };
        let walk = Walk::new(&batch.serials, Held::concat(&roots))?;
        self.with(|recorded| recorded.overlaps.add(&batch, &walk))
    }

    /// Frees the edges along which no gradient can come any more.
    pub(crate) fn free_unused(&self, serials: impl Iterator<Item = EdgeSerial>) {
        let nowhere = Arc::from([]);
        let freed = self.with(|recorded| {
            Vec::from_iter(serials.filter_map(|serial| recorded.spend(serial, &nowhere)))
        });
        let mut freed = freed.unwrap_or_default();
        freed.retain(|roots| self.may_be_deep(roots));
        // A closed context keeps nothing.
        let _ = self.with(|recorded| recorded.kept.append(&mut freed));
    }

    fn may_be_deep(&self, roots: &Roots<E>) -> bool {
        if self.unmeasured.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return true;
        }
        let mut operations = 0;
        let traced = contain(|| E::trace(roots, |_, _| operations += 1));
        let is_deep = !matches!(traced, Ok(Ok(()))) || operations > SHALLOW_OPERATIONS;
        if is_deep {
            // Many may share one deep graph, and a walk for each would be quadratic.
            let pause = self.last_unmeasured.load(Relaxed).saturating_mul(2).max(1);
            self.last_unmeasured.store(pause, Relaxed);
            self.unmeasured.store(pause, Relaxed);
        }
        is_deep
    }

    /// Adds `more` to the gradient of `parameter`. If that fails, the gradient is as it was.
    pub(crate) fn accumulate(&self, parameter: TensorId, more: Guarded<E::Gradient>) -> Result<()> {
        let (more, mut total) = (Arc::new(more), Total::new());
        loop {
            let sum = total.plus(&more, &Self::ARITHMETIC)?;
            // Another pass may have changed the total meanwhile. The sum is then made again.
            let changed = self.with(|recorded| {
                let present =
                    recorded.gradients.get(&parameter).cloned().unwrap_or_else(Total::new);
                if !present.is_same(&total) {
                    return Some(present);
                }
                recorded.gradients.insert(parameter, sum.clone());
                None
            })?;
            match changed {
                Some(present) => total = present,
                None => return Ok(()),
            }
        }
    }

    pub(crate) fn set_gradient(
        &self,
        parameter: TensorId,
        gradient: Guarded<E::Gradient>,
    ) -> Result<()> {
        let total = Total::new().plus(&Arc::new(gradient), &Self::ARITHMETIC)?;
        self.with(|recorded| recorded.gradients.insert(parameter, total.clone())).map(drop)
    }

    pub(crate) fn gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        let id = contain(|| E::id(parameter))?;
        Self::sum(self.with(|recorded| recorded.gradients.get(&id).cloned())?)
    }

    pub(crate) fn gradients(&self) -> Result<Vec<(TensorId, E::Gradient)>> {
        let totals = self.with(|recorded| recorded.gradients.clone())?;
        let sum = |(id, total)| Self::sum(Some(total)).map(|sum| Some((id, sum?))).transpose();
        totals.into_iter().filter_map(sum).collect()
    }

    pub(crate) fn take_gradient(&self, parameter: &E::Tensor) -> Result<Option<E::Gradient>> {
        let id = contain(|| E::id(parameter))?;
        Self::sum(self.with(|recorded| recorded.gradients.remove(&id))?)
    }

    fn sum(total: Option<Total<E::Gradient>>) -> Result<Option<E::Gradient>> {
        let Some(total) = total else { return Ok(None) };
        let whole = contain(|| total.whole(&Self::ARITHMETIC))??;
        contain(|| whole.map(|gradient| E::Gradient::clone(&gradient)))
    }
}

impl<E: Engine> EdgeRecorder<E> for Tape<E> {
    fn record_received(&self, tensor: &E::Tensor, edge: Edge) {
        let id = E::id(tensor);
        // In a closed context the tensor is a constant.
        let _ = self.with(|recorded| recorded.add_received(id, edge));
        E::on_received(tensor, || Receipt { issuer: self.this.clone(), tensor: id });
    }
}

impl<E: Engine> ReceiptIssuer for Tape<E> {
    fn forget_received(&self, tensor: TensorId) {
        if let Ok(recorded) = &mut *self.recorded.lock() {
            recorded.forget_received(tensor);
        }
    }
}

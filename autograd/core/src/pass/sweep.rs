//! One run of an engine's backward over part of one worker's graph.
//!
//! The lock on a sweep's `results` is held together with no other. The pass wakes the engine through
//! the [`Seeds`]. The engine wakes the pass through `driver` before it waits, so that the gradients
//! which it has produced are sent.

use std::future::poll_fn;
use std::iter::zip;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{Either, FutureExt, select};
use futures_util::task::AtomicWaker;
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, Worker};
use parking_lot::Mutex;
use tracing::{Instrument, debug_span};

use super::protocol::{EdgeGradient, Graph};
use super::seeds::{Attempt, Seeds};
use crate::context::record::Roots;
use crate::context::state::LocalContext;
use crate::engine::{
    Engine, EngineState, Guarded, Held, Sweep, SweepHost, TensorId, Wired, contain_step,
};
use crate::ids::{ContextId, Edge, EdgeSerial};
use crate::parameter::Moment;

/// Gradients on their way to other workers.
pub(super) type Output<E> = Vec<(Edge, EdgeGradient<E>)>;

/// What the pass and the engine share. The engine sees it as a [`Sweep`].
pub(super) struct SweepState<E: Engine> {
    context: LocalContext<E>,
    roots: Roots<E>,
    graph: Graph,
    /// When the oldest root was sent.
    oldest: Moment,
    seeds: Arc<Seeds<E>>,
    results: Mutex<Results<E>>,
    /// Woken to send the output.
    driver: AtomicWaker,
}

struct Results<E: Engine> {
    output: Output<E>,
    /// Every edge that has been given a gradient.
    onward: Vec<Edge>,
    deposits: Vec<(TensorId, Guarded<E::Gradient>)>,
    keeps_roots: bool,
}

impl<E: Engine> Results<E> {
    fn pass_on(&mut self, edge: Edge, gradient: EdgeGradient<E>) {
        self.onward.push(edge.clone());
        self.output.push((edge, gradient));
    }
}

impl<E: Engine> SweepHost<E> for SweepState<E> {
    fn roots(&self) -> &[E::Tensor] {
        &self.roots
    }

    fn context(&self) -> ContextId {
        self.context.tape.id
    }

    fn graph(&self) -> Graph {
        self.graph
    }

    fn flush(&self) {
        self.driver.wake();
    }

    fn is_ready(&self) -> bool {
        self.seeds.are_complete()
    }

    fn try_seed(&self, index: usize) -> Attempt<E::Tensor> {
        // The engine may be on a thread of its own.
        self.context.state.stacks.make_current();
        let attempt = self.flush_before_waiting(self.seeds.try_take(index))?;
        Ok(attempt.map_break(|seed| seed.into_inner().0))
    }

    fn send_back(&self, tensor: TensorId, gradient: E::Tensor) -> Result<()> {
        let gradient = Guarded::new(Wired(gradient));
        if let Some(edge) = self.context.tape.with(|recorded| recorded.use_edge_of(tensor))? {
            self.results.lock().pass_on(edge, gradient);
        }
        Ok(())
    }

    fn deposit(&self, parameter: TensorId, gradient: E::Gradient) {
        self.results.lock().deposits.push((parameter, Guarded::new(gradient)));
    }

    fn check_unchanged(&self, parameter: TensorId) -> Result<()> {
        let tape = &self.context.tape;
        tape.update_log.check_unchanged(parameter, tape.id, tape.since, self.oldest)
    }

    fn keep_roots(&self) {
        if !std::mem::replace(&mut self.results.lock().keeps_roots, true) {
            // A closed context keeps nothing.
            let _ = self.context.tape.with(|recorded| recorded.kept.push(self.roots.clone()));
        }
    }

    fn worker(&self) -> &Worker {
        &self.context.worker
    }

    fn engine_state(&self) -> &EngineState {
        &self.context.state.engine_state
    }
}

impl<E: Engine> SweepState<E> {
    pub(super) fn new(
        context: LocalContext<E>,
        roots: Held<E>,
        oldest: Moment,
        graph: Graph,
        seeds: Arc<Seeds<E>>,
    ) -> Self {
        let (output, onward, deposits, keeps_roots) = Default::default();
        let results = Mutex::new(Results { output, onward, deposits, keeps_roots });
        Self {
            context,
            roots: Arc::new(roots),
            graph,
            oldest,
            seeds,
            results,
            driver: AtomicWaker::new(),
        }
    }

    /// For roots whose graphs do not overlap. One that is itself a received tensor needs no engine.
    pub(super) fn disjoint(
        context: LocalContext<E>,
        all: Held<E>,
        oldest: Moment,
        graph: Graph,
        gradients: Vec<EdgeGradient<E>>,
    ) -> Result<Self> {
        let (mut roots, mut seeds, mut passing) = (Held::default(), Vec::new(), Vec::new());
        for (root, gradient) in zip(all.iter(), gradients) {
            let id = E::id(root);
            if let Some(edge) = context.tape.with(|recorded| recorded.use_edge_of(id))? {
                passing.push((edge, gradient));
            } else {
                roots.extend(std::slice::from_ref(root));
                seeds.push(Some(gradient));
            }
        }
        let mut sweep = Self::new(context, roots, oldest, graph, Arc::new(Seeds::new(seeds)));
        passing.into_iter().for_each(|(edge, it)| sweep.results.get_mut().pass_on(edge, it));
        Ok(sweep)
    }

    /// Runs the engine on the edges `serials`, and then gives the context the gradients.
    pub(super) fn run(self, serials: Vec<EdgeSerial>) -> Running<E> {
        let span = debug_span!(target: "gradwire_autograd::pass::sweep", "sweep", roots = self.roots.len());
        let sweep = Arc::new(self);
        let running = sweep.clone();
        let work = async move {
            if sweep.is_ready() {
                sweep.differentiate().await?;
            } else {
                sweep.differentiate_in_time().await?;
            }
            sweep.commit(&serials)
        };
        Running {
            sweep: running,
            work: Guarded::new(Box::pin(contain_step(work).instrument(span))),
        }
    }

    async fn differentiate(self: &Arc<Self>) -> Result<()> {
        if self.roots.is_empty() {
            return Ok(());
        }
        E::backward(Sweep(self.clone())).await?;
        // An engine may skip a root that leads nowhere, but its gradient must still find this sweep.
        while let ControlFlow::Continue(supplied) =
            self.flush_before_waiting(self.seeds.try_complete())?
        {
            supplied.await;
        }
        Ok(())
    }

    async fn differentiate_in_time(self: &Arc<Self>) -> Result<()> {
        let Some(timeout) = self.worker().default_timeout() else {
            return self.differentiate().await;
        };
        match select(pin!(self.differentiate()), pin!(self.worker().sleep(timeout))).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => {
                let message = format!("a backward pass has waited {timeout:?} for its gradients");
                Err(Error::new(ErrorKind::Timeout, message))
            }
        }
    }

    /// What is awaited may depend on the output so far.
    fn flush_before_waiting<T>(&self, attempt: Attempt<T>) -> Attempt<T> {
        if matches!(attempt, Ok(ControlFlow::Continue(_))) {
            self.driver.wake();
        }
        attempt
    }

    fn commit(&self, serials: &[EdgeSerial]) -> Result<()> {
        let mut results = self.results.lock();
        let (deposits, onward) =
            (std::mem::take(&mut results.deposits), std::mem::take(&mut results.onward));
        drop(results);
        let tape = &self.context.tape;
        deposits.into_iter().try_for_each(|(parameter, more)| tape.accumulate(parameter, more))?;
        if self.graph == Graph::Keep {
            return tape.check_open();
        }
        let onward = Arc::<[Edge]>::from(onward);
        let spent = tape.with(|recorded| {
            Vec::from_iter(serials.iter().filter_map(|&serial| recorded.spend(serial, &onward)))
        });
        spent.map(drop)
    }
}

/// A sweep as its driver sees it. Dropping it ends the sweep's waits, also on another thread.
pub(super) struct Running<E: Engine> {
    sweep: Arc<SweepState<E>>,
    work: Guarded<BoxFuture<'static, Result<()>>>,
}

pub(super) struct Step<E: Engine> {
    pub(super) output: Output<E>,
    pub(super) ended: bool,
}

impl<E: Engine> Running<E> {
    /// Runs until there is output to send, or the sweep has ended.
    pub(super) async fn next(&mut self) -> Result<Step<E>> {
        poll_fn(|cx| {
            self.sweep.driver.register(cx.waker());
            let ended = self.work.poll_unpin(cx)?.is_ready();
            let output = std::mem::take(&mut self.sweep.results.lock().output);
            if ended || !output.is_empty() {
                Poll::Ready(Ok(Step { output, ended }))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

impl<E: Engine> Drop for Running<E> {
    fn drop(&mut self) {
        self.sweep.seeds.abandon();
    }
}

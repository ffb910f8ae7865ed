//! One run of an engine's backward over part of one worker's graph.
//!
//! The lock on a sweep's `state` is never held together with the tape's. The pass wakes the engine
//! through `supplied`, when a seed comes or the pass ends. The engine wakes the pass through `driver`
//! before it waits, so that the gradients which it has produced are sent.

use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use event_listener::{Event, EventListener};
use futures_util::future::{Either, FutureExt, select};
use futures_util::task::AtomicWaker;
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, Worker};
use parking_lot::Mutex;
use tracing::{Instrument, debug_span};

use super::protocol::Graph;
use crate::context::state::LocalContext;
use crate::engine::{Engine, Held, Sweep, SweepHost, TensorId};
use crate::ids::{Edge, EdgeSerial};
use crate::parameter::Moment;

/// Gradients on their way to other workers.
pub(super) type Output<E> = Vec<(Edge, <E as Engine>::Tensor)>;

/// Whether the graphs under a sweep's roots share operations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overlap {
    None,
    Possible,
}

/// What the pass and the engine share. The engine sees it as a [`Sweep`].
pub(super) struct SweepState<E: Engine> {
    context: LocalContext<E>,
    roots: Held<E>,
    /// When the oldest root was sent.
    oldest: Moment,
    state: Mutex<State<E>>,
    /// A seed has come, or none will.
    supplied: Event,
    /// Woken to send the output.
    driver: AtomicWaker,
}

struct State<E: Engine> {
    seeds: Vec<Option<E::Tensor>>,
    missing: usize,
    abandoned: bool,
    output: Output<E>,
    /// Every edge that has been given a gradient.
    onward: Vec<Edge>,
    deposits: Vec<(TensorId, E::Gradient)>,
    deep: bool,
}

impl<E: Engine> SweepHost<E> for SweepState<E> {
    fn roots(&self) -> &[E::Tensor] {
        &self.roots
    }

    fn is_ready(&self) -> bool {
        self.state.lock().missing == 0
    }

    fn try_seed(&self, index: usize) -> Result<ControlFlow<E::Tensor, EventListener>> {
        self.check_or_listen(|state| match state.seeds.get_mut(index).and_then(Option::take) {
            Some(seed) => Ok(Some(seed)),
            None if state.missing > 0 => Ok(None),
            None => {
                Err(Error::new(ErrorKind::Invalid, format!("the sweep has no seed {index} left")))
            }
        })
    }

    fn send_back(&self, tensor: TensorId, gradient: E::Tensor) -> Result<()> {
        if let Some(edge) = self.context.tape.with(|tape| tape.received.get(&tensor).cloned())? {
            self.state.lock().pass_on(edge, gradient);
        }
        Ok(())
    }

    fn deposit(&self, parameter: TensorId, gradient: E::Gradient) {
        self.state.lock().deposits.push((parameter, gradient));
    }

    fn check_unchanged(&self, parameter: TensorId) -> Result<()> {
        let tape = &self.context.tape;
        tape.update_log.check_unchanged(parameter, tape.id, tape.since, self.oldest)
    }

    fn keep_roots(&self) {
        self.state.lock().deep = true;
    }

    fn worker(&self) -> &Worker {
        &self.context.worker
    }
}

impl<E: Engine> SweepState<E> {
    /// Without `overlap`, a root that is itself a received tensor needs no engine.
    pub(super) fn new(
        context: LocalContext<E>,
        mut roots: Held<E>,
        seeds: Vec<Option<E::Tensor>>,
        oldest: Moment,
        overlap: Overlap,
    ) -> Result<Arc<Self>> {
        let mut state = State {
            missing: seeds.iter().filter(|seed| seed.is_none()).count(),
            seeds,
            abandoned: false,
            output: Vec::new(),
            onward: Vec::new(),
            deposits: Vec::new(),
            deep: false,
        };
        if overlap == Overlap::None {
            let (all, seeds) = (std::mem::take(&mut roots), std::mem::take(&mut state.seeds));
            context.tape.with(|recorded| {
                for (root, seed) in all.iter().zip(seeds) {
                    match (recorded.received.get(&E::id(root)), seed) {
                        (Some(edge), Some(seed)) => state.pass_on(edge.clone(), seed),
                        (_, seed) => {
                            roots.extend(std::slice::from_ref(root));
                            state.seeds.push(seed);
                        }
                    }
                }
            })?;
        }
        let (state, supplied, driver) = (Mutex::new(state), Event::new(), AtomicWaker::new());
        Ok(Arc::new(Self { context, roots, oldest, state, supplied, driver }))
    }

    pub(super) fn supply(&self, index: usize, seed: E::Tensor) {
        let mut state = self.state.lock();
        state.seeds[index] = Some(seed);
        state.missing -= 1;
        drop(state);
        self.supplied.notify(usize::MAX);
    }

    /// Runs the engine on the edges `serials`, and then gives the context the gradients.
    pub(super) fn run(self: Arc<Self>, serials: Vec<EdgeSerial>, graph: Graph) -> Running<E> {
        let sweep = self.clone();
        let work = async move {
            if sweep.is_ready() {
                sweep.differentiate().await?;
            } else {
                sweep.differentiate_in_time().await?;
            }
            sweep.commit(&serials, graph)
        };
        let span = debug_span!(target: "gradwire_autograd::pass::sweep", "sweep", roots = self.roots().len());
        Running { sweep: self, work: Box::pin(work.instrument(span)) }
    }

    async fn differentiate(self: &Arc<Self>) -> Result<()> {
        if self.roots().is_empty() {
            return Ok(());
        }
        let backward =
            AssertUnwindSafe(async { E::backward(Sweep(self.clone())).await }).catch_unwind();
        backward.await.unwrap_or_else(|payload| {
            let text = (payload.downcast_ref::<&str>().copied())
                .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
            let message = format!("a backward step panicked: {}", text.unwrap_or("no message"));
            Err(Error::new(ErrorKind::Panic, message))
        })?;
        // An engine may skip a root that leads nowhere, but its gradient must still find this sweep.
        let complete = |state: &mut State<E>| Ok((state.missing == 0).then_some(()));
        while let ControlFlow::Continue(supplied) = self.check_or_listen(complete)? {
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

    /// What `check` finds, or else what to await before checking again. It fails if the pass has ended.
    fn check_or_listen<T>(
        &self,
        check: impl FnOnce(&mut State<E>) -> Result<Option<T>>,
    ) -> Result<ControlFlow<T, EventListener>> {
        let mut state = self.state.lock();
        if state.abandoned {
            return Err(Error::new(ErrorKind::Cancelled, "the backward pass has ended"));
        }
        if let Some(found) = check(&mut state)? {
            return Ok(ControlFlow::Break(found));
        }
        let supplied = self.supplied.listen();
        drop(state);
        // What is awaited may depend on the output so far.
        self.driver.wake();
        Ok(ControlFlow::Continue(supplied))
    }

    fn commit(&self, serials: &[EdgeSerial], graph: Graph) -> Result<()> {
        let mut state = self.state.lock();
        let (deposits, deep) = (std::mem::take(&mut state.deposits), state.deep);
        let onward = std::mem::take(&mut state.onward);
        drop(state);
        self.context.tape.with(|recorded| {
            if deep {
                recorded.kept.extend(self.roots());
            }
            if graph == Graph::Free {
                let onward = Arc::<[Edge]>::from(onward);
                for &serial in serials.iter().filter(|serial| !serial.is_loss()) {
                    recorded.spend(serial, &onward);
                }
            }
            for (parameter, gradient) in deposits {
                match recorded.gradients.entry(parameter) {
                    Entry::Occupied(mut total) => {
                        drop(total.insert(E::accumulate(total.get(), &gradient)?))
                    }
                    Entry::Vacant(none) => drop(none.insert(gradient)),
                }
            }
            Ok(())
        })?
    }
}

impl<E: Engine> State<E> {
    fn pass_on(&mut self, edge: Edge, gradient: E::Tensor) {
        self.onward.push(edge.clone());
        self.output.push((edge, gradient));
    }
}

/// A sweep as its driver sees it. Dropping it ends the sweep's waits, also on another thread.
pub(super) struct Running<E: Engine> {
    sweep: Arc<SweepState<E>>,
    work: BoxFuture<'static, Result<()>>,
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
            let output = std::mem::take(&mut self.sweep.state.lock().output);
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
        let mut state = self.sweep.state.lock();
        state.abandoned = true;
        // Only a sweep that lacks seeds can be waiting.
        let may_be_waiting = state.missing > 0;
        drop(state);
        if may_be_waiting {
            self.sweep.supplied.notify(usize::MAX);
        }
    }
}

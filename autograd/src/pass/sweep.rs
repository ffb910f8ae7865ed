//! One run of an engine's backward over part of one worker's graph.

use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use event_listener::Event;
use futures_util::future::{Either, FutureExt, select};
use futures_util::task::AtomicWaker;
use gradwire_core::{BoxFuture, Error, ErrorKind, Result, Worker};
use parking_lot::Mutex;
use tracing::{Instrument, debug_span};

use super::{FIRST_LOSS, Graph};
use crate::context::Context;
use crate::context::tape::{Edge, Serial};
use crate::engine::{Engine, Held, TensorId};
use crate::parameter::Moment;

/// Gradients on their way to other workers.
pub(super) type Output<E> = Vec<(Edge, <E as Engine>::Tensor)>;

/// The part of a backward pass that [`Engine::backward`] is to do: where it starts, where its seeds
/// come from, and where its gradients go. Clones share it, and may be used from any thread.
pub struct Sweep<E: Engine>(Arc<Shared<E>>);

struct Shared<E: Engine> {
    context: Context<E>,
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

impl<E: Engine> Sweep<E> {
    /// The tensors to differentiate from, in the order in which they were sent, losses last.
    pub fn roots(&self) -> &[E::Tensor] {
        &self.0.roots
    }

    /// Whether every seed has come, so that [`seed`](Self::seed) will not wait.
    pub fn is_ready(&self) -> bool {
        self.0.state.lock().missing == 0
    }

    /// Takes the gradient of the root at `index`, once. It comes from a peer, so check its shape.
    ///
    /// It fails if the pass has. Dropping the future loses nothing.
    pub async fn seed(&self, index: usize) -> Result<E::Tensor> {
        let taken = self.until(|state| match state.seeds.get_mut(index).and_then(Option::take) {
            None if state.missing > 0 => None,
            seed => Some(seed),
        });
        let twice =
            || Error::new(ErrorKind::Invalid, format!("the sweep has no seed {index} left"));
        taken.await?.ok_or_else(twice)
    }

    /// Sends the whole gradient of a received tensor back to where the tensor came from.
    ///
    /// One that came in another context is a constant, and its gradient is dropped.
    pub fn send_back(&self, tensor: TensorId, gradient: E::Tensor) -> Result<()> {
        if let Some(edge) = self.0.context.tape.with(|tape| tape.received.get(&tensor).cloned())? {
            self.0.state.lock().pass_on(edge, gradient);
        }
        Ok(())
    }

    /// Adds to the gradient of a parameter. The context gets it if the sweep succeeds.
    pub fn deposit(&self, parameter: TensorId, gradient: E::Gradient) {
        self.0.state.lock().deposits.push((parameter, gradient));
    }

    /// Fails if `parameter` may have been updated since the forward pass read it.
    ///
    /// An engine whose parameters change in place asks this after it has read one's values.
    pub fn check_unchanged(&self, parameter: TensorId) -> Result<()> {
        let tape = &self.0.context.tape;
        tape.ledger.check_unchanged(parameter, tape.id, tape.since, self.0.oldest)
    }

    /// Keeps the roots until the context closes, so that they end in [`Engine::discard`] even if the
    /// program drops its own handles last.
    pub fn keep_roots(&self) {
        self.0.state.lock().deep = true;
    }

    /// The worker, whose [`spawn_blocking`](Worker::spawn_blocking) serves an engine that can only
    /// wait by blocking. [`block_on`](gradwire_core::block_on) there does not use the pool up.
    pub fn worker(&self) -> &Worker {
        self.0.context.worker()
    }

    /// If the roots are `apart`, one that is itself a received tensor needs no engine.
    pub(super) fn new(
        context: Context<E>,
        mut roots: Held<E>,
        seeds: Vec<Option<E::Tensor>>,
        oldest: Moment,
        apart: bool,
    ) -> Result<Self> {
        let mut state = State {
            missing: seeds.iter().filter(|seed| seed.is_none()).count(),
            seeds,
            abandoned: false,
            output: Vec::new(),
            onward: Vec::new(),
            deposits: Vec::new(),
            deep: false,
        };
        if apart {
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
        Ok(Self(Arc::new(Shared { context, roots, oldest, state, supplied, driver })))
    }

    pub(super) fn supply(&self, index: usize, seed: E::Tensor) {
        let mut state = self.0.state.lock();
        state.seeds[index] = Some(seed);
        state.missing -= 1;
        drop(state);
        self.0.supplied.notify(usize::MAX);
    }

    /// Runs the engine on the edges `serials`, and then gives the context the gradients.
    pub(super) fn run(self, serials: Vec<Serial>, graph: Graph) -> Running<E> {
        let sweep = self.clone();
        let work = async move {
            if sweep.is_ready() {
                sweep.differentiate().await?;
            } else {
                sweep.differentiate_in_time().await?;
            }
            sweep.commit(&serials, graph)
        };
        let span = debug_span!("sweep", roots = self.roots().len());
        Running { sweep: self, work: Box::pin(work.instrument(span)) }
    }

    async fn differentiate(&self) -> Result<()> {
        if self.roots().is_empty() {
            return Ok(());
        }
        let backward = AssertUnwindSafe(async { E::backward(self.clone()).await }).catch_unwind();
        backward.await.unwrap_or_else(|payload| {
            let text = (payload.downcast_ref::<&str>().copied())
                .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
            let message = format!("a backward step panicked: {}", text.unwrap_or("no message"));
            Err(Error::new(ErrorKind::Panic, message))
        })?;
        // An engine may skip a root that leads nowhere, but its gradient must still find this sweep.
        self.until(|state| (state.missing == 0).then_some(())).await
    }

    async fn differentiate_in_time(&self) -> Result<()> {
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

    async fn until<T>(&self, mut check: impl FnMut(&mut State<E>) -> Option<T>) -> Result<T> {
        loop {
            let supplied = {
                let mut state = self.0.state.lock();
                if state.abandoned {
                    return Err(Error::new(ErrorKind::Cancelled, "the backward pass has ended"));
                }
                if let Some(found) = check(&mut state) {
                    return Ok(found);
                }
                self.0.supplied.listen()
            };
            // What is awaited may depend on the output so far.
            self.0.driver.wake();
            supplied.await;
        }
    }

    fn commit(&self, serials: &[Serial], graph: Graph) -> Result<()> {
        let mut state = self.0.state.lock();
        let (deposits, deep) = (std::mem::take(&mut state.deposits), state.deep);
        let onward = std::mem::take(&mut state.onward);
        drop(state);
        self.0.context.tape.with(|recorded| {
            if deep {
                recorded.kept.extend(self.roots());
            }
            if graph == Graph::Free {
                let onward = Arc::<[Edge]>::from(onward);
                for &serial in serials.iter().filter(|&&serial| serial < FIRST_LOSS) {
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

impl<E: Engine> Clone for Sweep<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A sweep as its driver sees it. Dropping it ends the sweep's waits, also on another thread.
pub(super) struct Running<E: Engine> {
    sweep: Sweep<E>,
    work: BoxFuture<'static, Result<()>>,
}

impl<E: Engine> Running<E> {
    /// Runs until there is output to send, and says whether the sweep has ended.
    pub(super) async fn next(&mut self) -> Result<(Output<E>, bool)> {
        poll_fn(|cx| {
            self.sweep.0.driver.register(cx.waker());
            let ended = self.work.poll_unpin(cx)?.is_ready();
            let output = std::mem::take(&mut self.sweep.0.state.lock().output);
            if ended || !output.is_empty() {
                Poll::Ready(Ok((output, ended)))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

impl<E: Engine> Drop for Running<E> {
    fn drop(&mut self) {
        let mut state = self.sweep.0.state.lock();
        state.abandoned = true;
        // Only a sweep that lacks seeds can be waiting.
        let may_be_waiting = state.missing > 0;
        drop(state);
        if may_be_waiting {
            self.sweep.0.supplied.notify(usize::MAX);
        }
    }
}

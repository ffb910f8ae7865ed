//! Runs the sweeps that have to wait for seeds, any number of them, on a few threads.
//!
//! Each is a [`Coroutine`]. None ever waits for a thread or a stack that another holds, so sweeps that
//! depend on each other cannot deadlock. A thread ends when it has no sweep left.

use std::future::poll_fn;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Poll, Wake, Waker};
use std::{io, thread};

use corosensei::stack::DefaultStack;
use futures_util::task::AtomicWaker;
use gradwire_core::{Error, ErrorKind, Result, Runtime};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tracing::Span;

use super::coroutine::Coroutine;

/// There are as many threads as cores, but at least these, since a custom op may block.
const FEWEST_THREADS: usize = 8;

/// So many sweeps get a stack that fits any graph. Further ones get one that fits theirs.
const LARGE_STACKS: usize = 4;
const LARGE_STACK_BYTES: usize = 256 << 20;
const LEAST_STACK_BYTES: usize = 1 << 20;
/// An unoptimised build of candle needs about 1,300 to sort one.
const STACK_BYTES_AN_OPERATION: usize = 2048;

/// One worker's.
pub(super) struct WaitingSweeps(Mutex<State>);

struct State {
    /// The place of each thread that there may be.
    threads: Vec<Option<Thread>>,
    idle_stacks: Vec<DefaultStack>,
    large_stacks_in_use: usize,
    started: u64,
}

struct Thread {
    /// It holds one message at most for each sweep's start, and for each of its waits.
    inbox: Sender<Message>,
    sweeps: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SweepId(u64);

enum Message {
    Start(SweepId, Job),
    Resume(SweepId),
}

struct Job {
    work: Box<dyn FnOnce() + Send>,
    stack: DefaultStack,
    place: Place,
    span: Span,
    waker: Waker,
}

/// The right to a large stack, if a sweep has it.
struct Place(Option<Arc<WaitingSweeps>>);

struct Resumer(SweepId, Sender<Message>);

impl Wake for Resumer {
    fn wake(self: Arc<Self>) {
        // The thread has ended only if the sweep has.
        let _ = self.1.send(Message::Resume(self.0));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(sweeps) = &self.0 {
            sweeps.0.lock().large_stacks_in_use -= 1;
        }
    }
}

impl Default for WaitingSweeps {
    fn default() -> Self {
        let threads = thread::available_parallelism().map_or(0, NonZero::get).max(FEWEST_THREADS);
        let threads = (0..threads).map(|_| None).collect();
        Self(Mutex::new(State {
            threads,
            idle_stacks: Vec::new(),
            large_stacks_in_use: 0,
            started: 0,
        }))
    }
}

impl WaitingSweeps {
    /// Runs `work`, which may [wait](super::coroutine::wait), and whose graph has that many `operations`.
    ///
    /// Dropping the future does not stop it.
    pub(super) async fn run(
        self: Arc<Self>,
        runtime: &dyn Runtime,
        operations: impl FnOnce() -> Result<usize>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let ended = Arc::new((Mutex::new(None), AtomicWaker::new()));
        let report = ended.clone();
        let work = Box::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(work));
            *report.0.lock() = Some(outcome);
            report.1.wake();
        });
        let (stack, place) = match self.large_stack() {
            Some(large) => large,
            None => {
                let bytes = LEAST_STACK_BYTES + STACK_BYTES_AN_OPERATION * operations()?;
                (DefaultStack::new(bytes).map_err(|cause| lacks("a stack", &cause))?, Place(None))
            }
        };
        self.start(runtime, work, stack, place)?;
        let outcome = poll_fn(|cx| {
            ended.1.register(cx.waker());
            ended.0.lock().take().map_or(Poll::Pending, Poll::Ready)
        });
        outcome.await.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn large_stack(self: &Arc<Self>) -> Option<(DefaultStack, Place)> {
        let mut state = self.0.lock();
        if state.large_stacks_in_use == LARGE_STACKS {
            return None;
        }
        state.large_stacks_in_use += 1;
        let idle = state.idle_stacks.pop();
        drop(state);
        let place = Place(Some(self.clone()));
        Some((idle.or_else(|| DefaultStack::new(LARGE_STACK_BYTES).ok())?, place))
    }

    /// Gives the work to a new thread if there may be one, and else to the one with the fewest sweeps.
    fn start(
        self: &Arc<Self>,
        runtime: &dyn Runtime,
        work: Box<dyn FnOnce() + Send>,
        stack: DefaultStack,
        place: Place,
    ) -> Result<()> {
        let mut state = self.0.lock();
        let mut refusal = io::Error::other("it has ended");
        if let Some(index) = state.threads.iter().position(Option::is_none) {
            let ((inbox, messages), sweeps) = (channel(), self.clone());
            match runtime.spawn_blocking(Box::new(move || sweeps.serve(index, &messages))) {
                Ok(()) => state.threads[index] = Some(Thread { inbox, sweeps: 0 }),
                Err(cause) => refusal = cause,
            }
        }
        state.started += 1;
        let id = SweepId(state.started);
        let thread = state.threads.iter_mut().flatten().min_by_key(|thread| thread.sweeps);
        let inbox = thread.map(|thread| {
            thread.sweeps += 1;
            thread.inbox.clone()
        });
        drop(state);
        let sent = inbox.and_then(|inbox| {
            let waker = Waker::from(Arc::new(Resumer(id, inbox.clone())));
            let job = Job { work, stack, place, span: Span::current(), waker };
            inbox.send(Message::Start(id, job)).ok()
        });
        sent.ok_or_else(|| lacks("a thread", &refusal))
    }

    fn serve(&self, index: usize, messages: &Receiver<Message>) {
        let mut sweeps = FxHashMap::default();
        for message in messages {
            let id = match message {
                Message::Start(id, Job { work, stack, place, span, waker }) => {
                    sweeps.insert(id, (Coroutine::new(stack, waker, work), place, span));
                    id
                }
                Message::Resume(id) => id,
            };
            let Some((coroutine, _, span)) = sweeps.get_mut(&id) else { continue };
            if span.in_scope(|| coroutine.resume()).is_pending() {
                continue;
            }
            if let Some((coroutine, place, _)) = sweeps.remove(&id)
                && place.0.is_some()
            {
                self.0.lock().idle_stacks.push(coroutine.into_stack());
            }
            let thread = &mut self.0.lock().threads[index];
            let is_done = |thread: &mut Thread| {
                thread.sweeps -= 1;
                thread.sweeps == 0
            };
            if thread.take_if(is_done).is_some() {
                return;
            }
        }
    }
}

fn lacks(what: &str, cause: &io::Error) -> Error {
    let message = format!("a backward pass that has to wait cannot get {what}: {cause}");
    Error::new(ErrorKind::Overloaded, message)
}

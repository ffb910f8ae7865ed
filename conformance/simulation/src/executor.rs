//! A runtime on one thread. It picks among ready tasks at random, and moves the clock when none is.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::{AbortHandle, Abortable};
use gradwire_core::{BoxFuture, Readiness, Runtime};
use parking_lot::Mutex;

/// More polls at one instant than any run needs, so that a livelock ends.
const MAX_POLLS: u64 = 1_000_000;

/// A process, or else the script that directs them.
pub(crate) type Host = usize;
pub(crate) const DIRECTOR: Host = usize::MAX;

#[derive(Clone)]
pub(crate) struct Executor(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    start: Instant,
    elapsed: Duration,
    last_id: u64,
    /// A task's future is out of its slot while it is being polled.
    tasks: BTreeMap<u64, (Host, Option<BoxFuture<'static, ()>>)>,
    ready: Vec<u64>,
    timers: BTreeMap<(Duration, u64), Waker>,
    frozen_until: BTreeMap<Host, Duration>,
    /// Each process is alone on its machine, but for these.
    machines: BTreeMap<Host, usize>,
    ended: BTreeSet<Host>,
    history: DefaultHasher,
}

struct TaskWaker(Weak<Mutex<State>>, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let Some(state) = self.0.upgrade() else { return };
        let ready = &mut state.lock().ready;
        if !ready.contains(&self.1) {
            ready.push(self.1);
        }
    }
}

impl State {
    fn wake_at(&mut self, time: Duration, waker: Waker) -> (Duration, u64) {
        self.last_id += 1;
        self.timers.insert((time, self.last_id), waker);
        (time, self.last_id)
    }
}

impl Executor {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: Rng::with_seed(seed),
            start: Instant::now(),
            elapsed: Duration::ZERO,
            last_id: 0,
            tasks: BTreeMap::new(),
            ready: Vec::new(),
            timers: BTreeMap::new(),
            frozen_until: BTreeMap::new(),
            machines: BTreeMap::new(),
            ended: BTreeSet::new(),
            history: DefaultHasher::new(),
        })))
    }

    pub(crate) fn runtime(&self, host: Host) -> Arc<dyn Runtime> {
        Arc::new(HostRuntime(self.clone(), host))
    }

    pub(crate) fn rng(&self) -> Rng {
        self.0.lock().rng.fork()
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.0.lock().elapsed
    }

    /// Sums up which task was polled when.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.0.lock().history.finish()
    }

    pub(crate) fn tasks_on_hosts(&self) -> usize {
        self.0.lock().tasks.values().filter(|(host, _)| *host != DIRECTOR).count()
    }

    pub(crate) fn spawn(&self, host: Host, task: BoxFuture<'static, ()>) {
        let mut state = self.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.tasks.insert(id, (host, Some(task)));
        state.ready.push(id);
    }

    pub(crate) fn wake_at(&self, time: Duration, waker: &Waker) {
        self.0.lock().wake_at(time, waker.clone());
    }

    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        struct Timer(Executor, Option<(Duration, u64)>);
        impl Drop for Timer {
            fn drop(&mut self) {
                self.1.map(|key| self.0.0.lock().timers.remove(&key));
            }
        }
        let (due, mut timer) = (self.elapsed() + duration, Timer(self.clone(), None));
        poll_fn(move |cx| {
            let Timer(executor, key) = &mut timer;
            let mut state = executor.0.lock();
            key.take().map(|key| state.timers.remove(&key));
            if state.elapsed >= due {
                return Poll::Ready(());
            }
            *key = Some(state.wake_at(due, cx.waker().clone()));
            Poll::Pending
        })
    }

    /// Polls nothing of `host`'s for a while, as if its process had been stopped.
    pub(crate) fn freeze(&self, host: Host, duration: Duration) {
        let mut state = self.0.lock();
        let until = state.elapsed + duration;
        tracing::info!(host, ?until, "freeze");
        state.frozen_until.insert(host, until);
    }

    /// Puts a process on a machine, where the others can see it [end](Self::end).
    pub(crate) fn place(&self, host: Host, machine: usize) {
        self.0.lock().machines.insert(host, machine);
    }

    pub(crate) fn end(&self, host: Host) {
        self.0.lock().ended.insert(host);
    }

    /// Runs until `script` has ended, or says that it did not by `limit`.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        script: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, String> {
        let output = Arc::new(Mutex::new(None));
        let slot = output.clone();
        self.spawn(DIRECTOR, Box::pin(async move { *slot.lock() = Some(script.await) }));
        let (mut instant, mut polls) = (Duration::ZERO, 0);
        while output.lock().is_none() && instant <= limit && polls < MAX_POLLS && self.step() {
            let now = self.elapsed();
            (instant, polls) = (now, if now == instant { polls + 1 } else { 0 });
        }
        let output = output.lock().take();
        output.ok_or_else(|| format!("something is still waiting after {:?}", self.elapsed()))
    }

    pub(crate) fn drop_tasks(&self) {
        // Dropping a task may spawn another.
        std::iter::from_fn(|| self.0.lock().tasks.pop_first()).for_each(drop);
    }

    /// Polls one task, or moves the clock. Says whether there was anything to do.
    fn step(&self) -> bool {
        let mut guard = self.0.lock();
        let state = &mut *guard;
        if state.ready.is_empty() {
            let Some(((due, _), _)) = state.timers.first_key_value() else { return false };
            state.elapsed = state.elapsed.max(*due);
            let later = state.timers.split_off(&(state.elapsed, u64::MAX));
            let fired = std::mem::replace(&mut state.timers, later);
            drop(guard);
            fired.into_values().for_each(Waker::wake);
            return true;
        }
        let id = state.ready.swap_remove(state.rng.usize(..state.ready.len()));
        let waker = Waker::from(Arc::new(TaskWaker(Arc::downgrade(&self.0), id)));
        let Some((host, slot)) = state.tasks.get_mut(&id) else { return true };
        if let Some(&until) = state.frozen_until.get(host).filter(|until| **until > state.elapsed) {
            state.wake_at(until, waker);
            return true;
        }
        (id, state.elapsed).hash(&mut state.history);
        let Some(mut task) = slot.take() else { return true };
        let _span = tracing::debug_span!("poll", at = ?state.elapsed, host).entered();
        drop(guard);
        if task.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.0.lock().tasks.remove(&id);
        } else if let Some((_, slot)) = self.0.lock().tasks.get_mut(&id) {
            *slot = Some(task);
        }
        true
    }
}

struct HostRuntime(Executor, Host);

impl Runtime for HostRuntime {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.0.spawn(self.1, task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.spawn(Box::pin(async { job() }));
        Ok(())
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        Box::pin(self.0.sleep(deadline.saturating_duration_since(self.now())))
    }

    fn watch(&self, _: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn now(&self) -> Instant {
        let state = self.0.0.lock();
        state.start + state.elapsed
    }

    fn fill_random(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.0.rng().fill(bytes);
        Ok(())
    }

    fn process(&self) -> Option<String> {
        Some(self.1.to_string())
    }

    fn has_process_ended(&self, process: &str) -> bool {
        let State { machines, ended, .. } = &*self.0.0.lock();
        let is_near =
            |host| machines.get(&host).is_some_and(|it| machines.get(&self.1) == Some(it));
        process.parse().is_ok_and(|host| ended.contains(&host) && is_near(host))
    }

    fn every(
        &self,
        period: Duration,
        mut tick: Box<dyn FnMut() + Send>,
    ) -> io::Result<Box<dyn Send + Sync>> {
        struct Stop(AbortHandle);
        impl Drop for Stop {
            fn drop(&mut self) {
                self.0.abort();
            }
        }
        let ((stop, stopped), executor) = (AbortHandle::new_pair(), self.0.clone());
        let ticking = async move {
            loop {
                executor.sleep(period).await;
                tick();
            }
        };
        self.spawn(Box::pin(async { _ = Abortable::<_>::new(ticking, stopped).await }));
        Ok(Box::new(Stop(stop)))
    }
}

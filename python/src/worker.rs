//! A worker as Python holds it.
//!
//! What does not wait keeps the GIL: the core runs none of our code under its locks, so it cannot be
//! waiting for the GIL there.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::FutureExt;
use gradwire::trace::Recorder;
use gradwire::{
    Destination, Error, ErrorKind, Result, RpcFuture, Target, WorkerInfo, block_within,
};
use gradwire_autograd_core::ContextId;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::context::{Context, Handle};
use crate::data::{Data, PyData};
use crate::error::OrRaise;
use crate::payload::Payload;
use crate::process::{Object, Unforked};
use crate::reference::Reference;
use crate::reply::Reply;
use crate::serving::{CALL, CREATE, named};
use crate::streams::Stream;
use crate::waiting::{wait, wait_unless_ready};

/// How long a worker that does not wait for the others spends on telling them.
const GOODBYE: Duration = Duration::from_secs(1);

#[derive(FromPyObject)]
enum Who {
    Named(PyBackedStr),
    Ranked(u32),
}

impl Destination for Who {
    fn target(&self) -> Target<'_> {
        match self {
            Self::Named(name) => str::target(name),
            Self::Ranked(rank) => rank.target(),
        }
    }
}

/// The callee, the name to show, the timeout, and the context.
#[derive(FromPyObject)]
struct Route<'py>(Who, PyBackedStr, f64, Option<Bound<'py, Context>>);

/// Zero is none, as in torch, and so is one too long to count.
pub(crate) fn limit(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0)
}

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Worker {
    worker: Unforked<gradwire::Worker>,
    recorder: Unforked<Recorder>,
}

impl Worker {
    pub(crate) fn new(worker: gradwire::Worker, recorder: Recorder) -> Self {
        Self { worker: Unforked::new(worker), recorder: Unforked::new(recorder) }
    }

    pub(crate) fn get(&self) -> PyResult<&gradwire::Worker> {
        self.worker.get()
    }

    /// Calls `start` in the route's context, and again once there is room if the queue was full.
    /// torch's calls never fail for load. One that moves a stream cannot be repeated, so it waits first.
    fn start<T>(
        &self,
        py: Python<'_>,
        Route(to, label, timeout, context): Route<'_>,
        has_streams: bool,
        start: impl Fn(&gradwire::Worker, Target<'_>) -> Result<T>,
    ) -> PyResult<Result<T>> {
        let worker = self.worker.get()?;
        let context = context.as_ref().map(|context| context.get().handle()).transpose()?;
        let timeout = if timeout < 0.0 { worker.default_timeout() } else { limit(timeout) };
        let target = to.target().labelled(&label).with_timeout(timeout);
        if has_streams {
            // The call reports a callee that is unknown or gone.
            let _ = wait_unless_ready(py, worker.ready(target))?;
        }
        loop {
            let attempt = || start(worker, target);
            match context.map_or_else(attempt, |context| context.enter(attempt)) {
                // The queue ends by the timeouts of the calls in it.
                Err(error) if is_full(&error) && !has_streams => {
                    wait(py, worker.ready(target))?.or_raise(py)?
                }
                started => return Ok(started),
            }
        }
    }

    fn members(&self, py: Python<'_>, names: Option<Vec<String>>) -> PyResult<Vec<WorkerInfo>> {
        let worker = self.worker.get()?;
        let Some(names) = names else { return Ok(worker.roster()) };
        names.iter().map(|name| worker.peer(name).or_raise(py)).collect()
    }
}

/// Whether this worker's own queue refused the call.
fn is_full(error: &Error) -> bool {
    error.kind() == ErrorKind::Overloaded
        && error.message().contains("`Limits::queue_bytes`")
        && error.origin().is_none()
}

/// The same call, unless it has failed already.
fn accepted<T: Send + 'static>(
    mut call: RpcFuture<T>,
) -> Result<impl Future<Output = Result<T>> + Send + use<T>> {
    match call.is_finished().then(|| (&mut call).now_or_never()).flatten() {
        Some(outcome) => Ok(std::future::ready(Ok(outcome?)).left_future()),
        None => Ok(call.right_future()),
    }
}

/// A failure to start is reported by the future, as any other is.
async fn outcome<T>(started: Result<impl Future<Output = Result<T>>>) -> Result<T> {
    started?.await
}

pub(crate) fn describe(worker: &WorkerInfo) -> (String, u32) {
    (worker.name().into(), worker.rank())
}

#[pymethods]
impl Worker {
    fn call(&self, py: Python<'_>, route: Route<'_>, request: Payload) -> PyResult<Payload> {
        let call = self.start(py, route, request.has_streams(), |worker, to| {
            accepted(worker.call(to, CALL, request.clone()))
        })?;
        drop(request);
        wait(py, outcome(call))?.or_raise(py)
    }

    /// `settle` is called with the reply or with the error, when the call has ended.
    fn send(
        &self,
        route: Route<'_>,
        request: Payload,
        settle: &Bound<'_, PyAny>,
    ) -> PyResult<Reply> {
        let start = |worker: &gradwire::Worker, to: Target<'_>| {
            accepted(worker.call(to, CALL, request.clone()).in_background())
        };
        let call = self.start(settle.py(), route, request.has_streams(), start)?;
        check_sendable(settle.py(), &call)?;
        Ok(Reply::new(self.worker.get()?, outcome(call), settle))
    }

    /// The same for the function that is served under the route's label.
    fn send_data(
        &self,
        route: Route<'_>,
        request: &PyData,
        settle: &Bound<'_, PyAny>,
    ) -> PyResult<Reply> {
        let function = named(&route.1);
        let start = |worker: &gradwire::Worker, to: Target<'_>| {
            accepted(worker.call(to, function, request.0.clone()).in_background())
        };
        let call = self.start(settle.py(), route, false, start)?;
        check_sendable(settle.py(), &call)?;
        let call = outcome(call).map(|reply: Result<Data>| reply.map(PyData));
        Ok(Reply::new(self.worker.get()?, call, settle))
    }

    fn remote(&self, py: Python<'_>, route: Route<'_>, request: Payload) -> PyResult<Reference> {
        let created = self.start(py, route, request.has_streams(), |worker, to| {
            let reference = worker.remote(to, CREATE, request.clone())?;
            match reference.created().now_or_never() {
                Some(Err(error)) if is_full(&error) => Err(error),
                _ => Ok(reference),
            }
        })?;
        created.map(Reference::new).or_raise(py)
    }

    /// A reply that ends when the value of `reference` exists.
    fn created(&self, reference: &Reference, settle: &Bound<'_, PyAny>) -> PyResult<Reply> {
        let (worker, reference) = (self.worker.get()?, reference.0.get()?.clone());
        Ok(Reply::new(worker, worker.spawn(async move { Ok(reference.created().await?) }), settle))
    }

    fn keep(&self, value: &Bound<'_, PyAny>) -> PyResult<Reference> {
        Ok(Reference::new(self.worker.get()?.keep(Object::new(value))))
    }

    /// `payloads` is a generator.
    fn stream(&self, payloads: &Bound<'_, PyAny>, window: usize) -> PyResult<Stream> {
        Ok(Stream::new(self.worker.get()?, Object::new(payloads), window))
    }

    fn next_item(&self, py: Python<'_>, of: &Stream, timeout: f64) -> PyResult<Option<Payload>> {
        of.next(py, self.worker.get()?, limit(timeout))
    }

    fn open_context(&self, py: Python<'_>) -> PyResult<Context> {
        Handle::begin(self.worker.get()?).map(Context::opened).or_raise(py)
    }

    fn find_context(&self, id: u128) -> PyResult<Option<Context>> {
        Ok(Handle::find(self.worker.get()?, ContextId::from_bits(id)).ok().map(Context::found))
    }

    fn info(&self, py: Python<'_>, who: Option<Who>) -> PyResult<(String, u32)> {
        let worker = self.worker.get()?;
        let info = who.map_or_else(|| Ok(worker.info().clone()), |who| worker.peer(who));
        Ok(describe(&info.or_raise(py)?))
    }

    fn roster(&self) -> PyResult<Vec<(String, u32)>> {
        Ok(self.worker.get()?.roster().iter().map(describe).collect())
    }

    /// Its number and its members.
    fn view(&self, py: Python<'_>) -> PyResult<(u64, Vec<(String, u32)>)> {
        let view = wait_unless_ready(py, self.worker.get()?.view())?.or_raise(py)?;
        Ok((view.number(), view.members().iter().map(describe).collect()))
    }

    #[getter]
    fn timeout(&self) -> PyResult<f64> {
        Ok(self.worker.get()?.default_timeout().unwrap_or_default().as_secs_f64())
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.worker.get().map(|worker| worker.set_default_timeout(limit(seconds)))
    }

    fn counts(&self) -> PyResult<BTreeMap<String, u64>> {
        Ok(self.worker.get()?.snapshot().counts)
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        names: Option<Vec<String>>,
        value: Payload,
        timeout: f64,
    ) -> PyResult<BTreeMap<String, Payload>> {
        let members = self.members(py, names)?;
        wait(py, self.worker.get()?.all_gather_among(&members, value, limit(timeout)))?.or_raise(py)
    }

    fn barrier(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        wait(py, self.worker.get()?.barrier(limit(timeout)))?.or_raise(py)
    }

    fn sync(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        wait(py, self.worker.get()?.sync(limit(timeout)))?.or_raise(py)
    }

    fn shutdown(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let worker = self.worker.get()?;
        match limit(timeout) {
            Some(timeout) => wait(py, worker.shutdown_within(timeout))?.or_raise(py),
            None => wait(py, worker.shutdown())?.or_raise(py),
        }
    }

    /// Stops without waiting for the others, and tells them `why`. It works while the interpreter ends too.
    pub(crate) fn abandon(&self, py: Python<'_>, why: &str) -> PyResult<()> {
        let (worker, cause) = (self.worker.get()?, Error::new(ErrorKind::NotRunning, why));
        py.detach(|| block_within(GOODBYE, worker.abandon(&cause)));
        Ok(())
    }

    /// Gives the members whose records are missing.
    fn save_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<Vec<String>> {
        let trace = wait(py, self.recorder.get()?.gather(self.worker.get()?))?;
        py.detach(|| trace.save(path)).or_raise(py)?;
        Ok(trace.missing.iter().map(|(member, _)| member.name().into()).collect())
    }
}

/// As in torch, a mistake in the call itself is raised at once.
fn check_sendable<T>(py: Python<'_>, call: &Result<T>) -> PyResult<()> {
    use ErrorKind::{Encode, Invalid, LimitExceeded, NotRunning, UnknownWorker};
    match call {
        Err(error)
            if error.origin().is_none()
                && matches!(
                    error.kind(),
                    Encode | Invalid | LimitExceeded | NotRunning | UnknownWorker
                ) =>
        {
            Err(error.clone()).or_raise(py)
        }
        _ => Ok(()),
    }
}

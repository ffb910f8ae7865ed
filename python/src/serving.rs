//! The functions that a Python worker serves. Each hands its request to the package, on the pool.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Instant;

use futures_channel::oneshot;
use futures_util::FutureExt;
use gradwire::{Builder, Call, Error, ErrorKind, Failure, RemoteFn};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::context::{Context, Handle};
use crate::data::{Data, PyData};
use crate::error::failure;
use crate::payload::Payload;
use crate::process::{Object, Process, Unforked, call_in};

/// Runs a pickled function.
pub(crate) const CALL: RemoteFn<Payload, Payload> = RemoteFn::new("gradwire.python.call");
/// The same, and keeps the result.
pub(crate) const CREATE: RemoteFn<Payload, Object> = RemoteFn::opaque("gradwire.python.create");

/// The function that Rust knows as `name`.
pub(crate) fn named(name: &str) -> RemoteFn<Data, Data> {
    /// The core wants names that live for ever. A program has as many as it declares.
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    RemoteFn::new(name)
}

/// `server` has the methods `call`, `create` and `named`. Each is given the request, its context and a [`Responder`].
pub(crate) fn install(
    builder: Builder,
    server: &Bound<'_, PyAny>,
    names: &[String],
) -> PyResult<Builder> {
    let method = |name| server.getattr(name).map(|method| Object::new(&method));
    let (on_call, on_create, on_named) =
        (method("call")?, method("create")?, Arc::new(method("named")?));
    let builder = builder
        .serve_deferred(CALL, move |call, request| {
            hand_over(&on_call, &call, request, |reply| reply.extract())
        })
        .serve_deferred(CREATE, move |call, request| {
            let keep = |value: &Bound<'_, PyAny>| Ok(Object::new(value));
            hand_over(&on_create, &call, request, keep)
        });
    Ok(names.iter().fold(builder, |builder, name| {
        let (function, on_named) = (named(name), on_named.clone());
        builder.serve_deferred(function, move |call, request| {
            let read = |reply: &Bound<'_, PyAny>| Ok(reply.cast::<PyData>()?.get().0.clone());
            let request = (function.name(), PyData(request));
            hand_over(&on_named, &call, request, read)
        })
    }))
}

fn hand_over<R: Send + 'static>(
    method: &Object,
    call: &Call,
    request: impl for<'py> IntoPyObject<'py>,
    read: fn(&Bound<'_, PyAny>) -> PyResult<R>,
) -> Result<Response<R>, Failure> {
    let (sender, receiver) = oneshot::channel();
    let respond: Respond = Box::new(move |py, outcome| {
        // The caller may have given up.
        let _ =
            sender.send(outcome.and_then(|reply| read(reply).map_err(|error| failure(py, error))));
    });
    let responder = Responder(Unforked::new(Mutex::new(Some(respond))));
    let context = Handle::current(call.worker()).map(Context::found);
    let began = &Process::current().handler_began;
    *began.lock() = Some(Instant::now());
    Process::attach(|py| {
        Process::current().housekeeper().collect(py);
        let served = call_in(method.bind(py), (request, context, responder));
        *began.lock() = None;
        served.map(drop).map_err(|error| failure(py, error))
    })??;
    Ok(Response(receiver))
}

struct Response<R>(oneshot::Receiver<gradwire::Result<R>>);

impl<R> Future for Response<R> {
    type Output = Result<R, Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let dropped = |_| {
            Error::new(ErrorKind::Cancelled, "the future that it returned was dropped unfinished")
        };
        self.0.poll_unpin(cx).map(|outcome| Ok(outcome.map_err(dropped)??))
    }
}

type Respond = Box<dyn FnOnce(Python<'_>, gradwire::Result<&Bound<'_, PyAny>>) + Send>;

/// Ends a call, now or later, from any thread. The first answer counts.
#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Responder(Unforked<Mutex<Option<Respond>>>);

impl Responder {
    fn end(&self, py: Python<'_>, outcome: gradwire::Result<&Bound<'_, PyAny>>) -> PyResult<()> {
        let respond = self.0.get()?.lock().take();
        if let Some(respond) = respond {
            respond(py, outcome);
        }
        Ok(())
    }
}

#[pymethods]
impl Responder {
    fn reply(&self, reply: &Bound<'_, PyAny>) -> PyResult<()> {
        self.end(reply.py(), Ok(reply))
    }

    fn fail(&self, cause: &Bound<'_, PyString>) -> PyResult<()> {
        self.end(cause.py(), Err(Error::new(ErrorKind::Failed, cause.to_string_lossy())))
    }
}

//! The core's errors as exceptions, and back.

use std::error::Error as _;

use gradwire::{Error, ErrorKind};
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;

create_exception!(
    gradwire.rpc,
    RpcError,
    PyRuntimeError,
    "A failure other than a function's own exception. It has the attributes `kind` and `may_have_run`."
);

create_exception!(
    gradwire.rpc,
    NoQuorumError,
    RpcError,
    "This worker's side of an elastic group may not go on, since another side may be doing so."
);
create_exception!(
    gradwire.rpc,
    StaleError,
    RpcError,
    "What was asked for no longer exists: a reference's value, a context, or training to join."
);

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for gradwire::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error).unwrap_or_else(|failure| failure))
    }
}

fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    if let Some(interrupt) = error.source().and_then(|source| source.downcast_ref::<PyErr>()) {
        return Ok(interrupt.clone_ref(py));
    }
    // torch has one type for all of these, so programs tell them apart by these words.
    let opening = match error.kind() {
        ErrorKind::Timeout => "RPC ran for more than its timeout: ",
        ErrorKind::UnknownWorker => "could not find destination: ",
        _ => "",
    };
    let text = error.to_string().replace("`Graph::Keep`", "`retain_graph=True`");
    let raise = match error.kind() {
        ErrorKind::NoQuorum => NoQuorumError::new_err,
        ErrorKind::Stale => StaleError::new_err,
        _ => RpcError::new_err,
    };
    let exception = raise(format!("{opening}{text}"));
    exception.value(py).setattr("kind", format!("{:?}", error.kind()))?;
    exception.value(py).setattr("may_have_run", error.may_have_run())?;
    Ok(exception)
}

/// The text of `exception`, with its traceback. A Ctrl-C is kept whole, to be raised again here.
pub(crate) fn failure(py: Python<'_>, exception: PyErr) -> Error {
    let traceback = exception.traceback(py).and_then(|traceback| traceback.format().ok());
    let text = format!("{exception}\n{}", traceback.unwrap_or_default());
    let error = Error::new(ErrorKind::Failed, text.trim_end());
    if exception.is_instance_of::<PyException>(py) { error } else { error.with_source(exception) }
}

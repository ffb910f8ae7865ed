//! What a call between Python workers carries: a pickle, and the tensors, references and streams that it
//! names by index.

use gradwire::RRef;
use gradwire::wire::Numbers;
use gradwire_autograd_core::engine::Wired;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use serde::{Deserialize, Serialize};

use crate::engine::{Tensor, Torch};
use crate::process::{Object, Unforked};
use crate::reference::Reference;
use crate::streams::{Shared, Stream};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Payload(Numbers<u8>, Vec<Wired<Torch>>, Vec<Attached>);

#[derive(Clone, Serialize, Deserialize)]
enum Attached {
    Ref(RRef<Object>),
    Stream(Shared),
}

impl Payload {
    /// Encoding moves a stream out of it, so that cannot be done again.
    pub(crate) fn has_streams(&self) -> bool {
        self.2.iter().any(|attached| matches!(attached, Attached::Stream(_)))
    }
}

impl Attached {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(match object.cast::<Reference>() {
            Ok(reference) => Self::Ref(reference.get().0.get()?.clone()),
            Err(_) => Self::Stream(object.cast::<Stream>()?.get().0.get()?.clone()),
        })
    }

    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Ref(reference) => Reference::new(reference).into_py_any(py),
            Self::Stream(stream) => Stream(Unforked::new(stream)).into_py_any(py),
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Payload {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (pickle, tensors, references): (
            Bound<'_, PyBytes>,
            Vec<Tensor>,
            Vec<Bound<'_, PyAny>>,
        ) = object.extract()?;
        let references = references.iter().map(Attached::of);
        let tensors = tensors.into_iter().map(Wired).collect();
        Ok(Self(pickle.as_bytes().to_vec().into(), tensors, references.collect::<PyResult<_>>()?))
    }
}

impl<'py> IntoPyObject<'py> for Payload {
    type Target = PyTuple;
    type Output = Bound<'py, PyTuple>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let Self(pickle, tensors, references) = self;
        let tensors = Vec::from_iter(tensors.into_iter().map(|tensor| tensor.0));
        let references = references.into_iter().map(|attached| attached.into_object(py));
        let references = references.collect::<PyResult<Vec<_>>>()?;
        (PyBytes::new(py, &pickle), tensors, references).into_pyobject(py)
    }
}

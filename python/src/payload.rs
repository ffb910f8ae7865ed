//! What a call between Python workers carries: a pickle, and the tensors and references that it names by index.

use gradwire::RRef;
use gradwire::wire::Numbers;
use gradwire_autograd_core::engine::Wired;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use serde::{Deserialize, Serialize};

use crate::engine::{Tensor, Torch};
use crate::process::Object;
use crate::reference::Reference;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Payload(Numbers<u8>, Vec<Wired<Torch>>, Vec<RRef<Object>>);

impl<'py> FromPyObject<'_, 'py> for Payload {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (pickle, tensors, references): (
            Bound<'_, PyBytes>,
            Vec<Tensor>,
            Vec<Bound<'_, Reference>>,
        ) = object.extract()?;
        let references = references.iter().map(|reference| reference.get().0.get().cloned());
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
        let references = Vec::from_iter(references.into_iter().map(Reference::new));
        (PyBytes::new(py, &pickle), tensors, references).into_pyobject(py)
    }
}

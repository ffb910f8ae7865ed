//! A reference to a Python object.

use futures_util::FutureExt;
use gradwire::RRef;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::process::{Object, Unforked, collect};
use crate::waiting::wait_unless_ready;

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Reference(pub(crate) Unforked<RRef<Object>>, Collect);

/// Frees the value with its last reference, as Python would, even after the housekeeper has stopped.
struct Collect;

impl Drop for Collect {
    fn drop(&mut self) {
        Python::try_attach(collect);
    }
}

impl Reference {
    pub(crate) fn new(reference: RRef<Object>) -> Self {
        Self(Unforked::new(reference), Collect)
    }
}

#[pymethods]
impl Reference {
    /// The owner's name and rank.
    fn owner(&self) -> PyResult<(&str, u32)> {
        let owner = self.0.get()?.owner();
        Ok((owner.name(), owner.rank()))
    }

    fn is_owner(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_owner())
    }

    fn is_confirmed(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_confirmed())
    }

    /// Whether it is known here that the value will never exist.
    fn has_failed(&self) -> PyResult<bool> {
        let reference = self.0.get()?;
        Ok(!reference.is_confirmed() && matches!(reference.created().now_or_never(), Some(Err(_))))
    }

    fn local(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Ok(wait_unless_ready(py, self.0.get()?.local())?.or_raise(py)?.clone_ref(py))
    }

    fn __str__(&self) -> PyResult<String> {
        Ok(self.0.get()?.to_string())
    }
}

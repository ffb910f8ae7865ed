//! A gradient context as Python holds it.

use std::future::poll_fn;
use std::pin::pin;

use gradwire_autograd_core::engine::Role;
use gradwire_autograd_core::{ContextGuard, Graph};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::{MAY_SWEEP_HERE, Tensor, Torch};
use crate::error::OrRaise;
use crate::process::{Object, Unforked};
use crate::waiting::wait;

pub(crate) type Handle = gradwire_autograd_core::Context<Torch>;

#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Context(Unforked<(Handle, Mutex<Option<ContextGuard<Torch>>>)>);

impl Context {
    pub(crate) fn opened(guard: ContextGuard<Torch>) -> Self {
        Self(Unforked::new((guard.clone(), Mutex::new(Some(guard)))))
    }

    pub(crate) fn found(handle: Handle) -> Self {
        Self(Unforked::new((handle, Mutex::default())))
    }

    pub(crate) fn handle(&self) -> PyResult<&Handle> {
        Ok(&self.0.get()?.0)
    }
}

#[pymethods]
impl Context {
    #[getter]
    fn id(&self) -> PyResult<u128> {
        Ok(self.handle()?.id().to_bits())
    }

    /// A forked child is in none of its parent's contexts.
    #[getter]
    fn is_open(&self) -> bool {
        self.handle().is_ok_and(|handle| handle.check_open().is_ok())
    }

    fn close(&self) {
        drop(self.0.get().map(|(_, guard)| guard.lock().take()));
    }

    fn backward(
        &self,
        py: Python<'_>,
        losses: Vec<Bound<'_, PyAny>>,
        keep_graph: bool,
        may_sweep_here: bool,
    ) -> PyResult<()> {
        let as_root = |loss| Tensor::without_elements(Role::Computed, Some(Object::new(loss)));
        let losses = Vec::from_iter(losses.iter().map(as_root));
        let graph = if keep_graph { Graph::Keep } else { Graph::Free };
        let mut pass = pin!(self.handle()?.backward_with(&losses, graph));
        let pass = poll_fn(|cx| {
            let outer = MAY_SWEEP_HERE.replace(may_sweep_here);
            let polled = pass.as_mut().poll(cx);
            MAY_SWEEP_HERE.set(outer);
            polled
        });
        wait(py, pass)?.or_raise(py)
    }

    /// Each parameter with its gradient.
    fn gradients(&self, py: Python<'_>) -> PyResult<Vec<(Py<PyAny>, Py<PyAny>)>> {
        let all = self.handle()?.gradients().or_raise(py)?.into_iter();
        Ok(all.map(|(_, it)| (it.parameter.clone_ref(py), it.value.clone_ref(py))).collect())
    }

    /// The ranks of the workers to which this one has carried it.
    fn callees(&self, py: Python<'_>) -> PyResult<Vec<u32>> {
        let report = self.handle()?.report().or_raise(py)?;
        Ok(report.callees.iter().map(|callee| callee.rank()).collect())
    }
}

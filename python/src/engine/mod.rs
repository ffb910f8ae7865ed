//! PyTorch as an [`Engine`]. What touches torch's graph is in `gradwire/_torch/sweep.py`.

mod tensor;

use std::cell::Cell;
use std::sync::Arc;

use gradwire::wire::Foreign;
use gradwire::{Error, ErrorKind, Result};
use gradwire_autograd_core::engine::{
    Receipt, Role, Sweep, TensorId, adopt_incoming, mark_outgoing,
};
use gradwire_autograd_core::{Engine, Graph};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use serde::{Deserializer, Serializer};

pub(crate) use self::tensor::Tensor;
use self::tensor::parameter_id;
use crate::error::{OrRaise, failure};
use crate::process::{Object, Process, Unforked, call_in};
use crate::waiting::wait_unless_ready;

thread_local! {
    /// Whether the code that polls a pass is Python's own call of `backward`, which may run a sweep itself.
    pub(crate) static MAY_SWEEP_HERE: Cell<bool> = const { Cell::new(false) };
}

pub(crate) enum Torch {}

pub(crate) struct Gradient {
    pub(crate) parameter: Object,
    pub(crate) value: Object,
}

/// Runs `work` with the package's side of the engine.
fn with_sweep<T>(work: impl FnOnce(&Bound<'_, PyModule>) -> PyResult<T>) -> Result<T> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Process::attach(|py| {
        let module =
            MODULE.get_or_try_init(py, || py.import("gradwire._torch.sweep").map(Bound::unbind));
        module.and_then(|module| work(module.bind(py))).map_err(|error| failure(py, error))
    })?
}

fn roots<'a, 'py>(py: Python<'py>, tensors: &'a [Tensor]) -> Vec<Option<&'a Bound<'py, PyAny>>> {
    tensors.iter().map(|tensor| tensor.node.root.as_ref().map(|root| root.bind(py))).collect()
}

fn differentiate(sweep: Sweep<Torch>) -> Result<()> {
    with_sweep(|module| {
        let (py, handle) = (module.py(), PySweep(Unforked::new(sweep.clone())));
        call_in(&module.getattr(intern!(py, "backward"))?, (roots(py, sweep.roots()), handle))
            .map(drop)
    })
}

impl Engine for Torch {
    type Tensor = Tensor;
    type Gradient = Arc<Gradient>;

    fn id(tensor: &Tensor) -> TensorId {
        tensor.node.id
    }

    fn role(tensor: &Tensor) -> Role {
        tensor.node.role
    }

    /// The package has checked the loss, and knows its gradient without being told.
    fn unit(_: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(Tensor::without_elements(Role::Constant, None)))
    }

    fn trace(tensors: &[Tensor], mut visit: impl FnMut(usize, TensorId)) -> Result<()> {
        let reached: Vec<(u64, usize)> = with_sweep(|module| {
            let py = module.py();
            module.call_method1(intern!(py, "trace"), (roots(py, tensors),))?.extract()
        })?;
        reached.into_iter().for_each(|(id, root)| visit(root, TensorId(id)));
        Ok(())
    }

    async fn backward(sweep: Sweep<Self>) -> Result<()> {
        // It spares a step four changes of thread. One that may wait would hold the pass up.
        if MAY_SWEEP_HERE.get() && sweep.is_ready() {
            return differentiate(sweep);
        }
        sweep.worker().clone().spawn_blocking(|| Ok(differentiate(sweep)?)).await
    }

    fn accumulate(total: &Arc<Gradient>, more: &Arc<Gradient>) -> Result<Arc<Gradient>> {
        with_sweep(|module| {
            let py = module.py();
            let sum = module.call_method1(intern!(py, "add"), (&*total.value, &*more.value))?;
            let parameter = Object::new(total.parameter.bind(py));
            Ok(Arc::new(Gradient { parameter, value: Object::new(&sum) }))
        })
    }

    fn copy(_: &Tensor) -> Result<Tensor> {
        Err(Error::new(ErrorKind::Invalid, "PyTorch's parameters are not the core's `Parameter`s"))
    }

    fn on_received(tensor: &Tensor, receipt: impl FnOnce() -> Receipt) {
        *tensor.node.receipt.lock() = Some(Unforked::new(receipt()));
    }
}

impl Foreign<Torch> for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let export = |_: &_| {
            let mut buffers = self.buffers()?;
            mark_outgoing::<Torch>(&mut buffers.values, &self.place_alone(), None);
            Ok(buffers)
        };
        let (identity, describe) = (Some(self.node.id.0), || self.description().cloned());
        gradwire_autograd_core::tensor::serialize(serializer, identity, describe, export)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        gradwire_autograd_core::tensor::deserialize(deserializer, |description, buffers| {
            adopt_incoming::<Torch>(buffers.values, |mut values, role| {
                // The tag holds the context's record.
                values.set_tag(Arc::new(()));
                let buffers = tensor::assemble(values, buffers.indices);
                Ok(Self::without_elements(role, None).with_elements(description.clone(), buffers))
            })
        })
    }
}

#[pyclass(frozen, name = "Sweep", module = "gradwire._native")]
pub(crate) struct PySweep(Unforked<Sweep<Torch>>);

#[pymethods]
impl PySweep {
    #[getter]
    fn is_ready(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_ready())
    }

    #[getter]
    fn keeps_graph(&self) -> PyResult<bool> {
        Ok(self.0.get()?.graph() == Graph::Keep)
    }

    fn seed(&self, py: Python<'_>, index: usize) -> PyResult<Tensor> {
        wait_unless_ready(py, self.0.get()?.seed(index))?.or_raise(py)
    }

    fn send_back(&self, py: Python<'_>, received: u64, gradient: Tensor) -> PyResult<()> {
        self.0.get()?.send_back(TensorId(received), gradient).or_raise(py)
    }

    fn flush(&self) -> PyResult<()> {
        self.0.get().map(Sweep::flush)
    }

    fn deposit(&self, parameter: &Bound<'_, PyAny>, gradient: &Bound<'_, PyAny>) -> PyResult<()> {
        let gradient = Gradient { parameter: Object::new(parameter), value: Object::new(gradient) };
        self.0.get()?.deposit(parameter_id(parameter), Arc::new(gradient));
        Ok(())
    }

    /// Removes what earlier sweeps have left in the context for `parameter`.
    fn take_gradient(&self, parameter: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let (py, sweep) = (parameter.py(), self.0.get()?);
        let context =
            gradwire_autograd_core::Context::<Torch>::find(sweep.worker(), sweep.context());
        let taken = context.and_then(|it| it.take_gradient(&Tensor::naming(parameter)));
        Ok(taken.or_raise(py)?.map(|gradient| gradient.value.clone_ref(py)))
    }
}

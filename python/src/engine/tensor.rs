//! A tensor as the core sees it. None of what the core asks of it needs the GIL.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gradwire::{Buffer, Error, ErrorKind, Result};
use gradwire_autograd_core::engine::{Receipt, Role, TensorId};
use gradwire_autograd_core::tensor::{Buffers, Description, ElementType, Layout};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::memory::{self, Block};
use crate::process::{Object, Unforked};

/// Ids are of three kinds, told apart by their lowest bits: these end in 01, those that the package
/// gives to operations in 11, and a parameter's is its address.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// A parameter's gradient holds the parameter, so no other has its address meanwhile.
pub(super) fn parameter_id(parameter: &Bound<'_, PyAny>) -> TensorId {
    TensorId(parameter.as_ptr().addr() as u64)
}

#[pyclass(frozen, from_py_object, module = "gradwire._native")]
#[derive(Clone)]
pub(crate) struct Tensor {
    pub(super) node: Arc<Node>,
    /// A context keeps a sent tensor without these.
    elements: Option<Arc<Elements>>,
}

/// Its place in the graph.
pub(super) struct Node {
    pub(super) id: TensorId,
    pub(super) role: Role,
    /// Where a sweep begins, for a tensor of this worker's that needs a gradient.
    pub(super) root: Option<Object>,
    /// The package's node for a received tensor holds this, through the tensor.
    pub(super) receipt: Mutex<Option<Unforked<Receipt>>>,
}

struct Elements {
    description: Description,
    buffers: Mutex<Option<Buffers>>,
}

/// A sparse tensor's shape, its indices and whether it is coalesced.
type Sparse<'py> = (Vec<usize>, Bound<'py, PyAny>, bool);

/// The element type's code, the shape, the values, the strides unless it is contiguous, and for a
/// sparse tensor its indices, their shape and whether it is coalesced.
type Parts = (
    u8,
    Vec<usize>,
    Option<Block>,
    Option<Vec<usize>>,
    Option<(Option<Block>, (usize, usize), bool)>,
);

impl Tensor {
    pub(crate) fn without_elements(role: Role, root: Option<Object>) -> Self {
        let id = TensorId(NEXT_ID.fetch_add(4, Relaxed));
        Self { node: Arc::new(Node { id, role, root, receipt: Mutex::default() }), elements: None }
    }

    /// Stands for `parameter` when its gradient is asked for.
    pub(super) fn naming(parameter: &Bound<'_, PyAny>) -> Self {
        let (id, role) = (parameter_id(parameter), Role::Parameter);
        Self {
            node: Arc::new(Node { id, role, root: None, receipt: Mutex::default() }),
            elements: None,
        }
    }

    pub(super) fn with_elements(self, description: Description, buffers: Buffers) -> Self {
        Self {
            elements: Some(Arc::new(Elements { description, buffers: Mutex::new(Some(buffers)) })),
            ..self
        }
    }

    pub(super) fn place_alone(&self) -> Self {
        Self { node: self.node.clone(), elements: None }
    }

    pub(super) fn description(&self) -> Result<&Description> {
        self.elements.as_ref().map(|elements| &elements.description).ok_or_else(no_elements)
    }

    /// Another handle to the buffers of a tensor that is to be sent.
    pub(super) fn buffers(&self) -> Result<Buffers> {
        let buffers = self.elements.as_ref().ok_or_else(no_elements)?.buffers.lock();
        let Buffers { values, indices, .. } = buffers.as_ref().ok_or_else(no_elements)?;
        Ok(assemble(values.clone(), indices.clone()))
    }
}

pub(super) fn assemble(values: Buffer, indices: Option<Buffer>) -> Buffers {
    match indices {
        Some(indices) => Buffers::sparse(values, indices),
        None => Buffers::new(values),
    }
}

fn no_elements() -> Error {
    Error::new(ErrorKind::Invalid, "this tensor's elements have been taken already")
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(
        values: &Bound<'_, PyAny>,
        code: u8,
        keeper: Option<&Bound<'_, PyAny>>,
        sparse: Option<Sparse<'_>>,
        root: Option<&Bound<'_, PyAny>>,
        is_parameter: bool,
    ) -> PyResult<Self> {
        let py = values.py();
        let element_type = ElementType::from_code(code).or_raise(py)?;
        let (mut description, values) = memory::export(values, element_type, keeper)?;
        let mut buffers = Buffers::new(values);
        if let Some((shape, indices, is_coalesced)) = sparse {
            let (of_indices, indices) = memory::export(&indices, ElementType::I64, None)?;
            let &[dimensions, count] = of_indices.shape() else {
                return Err(pyo3::exceptions::PyValueError::new_err("indices have two dimensions"));
            };
            let layout = Layout::Sparse { dimensions, count, is_coalesced };
            description = (Description::contiguous(element_type, &shape))
                .and_then(|dense| dense.with_layout(layout))
                .or_raise(py)?;
            buffers.indices = Some(indices);
        }
        let role = match root {
            None => Role::Constant,
            Some(_) if is_parameter => Role::Parameter,
            Some(_) => Role::Computed,
        };
        Ok(Self::without_elements(role, root.map(Object::new)).with_elements(description, buffers))
    }

    #[getter]
    fn id(&self) -> u64 {
        self.node.id.0
    }

    #[getter]
    fn is_edge(&self) -> bool {
        self.node.role != Role::Constant
    }

    /// Hands the elements over, once.
    fn take(&self, py: Python<'_>) -> PyResult<Parts> {
        let description = self.description().or_raise(py)?;
        let taken = self.elements.as_ref().and_then(|elements| elements.buffers.lock().take());
        let Buffers { values, indices, .. } = taken.ok_or_else(no_elements).or_raise(py)?;
        let (strides, sparse) = match *description.layout() {
            Layout::Contiguous => (None, None),
            Layout::Strided(ref strides) => (Some(strides.clone()), None),
            Layout::Sparse { dimensions, count, is_coalesced } => {
                (None, Some((indices.and_then(Block::new), (dimensions, count), is_coalesced)))
            }
            ref unknown => {
                let message =
                    format!("PyTorch cannot receive a tensor with the layout {unknown:?}");
                return Err(Error::new(ErrorKind::Decode, message)).or_raise(py);
            }
        };
        Ok((
            description.element_type().code(),
            description.shape().into(),
            Block::new(values),
            strides,
            sparse,
        ))
    }
}

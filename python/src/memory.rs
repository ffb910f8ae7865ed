//! torch's memory as buffers, and buffers as memory that torch can take.
//!
//! torch's safe ways out refuse some element types or make the tensor unresizable, so this goes by address.

#![allow(
    unsafe_code,
    reason = "torch gives its memory as an address, and takes ours as a C buffer"
)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use bytemuck::Pod;
use gradwire::{Buffer, Bytes};
use gradwire_autograd_core::tensor::{Description, ElementType, Layout};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::error::OrRaise;
use crate::process::Object;

/// The elements of a strided `tensor` on the CPU: a copy, unless there is a `keeper` to borrow them from.
///
/// The package sees to it that memory which a keeper holds is not freed while the keeper lives.
pub(crate) fn export(
    tensor: &Bound<'_, PyAny>,
    element_type: ElementType,
    keeper: Option<&Bound<'_, PyAny>>,
) -> PyResult<(Description, Buffer)> {
    let py = tensor.py();
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let mut description = Description::contiguous(element_type, &shape).or_raise(py)?;
    if !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
        let strides = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        description = description.with_layout(Layout::Strided(strides)).or_raise(py)?;
    }
    let (length, width) = (description.values_bytes(), element_type.width());
    if length == 0 {
        return Ok((description, Buffer::from_bytes(Bytes::new(), width)));
    }
    let address = address(tensor, element_type.size(), length)?;
    let bytes = match keeper {
        Some(keeper) => Bytes::from_owner(Borrowed {
            span: Span { address, length },
            _keeper: Object::new(keeper),
        }),
        None => copy(Span { address, length }.bytes())?,
    };
    Ok((description, Buffer::from_bytes(bytes, width)))
}

/// Where `tensor` begins, once its storage is known to have `length` bytes from there on.
fn address(tensor: &Bound<'_, PyAny>, element_size: usize, length: usize) -> PyResult<usize> {
    let py = tensor.py();
    let number = |of: &Bound<'_, PyAny>, method| of.call_method0(method)?.extract::<usize>();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let (start, size) =
        (number(&storage, intern!(py, "data_ptr"))?, number(&storage, intern!(py, "nbytes"))?);
    let offset = number(tensor, intern!(py, "storage_offset"))?.saturating_mul(element_size);
    let fits = start != 0 && offset.saturating_add(length) <= size;
    if fits && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(start + offset);
    }
    Err(PyValueError::new_err("this tensor cannot be sent: its storage has been freed or shrunk"))
}

fn copy(bytes: &[u8]) -> PyResult<Bytes> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len())
        .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    copy.extend_from_slice(bytes);
    Ok(copy.into())
}

/// From the first element of a live tensor on the CPU to its last.
struct Span {
    address: usize,
    length: usize,
}

impl Span {
    fn bytes(&self) -> &[u8] {
        // SAFETY: `address` has found these bytes inside the tensor's storage, which `export`'s caller or
        // a keeper holds. A program that changes it meanwhile from another thread races as it would
        // with any of torch's operators.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

struct Borrowed {
    span: Span,
    _keeper: Object,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        self.span.bytes()
    }
}

/// The elements of a contiguous tensor on the CPU, where they lie.
///
/// It keeps the tensor, whose storage the package or the program does not resize meanwhile.
pub(crate) struct Elements<T, K> {
    start: NonNull<T>,
    count: usize,
    _tensor: K,
}

// SAFETY: It is a slice of plain numbers with its owner.
unsafe impl<T: Pod + Send, K: Send> Send for Elements<T, K> {}

impl<T: Pod, K> Elements<T, K> {
    /// `keep` gives what holds the tensor.
    pub(crate) fn of<'a, 'py>(
        tensor: &'a Bound<'py, PyAny>,
        keep: impl FnOnce(&'a Bound<'py, PyAny>) -> K,
    ) -> PyResult<Self> {
        let py = tensor.py();
        let count: usize = tensor.call_method0(intern!(py, "numel"))?.extract()?;
        let size: usize = tensor.getattr(intern!(py, "itemsize"))?.extract()?;
        let start = match count {
            0 => NonNull::dangling().as_ptr(),
            _ => address(tensor, size, count.saturating_mul(size))? as *mut T,
        };
        let start = NonNull::new(start).filter(|it| it.is_aligned() && size == size_of::<T>());
        let start = start.ok_or_else(|| PyValueError::new_err("this tensor is not aligned"))?;
        Ok(Self { start, count, _tensor: keep(tensor) })
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.addresses(), other.addresses());
        ours.start < theirs.end && theirs.start < ours.end
    }

    fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.count * size_of::<T>()
    }
}

impl<T: Pod, K> AsRef<[T]> for Elements<T, K> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: `of` has found them aligned and inside the storage of the tensor that it keeps, and
        // any bits are a `T`. Another thread that changes them races as with any of torch's operators.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.count) }
    }
}

impl<T: Pod, K> AsMut<[T]> for Elements<T, K> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: As above. Asking for the storage's address has ended any copy-on-write sharing, and
        // whoever reads and writes in one operation asks whether the two overlap.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.count) }
    }
}

/// A buffer that has arrived, for `torch.frombuffer`.
#[pyclass(frozen, module = "gradwire._native")]
pub(crate) struct Block {
    address: usize,
    length: isize,
    /// Never read again, since torch writes to it.
    _owner: Buffer,
}

impl Block {
    /// `None` for no bytes, which torch refuses.
    pub(crate) fn new(mut buffer: Buffer) -> Option<Self> {
        // This copies one that is shared, as a worker's own call to itself brings.
        let bytes = buffer.as_mut_bytes();
        let (address, length) = (bytes.as_mut_ptr() as usize, bytes.len() as isize);
        (length > 0).then_some(Self { address, length, _owner: buffer })
    }
}

#[pymethods]
impl Block {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { address, length, .. } = *this.get();
        // SAFETY: Python gives a valid view, which takes a reference to this block. The block owns the
        // allocation, which does not move, and which Rust does not touch until it drops it.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address as _, length, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

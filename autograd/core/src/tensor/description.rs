//! What a tensor is apart from its elements, and the buffers that hold those.

use gradwire_core::{Buffer, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::element::ElementType;

/// The most dimensions that a tensor may have.
const MAX_RANK: usize = 64;

/// How a tensor's elements are arranged in its [`Buffers`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// All of them in [`Buffers::values`], without gaps, the last dimension varying fastest.
    Contiguous,
}

/// Where a tensor is to be placed when it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's memory.
    Cpu,
}

/// A tensor's element type, shape, layout and device.
///
/// It has at most 64 dimensions, and neither its size in bytes nor any of its strides overflows a
/// `usize`. Later releases add types, layouts and devices, so refuse those that you do not know.
///
/// ```
/// use gradwire_autograd_core::tensor::{Description, ElementType};
///
/// assert_eq!(Description::contiguous(ElementType::F32, &[2, 3])?.values_bytes(), 24);
/// assert!(Description::contiguous(ElementType::F32, &[usize::MAX, 2]).is_err());
/// # Ok::<(), gradwire_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    element_type: ElementType,
    shape: SmallVec<[usize; 6]>,
    layout: Layout,
    device: Device,
    values_bytes: usize,
}

impl Description {
    /// A contiguous tensor on the CPU. An empty `shape` is that of a scalar.
    ///
    /// Too many dimensions, or too large ones, fail with [`ErrorKind::LimitExceeded`].
    pub fn contiguous(element_type: ElementType, shape: &[usize]) -> Result<Self> {
        if shape.len() > MAX_RANK {
            let rank = shape.len();
            let message =
                format!("a tensor has {rank} dimensions, which passes the limit of {MAX_RANK}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        // Even with no elements the strides are products of the other dimensions.
        let bytes =
            shape.iter().try_fold(element_type.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
        let bytes = bytes.ok_or_else(|| {
            let message =
                format!("a tensor of shape {shape:?} passes the limit of the address space");
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
        Ok(Self {
            element_type,
            shape: SmallVec::from_slice(shape),
            layout: Layout::Contiguous,
            device: Device::Cpu,
            values_bytes: if shape.contains(&0) { 0 } else { bytes },
        })
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How its elements are arranged.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Where it is to be placed.
    pub fn device(&self) -> Device {
        self.device
    }

    /// How many bytes its [`Buffers::values`] has.
    pub fn values_bytes(&self) -> usize {
        self.values_bytes
    }

    /// Fails with `kind` unless `buffers` have the sizes that it calls for.
    pub(super) fn check(&self, buffers: &Buffers, kind: ErrorKind) -> Result<()> {
        let Self { element_type, shape, values_bytes, .. } = self;
        let given = buffers.values.as_bytes().len();
        if given == *values_bytes {
            return Ok(());
        }
        let message = format!(
            "a tensor of {element_type:?} and shape {shape:?} takes {values_bytes} bytes, \
             but came with {given}"
        );
        Err(Error::new(kind, message))
    }
}

/// The memory of a tensor, as its [`Layout`] arranges it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Buffers {
    /// The elements.
    pub values: Buffer,
}

impl Buffers {
    /// Those of a layout that needs nothing beside the elements.
    pub fn new(values: Buffer) -> Self {
        Self { values }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(shape: &[usize]) -> Result<usize, ErrorKind> {
        let description = Description::contiguous(ElementType::F32, shape);
        description.map(|description| description.values_bytes()).map_err(|error| error.kind())
    }

    #[test]
    fn a_scalar_has_one_element_and_an_empty_dimension_leaves_none() {
        assert_eq!([bytes(&[]), bytes(&[2, 3]), bytes(&[4, 0, 2])], [Ok(4), Ok(24), Ok(0)]);
    }

    #[test]
    fn ranks_sizes_and_strides_are_bounded() {
        let most = usize::MAX / 4;
        assert_eq!([bytes(&[1; 64]), bytes(&[most])], [Ok(4), Ok(4 * most)]);
        for shape in [&[1; 65][..], &[most + 1], &[most, 2], &[0, most, most]] {
            assert_eq!(bytes(shape), Err(ErrorKind::LimitExceeded), "{shape:?}");
        }
    }
}

//! What a tensor is apart from its elements, and the buffers that hold those.

use std::iter::zip;

use gradwire_core::{Buffer, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::element::ElementType;

/// The most dimensions that a tensor may have.
const MAX_RANK: usize = 64;
const INDEX_BYTES: usize = size_of::<i64>();

/// How a tensor's elements are arranged in its [`Buffers`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Layout {
    /// All of them in [`Buffers::values`], without gaps, the last dimension varying fastest.
    Contiguous,
    /// In [`Buffers::values`], where one step along each dimension is that many elements further.
    Strided(Vec<usize>),
    /// Only some slices, each at its coordinates in the first dimensions: PyTorch's COO.
    ///
    /// [`Buffers::values`] has the slices, contiguous. [`Buffers::indices`] has an `i64` for each slice
    /// in the first dimension, then in the second, and so on. Slices at the same coordinates add up.
    Sparse {
        /// How many dimensions have coordinates.
        dimensions: usize,
        /// How many slices there are.
        count: usize,
        /// Whether the coordinates are sorted, and none is repeated.
        is_coalesced: bool,
    },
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

    /// The same tensor in another `layout`. One that does not fit its shape fails with
    /// [`ErrorKind::Invalid`].
    pub fn with_layout(self, layout: Layout) -> Result<Self> {
        let shape = &self.shape[..];
        let product =
            |dims: &[usize]| dims.iter().try_fold(1usize, |all, &dim| all.checked_mul(dim));
        let elements = match layout {
            Layout::Contiguous => product(shape),
            Layout::Strided(ref strides) if strides.len() != shape.len() => None,
            Layout::Strided(_) if shape.contains(&0) => Some(0),
            Layout::Strided(ref strides) => zip(shape, strides)
                .try_fold(1usize, |span, (dim, stride)| {
                    span.checked_add((dim - 1).checked_mul(*stride)?)
                }),
            Layout::Sparse { dimensions, count, .. } => (shape.get(dimensions..))
                .filter(|_| count.checked_mul(dimensions * INDEX_BYTES).is_some())
                .and_then(|slice| product(slice)?.checked_mul(count)),
        };
        let Some(values_bytes) = elements.and_then(|all| all.checked_mul(self.element_type.size()))
        else {
            let message = format!("a tensor of shape {shape:?} cannot have the layout {layout:?}");
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        Ok(Self { layout, values_bytes, ..self })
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
            return self
                .check_indices(buffers.indices.as_ref())
                .map_err(|why| Error::new(kind, why));
        }
        let message = format!(
            "a tensor of {element_type:?} and shape {shape:?} takes {values_bytes} bytes, \
             but came with {given}"
        );
        Err(Error::new(kind, message))
    }

    /// Engines index memory by these without a check of their own.
    fn check_indices(&self, indices: Option<&Buffer>) -> Result<(), &'static str> {
        let (Layout::Sparse { dimensions, count, .. }, Some(indices)) = (&self.layout, indices)
        else {
            let is_sparse = matches!(self.layout, Layout::Sparse { .. });
            let agree = is_sparse == indices.is_some();
            return agree.then_some(()).ok_or("sparse tensors have indices, and no others do");
        };
        if indices.as_bytes().len() != dimensions * count * INDEX_BYTES {
            return Err("a sparse tensor has too few indices, or too many");
        }
        let rows = indices.as_bytes().as_chunks::<INDEX_BYTES>().0.chunks((*count).max(1));
        let fit = zip(rows, &self.shape)
            .all(|(row, &size)| row.iter().all(|index| u64::from_le_bytes(*index) < size as u64));
        fit.then_some(()).ok_or("a sparse tensor has an index outside its shape")
    }
}

/// The memory of a tensor, as its [`Layout`] arranges it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Buffers {
    /// The elements.
    pub values: Buffer,
    /// The coordinates of a [sparse](Layout::Sparse) tensor.
    pub indices: Option<Buffer>,
}

impl Buffers {
    /// Those of a layout that needs nothing beside the elements.
    pub fn new(values: Buffer) -> Self {
        Self { values, indices: None }
    }

    /// Those of a sparse tensor.
    pub fn sparse(values: Buffer, indices: Buffer) -> Self {
        Self { values, indices: Some(indices) }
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

    fn laid_out(shape: &[usize], layout: Layout) -> Result<Description> {
        Description::contiguous(ElementType::F32, shape)?.with_layout(layout)
    }

    #[test]
    fn a_strided_tensor_takes_the_bytes_from_its_first_element_to_its_last() {
        let bytes = |shape: &[usize], strides: &[usize]| {
            laid_out(shape, Layout::Strided(strides.into())).ok().map(|it| it.values_bytes())
        };
        let sound = [
            bytes(&[2, 3], &[1, 2]),
            bytes(&[2, 3], &[5, 1]),
            bytes(&[9], &[0]),
            bytes(&[0], &[7]),
        ];
        assert_eq!(sound, [24, 32, 4, 0].map(Some));
        assert_eq!([bytes(&[2, 3], &[1]), bytes(&[3], &[usize::MAX])], [None, None]);
    }

    #[test]
    fn a_sparse_tensors_indices_must_lie_in_its_shape() -> Result<()> {
        let sparse = |dimensions| Layout::Sparse { dimensions, count: 2, is_coalesced: false };
        let description = laid_out(&[4, 2, 3], sparse(2))?;
        let values = || Buffer::from_vec(vec![0f32; 6]);
        let fits = |indices: &[i64]| {
            let buffers = Buffers::sparse(values(), Buffer::from_vec(indices.to_vec()));
            description.check(&buffers, ErrorKind::Decode).is_ok()
        };
        assert!(fits(&[3, 0, 1, 1]));
        assert!(!fits(&[3, 0, 1, 2]) && !fits(&[-1, 0, 1, 1]) && !fits(&[0, 0, 0]));
        assert!(description.check(&Buffers::new(values()), ErrorKind::Decode).is_err());
        assert!(laid_out(&[4, 2, 3], sparse(4)).is_err());
        Ok(())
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

//! Tensors on the wire: an element type, a shape, and the index of a buffer with the elements.

use std::ops::Range;

use bytemuck::cast_slice;
use bytes::Bytes;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, StorageRef, Tensor};
use gradwire_core::wire::{self, Foreign};
use gradwire_core::{Buffer, Error, ErrorKind, Result, Width};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Candle, backward, error};
use crate::engine::{Engine, Role, StorageId, adopt_incoming, mark_outgoing};

/// The element types that candle can compute with. A type travels as its place here.
const ELEMENT_TYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// The most dimensions that a tensor may have.
const MAX_RANK: usize = 64;

/// Copying fewer bytes costs less than borrowing them.
const FEWEST_BYTES_TO_LEND: usize = 8 << 10;

impl Foreign<Candle> for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let code = type_code(self.dtype()).map_err(ser::Error::custom)?;
        let index = wire::attach(Some(Candle::id(self).0), || to_buffer(self));
        (code, self.dims(), index.map_err(ser::Error::custom)?).serialize(serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (code, dims, index) = <(u8, Vec<usize>, u32)>::deserialize(deserializer)?;
        let tensor = element_type(code).and_then(|dtype| {
            let tensor = wire::adopt(index, |buffer| from_buffer(buffer, dtype, &dims))?;
            if (tensor.dtype(), tensor.dims()) != (dtype, &dims) {
                return Err(malformed(
                    "two tensors of different shapes or types share a buffer".into(),
                ));
            }
            Ok(tensor)
        });
        tensor.map_err(de::Error::custom)
    }
}

pub(super) fn type_code(dtype: DType) -> Result<u8> {
    let code = (0..).zip(ELEMENT_TYPES).find(|(_, known)| *known == dtype);
    code.map(|(code, _)| code).ok_or_else(|| {
        let message = format!("a tensor of {dtype:?} cannot be sent: candle only stores that type");
        Error::new(ErrorKind::Encode, message)
    })
}

pub(super) fn element_type(code: u8) -> Result<DType> {
    let dtype = ELEMENT_TYPES.get(usize::from(code)).copied();
    dtype.ok_or_else(|| malformed(format!("{code} names no element type")))
}

/// How many bytes a tensor takes. candle itself lets the product of a shape overflow.
pub(super) fn size_in_bytes(dtype: DType, dims: &[usize]) -> Result<usize> {
    if dims.len() > MAX_RANK {
        let message =
            format!("a tensor has {} dimensions, which passes the limit of {MAX_RANK}", dims.len());
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    // Even with no elements the strides are products of the other dimensions.
    let bytes =
        dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &dim| bytes.checked_mul(dim.max(1)));
    let bytes = bytes.ok_or_else(|| {
        let message = format!("a tensor of shape {dims:?} passes the limit of the address space");
        Error::new(ErrorKind::LimitExceeded, message)
    })?;
    Ok(if dims.contains(&0) { 0 } else { bytes })
}

pub(super) fn storage_id(storage: &Storage) -> StorageId {
    StorageId(std::ptr::from_ref(storage).addr())
}

fn to_buffer(tensor: &Tensor) -> Result<Buffer> {
    let width = Width::from_bytes(tensor.dtype().size_in_bytes()).unwrap_or(Width::One);
    let size = size_in_bytes(tensor.dtype(), tensor.dims())?;
    let (bytes, lent) =
        if size == 0 { (Bytes::new(), None) } else { elements(tensor, size).map_err(error)? };
    let mut buffer = Buffer::from_bytes(bytes, width);
    mark_outgoing::<Candle>(&mut buffer, tensor, lent);
    Ok(buffer)
}

/// The tensor's own `size` bytes, and the storage that they lock if others may share it.
fn elements(tensor: &Tensor, size: usize) -> candle_core::Result<(Bytes, Option<StorageId>)> {
    let small = size < FEWEST_BYTES_TO_LEND || tensor.dtype() == DType::F8E4M3;
    // A lent variable could not be updated until the message had left.
    let in_place =
        tensor.device().is_cpu() && tensor.is_contiguous() && (small || !tensor.is_variable());
    let source = match in_place {
        true if small => tensor.clone(),
        true => tensor.detach(),
        false => tensor.detach().force_contiguous()?.to_device(&Device::Cpu)?,
    };
    let start = source.layout().start_offset() * source.dtype().size_in_bytes();
    let range = start..start + size;
    if small {
        let bytes = match &*source.storage_and_layout().0 {
            Storage::Cpu(CpuStorage::F8E4M3(all)) => {
                all.get(range).map(|own| own.iter().map(|element| element.to_bits()).collect())
            }
            storage => bytes_of(storage).get(range).map(Bytes::copy_from_slice),
        };
        return Ok((bytes.ok_or_else(overrun)?, None));
    }
    let locked = Locked::new(source, |source| source.storage_and_layout().0);
    bytes_of(locked.borrow_dependent()).get(range.clone()).ok_or_else(overrun)?;
    let lent = in_place.then(|| storage_id(locked.borrow_dependent()));
    Ok((Bytes::from_owner(Lent { locked, range }), lent))
}

fn overrun() -> candle_core::Error {
    candle_core::Error::msg("a tensor has more elements than its storage")
}

self_cell::self_cell!(
    /// A tensor, and the lock that keeps its storage unchanged.
    struct Locked {
        owner: Tensor,
        #[covariant]
        dependent: StorageRef,
    }
);

struct Lent {
    locked: Locked,
    range: Range<usize>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &bytes_of(self.locked.borrow_dependent())[self.range.clone()]
    }
}

fn bytes_of(storage: &Storage) -> &[u8] {
    match storage {
        Storage::Cpu(CpuStorage::U8(elements)) => elements,
        Storage::Cpu(CpuStorage::U32(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::I16(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::I32(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::I64(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::BF16(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::F16(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::F32(elements)) => cast_slice(elements),
        Storage::Cpu(CpuStorage::F64(elements)) => cast_slice(elements),
        _ => &[],
    }
}

fn from_buffer(buffer: Buffer, dtype: DType, dims: &[usize]) -> Result<Tensor> {
    let (needed, given) = (size_in_bytes(dtype, dims)?, buffer.as_bytes().len());
    if needed != given {
        return Err(malformed(format!(
            "a tensor of {dtype:?} and shape {dims:?} takes {needed} bytes, but came with {given}"
        )));
    }
    adopt_incoming::<Candle>(buffer, |buffer, role| {
        let (elements, shape) = (into_storage(buffer, dtype)?, Shape::from_dims(dims));
        match role {
            Role::Computed => backward::received(elements, shape).map_err(error),
            _ => Ok(Tensor::from_storage(Storage::Cpu(elements), shape, BackpropOp::none(), false)),
        }
    })
}

fn into_storage(buffer: Buffer, dtype: DType) -> Result<CpuStorage> {
    Ok(match dtype {
        DType::U8 => CpuStorage::U8(buffer.into_vec()?),
        DType::U32 => CpuStorage::U32(buffer.into_vec()?),
        DType::I16 => CpuStorage::I16(buffer.into_vec()?),
        DType::I32 => CpuStorage::I32(buffer.into_vec()?),
        DType::I64 => CpuStorage::I64(buffer.into_vec()?),
        DType::BF16 => CpuStorage::BF16(buffer.into_vec()?),
        DType::F16 => CpuStorage::F16(buffer.into_vec()?),
        DType::F32 => CpuStorage::F32(buffer.into_vec()?),
        DType::F64 => CpuStorage::F64(buffer.into_vec()?),
        // candle's eight-bit float cannot be cast from bytes, so it is copied.
        _ => {
            let bytes = buffer.as_bytes();
            let flat = Tensor::from_raw_buffer(bytes, dtype, &[bytes.len()], &Device::Cpu);
            CpuStorage::F8E4M3(flat.and_then(|flat| flat.to_vec1()).map_err(error)?)
        }
    })
}

fn malformed(message: String) -> Error {
    Error::new(ErrorKind::Decode, message)
}

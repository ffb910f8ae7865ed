//! candle's tensors as the core's descriptions and buffers, with a copy only where lending would not do.

use std::ops::Range;

use bytemuck::cast_slice;
use bytes::Bytes;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, StorageRef, Tensor};
use gradwire_autograd_core::engine::{Engine, Role, StorageId, adopt_incoming, mark_outgoing};
use gradwire_autograd_core::tensor::{self, Buffers, Description};
use gradwire_core::wire::Foreign;
use gradwire_core::{Buffer, Result};
use serde::{Deserializer, Serializer, ser};

use super::backward;
use super::description::{check_supported, dtype, element_type};
use super::types::Candle;
use crate::error::error;

/// Copying fewer bytes costs less than borrowing them.
const FEWEST_BYTES_TO_LEND: usize = 8 << 10;

impl Foreign<Candle> for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let element_type = element_type(self.dtype()).map_err(ser::Error::custom)?;
        tensor::serialize(
            serializer,
            Some(Candle::id(self).0),
            || Description::contiguous(element_type, self.dims()),
            |description| export(self, description),
        )
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        tensor::deserialize(deserializer, import)
    }
}

pub(super) fn storage_id(storage: &Storage) -> StorageId {
    StorageId(std::ptr::from_ref(storage).addr())
}

fn export(tensor: &Tensor, description: &Description) -> Result<Buffers> {
    let size = description.values_bytes();
    let (bytes, lent) =
        if size == 0 { (Bytes::new(), None) } else { elements(tensor, size).map_err(error)? };
    let mut buffer = Buffer::from_bytes(bytes, description.element_type().width());
    mark_outgoing::<Candle>(&mut buffer, tensor, lent);
    Ok(Buffers::new(buffer))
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

fn import(description: &Description, buffers: Buffers) -> Result<Tensor> {
    check_supported(description)?;
    let dtype = dtype(description.element_type())?;
    adopt_incoming::<Candle>(buffers.values, |buffer, role| {
        let (elements, shape) =
            (into_storage(buffer, dtype)?, Shape::from_dims(description.shape()));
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

//! candle's tensors as the core's descriptions and buffers.

use bytes::Bytes;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use gradwire_autograd_core::engine::{Engine, Role, adopt_incoming, mark_outgoing};
use gradwire_autograd_core::tensor::{self, Buffers, Description};
use gradwire_core::wire::Foreign;
use gradwire_core::{Buffer, Result};
use serde::{Deserializer, Serializer, ser};

use super::backward;
use super::description::{check_supported, dtype, element_type};
use super::lending::elements;
use super::types::Candle;
use crate::error::error;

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

fn export(tensor: &Tensor, description: &Description) -> Result<Buffers> {
    let (size, width) = (description.values_bytes(), description.element_type().width());
    let (mut buffer, lent) = match size {
        0 => (Buffer::from_bytes(Bytes::new(), width), None),
        _ => elements(tensor, size, width).map_err(error)?,
    };
    mark_outgoing::<Candle>(&mut buffer, tensor, lent);
    Ok(Buffers::new(buffer))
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

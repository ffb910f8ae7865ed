//! candle's element types and shapes in the core's description of a tensor.

use candle_core::DType;
use gradwire_autograd_core::tensor::{Description, Device, ElementType, Layout};
use gradwire_core::{Error, ErrorKind, Result};

/// The element types that candle can compute with.
const ELEMENT_TYPES: [(DType, ElementType); 10] = [
    (DType::U8, ElementType::U8),
    (DType::U32, ElementType::U32),
    (DType::I16, ElementType::I16),
    (DType::I32, ElementType::I32),
    (DType::I64, ElementType::I64),
    (DType::BF16, ElementType::BF16),
    (DType::F16, ElementType::F16),
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
    (DType::F8E4M3, ElementType::F8E4M3),
];

pub(crate) fn element_type(dtype: DType) -> Result<ElementType> {
    let pair = ELEMENT_TYPES.iter().find(|(known, _)| *known == dtype);
    pair.map(|&(_, element_type)| element_type).ok_or_else(|| {
        let message = format!("a tensor of {dtype:?} cannot be sent: candle only stores that type");
        Error::new(ErrorKind::Encode, message)
    })
}

pub(crate) fn dtype(element_type: ElementType) -> Result<DType> {
    let pair = ELEMENT_TYPES.iter().find(|(_, known)| *known == element_type);
    pair.map(|&(dtype, _)| dtype).ok_or_else(|| {
        Error::new(ErrorKind::Decode, format!("candle has no element type {element_type:?}"))
    })
}

/// Fails unless candle can take the buffers of such a tensor over as they are.
pub(super) fn check_supported(description: &Description) -> Result<()> {
    match (description.layout(), description.device()) {
        (Layout::Contiguous, Device::Cpu) => Ok(()),
        (layout, device) => {
            let message = format!(
                "candle receives only contiguous tensors on the CPU, and this is {layout:?} on {device:?}"
            );
            Err(Error::new(ErrorKind::Decode, message))
        }
    }
}

//! The element types that layers and optimizers compute with, and tensors as slices of them.

use std::cell::Cell;
use std::ops::Neg;

use candle_core::{
    CpuStorage, CustomOp1, DType, InplaceOp1, Layout, Result, Shape, Storage, Tensor, WithDType,
    bail,
};
use half::{bf16, f16};

pub(crate) use self::sealed::Stored;

/// `f32` or `f64`, so that an update [`Rule`](crate::optim::Rule) is written once for both.
///
/// It has the arithmetic operators and comparisons. Constants come from `F::from_f64`. No other
/// type can implement it.
pub trait Float: WithDType + Neg<Output = Self> + sealed::Stored {
    /// The square root.
    fn sqrt(self) -> Self;

    /// The absolute value.
    fn abs(self) -> Self;

    /// Zero in place of a subnormal number, and any other as it is.
    ///
    /// A moving average of zeros ends among the subnormal numbers and stays there, where many
    /// processors compute a hundred times slower.
    fn flush(self) -> Self;
}

mod sealed {
    pub trait Stored: Sized {
        #[doc(hidden)]
        fn all_mut(storage: &mut candle_core::CpuStorage) -> candle_core::Result<&mut [Self]>;
    }
}

macro_rules! float {
    ($float:ty) => {
        impl Float for $float {
            #[inline]
            fn sqrt(self) -> Self {
                <$float>::sqrt(self)
            }

            #[inline]
            fn abs(self) -> Self {
                <$float>::abs(self)
            }

            #[inline]
            fn flush(self) -> Self {
                if <$float>::abs(self) < <$float>::MIN_POSITIVE { 0.0 } else { self }
            }
        }
    };
}

float!(f32);
float!(f64);

macro_rules! stored {
    ($($element:ty: $variant:ident),*) => {$(
        impl Stored for $element {
            fn all_mut(storage: &mut CpuStorage) -> Result<&mut [Self]> {
                match storage {
                    CpuStorage::$variant(elements) => Ok(elements),
                    _ => bail!("expected elements of {:?}", DType::$variant),
                }
            }
        }
    )*};
}

stored!(f32: F32, f64: F64, f16: F16, bf16: BF16);

/// The type in which elements of `dtype` are computed with, if a weight can have them.
pub(crate) fn wide(dtype: DType) -> Option<DType> {
    match dtype {
        DType::F64 => Some(DType::F64),
        DType::F32 | DType::F16 | DType::BF16 => Some(DType::F32),
        _ => None,
    }
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// `tensor` in its [`wide`] type. Gradients pass through it.
pub(crate) fn widen(tensor: &Tensor) -> Result<Tensor> {
    match wide(tensor.dtype()) {
        Some(dtype) => tensor.to_dtype(dtype),
        None => bail!("expected a tensor of floats, and not of {:?}", tensor.dtype()),
    }
}

/// Evaluates `$body` with `$float` as the [`Float`] of the [`wide`] type of `$dtype`.
macro_rules! with_float {
    ($dtype:expr, $float:ident => $body:expr) => {
        if $dtype == candle_core::DType::F64 {
            type $float = f64;
            $body
        } else {
            type $float = f32;
            $body
        }
    };
}
pub(crate) use with_float;

pub(crate) fn on_cpu(storage: &Storage) -> Result<&CpuStorage> {
    match storage {
        Storage::Cpu(storage) => Ok(storage),
        _ => bail!("gradwire's layers and optimizers need tensors on the CPU"),
    }
}

/// The part of `storage` that a contiguous tensor covers.
pub(crate) fn elements<'a, F: WithDType>(
    storage: &'a CpuStorage,
    layout: &Layout,
) -> Result<&'a [F]> {
    Ok(&F::cpu_storage_as_slice(storage)?[span(layout)?])
}

pub(crate) fn span(layout: &Layout) -> Result<std::ops::Range<usize>> {
    match layout.contiguous_offsets() {
        // A part of an empty tensor may start beyond its storage.
        Some((start, end)) if start == end => Ok(0..0),
        Some((start, end)) => Ok(start..end),
        None => bail!("expected a contiguous tensor"),
    }
}

/// Calls `work` with the elements of `tensor`, which are copied only if they are not contiguous.
pub(crate) fn read<F: WithDType, T>(tensor: &Tensor, work: impl FnOnce(&[F]) -> T) -> Result<T> {
    // An operator, because candle lets those lock a storage twice although a writer is waiting.
    struct Once<W>(Cell<Option<W>>);
    impl<W: FnOnce(&CpuStorage, &Layout) -> Result<()>> CustomOp1 for Once<W> {
        fn name(&self) -> &'static str {
            "gradwire-read"
        }

        fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
            self.0.take().map_or(Ok(()), |work| work(storage, layout))?;
            Ok((CpuStorage::U8(Vec::new()), Shape::from(0)))
        }
    }
    let mut outcome = None;
    let once = Once(Cell::new(Some(|storage: &CpuStorage, layout: &Layout| {
        outcome = Some(work(elements(storage, layout)?));
        Ok(())
    })));
    tensor.contiguous()?.apply_op1_no_bwd(&once)?;
    outcome.ok_or_else(|| candle_core::Error::msg("candle skipped an operator"))
}

/// [`read`] of two tensors.
pub(crate) fn read2<F: WithDType, T>(
    (left, right): (&Tensor, &Tensor),
    work: impl FnOnce(&[F], &[F]) -> T,
) -> Result<T> {
    read(left, |left| read(right, |right| work(left, right)))?
}

/// [`read`] of three tensors.
pub(crate) fn read3<F: WithDType, T>(
    (first, second, third): (&Tensor, &Tensor, &Tensor),
    work: impl FnOnce(&[F], &[F], &[F]) -> T,
) -> Result<T> {
    read(first, |first| read2((second, third), |second, third| work(first, second, third)))?
}

/// Copies `values` into the contiguous `tensor`, which has their shape, in its own type.
pub(crate) fn assign(tensor: &Tensor, values: &Tensor) -> Result<()> {
    if tensor.shape() != values.shape() {
        bail!("values of shape {:?} do not fit {:?}", values.shape(), tensor.shape())
    }
    let values = values.detach().to_dtype(tensor.dtype())?.flatten_all()?.contiguous()?;
    tensor.detach().flatten_all()?.slice_set(&values, 0, 0)
}

/// Calls `work` to change the elements of the contiguous `tensor` in place.
pub(crate) fn write<F: Stored, T>(tensor: &Tensor, work: impl FnOnce(&mut [F]) -> T) -> Result<T> {
    struct Once<W>(Cell<Option<W>>);
    impl<W: FnOnce(&mut CpuStorage, &Layout) -> Result<()>> InplaceOp1 for Once<W> {
        fn name(&self) -> &'static str {
            "gradwire-update"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            self.0.take().map_or(Ok(()), |work| work(storage, layout))
        }
    }
    let mut outcome = None;
    tensor.inplace_op1(&Once(Cell::new(Some(|storage: &mut CpuStorage, layout: &Layout| {
        outcome = Some(work(&mut F::all_mut(storage)?[span(layout)?]));
        Ok(())
    }))))?;
    outcome.ok_or_else(|| candle_core::Error::msg("candle skipped an update in place"))
}

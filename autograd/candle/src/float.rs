//! The element types that layers and optimizers compute with, and tensors as slices of them.

use std::cell::Cell;
use std::ops::Neg;

use candle_core::{
    CpuStorage, DType, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};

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
    ($float:ty, $variant:ident) => {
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

        impl sealed::Stored for $float {
            fn all_mut(storage: &mut CpuStorage) -> Result<&mut [Self]> {
                match storage {
                    CpuStorage::$variant(elements) => Ok(elements),
                    _ => bail!("expected elements of {:?}", DType::$variant),
                }
            }
        }
    };
}

float!(f32, F32);
float!(f64, F64);

/// Evaluates `$body` with `$float` as the [`Float`] of `$dtype`, which a weight's is.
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
pub(crate) fn elements<'a, F: Float>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [F]> {
    Ok(&F::cpu_storage_as_slice(storage)?[span(layout)?])
}

fn span(layout: &Layout) -> Result<std::ops::Range<usize>> {
    match layout.contiguous_offsets() {
        Some((start, end)) => Ok(start..end),
        None => bail!("expected a contiguous tensor"),
    }
}

/// Calls `work` with the elements of `tensor`, which are copied only if they are not contiguous.
pub(crate) fn read<F: Float, T>(tensor: &Tensor, work: impl FnOnce(&[F]) -> T) -> Result<T> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    Ok(work(elements(on_cpu(&storage)?, layout)?))
}

/// Calls `work` to change the elements of the contiguous `tensor` in place.
pub(crate) fn write<F: Float, T>(tensor: &Tensor, work: impl FnOnce(&mut [F]) -> T) -> Result<T> {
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

//! The arithmetic of reductions. It works on bytes, so that the algorithms are compiled only once.

use std::fmt;

use bytemuck::{Pod, bytes_of, pod_read_unaligned as read};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::element::ElementType;

/// How the members' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// The sum. Integers wrap around.
    Sum,
    /// The sum over the number of members. For integers it is rounded towards zero. Integers and `f16`
    /// are added in a wider type, so that they do not overflow.
    Mean,
    /// The least, or NaN if any is.
    Min,
    /// The greatest, or NaN if any is.
    Max,
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Min => "min",
            Self::Max => "max",
        })
    }
}

/// One reduction of one type. What travels between its first step and its last is a *partial* result.
#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    /// How many times wider than an element a partial result is.
    widening: usize,
    begin: fn(&[u8]) -> Vec<u8>,
    merge: fn(&mut [u8], &[u8]),
    finish: fn(Vec<u8>, usize) -> Vec<u8>,
    unify_nans: fn(&mut [u8]),
}

impl Reducer {
    pub(crate) fn new(element: ElementType, reduction: Reduction) -> Self {
        match element {
            ElementType::F32 => Self::of::<f32, f32>(reduction),
            ElementType::F64 => Self::of::<f64, f64>(reduction),
            ElementType::Bf16 => Self::of::<bf16, bf16>(reduction),
            ElementType::F16 => Self::of::<f16, f32>(reduction),
            ElementType::I8 => Self::of::<i8, i64>(reduction),
            ElementType::I16 => Self::of::<i16, i64>(reduction),
            ElementType::I32 => Self::of::<i32, i64>(reduction),
            ElementType::I64 => Self::of::<i64, i128>(reduction),
            ElementType::U8 => Self::of::<u8, u64>(reduction),
            ElementType::U16 => Self::of::<u16, u64>(reduction),
            ElementType::U32 => Self::of::<u32, u64>(reduction),
            ElementType::U64 => Self::of::<u64, u128>(reduction),
        }
    }

    /// `W` is the type in which a mean is added up.
    fn of<T: Number, W: Number + From<T> + Narrow<T>>(reduction: Reduction) -> Self {
        let plain = Self {
            widening: 1,
            begin: <[u8]>::to_vec,
            merge: |into, from| merge(into, from, T::add),
            finish: |partial, _| partial,
            unify_nans: |elements| update(elements, T::unify_nan),
        };
        match reduction {
            Reduction::Sum => plain,
            Reduction::Min => Self { merge: |into, from| merge(into, from, T::least), ..plain },
            Reduction::Max => Self { merge: |into, from| merge(into, from, T::greatest), ..plain },
            Reduction::Mean if size_of::<T>() == size_of::<W>() => Self {
                finish: |mut sums, members| {
                    update(&mut sums, |sum: T| sum.divide(members));
                    sums
                },
                ..plain
            },
            Reduction::Mean => Self {
                widening: size_of::<W>() / size_of::<T>(),
                begin: |elements| convert::<T, W>(elements, W::from),
                merge: |into, from| merge(into, from, W::add),
                finish: |sums, members| convert(&sums, |sum: W| sum.divide(members).narrow()),
                ..plain
            },
        }
    }

    /// The size of the partial result for `bytes` of elements.
    pub(crate) fn partial_bytes(&self, bytes: usize) -> usize {
        bytes.saturating_mul(self.widening)
    }

    /// The partial result of one member's `elements`.
    pub(crate) fn begin(&self, elements: &[u8]) -> Vec<u8> {
        (self.begin)(elements)
    }

    /// Adds one member's `elements` to `partial`.
    pub(crate) fn add(&self, partial: &mut [u8], elements: &[u8]) {
        match self.widening {
            1 => self.merge(partial, elements),
            _ => self.merge(partial, &self.begin(elements)),
        }
    }

    /// Adds one partial result to another. Either way round gives the same bits, but for those of a NaN.
    pub(crate) fn merge(&self, partial: &mut [u8], other: &[u8]) {
        (self.merge)(partial, other);
    }

    /// The elements of the result, once all `members` are in `partial`.
    pub(crate) fn finish(&self, partial: Vec<u8>, members: usize) -> Vec<u8> {
        (self.finish)(partial, members)
    }

    /// Gives all NaNs the same bits, which otherwise depend on the processor and the order of operands.
    pub(crate) fn unify_nans(&self, elements: &mut [u8]) {
        (self.unify_nans)(elements);
    }
}

fn merge<T: Pod>(into: &mut [u8], from: &[u8], combine: impl Fn(T, T) -> T) {
    let width = size_of::<T>();
    for (into, from) in into.chunks_exact_mut(width).zip(from.chunks_exact(width)) {
        into.copy_from_slice(bytes_of(&combine(read(into), read(from))));
    }
}

fn update<T: Pod>(elements: &mut [u8], change: impl Fn(T) -> T) {
    for element in elements.chunks_exact_mut(size_of::<T>()) {
        element.copy_from_slice(bytes_of(&change(read(element))));
    }
}

fn convert<A: Pod, B: Pod>(elements: &[u8], change: impl Fn(A) -> B) -> Vec<u8> {
    let elements = elements.chunks_exact(size_of::<A>());
    let mut converted = vec![0; elements.len() * size_of::<B>()];
    for (into, from) in converted.chunks_exact_mut(size_of::<B>()).zip(elements) {
        into.copy_from_slice(bytes_of(&change(read(from))));
    }
    converted
}

trait Number: Pod {
    fn add(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divide(self, members: usize) -> Self;
    fn unify_nan(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }

            fn divide(self, members: usize) -> Self {
                Self::try_from(members).map_or(0, |members| self / members)
            }

            fn unify_nan(self) -> Self {
                self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

macro_rules! floats {
    ($($type:ty: $computed_in:ty),*) => {$(
        impl Number for $type {
            fn add(self, other: Self) -> Self {
                (<$computed_in>::from(self) + <$computed_in>::from(other)).narrow()
            }

            // Two zeros are equal but for their signs, of which `|` keeps the minus and `&` the plus.
            fn least(self, other: Self) -> Self {
                let tie = Self::from_bits(self.to_bits() | other.to_bits());
                let least = if self < other || self.is_nan() { self } else { other };
                if self == other { tie } else { least }
            }

            fn greatest(self, other: Self) -> Self {
                let tie = Self::from_bits(self.to_bits() & other.to_bits());
                let greatest = if self > other || self.is_nan() { self } else { other };
                if self == other { tie } else { greatest }
            }

            fn divide(self, members: usize) -> Self {
                (<$computed_in>::from(self) / members as $computed_in).narrow()
            }

            fn unify_nan(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }
    )*};
}

floats!(f32: f32, f64: f64, bf16: f32, f16: f32);

/// The way back from the type that something was computed in.
trait Narrow<T> {
    fn narrow(self) -> T;
}

impl<T> Narrow<T> for T {
    fn narrow(self) -> T {
        self
    }
}

macro_rules! narrow {
    ($($wide:ty => $type:ty: $convert:expr),* $(,)?) => {$(
        impl Narrow<$type> for $wide {
            fn narrow(self) -> $type {
                $convert(self)
            }
        }
    )*};
}

// A mean lies between the least and the greatest, so it fits.
narrow!(
    f32 => bf16: bf16::from_f32,
    f32 => f16: f16::from_f32,
    i64 => i8: |mean| mean as i8,
    i64 => i16: |mean| mean as i16,
    i64 => i32: |mean| mean as i32,
    i128 => i64: |mean| mean as i64,
    u64 => u8: |mean| mean as u8,
    u64 => u16: |mean| mean as u16,
    u64 => u32: |mean| mean as u32,
    u128 => u64: |mean| mean as u64,
);

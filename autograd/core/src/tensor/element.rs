//! The types of a tensor's elements.

use gradwire_core::{Error, ErrorKind, Result, Width};

/// The type of a tensor's elements. They are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// An unsigned integer of 8 bits.
    U8 = 0,
    /// An unsigned integer of 32 bits.
    U32 = 1,
    /// A signed integer of 16 bits.
    I16 = 2,
    /// A signed integer of 32 bits.
    I32 = 3,
    /// A signed integer of 64 bits.
    I64 = 4,
    /// bfloat16: the upper half of an `f32`.
    BF16 = 5,
    /// An IEEE 754 float of 16 bits.
    F16 = 6,
    /// An IEEE 754 float of 32 bits.
    F32 = 7,
    /// An IEEE 754 float of 64 bits.
    F64 = 8,
    /// A float with 4 bits of exponent, 3 of mantissa and no infinities: PyTorch's `float8_e4m3fn`.
    F8E4M3 = 9,
}

impl ElementType {
    /// The number that stands for it on the wire. It never changes.
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The type that has `code`. Any other number fails with [`ErrorKind::Decode`].
    pub fn from_code(code: u8) -> Result<Self> {
        use ElementType::*;
        let all = [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3];
        let found = all.into_iter().find(|known| known.code() == code);
        found.ok_or_else(|| Error::new(ErrorKind::Decode, format!("{code} names no element type")))
    }

    /// The width of a [`Buffer`](gradwire_core::Buffer) of such elements, which aligns them on arrival.
    pub const fn width(self) -> Width {
        match self {
            Self::U8 | Self::F8E4M3 => Width::One,
            Self::I16 | Self::BF16 | Self::F16 => Width::Two,
            Self::U32 | Self::I32 | Self::F32 => Width::Four,
            Self::I64 | Self::F64 => Width::Eight,
        }
    }

    /// How many bytes one element takes.
    pub(super) const fn size(self) -> usize {
        self.width().bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_and_sizes_are_those_of_wire_version_1() {
        let known = (0..=u8::MAX).filter_map(|code| ElementType::from_code(code).ok());
        let known = Vec::from_iter(known.map(|it| format!("{}={it:?}/{}", it.code(), it.size())));
        assert_eq!(
            known.join(" "),
            "0=U8/1 1=U32/4 2=I16/2 3=I32/4 4=I64/8 5=BF16/2 6=F16/2 7=F32/4 8=F64/8 9=F8E4M3/1"
        );
    }
}

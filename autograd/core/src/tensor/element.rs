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
    /// A byte that is 0 or 1.
    Bool = 10,
    /// A signed integer of 8 bits.
    I8 = 11,
    /// An unsigned integer of 16 bits.
    U16 = 12,
    /// An unsigned integer of 64 bits.
    U64 = 13,
    /// A complex number: two `F16`s, the real part first.
    C32 = 14,
    /// Two `F32`s likewise.
    C64 = 15,
    /// Two `F64`s likewise.
    C128 = 16,
    /// PyTorch's `float8_e5m2`.
    F8E5M2 = 17,
    /// PyTorch's `float8_e4m3fnuz`.
    F8E4M3Fnuz = 18,
    /// PyTorch's `float8_e5m2fnuz`.
    F8E5M2Fnuz = 19,
    /// PyTorch's `float8_e8m0fnu`.
    F8E8M0 = 20,
    /// Two floats of 4 bits in a byte: PyTorch's `float4_e2m1fn_x2`.
    F4E2M1x2 = 21,
}

impl ElementType {
    /// The number that stands for it on the wire. It never changes.
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The type that has `code`. Any other number fails with [`ErrorKind::Decode`].
    pub fn from_code(code: u8) -> Result<Self> {
        use ElementType::*;
        let all = [
            U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3, Bool, I8, U16, U64, C32, C64,
            C128, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F4E2M1x2,
        ];
        let found = all.into_iter().find(|known| known.code() == code);
        found.ok_or_else(|| Error::new(ErrorKind::Decode, format!("{code} names no element type")))
    }

    /// The width of a [`Buffer`](gradwire_core::Buffer) of such elements, which aligns them on arrival.
    pub const fn width(self) -> Width {
        use ElementType::*;
        match self {
            U8 | I8 | Bool | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F8E8M0 | F4E2M1x2 => {
                Width::One
            }
            U16 | I16 | BF16 | F16 | C32 => Width::Two,
            U32 | I32 | F32 | C64 => Width::Four,
            U64 | I64 | F64 | C128 => Width::Eight,
        }
    }

    /// How many bytes one element takes.
    pub const fn size(self) -> usize {
        let parts = if matches!(self, Self::C32 | Self::C64 | Self::C128) { 2 } else { 1 };
        parts * self.width().bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_and_sizes_are_those_of_wire_version_2() {
        let known = (0..=u8::MAX).filter_map(|code| ElementType::from_code(code).ok());
        let known = Vec::from_iter(known.map(|it| format!("{}={it:?}/{}", it.code(), it.size())));
        assert_eq!(
            known.join(" "),
            "0=U8/1 1=U32/4 2=I16/2 3=I32/4 4=I64/8 5=BF16/2 6=F16/2 7=F32/4 8=F64/8 9=F8E4M3/1 \
             10=Bool/1 11=I8/1 12=U16/2 13=U64/8 14=C32/4 15=C64/8 16=C128/16 17=F8E5M2/1 \
             18=F8E4M3Fnuz/1 19=F8E5M2Fnuz/1 20=F8E8M0/1 21=F4E2M1x2/1"
        );
    }
}

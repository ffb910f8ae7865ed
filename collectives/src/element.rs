//! The types of number that a buffer may hold.

use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A type that collective operations work on: `f32`, `f64`, [`bf16`], [`f16`](struct@f16), and the
/// integers of 8 to 64 bits. It is sealed.
pub trait Element: Sealed + Pod + Send + Sync {}

mod sealed {
    pub trait Sealed {
        const TYPE: super::ElementType;
    }
}
use sealed::Sealed;

macro_rules! elements {
    ($($variant:ident: $type:ident),*) => {
        /// Names an [`Element`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum ElementType {
            $($variant),*
        }

        impl ElementType {
            pub(crate) fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($type)),*
                })
            }
        }

        $(
            impl Element for $type {}

            impl Sealed for $type {
                const TYPE: ElementType = ElementType::$variant;
            }
        )*
    };
}

elements!(
    F32: f32, F64: f64, Bf16: bf16, F16: f16,
    I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64
);

//! Turns a value into a payload, and back.
//!
//! The bytes are those that ciborium writes, except where it would lose something:
//!
//! - `Some(x)` is `x` alone, unless that could be read as `None`. Then the tag [`SOME`] comes first.
//! - An `f32` that is a signalling NaN keeps its bits.
//!
//! ciborium's own reader cannot be taught those. It also refuses long names, keys that are not text
//! in a flattened map, and `()` wherever serde buffers. So only its headers are used here.

mod access;
mod head;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Serialize, de, ser};

use self::reader::Reader;
use self::writer::Writer;
use super::{Read, Wire};
use crate::kernel::error::{Error, ErrorKind, Result};

/// How deeply arrays, maps and tags may nest inside a payload.
const MAX_NESTING: usize = 256;
/// How many `Some`s may surround one value. They are counted apart, since most take no bytes.
const MAX_OPTIONS: usize = 4 * MAX_NESTING;

/// The head of the tag whose number spells "Some".
const SOME: &[u8] = b"\xdaSome";
const SOME_TAG: u64 = u32::from_be_bytes(*b"Some") as u64;
const NULL: u8 = 0xf6;
const UNDEFINED: u8 = 0xf7;
const FLOAT_32: u8 = 0xfa;
const BREAK: u8 = 0xff;

/// The enum and the variants by which ciborium's `Value` and `tag` types show a tag to serde.
const TAG_ENUM: &str = "@@TAG@@";
const TAGGED: &str = "@@TAGGED@@";
const UNTAGGED: &str = "@@UNTAGGED@@";

pub(crate) type WriteFn<T> = fn(&T, &mut Vec<u8>) -> Result<()>;
pub(crate) type ReadFn<T> = fn(&[u8]) -> Result<T>;

pub(crate) fn write<T: Wire<M>, M>(value: &T, payload: &mut Vec<u8>) -> Result<()> {
    let written = super::writer(value).serialize(&mut Writer::new(payload));
    written.map_err(|fault| fault.in_writing(type_name::<T>()))
}

pub(crate) fn read<T: Wire<M>, M>(payload: &[u8]) -> Result<T> {
    match Reader::read_whole(payload) {
        Ok(Read(value, PhantomData::<M>)) => Ok(value),
        Err(fault) => Err(fault.in_reading("what arrived", type_name::<T>())),
    }
}

/// Encodes `value` as a call would, but into bytes that stand alone, to be stored.
///
/// It may hold [`Numbers`](super::Numbers), but no tensor and no reference. Inside another value's
/// `Serialize`, use [`Packed`](super::Packed) instead.
///
/// ```
/// # use gradwire_core::wire;
/// let bytes = wire::to_bytes(&Some(None::<u8>))?;
/// assert_eq!(wire::from_bytes::<Option<Option<u8>>>(&bytes)?, Some(None));
/// # Ok::<(), gradwire_core::Error>(())
/// ```
pub fn to_bytes<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let written = value.serialize(&mut Writer::new(&mut bytes));
    written.map(|()| bytes).map_err(|fault| fault.in_writing(type_name::<T>()))
}

/// Decodes what [`to_bytes`] gave, in this release or an earlier one.
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Reader::read_whole(bytes).map_err(|fault| fault.in_reading("what was stored", type_name::<T>()))
}

/// Why a value could not be written or read.
#[derive(Debug)]
enum Fault {
    Value(Box<str>),
    Malformed,
    TooDeep { limit: usize },
}

impl Fault {
    fn in_writing(self, type_name: &str) -> Error {
        self.into_error(ErrorKind::Encode, format_args!("cannot encode `{type_name}`"))
    }

    fn in_reading(self, source: &str, type_name: &str) -> Error {
        self.into_error(ErrorKind::Decode, format_args!("{source} does not fit `{type_name}`"))
    }

    fn into_error(self, kind: ErrorKind, about: fmt::Arguments<'_>) -> Error {
        match self {
            Self::TooDeep { .. } => Error::new(ErrorKind::LimitExceeded, self.to_string()),
            _ => Error::new(kind, format!("{about}: {self}")),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(cause) => f.write_str(cause),
            Self::Malformed => f.write_str("the payload is malformed"),
            Self::TooDeep { limit } => write!(f, "the payload passes the nesting limit of {limit}"),
        }
    }
}

impl std::error::Error for Fault {}

impl ser::Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Value(cause.to_string().into())
    }
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Value(cause.to_string().into())
    }
}

/// Counts levels up to `LIMIT`. The writer counts as the reader does, so what is written can be read.
#[derive(Default)]
struct Depth<const LIMIT: usize>(usize);

impl<const LIMIT: usize> Depth<LIMIT> {
    #[inline]
    fn enter(&mut self) -> Result<(), Fault> {
        if self.0 == LIMIT {
            return Err(Fault::TooDeep { limit: LIMIT });
        }
        self.0 += 1;
        Ok(())
    }

    #[inline]
    fn leave(&mut self, levels: usize) {
        self.0 -= levels;
    }
}

/// Whether widening `value` to an `f64` would change it.
#[inline]
fn is_signalling(value: f32) -> bool {
    const QUIET: u32 = 1 << 22;
    value.is_nan() && value.to_bits() & QUIET == 0
}

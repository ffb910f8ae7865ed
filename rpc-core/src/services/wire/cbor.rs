//! Turns a value into a payload, and back.

use std::any::type_name;

use super::{Read, Wire, writer};
use crate::kernel::error::{Error, ErrorKind, Result};

/// How deeply ciborium lets values nest inside a payload.
const MAX_NESTING: usize = 256;
/// How long a name in a payload may be. Other text and bytes are read in pieces of this size.
const SCRATCH_BYTES: usize = 4096;

pub(crate) type WriteFn<T> = fn(&T, &mut Vec<u8>) -> Result<()>;
pub(crate) type ReadFn<T> = fn(&[u8]) -> Result<T>;

pub(crate) fn write<T: Wire<M>, M>(value: &T, payload: &mut Vec<u8>) -> Result<()> {
    ciborium::into_writer(&writer(value), payload).map_err(|error| {
        let cause = match error {
            ciborium::ser::Error::Value(cause) => cause,
            ciborium::ser::Error::Io(cause) => cause.to_string(),
        };
        Error::new(ErrorKind::Encode, format!("cannot encode `{}`: {cause}", type_name::<T>()))
    })
}

pub(crate) fn read<T: Wire<M>, M>(mut payload: &[u8]) -> Result<T> {
    use ciborium::de::Error as Cbor;
    // Clearing all of the scratch space would cost more than decoding most payloads does.
    let (mut small, mut large);
    let scratch: &mut [u8] = if payload.len() <= 128 {
        small = [0; 128];
        &mut small
    } else {
        large = [0; SCRATCH_BYTES];
        &mut large
    };
    let cause = match ciborium::de::from_reader_with_buffer(&mut payload, scratch) {
        Ok(Read(value, std::marker::PhantomData::<M>)) if payload.is_empty() => return Ok(value),
        Ok(_) => "there is more than that".to_owned(),
        Err(Cbor::Semantic(_, cause)) => cause,
        Err(Cbor::Io(_) | Cbor::Syntax(_)) => "the payload is malformed".to_owned(),
        Err(Cbor::RecursionLimitExceeded) => {
            let message = format!("the payload passes the nesting limit of {MAX_NESTING}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    };
    let message = format!("what arrived does not fit `{}`: {cause}", type_name::<T>());
    Err(Error::new(ErrorKind::Decode, message))
}

//! A value that has been encoded apart, to travel inside another.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::{ByteBuf, Bytes};

use super::{Wire, adopt, attach, cbor, coding};
use crate::kernel::buffer::Buffer;
use crate::kernel::error::Result;
use crate::kernel::message::Message;

/// An encoded value of any type, tensors included, that can be passed on without being understood.
///
/// It cannot hold a reference, and its tensors leave their gradient graph behind. Clones share the tensors.
///
/// ```
/// # use gradwire_core::wire::Packed;
/// let packed = Packed::new(&(7u32, "seven".to_owned()))?;
/// let (number, name): (u32, String) = packed.unpack()?;
/// assert_eq!((number, name.as_str()), (7, "seven"));
/// # Ok::<(), gradwire_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packed {
    payload: Vec<u8>,
    buffers: Vec<Buffer>,
}

impl Packed {
    /// Encodes `value`. This may be done while another value is being encoded.
    pub fn new<T: Wire<M>, M>(value: &T) -> Result<Self> {
        let message = coding::encode(None, |payload| cbor::write(value, payload))?.value;
        Ok(Self {
            payload: message.payload,
            buffers: message.buffers.into_iter().map(Buffer::into_shared).collect(),
        })
    }

    /// How many bytes it keeps.
    pub(crate) fn size(&self) -> usize {
        self.payload.len()
            + self.buffers.iter().map(|buffer| buffer.as_bytes().len()).sum::<usize>()
    }

    /// Decodes it. This may be done while another value is being decoded.
    pub fn unpack<T: Wire<M>, M>(self) -> Result<T> {
        let mut message =
            Message { payload: self.payload, buffers: self.buffers, ..Message::default() };
        Ok(coding::decode(None, cbor::read::<T, M>, &mut message)?.value)
    }
}

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let indices = self.buffers.iter().map(|buffer| attach(None, || Ok(buffer.clone())));
        let indices: Vec<u32> = indices.collect::<Result<_>>().map_err(ser::Error::custom)?;
        (Bytes::new(&self.payload), indices).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (payload, indices): (ByteBuf, Vec<u32>) = Deserialize::deserialize(deserializer)?;
        let buffers =
            indices.into_iter().map(|index| adopt(index, |buffer| Ok(buffer.into_shared())));
        let buffers = buffers.collect::<Result<_>>().map_err(de::Error::custom)?;
        Ok(Self { payload: payload.into_vec(), buffers })
    }
}

//! A vector of numbers that travels as one buffer.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{adopt, attach};
use crate::kernel::buffer::{Buffer, Width};

/// Fewer bytes than this go into the payload, so that a message may have any number of short vectors.
const LEAST_BUFFER_BYTES: usize = 1024;

/// A `Vec` of numbers that costs what a tensor costs to send.
///
/// serde encodes a plain `Vec<u8>` or `Vec<f32>` one element at a time. This is sent from where it
/// lies, and received into the allocation that [`into_vec`](Self::into_vec) gives. It can be an
/// argument, a result, a field of your own type with no attribute, or part of a checkpoint's state.
///
/// `T` is any integer or float, or another [`Pod`] type, and both ends must name the same one.
/// 128-bit integers are copied once on arrival. Clones share their elements. A plain `Vec<T>` that
/// was sent or saved can be read as `Numbers<T>`, and in formats such as JSON the two are alike.
///
/// ```
/// use gradwire_core::RemoteFn;
/// use gradwire_core::wire::Numbers;
///
/// const MEAN: RemoteFn<Numbers<f32>, f32> = RemoteFn::new("mean");
///
/// let samples = Numbers::from(vec![0.5f32; 1 << 20]);
/// assert_eq!((samples.len(), samples[7]), (1 << 20, 0.5));
/// let samples: Vec<f32> = samples.into_vec();
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Numbers<T>(Arc<Vec<T>>);

impl<T: Clone> Numbers<T> {
    /// The elements. They are copied only if a clone, or a message on its way, still shares them.
    pub fn into_vec(self) -> Vec<T> {
        Arc::unwrap_or_clone(self.0)
    }
}

impl<T> From<Vec<T>> for Numbers<T> {
    fn from(elements: Vec<T>) -> Self {
        Self(Arc::new(elements))
    }
}

impl<T> FromIterator<T> for Numbers<T> {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Vec::from_iter(elements).into()
    }
}

impl<T> Default for Numbers<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T> Deref for Numbers<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: fmt::Debug> fmt::Debug for Numbers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Without its module's path, which differs between programs.
fn element_name<T>() -> &'static str {
    let name = type_name::<T>();
    name.rsplit_once("::").map_or(name, |(_, name)| name)
}

/// Keeps the elements alive for a message.
struct Lent<T>(Arc<Vec<T>>);

impl<T: Pod> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// A map of one key, from the name of the element type to a buffer's index or to the bytes themselves.
impl<T: Pod + Serialize + Send + Sync> Serialize for Numbers<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        let lend = || {
            let width = Width::from_bytes(align_of::<T>()).unwrap_or(Width::Eight);
            Ok(Buffer::from_bytes(Bytes::from_owner(Lent(self.0.clone())), width))
        };
        // Attaching fails only where there is no message, as in a checkpoint.
        if bytes.len() >= LEAST_BUFFER_BYTES
            && let Ok(index) = attach(None, lend)
        {
            return serializer.collect_map([(element_name::<T>(), index)]);
        }
        serializer.collect_map([(element_name::<T>(), serde_bytes::Bytes::new(bytes))])
    }
}

impl<'de, T: Pod + Deserialize<'de> + Send + Sync> Deserialize<'de> for Numbers<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Whole(PhantomData))
    }
}

/// Reads the map, or a plain sequence.
struct Whole<T>(PhantomData<T>);

impl<'de, T: Pod + Deserialize<'de> + Send + Sync> Visitor<'de> for Whole<T> {
    type Value = Numbers<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "numbers of type `{}`", element_name::<T>())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<Numbers<T>, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(elements)).map(Numbers::from)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Numbers<T>, A::Error> {
        match map.next_key::<smol_str::SmolStr>()? {
            Some(name) if name == element_name::<T>() => map.next_value_seed(Contents(PhantomData)),
            Some(name) => Err(de::Error::invalid_type(de::Unexpected::Other(&name), &self)),
            None => Err(de::Error::invalid_length(0, &self)),
        }
    }
}

/// Reads the map's value.
struct Contents<T>(PhantomData<T>);

impl<'de, T: Pod + Send + Sync> DeserializeSeed<'de> for Contents<T> {
    type Value = Numbers<T>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Numbers<T>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<T: Pod + Send + Sync> Visitor<'_> for Contents<T> {
    type Value = Numbers<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer's index, or the bytes of whole `{}`s", element_name::<T>())
    }

    fn visit_u64<E: de::Error>(self, index: u64) -> Result<Numbers<T>, E> {
        let index = u32::try_from(index).map_err(E::custom)?;
        adopt(index, |buffer| buffer.into_vec().map(Numbers::from)).map_err(E::custom)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Numbers<T>, E> {
        if bytes.len().checked_rem(size_of::<T>()) != Some(0) {
            return Err(E::invalid_length(bytes.len(), &self));
        }
        Ok(bytemuck::pod_collect_to_vec(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Packed, cbor, coding, from_bytes, to_bytes};
    use super::*;
    use crate::kernel::error::Result;

    #[test]
    fn elements_are_neither_encoded_nor_copied() -> Result<()> {
        let sent = Numbers::from_iter((0..100_000).map(|n| n as f32));
        let mut message = coding::encode(None, |payload| cbor::write(&sent, payload))?.value;
        assert_eq!(message.payload, b"\xa1\x63f32\x00");
        assert_eq!(message.buffers[0].as_bytes().as_ptr(), sent.as_ptr().cast());

        let mut arrived = Buffer::zeroed(400_000, message.buffers[0].width())?;
        arrived.as_mut_bytes().copy_from_slice(message.buffers[0].as_bytes());
        let place = arrived.as_bytes().as_ptr();
        message.buffers = vec![arrived];
        let received =
            coding::decode(None, cbor::read::<Numbers<f32>, _>, &mut message)?.value.into_vec();
        assert_eq!((received.as_ptr().cast(), &received[..]), (place, &sent[..]));
        Ok(())
    }

    #[test]
    fn every_number_type_travels_and_is_stored_at_every_length() -> Result<()> {
        macro_rules! check {
            ($($number:ty)*) => {$(for length in [0, 1, 5000] {
                let sent = Numbers::from_iter((0..length).map(|n: usize| (n * 7) as $number));
                assert_eq!(Packed::new(&sent)?.unpack::<Numbers<$number>, _>()?, sent);
                let stored = to_bytes(&sent)?;
                assert!(stored.len() <= size_of_val(&*sent) + 12);
                assert_eq!(from_bytes::<Numbers<$number>>(&stored)?, sent);
            })*};
        }
        check!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
        Ok(())
    }

    #[test]
    fn another_element_type_is_refused_and_leaves_the_buffer() -> Result<()> {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        #[serde(untagged)]
        enum Column {
            Counts(Numbers<u32>),
            Weights(Numbers<f32>),
        }
        for length in [1, 5000] {
            let sent = Column::Weights(vec![1.0; length].into());
            let packed = Packed::new(&sent)?;
            let refusal = packed.clone().unpack::<Numbers<u32>, _>().unwrap_err().to_string();
            assert!(refusal.contains("f32, expected numbers of type `u32`"), "{refusal}");
            assert_eq!(packed.unpack::<Column, _>()?, sent);
        }
        assert!(from_bytes::<Numbers<u16>>(b"\xa1\x63u16\x41\x00").is_err());
        assert!(from_bytes::<Numbers<u16>>(b"\xa1\x63u16\x00").is_err());
        Ok(())
    }

    #[test]
    fn short_vectors_take_no_buffer_and_plain_ones_are_read() -> Result<()> {
        let short = Numbers::from(vec![1u16, 2]);
        assert!(
            coding::encode(None, |payload| cbor::write(&short, payload))?.value.buffers.is_empty()
        );
        assert_eq!(from_bytes::<Numbers<u16>>(&to_bytes(&vec![1u16, 2])?)?, short);
        assert_eq!(serde_json::to_string(&short).unwrap(), "[1,2]");
        assert_eq!(serde_json::from_str::<Numbers<u16>>("[1,2]").unwrap(), short);
        Ok(())
    }
}

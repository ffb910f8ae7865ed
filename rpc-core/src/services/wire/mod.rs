//! How values become messages: any serde type, with tensors and references anywhere inside.
//!
//! A type from another crate that lacks serde, such as candle's `Tensor`, implements [`Foreign`].
//! It can then be an argument or a result as it is, or inside tuples, `Vec`s, `Option`s and maps. As a
//! field of your own type it needs `#[serde(with = "gradwire::wire")]`.
//!
//! # Large data
//!
//! serde encodes a plain `Vec<u8>` or `Vec<f32>` one element at a time. Send a large one as
//! [`Numbers`], which stays out of the serializer as a tensor does. A type of your own can do the
//! same: its `Serialize` [`attach`]es a [`Buffer`](crate::Buffer) and writes its index, and its
//! `Deserialize` [`adopt`]s that buffer.
//!
//! # What arrives
//!
//! A value arrives as it was sent, down to `Some(None)` and the bits of a NaN. One that nests more
//! than 256 levels deep is refused before it is sent.
//!
//! serde buffers what is inside a `flatten`ed field or an `untagged` or `tag`ged enum, and has limits
//! of its own there. 128-bit integers fail to decode, and so do types that have a separate form for
//! text, such as `IpAddr`. An `untagged` value becomes the first variant that fits it, and `()` and
//! `None` fit each other.

pub(crate) mod cbor;
pub(crate) mod coding;
mod containers;
mod numbers;
mod packed;
pub(crate) mod value;

use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use cbor::{from_bytes, to_bytes};
pub use coding::{adopt, attach};
pub use numbers::Numbers;
pub use packed::Packed;

/// A type that can be sent: a serde type, or a [`Foreign`] one. Implement those, not this.
///
/// `M` only keeps the two apart, and is always inferred. The methods are not part of the public API.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent to another worker",
    note = "derive `Serialize` and `Deserialize`, or keep it on its worker with `RemoteFn::opaque`"
)]
pub trait Wire<M>: Sized + Send + 'static {
    #[doc(hidden)]
    fn serialize_wire<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;

    #[doc(hidden)]
    fn deserialize_wire<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

/// serde for a type that does not have it.
///
/// `Marker` is any type of the implementing crate. It lets that crate implement this trait for a
/// type of a third.
pub trait Foreign<Marker>: Sized + Send + 'static {
    /// As [`Serialize::serialize`].
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;

    /// As [`Deserialize::deserialize`].
    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

/// The marker of [`Wire`] for serde types.
#[derive(Debug)]
pub enum Plain {}

/// The marker of [`Wire`] for types that are [`Foreign<M>`].
#[derive(Debug)]
pub struct Via<M>(PhantomData<M>);

impl<T: Serialize + DeserializeOwned + Send + 'static> Wire<Plain> for T {
    fn serialize_wire<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize(serializer)
    }

    fn deserialize_wire<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer)
    }
}

impl<T: Foreign<M>, M> Wire<Via<M>> for T {
    fn serialize_wire<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Foreign::serialize(self, serializer)
    }

    fn deserialize_wire<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Foreign::deserialize(deserializer)
    }
}

/// Serializes a field marked `#[serde(with = "gradwire::wire")]`.
pub fn serialize<T: Wire<M>, M, S: Serializer>(
    value: &T,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    value.serialize_wire(serializer)
}

/// Deserializes a field marked `#[serde(with = "gradwire::wire")]`.
pub fn deserialize<'de, T: Wire<M>, M, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::deserialize_wire(deserializer)
}

struct Writer<'a, T, M>(&'a T, PhantomData<M>);

fn writer<T: Wire<M>, M>(value: &T) -> Writer<'_, T, M> {
    Writer(value, PhantomData)
}

impl<T: Wire<M>, M> Serialize for Writer<'_, T, M> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize_wire(serializer)
    }
}

struct Read<T, M>(T, PhantomData<M>);

impl<'de, T: Wire<M>, M> Deserialize<'de> for Read<T, M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize_wire(deserializer).map(|value| Self(value, PhantomData))
    }
}

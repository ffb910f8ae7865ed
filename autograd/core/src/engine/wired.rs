//! Any engine's tensor as a serde type.

use std::fmt;
use std::ops::Deref;

use gradwire_core::wire::Foreign;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::interface::Engine;

/// A tensor as a serde type, for code that is written for any engine.
pub struct Wired<E: Engine>(pub E::Tensor);

impl<E: Engine> Clone for Wired<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Engine<Tensor: fmt::Debug>> fmt::Debug for Wired<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: Engine> Deref for Wired<E> {
    type Target = E::Tensor;

    fn deref(&self) -> &E::Tensor {
        &self.0
    }
}

impl<E: Engine> Serialize for Wired<E> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        <E::Tensor as Foreign<E>>::serialize(&self.0, serializer)
    }
}

impl<'de, E: Engine> Deserialize<'de> for Wired<E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <E::Tensor as Foreign<E>>::deserialize(deserializer).map(Self)
    }
}

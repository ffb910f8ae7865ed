//! Bytes that travel as a tensor's elements do, for cases that care about size alone.

use std::fmt;

use gradwire_core::{Buffer, wire};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

/// Clones share their bytes.
#[derive(Clone)]
pub(super) struct Blob(Buffer);

impl Blob {
    /// Bytes that differ with `seed`, and repeat at no power of two.
    pub(super) fn new(size: usize, seed: u64) -> Self {
        const PERIOD: usize = 4099;
        let mut period = vec![0; PERIOD];
        fastrand::Rng::with_seed(seed).fill(&mut period);
        let mut bytes = period.repeat(size.div_ceil(PERIOD));
        bytes.truncate(size);
        Self::shared(Buffer::from_vec(bytes))
    }

    fn shared(buffer: Buffer) -> Self {
        let width = buffer.width();
        Self(Buffer::from_bytes(buffer.into_bytes(), width))
    }

    pub(super) fn len(&self) -> usize {
        self.0.as_bytes().len()
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes() == other.0.as_bytes()
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {:?}", self.len(), &self.0.as_bytes()[..self.len().min(4)])
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = wire::attach(None, || Ok(self.0.clone())).map_err(ser::Error::custom)?;
        index.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = u32::deserialize(deserializer)?;
        wire::adopt(index, |buffer| Ok(Self::shared(buffer))).map_err(de::Error::custom)
    }
}

//! An item in its encoded form, and how it travels inside a batch.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use crate::kernel::buffer::Buffer;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::Message;
use crate::services::wire::{adopt, attach};

/// Unlike a `Packed` it may name references, and its tensors are not copied when they arrive.
#[derive(Clone, Default)]
pub(super) struct Item {
    payload: Bytes,
    buffers: Vec<Buffer>,
}

impl Item {
    /// Clones share the message's memory.
    pub(super) fn shared(message: Message) -> Self {
        let buffers = message.buffers.into_iter().map(Buffer::into_shared).collect();
        Self { payload: message.payload.into(), buffers }
    }

    pub(super) fn into_message(self) -> Message {
        Message { payload: self.payload.into(), buffers: self.buffers, ..Message::default() }
    }

    pub(super) fn buffers(&self) -> usize {
        self.buffers.len()
    }

    /// No less than it adds to a message.
    pub(super) fn size(&self) -> usize {
        const FRAMING: usize = 16;
        const INDEX: usize = 5;
        let buffers = self.buffers.iter().map(|buffer| INDEX + buffer.as_bytes().len());
        FRAMING + self.payload.len() + buffers.sum::<usize>()
    }
}

impl Serialize for Item {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let indices = self.buffers.iter().map(|buffer| attach(None, || Ok(buffer.clone())));
        let indices: Vec<u32> = indices.collect::<Result<_>>().map_err(ser::Error::custom)?;
        (serde_bytes::Bytes::new(&self.payload), indices).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (payload, indices): (ByteBuf, Vec<u32>) = Deserialize::deserialize(deserializer)?;
        let buffers = indices.into_iter().map(take_buffer).collect::<Result<_>>();
        let buffers = buffers.map_err(de::Error::custom)?;
        Ok(Self { payload: payload.into_vec().into(), buffers })
    }
}

/// `adopt` keeps a clone of what it makes, which for a bare buffer would be a copy.
fn take_buffer(index: u32) -> Result<Buffer> {
    let slot = adopt(index, |buffer| Ok(Rc::new(Cell::new(Some(buffer)))))?;
    slot.take().ok_or_else(|| Error::new(ErrorKind::Decode, "two items name one buffer"))
}

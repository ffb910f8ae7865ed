//! What travels: notes in CBOR, each after its length, and the bytes of a message after its outline.

use std::fmt::Display;
use std::future::poll_fn;
use std::io::IoSlice;

use gradwire_core::link::{Connection, MAX_SEND_BYTES};
use gradwire_core::{
    Buffer, Contact, Error, ErrorKind, Headers, Limits, Message, MessageKind, Result, Width,
    WorkerInfo,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_NOTE_BYTES: usize = 8 << 20;

/// The first note on a connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Opening {
    pub(crate) group: String,
    pub(crate) from: Contact,
    /// Whom the caller expects, unless it is asking who is there.
    pub(crate) to: Option<WorkerInfo>,
    pub(crate) purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    Introduction,
    Lifeline,
    Call { control: bool },
}

/// The sizes of a message's parts, so that they can be checked before they are allocated.
#[derive(Serialize, Deserialize)]
struct Outline {
    kind: String,
    headers: Vec<u8>,
    payload: usize,
    /// The length and the width of each.
    buffers: Vec<(usize, usize)>,
}

pub(crate) struct Wire(pub(crate) Box<dyn Connection>);

pub(crate) fn broken(cause: impl Display) -> Error {
    Error::new(ErrorKind::Connection, format!("the connection failed: {cause}"))
}

impl Wire {
    pub(crate) async fn send<T: Serialize>(&mut self, note: &T) -> Result<()> {
        let mut bytes = vec![0; 8];
        ciborium::into_writer(note, &mut bytes).map_err(broken)?;
        let length = bytes.len() as u64 - 8;
        bytes[..8].copy_from_slice(&length.to_le_bytes());
        self.write(&bytes).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut length = [0; 8];
        self.read(&mut length).await?;
        let length = usize::try_from(u64::from_le_bytes(length)).ok();
        let length = length.filter(|length| *length <= MAX_NOTE_BYTES);
        let mut bytes = vec![0; length.ok_or_else(|| broken("a note is too long"))?];
        self.read(&mut bytes).await?;
        ciborium::from_reader(&bytes[..]).map_err(broken)
    }

    pub(crate) async fn send_message(&mut self, message: &Message) -> Result<()> {
        let describe = |buffer: &Buffer| (buffer.as_bytes().len(), buffer.width().bytes());
        let outline = Outline {
            kind: message.kind.as_str().to_owned(),
            headers: message.headers.as_bytes().to_vec(),
            payload: message.payload.len(),
            buffers: message.buffers.iter().map(describe).collect(),
        };
        self.send(&outline).await?;
        self.write(&message.payload).await?;
        for buffer in &message.buffers {
            self.write(buffer.as_bytes()).await?;
        }
        Ok(())
    }

    pub(crate) async fn receive_message(&mut self, limits: &Limits) -> Result<Message> {
        let Outline { kind, headers, payload, buffers } = self.receive().await?;
        let size = buffers.iter().fold(payload, |size, (length, _)| size.saturating_add(*length));
        limits.check_sizes(size, buffers.len())?;
        let mut message = Message::new(MessageKind::new(&kind));
        message.headers = Headers::from_bytes(&headers)?;
        message.payload = vec![0; payload];
        self.read(&mut message.payload).await?;
        for (length, width) in buffers {
            let width = Width::from_bytes(width).ok_or_else(|| broken("no such width"))?;
            let mut buffer = Buffer::zeroed(length, width)?;
            self.read(buffer.as_mut_bytes()).await?;
            message.buffers.push(buffer);
        }
        Ok(message)
    }

    /// Ends when the peer hangs up.
    pub(crate) async fn hung_up(&mut self) {
        let _ = self.read(&mut [0]).await;
    }

    async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let piece = [IoSlice::new(&bytes[..bytes.len().min(MAX_SEND_BYTES)])];
            bytes = &bytes[poll_fn(|cx| self.0.poll_send(cx, &piece)).await.map_err(broken)?..];
        }
        Ok(())
    }

    async fn read(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            match poll_fn(|cx| self.0.poll_recv(cx, into)).await.map_err(broken)? {
                0 => return Err(broken("the peer hung up")),
                count => into = &mut into[count..],
            }
        }
        Ok(())
    }
}

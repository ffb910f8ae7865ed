//! The first four frames of a connection: versions, proof of the key in both directions, and who is who.
//!
//! The dialler proves the key first, so a stranger who connects gets nothing to guess it from, and
//! nothing is decoded until its proof has been checked.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::time::Duration;

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::{Connection, FrameHeader, FrameType};
use crate::kernel::agent::AgentConfig;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation};
use crate::kernel::key::Key;
use crate::kernel::settings::Limits;

/// The version of the wire format. Workers of different versions refuse each other.
pub const PROTOCOL_VERSION: u16 = 2;

const MAGIC: &[u8; 8] = b"gradwire";
const NONCE_BYTES: usize = 32;
const PROOF_BYTES: usize = 32;
const MAX_STEP_BYTES: usize = 64 << 10;

/// What each end tells the other, once it has proved the key.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub(super) contact: Contact,
    pub(super) group: String,
    pub(super) credit_bytes: usize,
    pub(super) silence_limit: Duration,
    /// Whom the dialler wants. With none it only asks who is there, and no link is made.
    pub(super) wanted: Option<Incarnation>,
    /// The additions to this version that the sender understands. Unknown ones are ignored.
    features: Vec<String>,
    /// How long its receiver waited for it.
    #[serde(skip)]
    pub(super) round_trip: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    Welcome(Introduction),
    /// Another worker listens here now.
    SomeoneElse,
    Leaving(Option<Error>),
    Refused(Error),
}

/// The steps common to both ends. `Connection` errors are worth another attempt, `Refused` ones are not.
pub(super) struct Handshake<'a> {
    connection: &'a mut dyn Connection,
    key: Option<&'a Key>,
    /// Both greetings, the dialler's first. Every proof covers them.
    transcript: Vec<u8>,
    is_dialler: bool,
}

impl Introduction {
    pub(super) fn new(config: &AgentConfig, contact: Contact, wanted: Option<Incarnation>) -> Self {
        let (credit_bytes, silence_limit) = (config.limits.credit_bytes, config.silence_limit);
        Self {
            contact,
            group: config.group.clone(),
            credit_bytes,
            silence_limit,
            wanted,
            features: Vec::new(),
            round_trip: Duration::ZERO,
        }
    }

    pub(super) fn check(&self, config: &AgentConfig) -> Result<()> {
        let (theirs, ours) = (&self.contact.worker, &config.worker);
        if self.group != config.group {
            let (their_group, our_group) = (&self.group, &config.group);
            return Err(refused(format!(
                "{theirs} is of the group {their_group:?}, and {ours} of another group, {our_group:?}"
            )));
        }
        if self.credit_bytes < Limits::MIN_CREDIT_BYTES {
            return Err(refused(format!("{theirs} gives too little credit")));
        }
        Ok(())
    }
}

impl<'a> Handshake<'a> {
    /// Exchanges greetings, from which both ends can tell if their versions or their use of a key differ.
    pub(super) async fn greet(
        connection: &'a mut dyn Connection,
        config: &'a AgentConfig,
        is_dialler: bool,
    ) -> Result<Self> {
        let mut this =
            Self { connection, key: config.key.as_ref(), transcript: Vec::new(), is_dialler };
        let mut nonce = [0; NONCE_BYTES];
        config.runtime.fill_random(&mut nonce).map_err(broken)?;
        let ours =
            [MAGIC, &PROTOCOL_VERSION.to_le_bytes()[..], &[u8::from(this.key.is_some())], &nonce]
                .concat();
        if is_dialler {
            this.send(&ours).await?;
        }
        let theirs = this.receive().await?;
        let (version, rest) =
            theirs.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(foreign)?;
        if !is_dialler {
            this.send(&ours).await?;
        }
        let version = u16::from_le_bytes(*version);
        let mismatch = match (rest, this.key) {
            _ if version != PROTOCOL_VERSION => {
                format!(
                    "the peer speaks protocol version {version}, and this worker version {PROTOCOL_VERSION}"
                )
            }
            _ if rest.len() != 1 + NONCE_BYTES => return Err(foreign()),
            ([0, ..], Some(_)) => "this worker requires a key, and the peer has no key".to_owned(),
            ([1, ..], None) => {
                "the peer requires a key, and this worker has no key: set `GRADWIRE_KEY`".to_owned()
            }
            _ => {
                this.transcript = if is_dialler { [ours, theirs] } else { [theirs, ours] }.concat();
                return Ok(this);
            }
        };
        Err(refused(mismatch))
    }

    /// Sends `value` with a proof of the key.
    pub(super) async fn tell(&mut self, value: &impl Serialize) -> Result<()> {
        let mut text = Vec::new();
        ciborium::into_writer(value, &mut text).map_err(|error| broken(io::Error::other(error)))?;
        let proof = self.proof(self.is_dialler, &text)?.finalize().into_bytes();
        self.send(&[&proof[..], &text].concat()).await
    }

    /// Receives a value, if its proof is right. If not, the dialler is told so with an empty frame.
    pub(super) async fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let body = self.receive().await?;
        let (proof, text) = body.split_at_checked(PROOF_BYTES).unwrap_or_default();
        if self.proof(!self.is_dialler, text)?.verify_slice(proof).is_err() {
            if !self.is_dialler {
                self.send(&[]).await?;
            }
            return Err(refused("wrong key: the peer's key is not this worker's"));
        }
        ciborium::from_reader(text).map_err(|_| refused("the peer's introduction is malformed"))
    }

    fn proof(&self, by_dialler: bool, text: &[u8]) -> Result<Hmac<Sha256>> {
        let mac = Hmac::new_from_slice(self.key.map_or(&[], Key::expose));
        let mac: Hmac<Sha256> = mac.map_err(|_| Error::invalid("the key cannot be used"))?;
        Ok(mac
            .chain_update([u8::from(by_dialler)])
            .chain_update(&self.transcript)
            .chain_update(text))
    }

    async fn send(&mut self, body: &[u8]) -> Result<()> {
        let mut frame = Vec::new();
        FrameHeader::new(FrameType::Handshake, 0, body.len()).write(&mut frame);
        frame.extend_from_slice(body);
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let sent = poll_fn(|cx| self.connection.poll_send(cx, &[IoSlice::new(rest)]))
                .await
                .map_err(broken)?;
            rest = rest
                .get(sent..)
                .filter(|_| sent > 0)
                .ok_or_else(|| broken(io::ErrorKind::WriteZero.into()))?;
        }
        poll_fn(|cx| self.connection.poll_flush(cx)).await.map_err(broken)
    }

    async fn receive(&mut self) -> Result<Vec<u8>> {
        let mut header = [0; FrameHeader::BYTES];
        self.receive_exactly(&mut header).await?;
        let fits = |header: &FrameHeader| {
            header.frame_type == FrameType::Handshake && header.body_length <= MAX_STEP_BYTES
        };
        let mut body =
            vec![0; FrameHeader::parse(&header).filter(fits).ok_or_else(foreign)?.body_length];
        self.receive_exactly(&mut body).await?;
        Ok(body)
    }

    async fn receive_exactly(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let received =
                poll_fn(|cx| self.connection.poll_recv(cx, into)).await.map_err(broken)?;
            let rest = into.get_mut(received..).filter(|_| received > 0);
            into = rest.ok_or_else(|| broken(io::ErrorKind::UnexpectedEof.into()))?;
        }
        Ok(())
    }
}

pub(super) fn refused(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Refused, why)
}

fn foreign() -> Error {
    refused("the peer does not speak gradwire's protocol")
}

fn broken(cause: io::Error) -> Error {
    // That is how a transport with authentication of its own, such as TLS, turns a peer away.
    if cause.kind() == io::ErrorKind::PermissionDenied {
        return refused(cause.to_string());
    }
    Error::new(ErrorKind::Connection, format!("the connection broke during its handshake: {cause}"))
}

#[cfg(test)]
mod tests;

//! How a message names its context and its edges. Integers are little-endian.
//!
//! The context header is its serial (`u64`), then the opener's incarnation (`u64`), rank (`u32`) and
//! name. The edge header is the serial of the first edge (`u64`), then the index of each edge's
//! buffer (`u32`); serials count up from the first.

use std::sync::Arc;

use gradwire_core::{Error, ErrorKind, HeaderId, Incarnation, Message, Result, WorkerInfo};
use smallvec::SmallVec;

use super::tape::{Recorded, Tape};
use crate::engine::{Engine, Incoming, Outgoing};
use crate::ids::{ContextSerial, Edge, EdgeSerial};

const CONTEXT: HeaderId = HeaderId(32);
const EDGES: HeaderId = HeaderId(33);

type Bytes = SmallVec<[u8; 48]>;

/// Who opened a context, and which of its contexts it is.
pub(crate) type Origin = (WorkerInfo, ContextSerial);

/// Puts `request` in the context, and says whether that is still open.
pub(crate) fn write_request<E: Engine>(
    tape: &Tape<E>,
    callee: &WorkerInfo,
    request: &mut Message,
) -> bool {
    let recorded = tape.with(|recorded| {
        recorded.add_callee(callee);
        write_edges(tape, recorded, request);
    });
    if recorded.is_ok() {
        let mut value = Bytes::new();
        value.extend_from_slice(&tape.id.serial.0.to_le_bytes());
        value.extend_from_slice(&tape.id.opener.0.to_le_bytes());
        value.extend_from_slice(&tape.opener.rank().to_le_bytes());
        value.extend_from_slice(tape.opener.name().as_bytes());
        request.headers.insert(CONTEXT, &value);
    }
    recorded.is_ok()
}

pub(crate) fn write_reply<E: Engine>(tape: &Tape<E>, reply: &mut Message) {
    if !reply.buffers.is_empty() {
        // Once the context has closed, tensors travel as constants.
        let _ = tape.with(|recorded| write_edges(tape, recorded, reply));
    }
}

fn write_edges<E: Engine>(tape: &Tape<E>, recorded: &mut Recorded<E>, message: &mut Message) {
    let mut value = Bytes::new();
    for (index, buffer) in (0u32..).zip(&message.buffers) {
        let Some(Outgoing::<E> { source: Some(source), .. }) = buffer.tag() else { continue };
        let serial = recorded.add_sent(source, tape.update_log.now());
        if value.is_empty() {
            value.extend_from_slice(&serial.0.to_le_bytes());
        }
        value.extend_from_slice(&index.to_le_bytes());
    }
    if !value.is_empty() {
        message.headers.insert(EDGES, &value);
    }
}

pub(crate) fn read_context(request: &Message) -> Result<Option<Origin>> {
    fn parse(value: &[u8]) -> Option<Origin> {
        let (serial, rest) = value.split_first_chunk()?;
        let (incarnation, rest) = rest.split_first_chunk()?;
        let (rank, name) = rest.split_first_chunk()?;
        let incarnation = Incarnation(u64::from_le_bytes(*incarnation));
        let name = str::from_utf8(name).ok()?;
        let opener = WorkerInfo::new(name, u32::from_le_bytes(*rank), incarnation).ok()?;
        Some((opener, ContextSerial(u64::from_le_bytes(*serial))))
    }
    let value = request.headers.get(CONTEXT);
    value.map(|value| parse(value).ok_or_else(|| malformed("gradient context"))).transpose()
}

/// Tags the buffers that end edges, so that their tensors are recorded as they are decoded.
pub(crate) fn read_edges<E: Engine>(
    tape: &Arc<Tape<E>>,
    sender: &WorkerInfo,
    message: &mut Message,
) -> Result<()> {
    let Some(value) = message.headers.get(EDGES) else { return Ok(()) };
    let malformed = || malformed("edges");
    let (first, indices) = value.split_first_chunk().ok_or_else(malformed)?;
    let (indices, []) = indices.as_chunks() else { return Err(malformed()) };
    let first = u64::from_le_bytes(*first);
    for (offset, index) in (0..).zip(indices) {
        let serial = first.checked_add(offset).map(EdgeSerial).ok_or_else(malformed)?;
        let buffer = message.buffers.get_mut(u32::from_le_bytes(*index) as usize);
        let edge = Edge { sender: sender.clone(), message: EdgeSerial(first), serial };
        let incoming = Incoming::<E> { recorder: tape.clone(), edge };
        buffer.ok_or_else(malformed)?.set_tag(Arc::new(incoming));
    }
    Ok(())
}

fn malformed(what: &str) -> Error {
    Error::new(ErrorKind::Decode, format!("the header that names a message's {what} is malformed"))
}

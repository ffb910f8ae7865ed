//! How a message names its context and its edges. Integers are little-endian.
//!
//! The context header is its serial (`u64`), then the opener's incarnation (`u64`), rank (`u32`) and
//! name. The edge header is the serial of the first edge (`u64`), then the index of each edge's
//! buffer (`u32`); serials count up from the first. The header of unused edges lists the serials
//! (`u64`) of edges that began on the message's receiver, and along which no gradient will come.
//! A request that is made without gradients has an empty header that says so, and none of the others.
//! Any request may list the serials (`u64`) of its caller's own contexts that have closed.

use std::sync::Arc;

use gradwire_core::{Error, ErrorKind, HeaderId, Incarnation, Message, Result, WorkerInfo};
use smallvec::SmallVec;

use super::record::Roots;
use super::tape::Tape;
use super::unreleased::Serials;
use crate::engine::{Engine, Held, Incoming, Outgoing, Role, contain};
use crate::ids::{ContextSerial, Edge, EdgeSerial};

const CONTEXT: HeaderId = HeaderId(32);
const EDGES: HeaderId = HeaderId(33);
const UNUSED: HeaderId = HeaderId(34);
const NO_GRAD: HeaderId = HeaderId(35);
const CLOSED: HeaderId = HeaderId(36);

/// How many unused edges one message names. The rest go with the next.
const MOST_UNUSED: usize = 4096;

type Bytes = SmallVec<[u8; 48]>;

/// Who opened a context, and which of its contexts it is.
pub(crate) type Origin = (WorkerInfo, ContextSerial);

pub(crate) fn write_no_grad(request: &mut Message) {
    request.headers.insert(NO_GRAD, &[]);
}

pub(crate) fn read_no_grad(request: &Message) -> bool {
    request.headers.get(NO_GRAD).is_some()
}

pub(super) fn write_closed(serials: &Serials, request: &mut Message) {
    let value: Bytes = serials.iter().flat_map(|serial| serial.0.to_le_bytes()).collect();
    request.headers.insert(CLOSED, &value);
}

pub(super) fn read_closed(request: &Message) -> Result<Serials> {
    let (serials, []) = request.headers.get(CLOSED).unwrap_or_default().as_chunks() else {
        return Err(malformed("closed contexts"));
    };
    Ok(serials.iter().map(|serial| ContextSerial(u64::from_le_bytes(*serial))).collect())
}

/// Puts `request` in the context, and says whether that is still open.
pub(crate) fn write_request<E: Engine>(
    tape: &Tape<E>,
    callee: &WorkerInfo,
    request: &mut Message,
) -> Result<bool> {
    if tape.with(|recorded| recorded.add_callee(callee)).is_err() {
        return Ok(false);
    }
    write_edges(tape, callee, request)?;
    let mut value = Bytes::new();
    value.extend_from_slice(&tape.id.serial.0.to_le_bytes());
    value.extend_from_slice(&tape.id.opener.0.to_le_bytes());
    value.extend_from_slice(&tape.opener.rank().to_le_bytes());
    value.extend_from_slice(tape.opener.name().as_bytes());
    request.headers.insert(CONTEXT, &value);
    Ok(true)
}

/// Makes edges of the tensors in `message` that need gradients, and tells `to` which of its own are unused.
pub(crate) fn write_edges<E: Engine>(
    tape: &Tape<E>,
    to: &WorkerInfo,
    message: &mut Message,
) -> Result<()> {
    let mut sources = SmallVec::<[(u32, Roots<E>, bool); 2]>::new();
    contain(|| {
        for (index, buffer) in (0u32..).zip(&message.buffers) {
            let Some(Outgoing::<E> { source: Some(source), .. }) = buffer.tag() else { continue };
            let has_graph = E::role(&source[0]) == Role::Computed;
            sources.push((index, Arc::new(Held::from(&**source)), has_graph));
        }
    })?;
    let recorded = tape.with(|recorded| {
        let first = recorded.next_serial();
        for (_, source, has_graph) in &sources {
            recorded.add_sent(source.clone(), *has_graph, tape.update_log.now());
        }
        (first, recorded.take_unused(to.incarnation(), MOST_UNUSED))
    });
    // Once the context has closed, tensors travel as constants.
    let Ok((first, unused)) = recorded else { return Ok(()) };
    if !sources.is_empty() {
        let indices = sources.iter().flat_map(|(index, ..)| index.to_le_bytes());
        let value: Bytes = first.0.to_le_bytes().into_iter().chain(indices).collect();
        message.headers.insert(EDGES, &value);
    }
    if !unused.is_empty() {
        let value: Bytes = unused.iter().flat_map(|serial| serial.0.to_le_bytes()).collect();
        message.headers.insert(UNUSED, &value);
    }
    Ok(())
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

/// Tags the buffers that end edges, so that their tensors are recorded as they are decoded, and
/// frees the edges that `sender` has no use for.
pub(crate) fn read_edges<E: Engine>(
    tape: &Arc<Tape<E>>,
    sender: &WorkerInfo,
    message: &mut Message,
) -> Result<()> {
    if let Some(value) = message.headers.get(UNUSED) {
        let (serials, []) = value.as_chunks() else { return Err(malformed("unused edges")) };
        tape.free_unused(serials.iter().map(|serial| EdgeSerial(u64::from_le_bytes(*serial))));
    }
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

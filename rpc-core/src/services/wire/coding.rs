//! Encodes and decodes payloads, with a side table for what must stay out of them.

use std::any::{Any, type_name};
use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::cbor::ReadFn;
use crate::kernel::buffer::Buffer;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::Message;
use crate::kernel::runtime::BoxFuture;
use crate::kernel::scope::guarded;

/// The service that counts a worker's references. Coding only hands it to them.
pub(crate) type Registry = Weak<dyn Any + Send + Sync>;

/// A remote reference, as far as those who carry it need to know. Holding it keeps its value.
pub(crate) trait Reference: Send + Sync {
    /// Ends when the owner has answered this copy's claim, one way or the other.
    fn confirmed(&self) -> BoxFuture<'_, ()>;
}

thread_local! {
    /// serde has no way to hand a context down, so it waits here while one value is being coded.
    static CODING: RefCell<Option<Coding>> = const { RefCell::new(None) };
}

struct Coding {
    /// Absent where references are not allowed.
    registry: Option<Registry>,
    /// Made when it is first needed, which for many small values is never.
    table: Option<Box<Table>>,
}

#[derive(Default)]
struct Table {
    attached: Vec<Buffer>,
    index_by_identity: FxHashMap<u64, u32>,
    received: Vec<Received>,
    references: Vec<Arc<dyn Reference>>,
    /// serde keeps only the text of an error, so the whole of the latest is kept here.
    cause: Option<Error>,
}

enum Received {
    Buffer(Buffer),
    Adopted(Box<dyn Any>),
    Taken,
}

/// A value with the references inside it. Those in an outgoing one must be kept until the receiver
/// has claimed its own; those in an incoming one may still await their owners' confirmation.
pub(crate) struct Coded<T> {
    pub(crate) value: T,
    pub(crate) references: Vec<Arc<dyn Reference>>,
}

#[inline]
pub(crate) fn encode(
    registry: Option<&Registry>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<Coded<Message>> {
    let mut payload = Vec::with_capacity(64);
    let ((), table) = with_table(registry, None, || write(&mut payload))?;
    let (buffers, references) =
        table.map(|table| (table.attached, table.references)).unwrap_or_default();
    Ok(Coded { value: Message { payload, buffers, ..Message::default() }, references })
}

/// Takes the payload and the buffers out of `message`.
#[inline]
pub(crate) fn decode<T>(
    registry: Option<&Registry>,
    read: ReadFn<T>,
    message: &mut Message,
) -> Result<Coded<T>> {
    let (payload, buffers) = (mem::take(&mut message.payload), mem::take(&mut message.buffers));
    let table = (!buffers.is_empty()).then(|| {
        let received = buffers.into_iter().map(Received::Buffer).collect();
        Box::new(Table { received, ..Table::default() })
    });
    let (value, table) = with_table(registry, table, || read(&payload))?;
    Ok(Coded { value, references: table.map(|table| table.references).unwrap_or_default() })
}

#[inline]
fn with_table<T>(
    registry: Option<&Registry>,
    table: Option<Box<Table>>,
    code: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<Box<Table>>)> {
    let outer = swap_coding(Some(Coding { registry: registry.cloned(), table }));
    let mut outcome = guarded(code).and_then(|outcome| outcome);
    let mut table = swap_coding(outer).and_then(|coding| coding.table);
    // The adopted values' destructors are foreign code.
    for received in table.iter_mut().flat_map(|table| table.received.drain(..)) {
        if let Err(panic) = guarded(|| drop(received)) {
            let failed = mem::replace(&mut outcome, Err(panic));
            drop(guarded(|| drop(failed)));
        }
    }
    match outcome {
        Ok(value) => Ok((value, table)),
        Err(error) => {
            let is_cause = |cause: &Error| error.message().contains(&cause.to_string());
            Err(table.and_then(|table| table.cause).filter(is_cause).unwrap_or(error))
        }
    }
}

#[inline]
fn swap_coding(coding: Option<Coding>) -> Option<Coding> {
    CODING.replace(coding)
}

/// Users' code never runs inside `use_table`, since it may code another value in turn.
fn table<T>(use_table: impl FnOnce(&mut Table) -> T) -> Result<T> {
    let used = CODING
        .with_borrow_mut(|coding| Some(use_table(coding.as_mut()?.table.get_or_insert_default())));
    used.ok_or_else(|| {
        Error::new(ErrorKind::Encode, "a buffer can only be serialized as part of a call")
    })
}

fn remember<T>(outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| drop(table(|table| table.cause = Some(error.clone()))))
}

/// Adds a buffer to the message that is being encoded, and gives the index to serialize.
///
/// Values that give the same `identity` share one buffer, and `make` runs only for the first.
/// Outside a call, or [`Packed::new`](super::Packed::new), it is an error.
pub fn attach(identity: Option<u64>, make: impl FnOnce() -> Result<Buffer>) -> Result<u32> {
    if let Some(index) = table(|table| table.index_by_identity.get(&identity?).copied())? {
        return Ok(index);
    }
    let buffer = remember(make())?;
    table(|table| {
        // Far fewer buffers pass `Limits::buffers`, so a message with this many is never sent.
        let index = u32::try_from(table.attached.len()).unwrap_or(u32::MAX);
        table.attached.push(buffer);
        table.index_by_identity.extend(identity.map(|identity| (identity, index)));
        index
    })
}

/// Makes a value from the buffer at `index` of the message that is being decoded.
///
/// If the payload names the index again, that gets a clone and its `make` does not run.
pub fn adopt<T: Clone + 'static>(index: u32, make: impl FnOnce(Buffer) -> Result<T>) -> Result<T> {
    let place = index as usize;
    let taken = table(|table| Some(mem::replace(table.received.get_mut(place)?, Received::Taken)))?;
    let adopted: Box<dyn Any> = match taken {
        Some(Received::Buffer(buffer)) => Box::new(remember(make(buffer))?),
        Some(Received::Adopted(earlier)) => earlier,
        Some(Received::Taken) | None => Box::new(Received::Taken),
    };
    let value = adopted.downcast_ref::<T>().cloned();
    table(|table| {
        table.received.get_mut(place).map(|slot| mem::replace(slot, Received::Adopted(adopted)))
    })?;
    value.ok_or_else(|| {
        let message =
            format!("the message has no buffer {index} that holds a `{}`", type_name::<T>());
        Error::new(ErrorKind::Decode, message)
    })
}

/// Notes the reference that `find` gives as part of the value that is being coded.
pub(crate) fn note_reference<S: Any + Send + Sync, R: Clone + Into<Arc<dyn Reference>>>(
    find: impl FnOnce(&Arc<S>) -> Result<R>,
) -> Result<R> {
    let registry = CODING.with_borrow(|coding| coding.as_ref()?.registry.as_ref()?.upgrade());
    let registry = registry.and_then(|registry| registry.downcast().ok()).ok_or_else(|| {
        let message = "a reference can only be serialized as an argument or a result of a call, \
                       since its owner could not count any other copy";
        Error::new(ErrorKind::Encode, message)
    });
    let reference = remember(registry.and_then(|registry| find(&registry)))?;
    table(|table| table.references.push(reference.clone().into()))?;
    Ok(reference)
}

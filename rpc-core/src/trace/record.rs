//! What is kept of one span or event.

use std::fmt::{self, Write as _};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tracing::field::{Field, Visit};

use super::id::{SpanId, TraceId};

/// A longer value, such as a tensor that was printed whole, is cut.
const MAX_VALUE_BYTES: usize = 512;

/// One span or event. Its texts may come from a peer, and are not escaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// What it stands for.
    pub kind: RecordKind,
    /// Its own id.
    pub id: SpanId,
    /// The span that it lies in. For a handler that is the call, which may be on another worker.
    pub parent: Option<SpanId>,
    /// The trace that it belongs to.
    pub trace: TraceId,
    /// When it began, counted from the first record of the [`Trace`](super::Trace).
    pub start: Duration,
    /// When it ended, or when it was gathered if it had not.
    pub end: Duration,
    /// Whether it had ended when it was gathered.
    pub finished: bool,
    pub(super) name: SmolStr,
    /// Empty until it is gathered, if no span around it names a worker.
    pub(super) worker: SmolStr,
    pub(super) fields: Fields,
}

/// What a [`Record`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RecordKind {
    /// A call, on its caller.
    Call,
    /// A handler, on the callee.
    Handler,
    /// Any other span.
    Span,
    /// An event, which takes no time.
    Event,
}

impl Record {
    /// The name of the function or of the span, or the event's message.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the worker that ran it.
    pub fn worker(&self) -> &str {
        &self.worker
    }

    /// The value of one of its fields, as text.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Fields(pub(super) Vec<(SmolStr, SmolStr)>);

impl Fields {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn take(&mut self, name: &str) -> Option<SmolStr> {
        let index = self.0.iter().position(|(found, _)| found == name)?;
        Some(self.0.remove(index).1)
    }

    pub(super) fn take_id(&mut self, name: &str) -> Option<u64> {
        u64::from_str_radix(&self.take(name)?, 16).ok()
    }

    pub(super) fn update(&mut self, newer: Self) {
        self.0.retain(|(name, _)| newer.get(name).is_none());
        self.0.extend(newer.0);
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let mut text = Bounded(String::new());
        if write!(text, "{value:?}").is_err() {
            text.0.push('…');
        }
        self.0.push((SmolStr::new_static(field.name()), text.0.into()));
    }
}

/// Stops the formatting of a value once it has enough.
struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(MAX_VALUE_BYTES - self.0.len());
        self.0.push_str(&text[..fits]);
        if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

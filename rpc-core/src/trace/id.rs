//! The ids that hold a trace together across processes.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};
use tracing::Span;
use tracing_subscriber::Registry;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

/// Shared by an outermost span and all that it causes, on any worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TraceId(pub(super) u64);

/// Tells one span or event from all others, on any worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpanId(pub(super) u64);

/// Unlike any other, though not secret. A forked child has its parent's keys, but its own id.
pub(super) fn fresh() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl TraceId {
    /// The trace that the running code is in, if it is in a span that the subscriber keeps.
    ///
    /// The subscriber must be built on `tracing_subscriber`'s registry, as nearly all are.
    pub fn current() -> Option<Self> {
        in_registry(&Span::current(), |span| Self::of(&span))
    }

    /// The trace of the nearest span around `span` that has one. If none has, the outermost begins one.
    pub(super) fn of<'a>(span: &SpanRef<'a, impl LookupSpan<'a>>) -> Self {
        let mut outermost = None;
        for span in span.scope() {
            if let Some(trace) = span.extensions().get::<Self>() {
                return *trace;
            }
            outermost = Some(span);
        }
        Self(fresh()).settle_on(outermost.as_ref().unwrap_or(span))
    }

    /// Puts `span`, and those that will be opened inside it, in this trace.
    pub(super) fn adopt(self, span: &Span) {
        in_registry(span, |span| self.settle_on(&span));
    }

    /// Gives `span` this trace unless it has one, and says which it has now.
    pub(super) fn settle_on<'a>(self, span: &SpanRef<'a, impl LookupSpan<'a>>) -> Self {
        let mut extensions = span.extensions_mut();
        extensions.get_mut::<Self>().copied().unwrap_or_else(|| {
            extensions.insert(self);
            self
        })
    }
}

fn in_registry<T>(span: &Span, look: impl FnOnce(SpanRef<'_, Registry>) -> T) -> Option<T> {
    span.with_subscriber(|(id, subscriber)| {
        subscriber.downcast_ref::<Registry>()?.span(id).map(look)
    })?
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for SpanId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

//! The extension that opens a span on each side of a call.

use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, debug_span, field};

use super::id::{SpanId, TraceId, fresh};
use super::{TARGET, gather};
use crate::{Ambient, CallForm, CallInfo, Extension, HeaderId, Message, ReplyHook, Result};

/// The trace's id and the call's, as two little-endian `u64`s.
const HEADER: HeaderId = HeaderId(16);

/// Opens a span for each call and each handler, and carries the trace from one to the other.
///
/// The spans have the level `DEBUG` and the target `gradwire::call`. While no subscriber wants them,
/// a call costs one check of the level on each side, and carries nothing.
///
/// | span | lasts | fields |
/// |---|---|---|
/// | `call` | until the call ends | `function`, `form`, `worker`, `callee`, `trace`, `call`, `error` |
/// | `serve` | as long as the handler and the tasks that it spawns | `function`, `form`, `worker`, `caller`, `trace`, `call` |
///
/// The library's own control calls have spans only when they are made inside another span.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Tracer {}

impl Tracer {
    /// For [`Builder::extension`](crate::Builder::extension). Adding a second one changes nothing.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    fn is_wanted(&self, call: &CallInfo<'_>) -> bool {
        let is_first = |first: Arc<Self>| std::ptr::eq(&*first, self);
        Level::DEBUG <= LevelFilter::current()
            && tracing::span_enabled!(target: TARGET, Level::DEBUG)
            && !call.function.starts_with(gather::PREFIX)
            && call.worker.extension().is_some_and(is_first)
    }
}

impl Extension for Tracer {
    fn capture(&self) -> Option<Arc<dyn Ambient>> {
        if LevelFilter::current() == LevelFilter::OFF {
            return None;
        }
        let span = Span::current();
        (!span.is_none()).then(|| Arc::new(Within(span)) as _)
    }

    fn on_call(&self, call: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        if !self.is_wanted(call) {
            return Ok(None);
        }
        let Some((trace, id)) = TraceId::current().map(with_new_call).or_else(|| begin(call))
        else {
            return Ok(None);
        };
        let span = debug_span!(
            target: TARGET, "call",
            function = call.function, form = name_of(call.form), worker = call.worker.info().name(),
            callee = call.peer.name(), %trace, call = %id, error = field::Empty,
        );
        request.headers.insert(HEADER, [trace.0.to_le_bytes(), id.0.to_le_bytes()].as_flattened());
        Ok(Some(Box::new(move |outcome| {
            if let Err(error) = outcome {
                span.record("error", field::debug(error));
            }
            Ok(())
        })))
    }

    fn on_request(
        &self,
        call: &CallInfo<'_>,
        request: &mut Message,
    ) -> Result<Option<Arc<dyn Ambient>>> {
        if !self.is_wanted(call) {
            return Ok(None);
        }
        let Some((trace, id)) = read_header(request).or_else(|| begin(call)) else {
            return Ok(None);
        };
        let span = debug_span!(
            target: TARGET, parent: None, "serve",
            function = call.function, form = name_of(call.form), worker = call.worker.info().name(),
            caller = call.peer.name(), %trace, call = %id,
        );
        trace.adopt(&span);
        Ok(Some(Arc::new(Within(span))))
    }
}

/// Begins a trace for a call that is in none, unless it is the library's own.
fn begin(call: &CallInfo<'_>) -> Option<(TraceId, SpanId)> {
    (!call.control).then(|| with_new_call(TraceId(fresh())))
}

fn with_new_call(trace: TraceId) -> (TraceId, SpanId) {
    (trace, SpanId(fresh()))
}

/// A header that cannot be read is no reason to fail the call.
fn read_header(request: &Message) -> Option<(TraceId, SpanId)> {
    let ([trace, call, ..], _) = request.headers.get(HEADER)?.as_chunks() else { return None };
    Some((TraceId(u64::from_le_bytes(*trace)), SpanId(u64::from_le_bytes(*call))))
}

fn name_of(form: CallForm) -> &'static str {
    match form {
        CallForm::Future => "call",
        CallForm::Blocking => "call_blocking",
        CallForm::Reference => "remote",
    }
}

struct Within(Span);

impl Ambient for Within {
    fn enter(&self, work: &mut dyn FnMut()) {
        self.0.in_scope(work);
    }
}

//! One trace across workers, made of [`tracing`] spans.
//!
//! A [`Tracer`] opens a span on each side of every call, and gives both the same [`TraceId`]. Any
//! subscriber can show them. A [`Recorder`] keeps them, with the program's own spans and events, and
//! gathers those of the whole group into a [`Trace`] for Perfetto.

mod gather;
mod id;
mod perfetto;
mod record;
mod recorder;
mod tracer;

pub use gather::Trace;
pub use id::{SpanId, TraceId};
pub use record::{Record, RecordKind};
pub use recorder::Recorder;
pub use tracer::Tracer;

/// The target of the spans of calls and handlers.
const TARGET: &str = "gradwire::call";

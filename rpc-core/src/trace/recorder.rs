//! Keeps one process's spans and events until they are gathered.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber, span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::TARGET;
use super::id::{SpanId, TraceId, fresh};
use super::record::{Fields, Record, RecordKind};
use crate::{Error, ErrorKind, Result};

const DEFAULT_CAPACITY: usize = 250_000;

/// A [`Layer`] that keeps spans and events, to be [gathered](Self::gather) into one trace.
///
/// Give each process one, and [`attach`](Self::attach) a clone to each of its workers. A span belongs
/// to the worker named by the nearest field `worker` in or around it, as every handler has, or else
/// to the process's worker of lowest rank.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    id: u64,
    epoch: Instant,
    capacity: usize,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    open: FxHashMap<span::Id, Record>,
    /// In the order in which they ended.
    ended: VecDeque<Record>,
    /// What a gathering has claimed and not yet fetched.
    outgoing: Vec<Record>,
    dropped: u64,
}

impl Recorder {
    /// A recorder that keeps the latest 250,000 spans and events.
    pub fn new() -> Self {
        Self::with_capacity(DEFAULT_CAPACITY)
    }

    /// A recorder that keeps the latest `capacity` spans and events, and gathers no more than that
    /// from any one peer.
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Arc::new(Shared {
            id: fresh(),
            epoch: Instant::now(),
            capacity,
            log: Mutex::default(),
        }))
    }

    /// Makes this the process's subscriber, for the level `DEBUG` and above.
    ///
    /// A program that has a subscriber already adds the recorder to it as a layer instead.
    pub fn install(&self) -> Result<()> {
        let subscriber = tracing_subscriber::registry().with(self.clone()).with(LevelFilter::DEBUG);
        tracing::subscriber::set_global_default(subscriber).map_err(|_| {
            let message = "the process has a subscriber already: add the recorder to it as a layer";
            Error::new(ErrorKind::Invalid, message)
        })
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    pub(super) fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub(super) fn now(&self) -> Duration {
        self.0.epoch.elapsed()
    }

    /// Sets all that there is aside for [`take`](Self::take), and says how much has been lost.
    pub(super) fn cut(&self) -> u64 {
        let log = &mut *self.0.log.lock();
        let now = self.now();
        // What an abandoned gathering left behind.
        log.dropped += log.outgoing.iter().filter(|record| record.finished).count() as u64;
        let open = log.open.values().map(|record| Record { end: now, ..record.clone() });
        log.outgoing = log.ended.drain(..).chain(open).collect();
        std::mem::take(&mut log.dropped)
    }

    /// The latest `most` of the records that are set aside.
    pub(super) fn take(&self, most: usize) -> Vec<Record> {
        let outgoing = &mut self.0.log.lock().outgoing;
        outgoing.split_off(outgoing.len().saturating_sub(most))
    }

    fn begin(&self, kind: RecordKind, name: SmolStr, trace: TraceId, mut fields: Fields) -> Record {
        let (id, start, worker) = (SpanId(fresh()), self.now(), fields.take("worker"));
        let worker = worker.unwrap_or_default();
        Record {
            kind,
            id,
            parent: None,
            trace,
            start,
            end: start,
            finished: false,
            name,
            worker,
            fields,
        }
    }
}

impl Log {
    fn nest(&self, record: &mut Record, parent: Option<span::Id>) {
        let Some(parent) = parent.and_then(|parent| self.open.get(&parent)) else { return };
        record.parent = Some(parent.id);
        if record.worker.is_empty() {
            record.worker = parent.worker.clone();
        }
    }

    fn finish(&mut self, record: Record, capacity: usize) {
        self.ended.push_back(Record { finished: true, ..record });
        if self.ended.len() > capacity {
            self.ended.pop_front();
            self.dropped += 1;
        }
    }
}

// Values are formatted before the lock is taken, since formatting may itself open a span.
impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, cx: Context<'_, S>) {
        let Some(span) = cx.span(id) else { return };
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        let ids = (span.metadata().target() == TARGET).then(|| {
            Some((fields.take_id("trace")?, fields.take_id("call")?, fields.take("function")?))
        });
        let mut record = match ids.flatten() {
            Some((trace, call, function)) => {
                let (trace, call) = (TraceId(trace).settle_on(&span), SpanId(call));
                let record = self.begin(RecordKind::Call, function, trace, fields);
                match span.name() {
                    "call" => Record { id: call, ..record },
                    _ => Record { kind: RecordKind::Handler, parent: Some(call), ..record },
                }
            }
            None => {
                let name = SmolStr::new_static(span.name());
                self.begin(RecordKind::Span, name, TraceId::of(&span), fields)
            }
        };
        let parent = span.parent().map(|parent| parent.id());
        let mut log = self.0.log.lock();
        log.nest(&mut record, parent);
        log.open.insert(id.clone(), record);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        values.record(&mut fields);
        if let Some(record) = self.0.log.lock().open.get_mut(id) {
            record.fields.update(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, cx: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let name = fields.take("message").unwrap_or(SmolStr::new_static(event.metadata().name()));
        let parent = cx.event_span(event);
        let trace = parent.as_ref().map_or_else(|| TraceId(fresh()), TraceId::of);
        let mut record = self.begin(RecordKind::Event, name, trace, fields);
        let mut log = self.0.log.lock();
        log.nest(&mut record, parent.as_ref().map(|parent| parent.id()));
        log.finish(record, self.0.capacity);
    }

    fn on_close(&self, id: span::Id, _: Context<'_, S>) {
        let end = self.now();
        let mut log = self.0.log.lock();
        if let Some(record) = log.open.remove(&id) {
            log.finish(Record { end, ..record }, self.0.capacity);
        }
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("capacity", &self.0.capacity).finish_non_exhaustive()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tracing::{info, info_span};

    use super::*;

    /// What `recorder` has once `work` has run, by the time of beginning.
    pub(in crate::trace) fn recorded(
        recorder: &Recorder,
        work: impl FnOnce(),
    ) -> (Vec<Record>, u64) {
        let subscriber = tracing_subscriber::registry().with(recorder.clone());
        tracing::subscriber::with_default(subscriber, work);
        let (dropped, mut records) = (recorder.cut(), recorder.take(usize::MAX));
        records.sort_by_key(|record| record.start);
        (records, dropped)
    }

    #[test]
    fn a_full_recorder_keeps_the_latest_and_counts_the_rest() {
        let (records, dropped) =
            recorded(&Recorder::with_capacity(2), || (0..5).for_each(|n| info!("{n}")));
        assert_eq!(
            (Vec::from_iter(records.iter().map(Record::name)), dropped),
            (vec!["3", "4"], 3)
        );
    }

    #[test]
    fn a_long_value_is_cut_between_characters() {
        let (records, _) = recorded(&Recorder::new(), || info!(text = "€".repeat(1000)));
        assert_eq!(records[0].field("text").unwrap(), "€".repeat(170) + "…");
    }

    #[test]
    fn a_span_that_is_still_open_is_marked() {
        let mut kept = None;
        let (records, _) = recorded(&Recorder::new(), || {
            kept.insert(info_span!("outer", worker = "a")).in_scope(|| drop(info_span!("inner")));
        });
        let [outer, inner] = &records[..] else { panic!("{records:?}") };
        assert_eq!((outer.finished, inner.finished), (false, true));
        assert_eq!((inner.parent, inner.trace, inner.worker()), (Some(outer.id), outer.trace, "a"));
    }
}

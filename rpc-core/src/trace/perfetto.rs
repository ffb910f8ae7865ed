//! Writes a trace in Chrome's JSON format: a process for each worker, and an arrow for each call.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{Record, RecordKind, SpanId, Trace};

pub(super) fn write(trace: &Trace, to: &mut impl Write) -> io::Result<()> {
    let missing = trace.missing.iter().map(|(member, error)| format!("{member}: {error}"));
    let about = json!({
        "clock_error_us": micros(trace.clock_error),
        "dropped": trace.dropped,
        "missing": Vec::from_iter(missing),
    });
    write!(to, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |event: Value| write!(to, "{}\n{event}", std::mem::replace(&mut separator, ","));

    let mut layout = Layout::default();
    for member in &trace.members {
        layout.process(member.name());
    }
    for record in &trace.records {
        emit(slice(record, layout.place(record)))?;
    }
    for handler in trace.records.iter().filter(|record| record.kind == RecordKind::Handler) {
        let Some(call) = handler.parent.and_then(|call| layout.placed.get(&call)) else { continue };
        for (phase, end) in [("s", call), ("f", &layout.placed[&handler.id])] {
            let Track { process, lane } = end.track;
            emit(json!({
                "ph": phase, "bp": "e", "cat": "call", "name": "call", "id": format!("0x{}", call.record.id),
                "pid": process, "tid": lane, "ts": micros(end.record.start),
            }))?;
        }
    }
    for (name, Process { id, .. }) in &layout.processes {
        emit(
            json!({"ph": "M", "name": "process_name", "pid": id, "args": {"name": escaped(name)}}),
        )?;
        emit(
            json!({"ph": "M", "name": "process_sort_index", "pid": id, "args": {"sort_index": id}}),
        )?;
    }
    writeln!(to, "\n]}}")
}

fn slice(record: &Record, Track { process, lane }: Track) -> Value {
    let fields = record.fields.0.iter().map(|(name, value)| (escaped(name), escaped(value).into()));
    let mut args = Map::from_iter(fields);
    args.insert("trace".into(), record.trace.to_string().into());
    args.insert("span".into(), record.id.to_string().into());
    args.extend(record.parent.map(|parent| ("parent".into(), parent.to_string().into())));
    args.extend((!record.finished).then(|| ("unfinished".into(), true.into())));
    let (category, prefix) = match record.kind {
        RecordKind::Call => ("call", "call "),
        RecordKind::Handler => ("handler", ""),
        RecordKind::Span => ("span", ""),
        RecordKind::Event => ("event", ""),
    };
    let mut slice = json!({
        "ph": "i", "cat": category, "name": prefix.to_owned() + &escaped(record.name()),
        "pid": process, "tid": lane, "ts": micros(record.start), "args": args,
    });
    if record.kind != RecordKind::Event {
        (slice["ph"], slice["dur"]) =
            ("X".into(), micros(record.end.saturating_sub(record.start)).into());
    }
    slice
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// JSON lets through characters that steer a terminal or reverse the text around them.
fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// A viewer wants the spans of one thread to nest, but async spans overlap and change threads. So
/// each is drawn under its parent if there is room, and otherwise in the first lane that is free.
#[derive(Default)]
struct Layout<'a> {
    processes: BTreeMap<&'a str, Process>,
    placed: HashMap<SpanId, Placed<'a>>,
    /// Lanes are numbered across processes, as threads are.
    lanes: usize,
}

#[derive(Clone, Copy)]
struct Track {
    process: usize,
    lane: usize,
}

struct Placed<'a> {
    record: &'a Record,
    track: Track,
    /// When the last span that is drawn under it ends.
    covered_until: Duration,
}

#[derive(Default)]
struct Process {
    id: usize,
    free: BinaryHeap<Reverse<usize>>,
    busy: BinaryHeap<Reverse<(Duration, usize)>>,
}

impl<'a> Layout<'a> {
    /// A viewer takes a thread that has a process's id for that process's main thread.
    const FIRST_LANE: usize = 1_000_000;

    fn process(&mut self, worker: &'a str) -> &mut Process {
        let id = self.processes.len() + 1;
        self.processes.entry(worker).or_insert_with(|| Process { id, ..Process::default() })
    }

    /// Records must come in the order in which they began.
    fn place(&mut self, record: &'a Record) -> Track {
        let has_room = |parent: &&mut Placed<'_>| {
            parent.record.worker == record.worker
                && parent.covered_until <= record.start
                && record.end <= parent.record.end
        };
        let track = match record.parent.and_then(|id| self.placed.get_mut(&id)).filter(has_room) {
            Some(parent) => {
                parent.covered_until = record.end;
                parent.track
            }
            None => self.free_lane(record),
        };
        self.placed.insert(record.id, Placed { record, track, covered_until: record.start });
        track
    }

    fn free_lane(&mut self, record: &'a Record) -> Track {
        let unused = Self::FIRST_LANE + self.lanes;
        let Process { id, free, busy } = self.process(record.worker());
        while busy.peek().is_some_and(|Reverse((until, _))| *until < record.start) {
            free.extend(busy.pop().map(|Reverse((_, lane))| Reverse(lane)));
        }
        let lane = free.pop().map_or(unused, |Reverse(lane)| lane);
        busy.push(Reverse((record.end, lane)));
        let process = *id;
        self.lanes += usize::from(lane == unused);
        Track { process, lane }
    }
}

#[cfg(test)]
mod tests {
    use tracing::info_span;

    use super::*;
    use crate::trace::Recorder;
    use crate::trace::recorder::tests::recorded;

    fn written(work: impl FnOnce()) -> (String, Vec<Value>) {
        let trace = Trace { records: recorded(&Recorder::new(), work).0, ..Trace::default() };
        let mut text = Vec::new();
        trace.write(&mut text).unwrap();
        let events = serde_json::from_slice::<Value>(&text).unwrap()["traceEvents"].take();
        (String::from_utf8(text).unwrap(), serde_json::from_value(events).unwrap())
    }

    #[test]
    fn spans_that_overlap_without_nesting_get_lanes_of_their_own() {
        let (_, events) = written(|| {
            let _outer = info_span!("outer").entered();
            let (first, second) = (info_span!("first"), info_span!("second"));
            drop((first, second));
            drop(info_span!("third"));
        });
        let lane = |name| &events.iter().find(|event| event["name"] == name).unwrap()["tid"];
        assert_eq!([lane("first"), lane("third")], [lane("outer"); 2]);
        assert_ne!(lane("second"), lane("outer"));
    }

    #[test]
    fn text_stays_text() {
        let odd = "\"}],\n\x1b[2J\u{9b}\u{202e}";
        let (text, events) = written(|| tracing::info!(worker = odd, value = odd, "{odd}"));
        assert!(text.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{text}");
        let shown = r#""}],\n\u{1b}[2J\u{9b}\u{202e}"#;
        let texts = [&events[0]["name"], &events[0]["args"]["value"], &events[1]["args"]["name"]];
        assert_eq!(texts, [shown; 3]);
    }
}

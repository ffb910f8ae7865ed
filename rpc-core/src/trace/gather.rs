//! Fetches every member's records, and puts them on one clock.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use super::{Record, Recorder, Tracer, perfetto};
use crate::{Builder, Error, ErrorKind, RemoteFn, Result, Worker, WorkerInfo};

/// Calls to these functions are not traced themselves.
pub(super) const PREFIX: &str = "gradwire.trace.";

/// Which recorder a worker has, and the time on its clock.
const CLOCK: RemoteFn<(), (u64, Duration)> = RemoteFn::new("gradwire.trace.clock").control();
const CUT: RemoteFn<(), u64> = RemoteFn::new("gradwire.trace.cut").control();
const TAKE: RemoteFn<(), Vec<Record>> = RemoteFn::new("gradwire.trace.take").control();

const CLOCK_READINGS: usize = 32;
const RECORDS_IN_A_REPLY: usize = 1024;

/// What a group has done, on one clock.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// Every span and event, in the order in which they began.
    pub records: Vec<Record>,
    /// The members, by rank.
    pub members: Vec<WorkerInfo>,
    /// The members whose records could not be fetched, and why.
    pub missing: Vec<(WorkerInfo, Error)>,
    /// How many older records the recorders had no room for.
    pub dropped: u64,
    /// The most by which any member's clock was misjudged when the trace was gathered. Clocks of
    /// different machines may have drifted before that.
    pub clock_error: Duration,
}

impl Recorder {
    /// Has the worker that `builder` makes trace its calls, and hand over this recorder's records.
    pub fn attach(&self, builder: Builder) -> Builder {
        let [clock, cut, take] = [self; 3].map(Self::clone);
        builder
            .extension(Tracer::new())
            .serve(CLOCK, move |_, ()| std::future::ready(Ok((clock.id(), clock.now()))))
            .serve(CUT, move |_, ()| std::future::ready(Ok(cut.cut())))
            .serve(TAKE, move |_, ()| std::future::ready(Ok(take.take(RECORDS_IN_A_REPLY))))
    }

    /// Takes what every member of `worker`'s group has recorded since the last gathering.
    ///
    /// One worker calls it, before shutdown. A member that is dead or has no recorder is listed as
    /// [missing](Trace::missing). Dropping the future loses the records that it has begun to fetch.
    pub async fn gather(&self, worker: &Worker) -> Trace {
        let mut gathering =
            Gathering { own: self, worker, visited: Vec::new(), shifted: Vec::new() };
        let mut trace = Trace { members: worker.roster(), ..Trace::default() };
        for member in trace.members.clone() {
            if let Err(error) = gathering.visit(&member, &mut trace).await {
                tracing::warn!(%member, %error, "a member is missing from the trace");
                trace.missing.push((member, error));
            }
        }
        trace.records = on_one_clock(gathering.shifted);
        trace
    }
}

struct Gathering<'a> {
    own: &'a Recorder,
    worker: &'a Worker,
    /// Workers of one process share a recorder, which is emptied once.
    visited: Vec<u64>,
    /// Each record, with the nanoseconds by which its clock is ahead of this one.
    shifted: Vec<(Record, i128)>,
}

impl Gathering<'_> {
    async fn visit(&mut self, member: &WorkerInfo, trace: &mut Trace) -> Result<()> {
        let (recorder, _) = self.worker.call(member, CLOCK, ()).await?;
        if self.visited.contains(&recorder) {
            return Ok(());
        }
        let offset =
            if recorder == self.own.id() { Offset::NONE } else { self.offset(member).await? };
        trace.clock_error = trace.clock_error.max(offset.error());
        trace.dropped = trace.dropped.saturating_add(self.worker.call(member, CUT, ()).await?);
        let mut room = self.own.capacity();
        loop {
            let records = self.worker.call(member, TAKE, ()).await?;
            let (count, kept) = (records.len(), records.len().min(room));
            for mut record in records.into_iter().skip(count - kept) {
                if record.worker.is_empty() {
                    record.worker = member.name().into();
                }
                self.shifted.push((record, offset.middle()));
            }
            trace.dropped = trace.dropped.saturating_add((count - kept) as u64);
            room -= kept;
            if kept < RECORDS_IN_A_REPLY {
                self.visited.push(recorder);
                return Ok(());
            }
        }
    }

    async fn offset(&self, member: &WorkerInfo) -> Result<Offset> {
        let mut offset = Offset::UNKNOWN;
        for _ in 0..CLOCK_READINGS {
            let asked = self.own.now();
            let (_, theirs) = self.worker.call(member, CLOCK, ()).await?;
            offset.narrow(asked, theirs, self.own.now());
        }
        Ok(offset)
    }
}

/// Bounds on the nanoseconds by which another clock is ahead of this one.
#[derive(Clone, Copy)]
struct Offset {
    least: i128,
    most: i128,
}

impl Offset {
    const NONE: Self = Self { least: 0, most: 0 };
    const UNKNOWN: Self = Self { least: i128::MIN, most: i128::MAX };

    /// The other clock read `theirs` at some moment between `asked` and `answered`.
    fn narrow(&mut self, asked: Duration, theirs: Duration, answered: Duration) {
        self.least = self.least.max(nanos(theirs) - nanos(answered));
        self.most = self.most.min(nanos(theirs) - nanos(asked));
    }

    fn middle(self) -> i128 {
        self.least.midpoint(self.most)
    }

    fn error(self) -> Duration {
        duration(self.least.abs_diff(self.most).div_ceil(2).cast_signed())
    }
}

fn nanos(time: Duration) -> i128 {
    time.as_nanos().cast_signed()
}

fn duration(nanos: i128) -> Duration {
    Duration::from_nanos(nanos.clamp(0, u64::MAX.into()) as u64)
}

fn on_one_clock(shifted: Vec<(Record, i128)>) -> Vec<Record> {
    let starts = shifted.iter().map(|(record, ahead)| nanos(record.start) - ahead);
    let first = starts.min().unwrap_or_default();
    let shift = |(record, ahead): (Record, i128)| {
        let [start, end] = [record.start, record.end].map(|at| duration(nanos(at) - ahead - first));
        Record { start, end: end.max(start), ..record }
    };
    let mut records = Vec::from_iter(shifted.into_iter().map(shift));
    records.sort_by_key(|record| (record.start, Reverse(record.end)));
    records
}

impl Trace {
    /// Writes the trace in Chrome's JSON format, which <https://ui.perfetto.dev> opens.
    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        perfetto::write(self, &mut to)?;
        to.flush()
    }

    /// [Writes](Self::write) it to the file at `path`, which is replaced.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        File::create(path).and_then(|file| self.write(file)).map_err(|cause| {
            let message = format!("cannot write the trace to {}: {cause}", path.display());
            Error::new(ErrorKind::Io, message).with_source(cause)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::recorder::tests::recorded;

    #[test]
    fn the_fastest_way_there_and_the_fastest_way_back_bound_the_offset() {
        let (mut offset, micros) = (Offset::UNKNOWN, Duration::from_micros);
        // The other clock is 5,000 µs ahead. One reading is slow on the way back, one on the way there.
        offset.narrow(micros(0), micros(5_010), micros(900));
        offset.narrow(micros(1_000), micros(6_700), micros(1_710));
        assert_eq!((offset.middle(), offset.error()), (5_000_000, micros(10)));
    }

    #[test]
    fn absurd_times_are_clamped() {
        let (records, _) = recorded(&Recorder::new(), || tracing::info!("x"));
        let backwards = Record { start: Duration::MAX, end: Duration::ZERO, ..records[0].clone() };
        let shifted =
            vec![(backwards, -nanos(Duration::MAX)), (records[0].clone(), nanos(Duration::MAX))];
        let times =
            Vec::from_iter(on_one_clock(shifted).iter().map(|record| (record.start, record.end)));
        let latest = Duration::from_nanos(u64::MAX);
        assert_eq!(times, [(Duration::ZERO, Duration::ZERO), (latest, latest)]);
    }
}

//! Measures calls for a given time, after a warm-up.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{Process, Sample};

/// Wall time, and the processor time of this process and its peer.
pub struct Meter {
    peer: Process,
    started: Instant,
    cpu: Duration,
}

impl Meter {
    /// How long to warm up for a measurement of `length`.
    pub fn warm_up(length: Duration) -> Duration {
        length / 3
    }

    pub fn start(peer: Process) -> Result<Self> {
        Ok(Self { peer, cpu: cpu_of_both(peer)?, started: Instant::now() })
    }

    /// Calls a second, if `calls` were made since the start.
    pub fn rate(&self, calls: usize) -> Result<Sample> {
        let value = calls as f64 / self.started.elapsed().as_secs_f64();
        let cpu_us = micros(cpu_of_both(self.peer)? - self.cpu) / calls as f64;
        Ok(Sample { value, p99_us: None, cpu_us: Some(cpu_us) })
    }
}

/// Times each turn of `while stopwatch.lap()? { .. }`.
pub struct Stopwatch {
    length: Duration,
    meter: Meter,
    warm: bool,
    lap_started: Option<Instant>,
    laps: Vec<Duration>,
}

impl Stopwatch {
    /// The warm-up and the measurement each have at least this many laps, however long they take.
    const FEWEST_LAPS: usize = 3;

    pub fn new(length: Duration, peer: Process) -> Result<Self> {
        let meter = Meter::start(peer)?;
        Ok(Self { length, meter, warm: false, lap_started: None, laps: Vec::new() })
    }

    /// Ends a lap, and says whether to run another.
    pub fn lap(&mut self) -> Result<bool> {
        let now = Instant::now();
        self.laps.extend(self.lap_started.replace(now).map(|started| now - started));
        let length = if self.warm { self.length } else { Meter::warm_up(self.length) };
        if self.laps.len() < Self::FEWEST_LAPS || now - self.meter.started < length {
            return Ok(true);
        }
        if self.warm {
            return Ok(false);
        }
        self.laps.clear();
        self.meter = Meter::start(self.meter.peer)?;
        (self.warm, self.lap_started) = (true, Some(self.meter.started));
        Ok(true)
    }

    /// The median lap, in microseconds.
    pub fn latency(mut self) -> Result<Sample> {
        let cpu_us = self.meter.rate(self.laps.len())?.cpu_us;
        let value = micros(median(&mut self.laps));
        Ok(Sample { value, p99_us: Some(micros(self.laps[self.laps.len() * 99 / 100])), cpu_us })
    }

    /// Calls a second, if each lap made `calls`.
    pub fn rate(self, calls: usize) -> Result<Sample> {
        self.meter.rate(self.laps.len() * calls)
    }
}

/// Sorts `times`, and gives the middle one.
pub fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

fn cpu_of_both(peer: Process) -> Result<Duration> {
    Ok(Process::this().cpu_time()? + peer.cpu_time()?)
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

//! Whether a member that this worker has lost is certainly gone, so that dropping it needs no quorum.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::agreement::Suspicion;
use crate::kernel::agent::Departure;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::runtime::Runtime;

/// Notices that this process has been stopped for a while. The others may have dropped it meanwhile
/// and been replaced in turn, so that finding them all gone proves nothing.
pub(super) struct Pauses {
    silence_limit: Duration,
    times: Arc<Mutex<Times>>,
    _ticker: Box<dyn Send + Sync>,
}

struct Times {
    last_tick: Instant,
    last_pause_ended: Option<Instant>,
}

impl Pauses {
    pub(super) fn start(runtime: &Arc<dyn Runtime>, silence_limit: Duration) -> Result<Self> {
        let times =
            Arc::new(Mutex::new(Times { last_tick: runtime.now(), last_pause_ended: None }));
        let (clock, ticked) = (runtime.clone(), times.clone());
        let tick = move || ticked.lock().tick(clock.now(), silence_limit);
        let _ticker = runtime.every(silence_limit / 8, Box::new(tick)).map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
        })?;
        Ok(Self { silence_limit, times, _ticker })
    }

    /// Whether this worker has run for long enough to have heard of it, had it been dropped.
    pub(super) fn has_kept_up(&self, now: Instant) -> bool {
        let mut times = self.times.lock();
        times.tick(now, self.silence_limit);
        times.last_pause_ended.is_none_or(|ended| now > ended + 2 * self.silence_limit)
    }
}

impl Times {
    fn tick(&mut self, now: Instant, silence_limit: Duration) {
        if now.saturating_duration_since(self.last_tick) > silence_limit / 2 {
            self.last_pause_ended = Some(now);
        }
        self.last_tick = self.last_tick.max(now);
    }
}

/// A refusal proves nothing by itself, since a firewall or a closed tunnel refuses too.
pub(super) fn weigh(
    runtime: &dyn Runtime,
    departure: Option<&Departure>,
    process: Option<&str>,
    has_kept_up: bool,
) -> Suspicion {
    let said_goodbye = matches!(departure, Some(Departure::Left(_)));
    let has_ended = || process.is_some_and(|process| runtime.has_process_ended(process));
    Suspicion { said_goodbye, is_proven: has_kept_up && (said_goodbye || has_ended()) }
}

//! Ends a link in good order: replies first, then the goodbye.

use std::time::Duration;

use super::link::{Link, Queued};
use crate::kernel::error::Error;
use crate::kernel::runtime::{Backoff, until};

/// How long handlers get to answer, and how long a worker that leaves over an error waits at all.
const GRACE: Duration = Duration::from_secs(2);

impl Link {
    pub(super) fn drain(&self, cause: Option<Error>) {
        self.session.lock().drain(cause);
        self.send_queued(Queued { write_now: true, needs_driver: true });
    }

    /// Waits for the peer to close the link, for as long as the replies that were queued keep going out.
    pub(super) async fn leave(&self, cause: Option<&Error>) {
        let (runtime, silence_limit) = (self.hub.runtime(), self.hub.config.silence_limit);
        let grace = GRACE.min(silence_limit);
        if cause.is_some() {
            self.drain(cause.cloned());
            until(runtime, Some(runtime.now() + grace), self.closed.wait()).await;
            return;
        }
        until(runtime, Some(runtime.now() + grace), self.all_answered()).await;
        let total = {
            let session = self.session.lock();
            session.sent_bytes() + session.unsent_bytes()
        };
        self.drain(None);
        // Heartbeats and later answers do not count, or they could keep this going for ever.
        let progress = || self.session.lock().sent_bytes().min(total);
        let (mut sent, mut since) = (progress(), runtime.now());
        while until(runtime, Some(runtime.now() + grace), self.closed.wait()).await.is_none() {
            let now = runtime.now();
            if progress() > sent {
                (sent, since) = (progress(), now);
            }
            // After the goodbye, a live peer may still be reading what the connection had buffered.
            let is_reading = self.silent_for() < grace && self.session.lock().has_said_goodbye();
            if now >= since + silence_limit || (since < now && sent == total && !is_reading) {
                return;
            }
        }
    }

    /// A handler that has just ended may not have queued its reply yet.
    async fn all_answered(&self) {
        let mut awaited = self.session.lock().unanswered();
        let mut backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(50));
        while !awaited.is_empty() {
            backoff.pause(self.hub.runtime()).await;
            let unanswered = rustc_hash::FxHashSet::from_iter(self.session.lock().unanswered());
            awaited.retain(|id| unanswered.contains(id));
        }
    }
}

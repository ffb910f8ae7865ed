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
        let grace = Some(runtime.now() + GRACE.min(silence_limit));
        if cause.is_some() {
            self.drain(cause.cloned());
            until(runtime, grace, self.closed.wait()).await;
            return;
        }
        until(runtime, grace, self.all_answered()).await;
        let total = {
            let session = self.session.lock();
            session.sent_bytes() + session.unsent_bytes()
        };
        self.drain(None);
        // Heartbeats and later answers do not count, or they could keep this going for ever.
        let progress = || self.session.lock().sent_bytes().min(total);
        loop {
            let (before, deadline) = (progress(), runtime.now() + silence_limit);
            if until(runtime, Some(deadline), self.closed.wait()).await.is_some()
                || progress() == before
            {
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

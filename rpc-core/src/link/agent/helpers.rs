//! Threads for the foreign code that the watchdog must not run. The executor will not do, since it
//! may be busy. Each job ends a call or a link, or frees what a link has written, which bounds them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::kernel::agent::Completion;
use crate::kernel::deferral::{self, Deferral, Garbage};
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::message::Message;
use crate::kernel::pool::Pool;
use crate::kernel::runtime::Runtime;

type Undecoded = (Completion, Box<Message>);

/// Each kind of work has its own, so that it never waits for another.
pub(super) struct Helpers {
    /// For deadlines and deaths.
    prompt: Arc<Pool>,
    decoding: Arc<Pool>,
    freeing: Arc<Pool>,
    undecoded: Arc<Mutex<VecDeque<Undecoded>>>,
}

impl Helpers {
    pub(super) fn new(runtime: &Arc<dyn Runtime>) -> Self {
        let [prompt, decoding, freeing] =
            [2, 2, 1].map(|threads| Pool::of_helpers(runtime.clone(), threads));
        Self { prompt, decoding, freeing, undecoded: Arc::default() }
    }

    /// Runs brief `work` here if foreign code may run here, and else on a helper.
    #[inline]
    pub(super) fn run(&self, work: impl FnOnce() + Send + 'static) {
        if Deferral::is_active() { self.prompt.run(work) } else { work() }
    }

    /// Ends a call in the same way.
    #[inline]
    pub(super) fn complete(&self, completion: Completion, outcome: Result<Box<Message>>) {
        match outcome {
            Ok(reply) if Deferral::is_active() => {
                self.undecoded.lock().push_back((completion, reply));
                let undecoded = self.undecoded.clone();
                self.decoding.run(move || {
                    let oldest = undecoded.lock().pop_front();
                    oldest
                        .into_iter()
                        .for_each(|(completion, reply)| completion.complete(Ok(*reply)));
                });
            }
            outcome => self.run(|| completion.complete(outcome.map(|reply| *reply))),
        }
    }

    /// Fails the calls whose replies have waited for a helper until their deadlines. A reply that was
    /// read just in time is not to fail, so call this before reading.
    pub(super) fn expire(&self, now: Instant) {
        let mut undecoded = self.undecoded.lock();
        let is_due =
            |(completion, _): &(Completion, _)| completion.deadline.is_some_and(|due| due <= now);
        let due: VecDeque<_>;
        (due, *undecoded) = undecoded.drain(..).partition(is_due);
        drop(undecoded);
        for (completion, _) in due {
            let error =
                Error::new(ErrorKind::Timeout, "timed out: no thread was free to decode the reply");
            self.complete(completion, Err(error.with_may_have_run(true)));
        }
    }

    pub(super) fn free(&self, garbage: Garbage) {
        if !garbage.is_empty() {
            self.freeing.run(|| deferral::free(garbage));
        }
    }
}

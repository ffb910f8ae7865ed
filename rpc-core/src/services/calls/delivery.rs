//! The library's own messages, which are sent again if their link breaks.

use std::sync::Arc;
use std::time::Duration;

use super::Calls;
use super::destination::Destination;
use super::function::RemoteFn;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::runtime::Backoff;
use crate::services::extension::CallForm;

/// After this many attempts in a row that could not even leave, the peer is out of reach. An agent
/// need not report the end of one that it has never reached.
const MOST_UNSENT: usize = 32;

pub(crate) struct Delivery<R> {
    pub(crate) outcome: Result<R>,
    /// Whether an attempt was lost, in which case a copy may yet arrive.
    pub(crate) was_repeated: bool,
}

impl Calls {
    /// Calls an idempotent function until a link lasts long enough to bring its answer.
    ///
    /// Giving up on a live peer would leak or lose what the message is about, so it ends otherwise
    /// only when the peer is gone or out of reach, or this worker stops.
    pub(crate) async fn deliver<A, R: Send + 'static>(
        self: &Arc<Self>,
        to: &WorkerInfo,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> Result<R> {
        self.deliver_while(to, function, arguments, |_| true).await.outcome
    }

    /// The same, for as long as `go_on` says so of each attempt that fails for want of a link.
    pub(crate) async fn deliver_while<A, R: Send + 'static>(
        self: &Arc<Self>,
        to: &WorkerInfo,
        function: RemoteFn<A, R>,
        arguments: A,
        mut go_on: impl FnMut(&Error) -> bool,
    ) -> Delivery<R> {
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
        let (mut was_repeated, mut unsent) = (false, 0);
        loop {
            let answer = self.call(to.without_timeout(), function, &arguments, CallForm::Future);
            let outcome = answer.await;
            let is_worth_repeating = |error: &Error| {
                unsent = match error.kind() {
                    ErrorKind::Connection if !error.may_have_run() => unsent + 1,
                    ErrorKind::Connection | ErrorKind::Overloaded => 0,
                    _ => return false,
                };
                let peer = self.peers.known(to.incarnation());
                let is_there = peer.is_some_and(|peer| peer.check_present().is_ok());
                error.origin().is_none() && is_there && unsent < MOST_UNSENT && go_on(error)
            };
            if !outcome.as_ref().is_err_and(is_worth_repeating) {
                return Delivery { outcome, was_repeated };
            }
            drop(outcome);
            was_repeated = true;
            backoff.pause(&*self.tasks.runtime).await;
        }
    }
}

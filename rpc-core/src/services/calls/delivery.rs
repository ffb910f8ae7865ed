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

/// How often a control message is sent before the links to a live peer are given up as hopeless.
const DELIVERY_ATTEMPTS: usize = 16;

pub(crate) struct Delivery<R> {
    pub(crate) outcome: Result<R>,
    /// Whether an attempt was lost, in which case a copy may yet arrive.
    pub(crate) was_repeated: bool,
}

impl Calls {
    /// Calls an idempotent function until a link lasts long enough to bring its answer, or the peer is gone.
    pub(crate) async fn deliver<A, R: Send + 'static>(
        self: &Arc<Self>,
        to: &WorkerInfo,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> Result<R> {
        self.deliver_tracked(to, function, arguments).await.outcome
    }

    pub(crate) async fn deliver_tracked<A, R: Send + 'static>(
        self: &Arc<Self>,
        to: &WorkerInfo,
        function: RemoteFn<A, R>,
        arguments: A,
    ) -> Delivery<R> {
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
        let mut attempts = 0;
        loop {
            let answer = self.call(to.without_timeout(), function, &arguments, CallForm::Future);
            let outcome = answer.await;
            attempts += 1;
            let link_broke =
                |error: &Error| error.kind() == ErrorKind::Connection && error.origin().is_none();
            let is_there = || {
                self.peers.known(to.incarnation()).is_some_and(|peer| peer.check_present().is_ok())
            };
            if !outcome.as_ref().is_err_and(link_broke)
                || !is_there()
                || attempts == DELIVERY_ATTEMPTS
            {
                return Delivery { outcome, was_repeated: attempts > 1 };
            }
            drop(outcome);
            backoff.pause(&*self.tasks.runtime).await;
        }
    }
}

//! Says now and then for whom a join is waiting.

use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::subscriber::NoSubscriber;

use super::GroupState;
use super::host::ABSENT;
use crate::kernel::identity::WorkerInfo;
use crate::kernel::runtime::{Backoff, until};

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Progress {
    obstacle: Mutex<Option<Obstacle>>,
    /// What may be keeping the others away.
    pub(super) hint: Mutex<Option<String>>,
}

#[derive(Clone)]
pub(super) enum Obstacle {
    Described(String),
    /// That host is waiting for others.
    Gathering(WorkerInfo),
}

impl Progress {
    pub(super) fn note(&self, obstacle: Obstacle) {
        *self.obstacle.lock() = Some(obstacle);
    }

    pub(super) async fn report(&self, group: &Arc<GroupState>) -> Infallible {
        let (runtime, mut backoff) = (group.runtime(), Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
        let start = runtime.now();
        loop {
            backoff.pause(runtime).await;
            let (waited, obstacle) = (runtime.now() - start, self.obstacle.lock().clone());
            let obstacle = match obstacle {
                Some(Obstacle::Described(text)) => text,
                Some(Obstacle::Gathering(host)) => ask(group, &host).await,
                None => "the meeting point has not answered".to_owned(),
            };
            let hint = self.hint.lock().as_ref().map(|it| format!("; {it}")).unwrap_or_default();
            let (me, seconds) = (&group.info, waited.as_secs());
            say(&format!("{me} has waited {seconds} s for its group: {obstacle}{hint}"));
        }
    }
}

async fn ask(group: &Arc<GroupState>, host: &WorkerInfo) -> String {
    let ranks = if *host == group.info {
        Some(group.host.absent(group.membership))
    } else {
        let deadline = group.runtime().now() + FIRST_PAUSE;
        let answer = until(group.runtime(), Some(deadline), group.calls.deliver(host, ABSENT, ()));
        answer.await.and_then(Result::ok)
    };
    match ranks.filter(|ranks| !ranks.is_empty()) {
        Some(ranks) => super::host::describe_missing(ranks),
        None => format!("{host} has yet to admit it"),
    }
}

/// A program that keeps no log would otherwise seem to hang.
fn say(text: &str) {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        _ = io::stderr().write_all(format!("gradwire: {text}\n").as_bytes());
    } else {
        tracing::warn!("{text}");
    }
}

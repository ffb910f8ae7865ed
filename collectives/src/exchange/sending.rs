//! Sees one message through to its member, across broken links and full mailboxes.

use std::time::Duration;

use gradwire_core::{BoxFuture, Destination, Error, ErrorKind, Result, Worker, WorkerInfo};

use super::protocol::{Message, POST, Receipt};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Sends `message` now. The future ends when `to` has it, and sends it again if need be.
pub(super) fn send(
    worker: &Worker,
    to: &WorkerInfo,
    message: Message,
) -> BoxFuture<'static, Result<()>> {
    let first = worker.call(to.without_timeout(), POST, message.clone());
    let (worker, to) = (worker.clone(), to.clone());
    Box::pin(async move {
        match first.await {
            Ok(Receipt::Accepted) => Ok(()),
            Ok(Receipt::Over(cause)) => Err(cause.unwrap_or_else(|| given_up(&to))),
            Err(error) if !is_worth_repeating(&error) => Err(error),
            Ok(Receipt::Full) | Err(_) => Box::pin(repeat(&worker, &to, message)).await,
        }
    })
}

fn is_worth_repeating(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Connection | ErrorKind::Overloaded)
}

async fn repeat(worker: &Worker, to: &WorkerInfo, message: Message) -> Result<()> {
    let mut pause = FIRST_PAUSE;
    loop {
        match worker.deliver(to, POST, message.clone()).await? {
            // An earlier copy may have let the operation finish there.
            Receipt::Accepted | Receipt::Over(None) => return Ok(()),
            Receipt::Over(Some(cause)) => return Err(cause),
            Receipt::Full => worker.sleep(pause).await,
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

pub(super) fn given_up(member: &WorkerInfo) -> Error {
    Error::new(ErrorKind::Cancelled, format!("{member} has given the operation up"))
}

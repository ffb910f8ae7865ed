//! What the services of this crate share.

use gradwire_core::{RRef, RemoteFn, Result, RpcFuture, Worker};

/// A function that is called on the owner of a `T`.
pub(crate) type Method<T, A, R> = RemoteFn<(RRef<T>, A), R>;

/// Waits for every call, even after one has failed.
pub(crate) async fn all_answers<T: Send + 'static>(calls: Vec<RpcFuture<T>>) -> Result<Vec<T>> {
    let mut answers = Vec::with_capacity(calls.len());
    for call in calls {
        answers.push(call.await);
    }
    answers.into_iter().collect()
}

pub(crate) fn blocking<T: Send + 'static>(
    worker: &Worker,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> RpcFuture<T> {
    worker.spawn_blocking(|| Ok(job()?))
}

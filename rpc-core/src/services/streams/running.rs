//! Runs the user's code that makes a stream's items. It is no activity, so `sync` does not wait for it.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use futures_util::{Stream, StreamExt};

use super::Streams;
use super::producer::{Kind, Running};
use super::stream::RemoteStream;
use crate::kernel::error::{Failure, Result};
use crate::kernel::future::{block_on, yield_once};
use crate::kernel::scope::{RequestState, Scope};
use crate::kernel::tasks::{Disposing, Tasks};
use crate::services::wire::{Wire, cbor};

impl Streams {
    pub(crate) fn produce<T: Wire<M>, M>(
        self: &Arc<Self>,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> RemoteStream<T> {
        let write: cbor::WriteFn<T> = cbor::write::<T, M>;
        let start = move |running: Running| {
            let runtime = running.tasks().runtime.clone();
            runtime.spawn(Box::pin(async move {
                let outcome = drain(&running, items, write).await;
                running.finish(outcome);
            }));
        };
        let (lease, id) = self.open(Kind::Async, Box::new(start));
        RemoteStream::new(lease, id)
    }

    pub(crate) fn produce_blocking<T: Wire<M>, M>(
        self: &Arc<Self>,
        items: impl IntoIterator<Item = Result<T, Failure>> + Send + 'static,
    ) -> RemoteStream<T> {
        let write: cbor::WriteFn<T> = cbor::write::<T, M>;
        let start = move |running: Running| {
            running.tasks().clone().spawn_thread(move |turn| match turn {
                Ok(()) => {
                    let outcome = drain_blocking(&running, items, write);
                    running.finish(outcome);
                }
                Err(error) => {
                    running.tasks().dispose(items);
                    running.finish(Err(error));
                }
            });
        };
        let (lease, id) = self.open(Kind::Blocking, Box::new(start));
        RemoteStream::new(lease, id)
    }
}

/// A handler may be the reader, so the producer's calls are nested. It outlives the request that made
/// it, so it has neither that one's deadline nor its context.
fn scope(tasks: &Tasks) -> Scope {
    let request = RequestState { nested: true, is_late: true, ..tasks.request_state() };
    Scope { request, ..Scope::default() }
}

async fn drain<T>(
    running: &Running,
    items: impl Stream<Item = Result<T, Failure>>,
    write: cbor::WriteFn<T>,
) -> Result<()> {
    let work = async {
        let mut items = pin!(items);
        // If the stream is closed, `closed` below has this disposed of.
        while running.is_wanted().await {
            let Some(item) = items.next().await else { return Ok(()) };
            running.push(item?, write)?;
            // Or else a producer that computes would keep its items from leaving.
            yield_once().await;
        }
        std::future::pending().await
    };
    let work = pin!(Disposing::new(&**running.tasks(), Box::pin(work)));
    let scope = scope(running.tasks());
    match select(pin!(scope.surround(work)), pin!(running.closed())).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(_) => Ok(()),
    }
}

fn drain_blocking<T>(
    running: &Running,
    items: impl IntoIterator<Item = Result<T, Failure>>,
    write: cbor::WriteFn<T>,
) -> Result<()> {
    let mut scope = scope(running.tasks());
    (scope.request.on_executor, scope.request.holds_thread) = (false, true);
    scope.enter(|| {
        let mut items = items.into_iter();
        while block_on(running.is_wanted())
            && let Some(item) = items.next()
        {
            running.push(item?, write)?;
        }
        Ok(())
    })?
}

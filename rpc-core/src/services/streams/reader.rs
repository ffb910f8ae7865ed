//! The reader's side of a stream: it pulls ahead, and hands the items out in order.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use super::item::Item;
use super::window::{Batch, Pull, Then};
use super::{Lease, PULL, StreamId};
use crate::kernel::error::{Error, Result};
use crate::kernel::runtime::BoxFuture;
use crate::services::calls::settling::all_confirmed;
use crate::services::references::RRef;
use crate::services::wire::cbor::ReadFn;
use crate::services::wire::coding::{self, Coded};

/// All of a stream that travels.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) lease: RRef<Lease>,
    pub(super) id: StreamId,
    pub(super) taken: u64,
    pub(super) window: NonZeroUsize,
}

/// It has no task: a pull goes on by itself, and its answer is looked at when an item is asked for.
pub(super) struct Reader<T> {
    next: Next,
    arrived: VecDeque<Arrived<T>>,
    read: ReadFn<T>,
    pub(super) cursor: Cursor,
}

/// What comes after the items that have arrived.
enum Next {
    Pulling(BoxFuture<'static, Result<Batch>>),
    Then(Then),
}

struct Arrived<T> {
    value: T,
    /// Once the item is taken the producer lets go of its references, so ours must count by then.
    confirmed: Option<BoxFuture<'static, ()>>,
}

impl<T> Reader<T> {
    pub(super) fn new(cursor: Cursor, read: ReadFn<T>) -> Self {
        Self { next: Next::Then(Then::PullAt(0)), arrived: VecDeque::new(), read, cursor }
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.pull_ahead(cx);
        let Some(first) = self.arrived.front_mut() else {
            return match &self.next {
                Next::Then(Then::End) => Poll::Ready(None),
                Next::Then(Then::Fail(error)) => Poll::Ready(Some(Err(error.clone()))),
                Next::Pulling(_) | Next::Then(Then::PullAt(_)) => Poll::Pending,
            };
        };
        if let Some(confirmed) = &mut first.confirmed {
            ready!(confirmed.poll_unpin(cx));
        }
        let first = self.arrived.pop_front();
        self.cursor.taken += 1;
        self.pull_ahead(cx);
        Poll::Ready(first.map(|first| Ok(first.value)))
    }

    /// It leaves a pull under way, unless there are items to take or no more will come.
    fn pull_ahead(&mut self, cx: &mut Context<'_>) {
        loop {
            self.next = match &mut self.next {
                Next::Pulling(pull) => {
                    let Poll::Ready(answer) = pull.poll_unpin(cx) else { return };
                    Next::Then(self.accept(answer).unwrap_or_else(Then::Fail))
                }
                Next::Then(Then::PullAt(position))
                    if *position <= self.cursor.taken || self.arrived.is_empty() =>
                {
                    Next::Pulling(self.pull())
                }
                Next::Then(_) => return,
            };
        }
    }

    fn received(&self) -> u64 {
        self.cursor.taken.saturating_add(self.arrived.len() as u64)
    }

    fn pull(&self) -> BoxFuture<'static, Result<Batch>> {
        let Cursor { ref lease, id, taken, window } = self.cursor;
        let (calls, producer) = (lease.references().calls().clone(), lease.owner().clone());
        let pull = Pull { taken, received: self.received(), window };
        Box::pin(async move { calls.deliver(&producer, PULL, (id, pull)).await })
    }

    fn accept(&mut self, answer: Result<Batch>) -> Result<Then> {
        let Batch { items, then } = answer.map_err(|error| self.broken(error))?;
        for item in items {
            let arrived = self.decode(item).map_err(|error| self.broken(error))?;
            self.arrived.push_back(arrived);
        }
        Ok(then)
    }

    fn decode(&self, item: Item) -> Result<Arrived<T>> {
        let registry = self.cursor.lease.references().calls().registry();
        let Coded { value, references } =
            coding::decode(Some(registry), self.read, &mut item.into_message())?;
        let confirmed = (!references.is_empty()).then(|| all_confirmed(references).boxed());
        Ok(Arrived { value, confirmed })
    }

    fn broken(&self, cause: Error) -> Error {
        let (producer, item) = (self.cursor.lease.owner(), self.received());
        let context = format_args!("the stream from {producer} broke off at item {item}");
        cause.context(context).with_may_have_run(true)
    }
}

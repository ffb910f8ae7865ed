//! The stream that programs hold, and how it moves to another worker.

use std::fmt;
use std::future::poll_fn;
use std::mem;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::stream::{FusedStream, Stream};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::reader::{Cursor, Reader};
use super::{Lease, StreamId};
use crate::kernel::error::{Error, Result};
use crate::kernel::future::wait_within_request;
use crate::services::references::RRef;
use crate::services::wire::{Foreign, Plain, Via, Wire, cbor};

const DEFAULT_WINDOW: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Items that one worker produces, for one reader on any worker.
///
/// Make one with [`stream`](crate::Worker::stream) or [`stream_blocking`](crate::Worker::stream_blocking),
/// and put it anywhere inside arguments and results. Sending it moves it, with the items that have not
/// been taken. The producer starts at the first read, and stays at most a [window](Self::with_window)
/// ahead. **Dropping the stream stops the producer**, and so does its reader's death.
///
/// An error is the last item. `sync` and shutdown wait neither for a reader nor for a producer.
///
/// ```
/// # use gradwire_core::{RemoteFn, RemoteStream, Result, Worker};
/// const GENERATE: RemoteFn<String, RemoteStream<String>> = RemoteFn::new("generate");
///
/// async fn print_answer(worker: &Worker) -> Result<()> {
///     let mut tokens = worker.call("model", GENERATE, "Once upon".to_owned()).await?;
///     while let Some(token) = tokens.next().await {
///         print!("{}", token?);
///     }
///     Ok(())
/// }
/// ```
#[must_use = "dropping the stream stops its producer"]
pub struct RemoteStream<T>(Mutex<State<T>>);

enum State<T> {
    Open(Box<Reader<T>>),
    Sent,
    Ended,
    /// The error has been handed out.
    Failed(Error),
}

impl<T> RemoteStream<T> {
    pub(super) fn new<M>(lease: RRef<Lease>, id: StreamId) -> Self
    where
        T: Wire<M>,
    {
        Self::at(Some(Cursor { lease, id, taken: 0, window: DEFAULT_WINDOW }))
    }

    fn at<M>(cursor: Option<Cursor>) -> Self
    where
        T: Wire<M>,
    {
        let open = |cursor| State::Open(Box::new(Reader::new(cursor, cbor::read::<T, M>)));
        Self(Mutex::new(cursor.map_or(State::Ended, open)))
    }

    /// Lets the producer be `items` ahead of what has been taken, in place of 16. Zero counts as one.
    ///
    /// The setting travels with the stream. The producer also waits while those items hold its worker's
    /// [`credit_bytes`](crate::Limits::credit_bytes), or 16 MiB if that is the default.
    pub fn with_window(mut self, items: usize) -> Self {
        if let State::Open(reader) = self.0.get_mut() {
            reader.cursor.window = NonZeroUsize::new(items).unwrap_or(NonZeroUsize::MIN);
        }
        self
    }

    /// The next item, or `None` after the last. It has no timeout, but fails if the producer dies.
    ///
    /// Dropping the future ends only the wait, and loses no item.
    #[expect(clippy::should_implement_trait, reason = "it is `StreamExt::next`, with no import")]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<T>>> + Unpin {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx))
    }

    /// Blocks this thread for the [`next`](Self::next) item, as [`RpcFuture::wait`](crate::RpcFuture::wait)
    /// does for a call. If that wait is refused or cut short, the error does not end the stream.
    pub fn next_blocking(&mut self) -> Option<Result<T>> {
        wait_within_request(self.next()).unwrap_or_else(|error| Some(Err(error)))
    }
}

fn already_sent() -> Error {
    Error::invalid("this stream has been sent in a call, and so has moved to its receiver")
}

impl<T> Stream for RemoteStream<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let state = self.get_mut().0.get_mut();
        let item = match state {
            State::Open(reader) => ready!(reader.poll_next(cx)),
            State::Sent => Some(Err(already_sent())),
            State::Ended | State::Failed(_) => return Poll::Ready(None),
        };
        match &item {
            Some(Ok(_)) => {}
            Some(Err(error)) => *state = State::Failed(error.clone()),
            None => *state = State::Ended,
        }
        Poll::Ready(item)
    }
}

impl<T> FusedStream for RemoteStream<T> {
    fn is_terminated(&self) -> bool {
        matches!(*self.0.lock(), State::Ended | State::Failed(_))
    }
}

impl<T> fmt::Debug for RemoteStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match &*self.0.lock() {
            State::Open(reader) => {
                format!("from {}, at item {}", reader.cursor.lease.owner(), reader.cursor.taken)
            }
            State::Sent => "sent".to_owned(),
            State::Ended => "ended".to_owned(),
            State::Failed(_) => "failed".to_owned(),
        };
        write!(f, "RemoteStream({state})")
    }
}

impl<T> Serialize for RemoteStream<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let state = mem::replace(&mut *self.0.lock(), State::Sent);
        let written = match &state {
            State::Open(reader) => Some(&reader.cursor).serialize(serializer),
            State::Ended => None::<Cursor>.serialize(serializer),
            State::Sent => return Err(ser::Error::custom(already_sent())),
            State::Failed(error) => {
                Err(ser::Error::custom(format_args!("this stream has failed: {error}")))
            }
        };
        if written.is_err() {
            *self.0.lock() = state;
        }
        written
    }
}

impl<'de, T: Serialize + DeserializeOwned + Send + 'static> Deserialize<'de> for RemoteStream<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self::at::<Plain>)
    }
}

impl<T: Foreign<M>, M> Foreign<RemoteStream<M>> for RemoteStream<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Serialize::serialize(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self::at::<Via<M>>)
    }
}

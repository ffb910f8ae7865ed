//! The streams that a worker produces.

use futures_util::Stream;

use super::Worker;
use crate::kernel::error::{Failure, Result};
use crate::services::streams::RemoteStream;
use crate::services::wire::Wire;

/// Streams.
impl Worker {
    /// Makes `items` a value that can go in a call, for its receiver to read.
    ///
    /// They are polled on the runtime, outside any gradient context, and dropped when the reader is
    /// gone. Their first error or panic ends the stream, and reaches the reader after the items before it.
    pub fn stream<T: Wire<M>, M>(
        &self,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> RemoteStream<T> {
        self.node.streams.produce(items)
    }

    /// As [`stream`](Self::stream), for an iterator that computes or blocks.
    ///
    /// From the first read it has one thread of its own, which counts against
    /// [`waiting_threads`](crate::Limits::waiting_threads). An item that has been begun is finished.
    ///
    /// ```
    /// # use gradwire_core::{Call, Failure, RemoteStream};
    /// # use std::io::{BufRead, BufReader};
    /// fn lines(call: Call, path: String) -> Result<RemoteStream<String>, Failure> {
    ///     let file = BufReader::new(std::fs::File::open(path)?);
    ///     Ok(call.worker().stream_blocking(file.lines().map(|line| Ok(line?))))
    /// }
    /// ```
    pub fn stream_blocking<T: Wire<M>, M>(
        &self,
        items: impl IntoIterator<Item = Result<T, Failure>> + Send + 'static,
    ) -> RemoteStream<T> {
        self.node.streams.produce_blocking(items)
    }
}

//! The hook through which gradients, traces and a host framework's own state follow calls.

use std::any::Any;
use std::sync::Arc;

use crate::kernel::error::{Error, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::Message;
use crate::kernel::scope::Ambient;
use crate::worker::Worker;

/// Adds headers to messages, sees their buffers, and sets state around handlers and tasks.
///
/// It sees every call that [`sync`](Worker::sync) waits for, the library's own included. Its
/// methods run on the hot path and must not block. Extensions are called in the order in which they
/// were added.
///
/// ```
/// # use gradwire_core::{CallInfo, Extension, HeaderId, Message, ReplyHook, Result};
/// /// Says in each request which job it belongs to.
/// struct JobName(String);
///
/// impl Extension for JobName {
///     fn on_call(&self, _: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
///         request.headers.insert(HeaderId(256), self.0.as_bytes());
///         Ok(None)
///     }
/// }
/// ```
pub trait Extension: Any + Send + Sync {
    /// Takes this thread's state, to carry it into a task or a continuation that is being started.
    fn capture(&self) -> Option<Arc<dyn Ambient>> {
        None
    }

    /// Sees a request on the caller's thread, once it is encoded. An error fails the call unsent.
    fn on_call(&self, call: &CallInfo<'_>, request: &mut Message) -> Result<Option<ReplyHook>> {
        let _ = (call, request);
        Ok(None)
    }

    /// Sees a request on the callee before it is decoded, and gives the state for its handler.
    /// An error fails the call.
    fn on_request(
        &self,
        call: &CallInfo<'_>,
        request: &mut Message,
    ) -> Result<Option<Arc<dyn Ambient>>> {
        let _ = (call, request);
        Ok(None)
    }

    /// Hears that `peer` has left or died. By now [`Worker::is_gone`] says so.
    fn on_peer_gone(&self, worker: &Worker, peer: &WorkerInfo) {
        let _ = (worker, peer);
    }

    /// Hears that the worker has stopped, and lets go of all that it holds.
    fn on_stop(&self) {}

    /// Counts for [`Snapshot::counts`](crate::Snapshot::counts), under names with a prefix of its
    /// own. Each is zero when nothing is going on.
    fn counts(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

pub(crate) type Extensions = Arc<[Arc<dyn Extension>]>;

/// Sees the outcome of one call, before it is decoded. It is called exactly once, on any thread.
/// An error replaces a reply.
pub type ReplyHook = Box<dyn FnOnce(Result<&mut Message, &Error>) -> Result<()> + Send>;

/// A call, as an [`Extension`] sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CallInfo<'a> {
    /// This worker.
    pub worker: &'a Worker,
    /// The other end, which may be this worker too.
    pub peer: &'a WorkerInfo,
    /// The function's name.
    pub function: &'a str,
    /// How the call was made.
    pub form: CallForm,
    /// Whether the function is a [control](crate::RemoteFn::control) function.
    pub control: bool,
}

/// How a call was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallForm {
    /// With [`Worker::call`].
    Future = 0,
    /// With [`Worker::call_blocking`].
    Blocking = 1,
    /// With [`Worker::remote`]. The result stays with the callee, and the reply is empty.
    Reference = 2,
}

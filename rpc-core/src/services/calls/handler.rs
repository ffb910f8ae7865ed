//! The functions that a worker serves, with their types erased.

use std::any::type_name;
use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::function::{Class, RemoteFn};
use crate::kernel::error::{Error, ErrorKind, Failure, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::{Message, MessageKind};
use crate::kernel::runtime::BoxFuture;
use crate::kernel::scope::Scope;
use crate::services::node::Node;
use crate::services::references::{self, Value};
use crate::services::wire::coding::{self, Coded};
use crate::worker::Worker;

/// What a handler knows about the call that it serves.
#[derive(Clone)]
pub struct Call {
    pub(super) worker: Worker,
    pub(super) caller: WorkerInfo,
    pub(super) scope: Scope,
}

impl Call {
    /// The worker that the handler runs on, for nested calls. This handle does not keep it running.
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// The worker that made the call.
    pub fn caller(&self) -> &WorkerInfo {
        &self.caller
    }

    /// When the caller will stop waiting, as far as it knew when it made the call: the earlier of the
    /// call's own deadline and that of the request that it was serving.
    pub fn deadline(&self) -> Option<Instant> {
        self.scope.frame.deadline
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        self.worker.node()
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("caller", &self.caller).finish_non_exhaustive()
    }
}

pub(crate) enum Returned {
    Reply(Coded<Message>),
    Kept(Value),
}

pub(crate) trait Handler: Send + Sync {
    /// Runs the function, and either encodes its result or, if asked to `keep` it, wraps it.
    fn run(&self, call: Call, request: Message, keep: bool) -> BoxFuture<'_, Result<Returned>>;
}

pub(super) struct Served {
    pub(super) class: Class,
    pub(super) handler: Box<dyn Handler>,
    /// Whether its first poll was brief last time, so that it may run where requests are received.
    pub(super) is_quick: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Functions {
    served: FxHashMap<&'static str, Served>,
    /// The first mistake, which is reported when the worker starts.
    mistake: Option<Error>,
}

impl Functions {
    pub(crate) fn add<A, R, F>(
        &mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> F + Send + Sync + 'static,
    ) where
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        self.add_untyped(function.name, function.class, Box::new(Typed { function, handler }));
    }

    pub(crate) fn add_blocking<A: Send + 'static, R: Send + Sync + 'static>(
        &mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> Result<R, Failure> + Send + Sync + 'static,
    ) {
        let handler = Arc::new(handler);
        self.add(function, move |call, arguments| {
            let (handler, tasks, scope) =
                (handler.clone(), call.node().tasks.clone(), call.scope.clone());
            let job = tasks.spawn_blocking(scope, move || Ok(handler(call, arguments)?));
            async { Ok(job.await?) }
        });
    }

    pub(crate) fn add_untyped(
        &mut self,
        name: &'static str,
        class: Class,
        handler: Box<dyn Handler>,
    ) {
        let served = Served { class, handler, is_quick: AtomicBool::new(class != Class::Ordinary) };
        let mistake = if name.is_empty() || name.len() > MessageKind::MAX_BYTES {
            format!(
                "{name:?} cannot name a function: a name has 1 to {} bytes",
                MessageKind::MAX_BYTES
            )
        } else if self.served.insert(name, served).is_some() {
            format!("the function {name:?} is served twice")
        } else {
            return;
        };
        self.mistake.get_or_insert(Error::invalid(mistake));
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.mistake.clone().map_or(Ok(()), Err)
    }

    pub(super) fn find(&self, kind: &MessageKind) -> Result<&Served> {
        self.served.get(kind.as_str()).ok_or_else(|| {
            Error::new(
                ErrorKind::UnknownFunction,
                format!("no function {:?} is served there", kind.as_str()),
            )
        })
    }
}

struct Typed<A, R, H> {
    function: RemoteFn<A, R>,
    handler: H,
}

impl<A, R, H, F> Handler for Typed<A, R, H>
where
    A: Send + 'static,
    R: Send + Sync + 'static,
    H: Fn(Call, A) -> F + Send + Sync,
    F: Future<Output = Result<R, Failure>> + Send,
{
    fn run(&self, call: Call, request: Message, keep: bool) -> BoxFuture<'_, Result<Returned>> {
        Box::pin(async move {
            let node = call.node().clone();
            let arguments = coding::decode(Some(&node), self.function.read_arguments, request)?;
            references::all_confirmed(arguments.references).await;
            let outcome = (self.handler)(call, arguments.value).await;
            let result = outcome.map_err(|failure| failure.into_error().with_may_have_run(true))?;
            let write = self.function.result.map(|(write, _)| write);
            if keep {
                return Ok(Returned::Kept(Value::new(result, write)));
            }
            let encoded = write
                .ok_or_else(unsendable::<R>)
                .and_then(|write| coding::encode(Some(&node), |payload| write(&result, payload)));
            encoded.map(Returned::Reply).map_err(|error| error.with_may_have_run(true))
        })
    }
}

pub(crate) fn unsendable<T>() -> Error {
    Error::new(ErrorKind::Encode, format!("a `{}` cannot be sent: it is opaque", type_name::<T>()))
}

//! The functions that a worker serves, with their types erased.

use std::future::Future;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use rustc_hash::FxHashMap;

use super::Calls;
use super::blocking::Blocking;
use super::function::{Class, RemoteFn};
use super::inlining::Inlining;
use super::settling::all_confirmed;
use crate::kernel::agent::Priority;
use crate::kernel::backlog::{Backlog, Replies};
use crate::kernel::error::{Error, ErrorKind, Failure, Result};
use crate::kernel::identity::WorkerInfo;
use crate::kernel::message::{Message, MessageKind};
use crate::kernel::runtime::BoxFuture;
use crate::kernel::scope::Scope;
use crate::services::extension::CallForm;
use crate::services::wire::coding::{self, Coded};
use crate::services::wire::value::{Value, unsendable};
use crate::worker::Worker;

/// What a handler knows about the call that it serves.
///
/// ```
/// # use gradwire_core::{Call, Failure, RemoteFn};
/// const ECHO: RemoteFn<String, String> = RemoteFn::new("echo");
///
/// async fn call_back(call: Call, text: String) -> Result<String, Failure> {
///     Ok(call.worker().call(call.caller(), ECHO, text).await?)
/// }
/// ```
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
        self.scope.request.deadline
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("caller", &self.caller).finish_non_exhaustive()
    }
}

pub(crate) enum Returned {
    /// Boxed, since it is passed up through every layer around the handler.
    Reply(Box<Coded<Message>>),
    Kept(Value),
}

impl Returned {
    #[inline]
    pub(crate) fn reply(reply: Coded<Message>) -> Self {
        Self::Reply(Box::new(reply))
    }
}

/// A request that is about to be handled.
#[derive(Clone, Copy)]
pub(crate) struct Invocation<'a> {
    pub(crate) calls: &'a Calls,
    pub(super) function: &'static str,
    pub(super) form: CallForm,
    pub(super) priority: Priority,
    pub(super) request_bytes: usize,
    /// The caller's unsent replies, if they may hold this request back.
    pub(super) backlog: Option<&'a Backlog>,
}

impl Invocation<'_> {
    pub(super) fn replies(&self) -> Option<Arc<Replies>> {
        self.backlog.map(|backlog| backlog.of(self.function, &self.calls.limits))
    }
}

pub(crate) trait Handler: Send + Sync {
    /// Runs the function, and either encodes its result or, for [`CallForm::Reference`], wraps it.
    /// It takes the payload and the buffers out of `request`.
    fn run<'a>(
        &'a self,
        invocation: Invocation<'a>,
        call: Call,
        request: &'a mut Message,
    ) -> BoxFuture<'a, Result<Returned>>;
}

/// What lies between decoding the arguments and encoding the result.
pub(super) trait Body<A, R>: Send + Sync + 'static {
    fn run(
        &self,
        invocation: Invocation<'_>,
        call: Call,
        arguments: A,
    ) -> impl Future<Output = Result<R>> + Send;
}

struct Async<H>(H);

impl<A, R, H, F> Body<A, R> for Async<H>
where
    H: Fn(Call, A) -> F + Send + Sync + 'static,
    F: Future<Output = Result<R, Failure>> + Send,
{
    fn run(
        &self,
        _: Invocation<'_>,
        call: Call,
        arguments: A,
    ) -> impl Future<Output = Result<R>> + Send {
        self.0(call, arguments).map(|outcome| outcome.map_err(failed))
    }
}

/// A body that gives the future of the result.
struct Deferred<B, F>(B, PhantomData<fn() -> F>);

impl<A: Send, R, B, F> Body<A, R> for Deferred<B, F>
where
    B: Body<A, F>,
    F: Future<Output = Result<R, Failure>> + Send + 'static,
{
    async fn run(&self, invocation: Invocation<'_>, call: Call, arguments: A) -> Result<R> {
        let rest = self.0.run(invocation, call, arguments).await?;
        rest.await.map_err(failed)
    }
}

pub(super) fn failed(failure: Failure) -> Error {
    failure.into_error().with_may_have_run(true)
}

pub(super) struct Served {
    pub(super) name: &'static str,
    pub(super) class: Class,
    pub(super) handler: Box<dyn Handler>,
    pub(super) inlining: Inlining,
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
        self.add_untyped(
            function.name,
            function.class,
            Box::new(Typed { function, body: Async(handler) }),
        );
    }

    /// Adds a function of `service`, whose handler is given that.
    pub(crate) fn add_with<S, A, R, F>(
        &mut self,
        service: &Arc<S>,
        function: RemoteFn<A, R>,
        handler: impl Fn(Arc<S>, Call, A) -> F + Send + Sync + 'static,
    ) where
        S: Send + Sync + 'static,
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        let service = service.clone();
        self.add(function, move |call, arguments| handler(service.clone(), call, arguments));
    }

    pub(crate) fn add_blocking<A: Send + 'static, R: Send + Sync + 'static>(
        &mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> Result<R, Failure> + Send + Sync + 'static,
    ) {
        let body = Blocking(Arc::new(handler));
        self.add_untyped(function.name, function.class, Box::new(Typed { function, body }));
    }

    pub(crate) fn add_deferred<A, R, F>(
        &mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(Call, A) -> Result<F, Failure> + Send + Sync + 'static,
    ) where
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        let body = Deferred(Blocking(Arc::new(handler)), PhantomData);
        self.add_untyped(function.name, function.class, Box::new(Typed { function, body }));
    }

    pub(crate) fn add_untyped(
        &mut self,
        name: &'static str,
        class: Class,
        handler: Box<dyn Handler>,
    ) {
        let served = Served { name, class, handler, inlining: Inlining::new(class) };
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

struct Typed<A, R, B> {
    function: RemoteFn<A, R>,
    body: B,
}

impl<A: Send + 'static, R: Send + Sync + 'static, B: Body<A, R>> Handler for Typed<A, R, B> {
    fn run<'a>(
        &'a self,
        invocation: Invocation<'a>,
        call: Call,
        request: &'a mut Message,
    ) -> BoxFuture<'a, Result<Returned>> {
        Box::pin(async move {
            let registry = Some(&invocation.calls.registry);
            let arguments = coding::decode(registry, self.function.read_arguments, request)?;
            if !arguments.references.is_empty() {
                all_confirmed(arguments.references).await;
            }
            let result = self.body.run(invocation, call, arguments.value).await?;
            let write = self.function.result.map(|(write, _)| write);
            if invocation.form == CallForm::Reference {
                return Ok(Returned::Kept(Value::new(result, write)));
            }
            let encoded = write
                .ok_or_else(unsendable::<R>)
                .and_then(|write| coding::encode(registry, |payload| write(&result, payload)))
                .map(Returned::reply);
            let dropped = invocation.calls.tasks.try_dispose_here(result);
            dropped.and(encoded).map_err(|error| error.with_may_have_run(true))
        })
    }
}

//! The functions that a worker serves, with their types erased.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Calls;
use super::function::{Class, RemoteFn};
use super::settling::all_confirmed;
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
    Reply(Coded<Message>),
    Kept(Value),
}

pub(crate) trait Handler: Send + Sync {
    /// Runs the function, and either encodes its result or, for [`CallForm::Reference`], wraps it.
    fn run<'a>(
        &'a self,
        calls: &'a Calls,
        call: Call,
        request: Message,
        form: CallForm,
    ) -> BoxFuture<'a, Result<Returned>>;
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
        self.add_typed(function, move |_, call, arguments| handler(call, arguments));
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
        let handler = Arc::new(handler);
        self.add_typed(function, move |calls, call, arguments| {
            let (handler, scope) = (handler.clone(), call.scope.clone());
            let job = calls.tasks.spawn_blocking(scope, move || Ok(handler(call, arguments)?));
            async { Ok(job.await?) }
        });
    }

    fn add_typed<A, R, F>(
        &mut self,
        function: RemoteFn<A, R>,
        handler: impl Fn(&Calls, Call, A) -> F + Send + Sync + 'static,
    ) where
        A: Send + 'static,
        R: Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        self.add_untyped(function.name, function.class, Box::new(Typed { function, handler }));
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
    H: Fn(&Calls, Call, A) -> F + Send + Sync,
    F: Future<Output = Result<R, Failure>> + Send,
{
    fn run<'a>(
        &'a self,
        calls: &'a Calls,
        call: Call,
        request: Message,
        form: CallForm,
    ) -> BoxFuture<'a, Result<Returned>> {
        Box::pin(async move {
            let registry = Some(&calls.registry);
            let arguments = coding::decode(registry, self.function.read_arguments, request)?;
            all_confirmed(arguments.references).await;
            let outcome = (self.handler)(calls, call, arguments.value).await;
            let result = outcome.map_err(|failure| failure.into_error().with_may_have_run(true))?;
            let write = self.function.result.map(|(write, _)| write);
            if form == CallForm::Reference {
                return Ok(Returned::Kept(Value::new(result, write)));
            }
            let encoded = write
                .ok_or_else(unsendable::<R>)
                .and_then(|write| coding::encode(registry, |payload| write(&result, payload)));
            encoded.map(Returned::Reply).map_err(|error| error.with_may_have_run(true))
        })
    }
}

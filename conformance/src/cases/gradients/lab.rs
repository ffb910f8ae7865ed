//! Runs one forward pass twice, across workers and with none, and compares the gradients.
//!
//! A case writes the pass as nested closures. Its workers share a process, so a call need only carry
//! the number of the closure to run; the tensors do cross the wire.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::iter::zip;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use gradwire_autograd::{Context, ContextId, Report};
use gradwire_core::wire::{Plain, Via};
use gradwire_core::{BoxFuture, Builder, Call, Destination, RRef, RemoteFn, Worker};
use parking_lot::Mutex;

use super::math::{Math, Numbers, Val};
use crate::cases::probe::{count, sync_all};
use crate::harness::{Outcome, Rig};
use crate::tiny::Precision;

pub(super) const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// How many elements a parameter has, unless a case says otherwise.
pub(super) const WIDTH: usize = 3;

pub(super) type Vals<E> = Vec<Val<E>>;
type Body<E> = Box<dyn FnOnce(Site<E>, Vals<E>) -> BoxFuture<'static, Outcome<Vals<E>>> + Send>;

/// A parameter's worker, and its name there.
type Key = (&'static str, String);

/// The gradients that a local run gave.
pub(super) type Expected = BTreeMap<Key, Numbers>;

/// How a call is made.
#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    Future,
    Blocking,
    Reference,
    /// For a reference, which that worker is handed and fetches.
    FetchedBy(&'static str),
    Within(Duration),
}

struct Shared<E: Math> {
    bodies: Mutex<Vec<Option<Body<E>>>>,
    parameters: Mutex<BTreeMap<Key, Val<E>>>,
}

/// Where a piece of a forward pass is running.
pub(super) struct Site<E: Math> {
    pub(super) name: &'static str,
    /// `None` in the local run.
    pub(super) worker: Option<Worker>,
    shared: Arc<Shared<E>>,
}

impl<E: Math> Clone for Site<E> {
    fn clone(&self) -> Self {
        Self { name: self.name, worker: self.worker.clone(), shared: self.shared.clone() }
    }
}

impl<E: Math> Site<E> {
    const RUN: RemoteFn<(usize, Vals<E>), Vals<E>> = RemoteFn::new("run");
    const FETCH: RemoteFn<RRef<Vals<E>>, Vals<E>> = RemoteFn::new("fetch");
    const MAKE: RemoteFn<usize, E::Tensor> = RemoteFn::new::<Plain, Via<E>>("make");

    /// This worker's parameter called `name`.
    pub(super) fn parameter(&self, name: &str) -> Val<E> {
        self.parameter_of(name, WIDTH, Precision::Double)
    }

    pub(super) fn parameter_of(&self, name: &str, width: usize, precision: Precision) -> Val<E> {
        let mut parameters = self.shared.parameters.lock();
        let parameter = parameters.entry((self.name, name.into())).or_insert_with_key(|key| {
            let mut rng =
                fastrand::Rng::with_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one(key));
            let values: Vec<f64> = (0..width).map(|_| rng.f64() * 2.0 - 1.0).collect();
            Val::new(E::parameter(&values, precision))
        });
        parameter.clone()
    }

    /// A layer with this worker's parameter called `name`.
    pub(super) fn layer(&self, name: &str, input: &Val<E>) -> Val<E> {
        (input * self.parameter(name)).tanh()
    }

    /// The context that this code is in.
    pub(super) fn context(&self) -> Option<Context<E>> {
        Context::current(self.worker.as_ref()?)
    }

    /// Runs that layer on the worker `to`.
    pub(super) async fn layer_on(
        &self,
        to: &'static str,
        name: &'static str,
        input: &Val<E>,
    ) -> Outcome<Val<E>> {
        let [output] =
            self.call(to, [input], async move |site, [x]| Ok([site.layer(name, &x)])).await?;
        Ok(output)
    }

    pub(super) fn call<const N: usize, const M: usize, F>(
        &self,
        to: &'static str,
        inputs: [&Val<E>; N],
        body: impl FnOnce(Self, [Val<E>; N]) -> F + Send + 'static,
    ) -> BoxFuture<'static, Outcome<[Val<E>; M]>>
    where
        F: Future<Output = Outcome<[Val<E>; M]>> + Send + 'static,
    {
        self.call_as(Form::Future, to, inputs, body)
    }

    pub(super) fn call_as<const N: usize, const M: usize, F>(
        &self,
        form: Form,
        to: &'static str,
        inputs: [&Val<E>; N],
        body: impl FnOnce(Self, [Val<E>; N]) -> F + Send + 'static,
    ) -> BoxFuture<'static, Outcome<[Val<E>; M]>>
    where
        F: Future<Output = Outcome<[Val<E>; M]>> + Send + 'static,
    {
        let body =
            |site, inputs| async move { Ok(body(site, exactly(inputs)?).await?.into()) }.boxed();
        let outputs = self.start(form, to, inputs.map(Val::clone).into(), Box::new(body));
        Box::pin(async move { exactly(outputs.await?) })
    }

    /// Starts `body` on the worker `to`.
    pub(super) fn start(
        &self,
        form: Form,
        to: &'static str,
        inputs: Vals<E>,
        body: Body<E>,
    ) -> BoxFuture<'static, Outcome<Vals<E>>> {
        let Some(worker) = self.worker.clone() else {
            return body(Self { name: to, ..self.clone() }, inputs);
        };
        let arguments = (self.register(body), inputs);
        let started = match form {
            Form::Future => Ok(worker.call(to, Self::RUN, arguments)),
            Form::Within(timeout) => Ok(worker.call(to.within(timeout), Self::RUN, arguments)),
            Form::Blocking => Ok(worker
                .clone()
                .spawn_blocking(move || Ok(worker.call_blocking(to, Self::RUN, arguments)?))),
            Form::Reference => worker.remote(to, Self::RUN, arguments).map(|result| result.fetch()),
            Form::FetchedBy(third) => worker
                .remote(to, Self::RUN, arguments)
                .map(|result| worker.call(third, Self::FETCH, result)),
        };
        Box::pin(async move { Ok(started?.await?) })
    }

    /// Has the worker `to` run `body` and keep the tensor.
    pub(super) fn refer<F>(
        &self,
        to: &'static str,
        body: impl FnOnce(Self) -> F + Send + 'static,
    ) -> Outcome<RRef<E::Tensor>>
    where
        F: Future<Output = Outcome<Val<E>>> + Send + 'static,
    {
        let body = |site, _| async move { Ok(vec![body(site).await?]) }.boxed();
        let worker = self.worker.as_ref().ok_or("a local run has no references")?;
        Ok(worker.remote(to, Self::MAKE, self.register(Box::new(body)))?)
    }

    fn register(&self, body: Body<E>) -> usize {
        let mut bodies = self.shared.bodies.lock();
        bodies.push(Some(body));
        bodies.len() - 1
    }
}

fn exactly<E: Math, const N: usize>(tensors: Vals<E>) -> Outcome<[Val<E>; N]> {
    tensors.try_into().map_err(|_| "the wrong number of tensors came".into())
}

/// Workers with the engine `E`, and their parameters.
pub(super) struct Lab<E: Math> {
    pub(super) workers: Vec<Worker>,
    shared: Arc<Shared<E>>,
}

impl<E: Math> Lab<E> {
    pub(super) async fn new(rig: &Rig, size: u32) -> Outcome<Self> {
        Self::with(rig, size, |builder| builder).await
    }

    pub(super) async fn with(
        rig: &Rig,
        size: u32,
        configure: impl Fn(Builder) -> Builder,
    ) -> Outcome<Self> {
        let shared = Arc::new(Shared { bodies: Mutex::default(), parameters: Mutex::default() });
        let workers = rig.group(size, |rank, builder| {
            let shared = shared.clone();
            let run = move |cx: Call, (number, inputs): (usize, Vals<E>)| {
                let body = shared.bodies.lock()[number].take().expect("a call runs at most once");
                let (name, worker) = (NAMES[rank as usize], Some(cx.worker().clone()));
                body(Site { name, worker, shared: shared.clone() }, inputs)
            };
            configure(gradwire_autograd::install::<E>(builder))
                .serve(Site::<E>::FETCH, |_, result| async move { Ok(result.fetch().await?) })
                .serve(Site::<E>::RUN, run.clone())
                .serve(Site::<E>::MAKE, move |cx, number| {
                    run(cx, (number, Vec::new())).map(|made| Ok(made?[0].tensor().clone()))
                })
        });
        Ok(Self { workers: workers.await?, shared })
    }

    pub(super) fn worker(&self, name: &str) -> &Worker {
        self.workers.iter().find(|worker| worker.info().name() == name).expect("it is in the lab")
    }

    pub(super) fn site(&self, name: &'static str) -> Site<E> {
        Site { worker: Some(self.worker(name).clone()), ..self.local_site(name) }
    }

    pub(super) fn local_site(&self, name: &'static str) -> Site<E> {
        Site { name, worker: None, shared: self.shared.clone() }
    }

    /// Runs `body` in a context of the worker `opener`.
    pub(super) async fn open<T>(
        &self,
        opener: &'static str,
        body: impl AsyncFnOnce(Site<E>, Context<E>) -> Outcome<T>,
    ) -> Outcome<T> {
        Ok(Context::open(self.worker(opener), |context| body(self.site(opener), context)).await?)
    }

    /// Asserts that the loss that `forward` gives on "a" has the gradients of a local run, and says
    /// what each worker had recorded when the pass returned.
    pub(super) async fn check(
        &self,
        forward: impl AsyncFn(Site<E>) -> Outcome<Val<E>>,
    ) -> Outcome<Vec<Report>> {
        self.check_from("a", forward).await
    }

    pub(super) async fn check_from(
        &self,
        opener: &'static str,
        forward: impl AsyncFn(Site<E>) -> Outcome<Val<E>>,
    ) -> Outcome<Vec<Report>> {
        let expected = self.expect(&forward(self.local_site(opener)).await?)?;
        self.open(opener, async |site, context| {
            context.backward(forward(site).await?.tensor()).await?;
            self.compare(context.id(), &expected, 1.0)?;
            Ok(self.reports(context.id()))
        })
        .await
    }

    /// The gradients of `loss`, which a local run gave.
    pub(super) fn expect(&self, loss: &Val<E>) -> Outcome<Expected> {
        let parameters = self.shared.parameters.lock().clone();
        let tensors: Vec<_> =
            parameters.values().map(|parameter| parameter.tensor().clone()).collect();
        let gradients = zip(parameters.into_keys(), E::local(loss.tensor(), &tensors)?);
        let expected: Outcome<Expected> = gradients
            .filter_map(|(key, gradient)| Some(E::read(&gradient?).map(|numbers| (key, numbers))))
            .collect();
        assert!(!expected.as_ref().is_ok_and(BTreeMap::is_empty), "the local run gave no gradient");
        expected
    }

    /// Asserts that each parameter's own worker, and no other, has `times` its expected gradient.
    pub(super) fn compare(&self, id: ContextId, expected: &Expected, times: f64) -> Outcome {
        let parameters = self.shared.parameters.lock().clone();
        for (key, parameter) in parameters {
            for name in &NAMES[..self.workers.len()] {
                let found = self.gradient(name, id, &parameter)?;
                let wanted = expected.get(&key).filter(|_| *name == key.0);
                let agrees = match (&found, wanted) {
                    (Some(found), Some(wanted)) => is_close(found, wanted, times),
                    (found, wanted) => found.is_none() && wanted.is_none(),
                };
                if !agrees {
                    return Err(format!(
                        "{name} has {found:?} for {key:?}, not {times} times {wanted:?}"
                    )
                    .into());
                }
            }
        }
        Ok(())
    }

    /// The gradient that the worker `name` has for `parameter`.
    pub(super) fn gradient(
        &self,
        name: &str,
        id: ContextId,
        parameter: &Val<E>,
    ) -> Outcome<Option<Numbers>> {
        let Ok(context) = Context::<E>::find(self.worker(name), id) else { return Ok(None) };
        context
            .gradient(parameter.tensor())?
            .map(|gradient| E::read(&E::dense(&gradient)?))
            .transpose()
    }

    /// By rank. That of a worker that the context has not reached is empty.
    pub(super) fn reports(&self, id: ContextId) -> Vec<Report> {
        let report = |worker| Context::<E>::find(worker, id).and_then(|context| context.report());
        self.workers.iter().map(|worker| report(worker).unwrap_or_default()).collect()
    }

    /// How many contexts each worker has, by rank.
    pub(super) fn contexts(&self) -> Vec<u64> {
        self.workers.iter().map(|worker| count(worker, "gradient_contexts")).collect()
    }

    /// Waits until all work has ended, the release of contexts included.
    pub(super) async fn sync(&self) -> Outcome {
        sync_all(&self.workers).await
    }
}

fn is_close(found: &Numbers, wanted: &Numbers, times: f64) -> bool {
    let tolerance = if wanted.precision == Precision::Single { 1e-6 } else { 1e-10 };
    let scale = times * wanted.values.iter().fold(1.0, |most, value| value.abs().max(most));
    (found.precision, found.values.len()) == (wanted.precision, wanted.values.len())
        && zip(&found.values, &wanted.values)
            .all(|(found, wanted)| (found - times * wanted).abs() <= tolerance * scale)
}

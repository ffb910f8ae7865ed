//! An engine that lets a case see, delay or break each call that is made of it.
//!
//! It has only the methods of the first release, so it also stands for engines written against that.

use std::borrow::Borrow;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use gradwire_autograd::Engine;
use gradwire_autograd::engine::{Role, Sweep, TensorId};
use gradwire_core::wire::Foreign;
use gradwire_core::{BoxFuture, Result};
use parking_lot::Mutex;
use serde::{Deserializer, Serializer};

use super::math::{Hook, Math, Numbers};
use crate::harness::Outcome;
use crate::tiny::{self, Based, Precision, Tensor, Tiny};

/// What the engine is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Act {
    Id,
    Role,
    Unit,
    Trace,
    /// One operation of a trace.
    Visit,
    Backward,
    Accumulate,
    Discard,
    Clone,
    Drop,
    /// The decoder drops its own handle of a new tensor, which has no graph.
    DropDecoded,
}

type Watcher = Arc<dyn Fn(Act) + Send + Sync>;

/// An engine's methods have no `self`. Each case has a process of its own.
static WATCHER: Mutex<Option<Watcher>> = Mutex::new(None);

type Backward = Arc<dyn Fn(Sweep<Watched>) -> BoxFuture<'static, Result<()>> + Send + Sync>;

static BACKWARD: Mutex<Option<Backward>> = Mutex::new(None);

/// The watcher is called until this is dropped.
#[must_use]
pub(super) struct Watching;

pub(super) fn watch(watcher: impl Fn(Act) + Send + Sync + 'static) -> Watching {
    *WATCHER.lock() = Some(Arc::new(watcher));
    Watching
}

/// Has `backward` run in place of the engine's own.
pub(super) fn take_over<F: Future<Output = Result<()>> + Send + 'static>(
    backward: impl Fn(Sweep<Watched>) -> F + Send + Sync + 'static,
) -> Watching {
    *BACKWARD.lock() = Some(Arc::new(move |sweep| Box::pin(backward(sweep))));
    Watching
}

impl Drop for Watching {
    fn drop(&mut self) {
        let _watcher = WATCHER.lock().take();
        let _backward = BACKWARD.lock().take();
    }
}

fn report(act: Act) {
    let watcher = WATCHER.lock().clone();
    watcher.inspect(|watcher| watcher(act));
}

pub(super) enum Watched {}

/// A tensor or a gradient of [`Watched`].
pub(super) struct Handle(Tensor, Holder);

/// The decoder keeps a handle of its own, whose end is no business of contexts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Decoder,
    Other,
}

thread_local! {
    static NEXT_HOLDER: Cell<Holder> = const { Cell::new(Holder::Other) };
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        report(Act::Clone);
        Self(self.0.clone(), Holder::Other)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        report(match self.1 {
            Holder::Decoder => Act::DropDecoded,
            Holder::Other => Act::Drop,
        });
    }
}

impl Borrow<Tensor> for Handle {
    fn borrow(&self) -> &Tensor {
        &self.0
    }
}

impl From<Tensor> for Handle {
    fn from(tensor: Tensor) -> Self {
        Self(tensor, NEXT_HOLDER.replace(Holder::Other))
    }
}

impl Foreign<Watched> for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        tiny::serialize::<Watched, S>(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        NEXT_HOLDER.set(Holder::Decoder);
        let decoded = tiny::deserialize::<Watched, D>(deserializer);
        NEXT_HOLDER.set(Holder::Other);
        decoded
    }
}

impl Based for Watched {}

impl Engine for Watched {
    type Tensor = Handle;
    type Gradient = Handle;

    fn id(tensor: &Handle) -> TensorId {
        report(Act::Id);
        tensor.0.id()
    }

    fn role(tensor: &Handle) -> Role {
        report(Act::Role);
        Tiny::role(&tensor.0)
    }

    fn unit(loss: &Handle) -> Result<Option<Handle>> {
        report(Act::Unit);
        Ok(Tiny::unit(&loss.0)?.map(Handle::from))
    }

    fn trace(roots: &[Handle], mut visit: impl FnMut(usize, TensorId)) -> Result<()> {
        report(Act::Trace);
        tiny::trace(roots, |root, tensor| {
            report(Act::Visit);
            visit(root, tensor);
        });
        Ok(())
    }

    async fn backward(sweep: Sweep<Self>) -> Result<()> {
        report(Act::Backward);
        let other = BACKWARD.lock().clone();
        match other {
            Some(backward) => backward(sweep).await,
            None => tiny::backward(sweep).await,
        }
    }

    fn accumulate(total: &Handle, more: &Handle) -> Result<Handle> {
        report(Act::Accumulate);
        total.0.add(&more.0).map(Handle::from)
    }

    fn copy(tensor: &Handle) -> Result<Handle> {
        Tiny::copy(&tensor.0).map(Handle::from)
    }

    fn discard(tensor: Handle) {
        report(Act::Discard);
        drop(tensor);
    }
}

impl Math for Watched {
    const NAME: &str = "watched";

    fn constant(values: &[f64]) -> Outcome<Handle> {
        Tiny::constant(values).map(Handle::from)
    }

    fn parameter(values: &[f64], precision: Precision) -> Outcome<Handle> {
        Tiny::parameter(values, precision).map(Handle::from)
    }

    fn add(left: &Handle, right: &Handle) -> Outcome<Handle> {
        Tiny::add(&left.0, &right.0).map(Handle::from)
    }

    fn mul(left: &Handle, right: &Handle) -> Outcome<Handle> {
        Tiny::mul(&left.0, &right.0).map(Handle::from)
    }

    fn tanh(tensor: &Handle) -> Outcome<Handle> {
        Tiny::tanh(&tensor.0).map(Handle::from)
    }

    fn sum(tensor: &Handle) -> Outcome<Handle> {
        Tiny::sum(&tensor.0).map(Handle::from)
    }

    fn slice(tensor: &Handle, range: Range<usize>) -> Outcome<Handle> {
        Tiny::slice(&tensor.0, range).map(Handle::from)
    }

    fn to_double(tensor: &Handle) -> Outcome<Handle> {
        Tiny::to_double(&tensor.0).map(Handle::from)
    }

    fn on_backward(tensor: &Handle, hook: Hook) -> Outcome<Handle> {
        Tiny::on_backward(&tensor.0, hook).map(Handle::from)
    }

    fn read(tensor: &Handle) -> Outcome<Numbers> {
        Tiny::read(&tensor.0)
    }

    fn dense(gradient: &Handle) -> Outcome<Handle> {
        Ok(gradient.clone())
    }

    fn address(tensor: &Handle) -> usize {
        Tiny::address(&tensor.0)
    }

    fn local(loss: &Handle, parameters: &[Handle]) -> Outcome<Vec<Option<Handle>>> {
        let parameters: Vec<_> = parameters.iter().map(|parameter| parameter.0.clone()).collect();
        Ok(Tiny::local(&loss.0, &parameters)?.into_iter().map(|it| it.map(Handle::from)).collect())
    }
}

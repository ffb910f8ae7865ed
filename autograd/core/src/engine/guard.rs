//! Contains what an engine's code may do: panic, or recurse deeply in a destructor.

use std::any::Any;
use std::mem::needs_drop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_util::FutureExt;
use gradwire_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::stack::on_large_stack;

/// Runs `work`, and turns its panic into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| panicked("the tensor library", &*panic))
}

/// The same for part of a backward pass.
pub(crate) fn contain_step<T>(
    step: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    let caught = AssertUnwindSafe(step).catch_unwind();
    caught.map(|outcome| outcome.unwrap_or_else(|panic| Err(panicked("a backward step", &*panic))))
}

fn panicked(what: &str, panic: &(dyn Any + Send)) -> Error {
    let text = (panic.downcast_ref::<&str>().copied())
        .or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Error::new(ErrorKind::Panic, format!("{what} panicked: {}", text.unwrap_or("no message")))
}

/// Runs a destructor. Its panic has been reported by the panic hook, and fails nothing.
pub(super) fn dispose(destructor: impl FnOnce()) {
    on_large_stack(|| drop(catch_unwind(AssertUnwindSafe(destructor))));
}

/// An engine's value, which is dropped on a large stack and with a panic contained.
pub(crate) struct Guarded<T>(Option<T>);

const PRESENT: &str = "the value is there until the guard ends";

impl<T> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.0.take().expect(PRESENT)
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect(PRESENT)
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect(PRESENT)
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take_if(|_| needs_drop::<T>()) {
            dispose(|| drop(value));
        }
    }
}

impl<T: Serialize> Serialize for Guarded<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Guarded<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}

//! One declaration that types both ends of a call.

use std::any::type_name;
use std::fmt;

use crate::services::wire::Wire;
use crate::services::wire::cbor::{self, ReadFn, WriteFn};

/// The name and signature of a function that workers can call on each other.
///
/// `A` is the argument: use a tuple for several, and `()` for none. Only functions that a worker
/// [serves](crate::Builder::serve) can run there; no code crosses the wire.
///
/// serde encodes a plain `Vec<u8>` or `Vec<f32>` one element at a time, so send a large one as
/// [`Numbers`](crate::wire::Numbers).
///
/// ```
/// # use gradwire_core::RemoteFn;
/// const ADD: RemoteFn<(i64, i64), i64> = RemoteFn::new("add");
/// ```
pub struct RemoteFn<A, R> {
    pub(crate) name: &'static str,
    pub(crate) class: Class,
    pub(crate) write_arguments: WriteFn<A>,
    pub(crate) read_arguments: ReadFn<A>,
    pub(crate) result: Option<(WriteFn<R>, ReadFn<R>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Ordinary,
    Control,
    /// Control traffic that `sync` does not wait for and extensions do not see, such as `sync`'s own.
    Quiet,
}

impl<A, R> RemoteFn<A, R> {
    /// Declares the function called `name`. Names that begin with `gradwire.` are the library's own.
    pub const fn new<MA, MR>(name: &'static str) -> Self
    where
        A: Wire<MA>,
        R: Wire<MR>,
    {
        Self { result: Some((cbor::write::<R, MR>, cbor::read::<R, MR>)), ..Self::opaque(name) }
    }

    /// Declares a function whose result cannot be sent, such as one that builds a layer.
    ///
    /// Call it with [`remote`](crate::Worker::remote), which leaves the result with the callee.
    pub const fn opaque<MA>(name: &'static str) -> Self
    where
        A: Wire<MA>,
    {
        Self {
            name,
            class: Class::Ordinary,
            write_arguments: cbor::write::<A, MA>,
            read_arguments: cbor::read::<A, MA>,
            result: None,
        }
    }

    /// Marks it as a library's own traffic, which never waits behind requests and is never refused
    /// for load. Flow control does not bound such calls, so the library must.
    #[must_use]
    pub const fn control(self) -> Self {
        Self { class: Class::Control, ..self }
    }

    pub(crate) const fn quiet(self) -> Self {
        Self { class: Class::Quiet, ..self }
    }

    /// Its name.
    pub const fn name(&self) -> &'static str {
        self.name
    }
}

impl<A, R> Clone for RemoteFn<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for RemoteFn<A, R> {}

impl<A, R> fmt::Debug for RemoteFn<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}) -> {}", self.name, type_name::<A>(), type_name::<R>())
    }
}

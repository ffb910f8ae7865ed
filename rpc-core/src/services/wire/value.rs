//! A value that stays on its worker, with its type erased.

use std::any::{Any, type_name};
use std::sync::Arc;

use super::cbor::WriteFn;
use crate::kernel::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) struct Value(Arc<dyn Erased>);

trait Erased: Any + Send + Sync {
    fn type_name(&self) -> &'static str;
    fn write(&self, payload: &mut Vec<u8>) -> Result<()>;
}

struct Typed<T> {
    object: Arc<T>,
    write: Option<WriteFn<T>>,
}

impl<T: Send + Sync + 'static> Erased for Typed<T> {
    fn type_name(&self) -> &'static str {
        type_name::<T>()
    }

    fn write(&self, payload: &mut Vec<u8>) -> Result<()> {
        self.write.ok_or_else(unsendable::<T>)?(&self.object, payload)
    }
}

impl Value {
    pub(crate) fn new<T: Send + Sync + 'static>(object: T, write: Option<WriteFn<T>>) -> Self {
        Self(Arc::new(Typed { object: Arc::new(object), write }))
    }

    pub(crate) fn write(&self, payload: &mut Vec<u8>) -> Result<()> {
        self.0.write(payload)
    }

    pub(crate) fn object<T: 'static>(&self) -> Result<Arc<T>> {
        let typed = (&*self.0 as &dyn Any).downcast_ref::<Typed<T>>();
        typed.map(|typed| typed.object.clone()).ok_or_else(|| self.mismatch(type_name::<T>()))
    }

    /// Compares type names without their module paths, which differ between programs.
    pub(crate) fn check_type(&self, expected: &str) -> Result<()> {
        let actual = self.0.type_name();
        if actual == expected || without_paths(actual).eq(without_paths(expected)) {
            return Ok(());
        }
        Err(self.mismatch(expected))
    }

    fn mismatch(&self, expected: &str) -> Error {
        let message = format!("the reference holds a `{}`, not a `{expected}`", self.0.type_name());
        Error::new(ErrorKind::Decode, message)
    }
}

pub(crate) fn unsendable<T>() -> Error {
    Error::new(ErrorKind::Encode, format!("a `{}` cannot be sent: it is opaque", type_name::<T>()))
}

fn without_paths(type_name: &str) -> impl Iterator<Item = &str> {
    type_name.split_inclusive(['<', '(', '[', ' ', '&']).filter_map(|part| part.rsplit("::").next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_match_by_name_across_programs() {
        let value = Value::new(vec![(1u32, String::new())], None);
        assert!(value.check_type("other::Vec<(u32, text::String)>").is_ok());
        assert!(value.check_type("alloc::vec::Vec<(u64, alloc::string::String)>").is_err());
    }
}

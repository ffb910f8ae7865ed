//! Reads variables, with errors that name them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::str::FromStr;

use crate::kernel::error::{Error, Result};

/// An environment. An empty variable counts as not set, as scripts and manifests leave them.
pub(super) struct Variables(HashMap<OsString, OsString>);

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }
}

impl Variables {
    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(OsStr::new(name))
    }

    pub(super) fn is_true(&self, name: &str) -> bool {
        self.0.get(OsStr::new(name)).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(OsStr::new(name)) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| malformed(name, value, "it is not UTF-8"))?;
        text.trim().parse().map(Some).map_err(|why| malformed(name, value, why))
    }

    /// A variable that must be there, because the variable `because` is.
    pub(super) fn required<T: FromStr<Err: Display>>(
        &self,
        name: &str,
        because: &str,
    ) -> Result<T> {
        self.get(name)?.ok_or_else(|| missing(name, because))
    }
}

pub(super) fn missing(name: &str, because: &str) -> Error {
    Error::invalid(format!("`{name}` is not set, though `{because}` is"))
}

pub(super) fn malformed(name: &str, value: impl AsRef<OsStr>, why: impl Display) -> Error {
    Error::invalid(format!("`{name}` cannot be {:?}: {why}", value.as_ref()))
}

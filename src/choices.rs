//! Choosing a backend and a runtime while the program runs, among those that were compiled in.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use gradwire_core::link::Transport;
use gradwire_core::{Defaults, Error, ErrorKind, Result, Runtime};

/// A backend by name. Every variant exists under every set of features.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory between workers on one Linux host, if the feature `shm` is on, and else TCP.
    #[default]
    Auto,
    /// TCP alone.
    Tcp,
    /// Shared memory, with TCP for the meeting point and for other hosts if the feature `tcp` is on.
    Shm,
    /// ZeroMQ.
    Zmq,
    /// NNG.
    Nng,
}

/// A runtime by name. Every variant exists under every set of features.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RuntimeKind {
    /// The tokio runtime that the program is in, or else a new one.
    #[default]
    Tokio,
    /// async-std's global executor.
    AsyncStd,
    /// smol's global executor.
    Smol,
}

/// Gives `$value` if `$feature` is on, and else an error that names the feature.
macro_rules! with_feature {
    ($feature:literal, $value:expr) => {{
        #[cfg(feature = $feature)]
        let chosen: Result<Arc<_>> = Ok(Arc::new($value) as _);
        #[cfg(not(feature = $feature))]
        let chosen: Result<Arc<_>> = Err(not_compiled_in($feature));
        chosen
    }};
}

#[allow(dead_code, reason = "it is unused when every feature is on")]
fn not_compiled_in(feature: &str) -> Error {
    let message = format!("{feature} was not compiled in: turn on gradwire's feature `{feature}`");
    Error::new(ErrorKind::Invalid, message)
}

impl Backend {
    const NAMES: [(Self, &str); 5] = [
        (Self::Auto, "auto"),
        (Self::Tcp, "tcp"),
        (Self::Shm, "shm"),
        (Self::Zmq, "zmq"),
        (Self::Nng, "nng"),
    ];

    /// Its transports, best first, for [`Builder::transports`](crate::Builder::transports).
    pub fn transports(self) -> Result<Vec<Arc<dyn Transport>>> {
        let tcp =
            || -> Result<Arc<dyn Transport>> { with_feature!("tcp", gradwire_tcp::Tcp::new()) };
        let shm =
            || -> Result<Arc<dyn Transport>> { with_feature!("shm", gradwire_shm::Shm::new()) };
        match self {
            Self::Auto => {
                let shm = shm().ok().filter(|_| cfg!(target_os = "linux"));
                Ok(shm.into_iter().chain([tcp()?]).collect())
            }
            Self::Tcp => Ok(vec![tcp()?]),
            Self::Shm => Ok([shm()?].into_iter().chain(tcp().ok()).collect()),
            Self::Zmq => with_feature!("zmq", gradwire_zmq::Zmq::new()).map(|zmq| vec![zmq]),
            Self::Nng => with_feature!("nng", gradwire_nng::Nng::new()).map(|nng| vec![nng]),
        }
    }
}

impl RuntimeKind {
    const NAMES: [(Self, &str); 3] =
        [(Self::Tokio, "tokio"), (Self::AsyncStd, "async-std"), (Self::Smol, "smol")];

    /// The runtime, for [`Builder::runtime`](crate::Builder::runtime).
    pub fn start(self) -> Result<Arc<dyn Runtime>> {
        match self {
            Self::Tokio => with_feature!("tokio", crate::runtime::Tokio::new()?),
            Self::AsyncStd => with_feature!("async-std", crate::runtime::AsyncStd::new()),
            Self::Smol => with_feature!("smol", crate::runtime::Smol::new()),
        }
    }
}

macro_rules! by_name {
    ($choice:ty, $what:literal) => {
        impl FromStr for $choice {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let found = Self::NAMES.into_iter().find(|(_, name)| *name == text);
                found.map(|(choice, _)| choice).ok_or_else(|| {
                    let names = Self::NAMES.map(|(_, name)| name).join(", ");
                    Error::new(
                        ErrorKind::Invalid,
                        format!("there is no {} {text:?}: choose from {names}", $what),
                    )
                })
            }
        }

        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let found = Self::NAMES.into_iter().find(|(choice, _)| choice == self);
                f.pad(found.map_or("", |(_, name)| name))
            }
        }
    };
}

by_name!(Backend, "backend");
by_name!(RuntimeKind, "runtime");

/// tokio, and the backend that the meeting address's scheme names.
pub(crate) struct Usual;

impl Defaults for Usual {
    fn runtime(&self) -> Result<Arc<dyn Runtime>> {
        RuntimeKind::default().start()
    }

    fn transports(&self, scheme: Option<&str>) -> Result<Vec<Arc<dyn Transport>>> {
        if scheme == Some("tls") {
            let message = "`tls://` needs certificates: give `Builder::transport` a `Tls`, which \
                           gradwire's feature `tls` adds";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        scheme.map_or(Ok(Backend::Auto), str::parse)?.transports()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_works_or_names_its_feature() {
        let backends = [
            ("tcp", cfg!(feature = "tcp")),
            ("shm", cfg!(feature = "shm")),
            ("zmq", cfg!(feature = "zmq")),
            ("nng", cfg!(feature = "nng")),
        ];
        let runtimes = [
            ("tokio", cfg!(feature = "tokio")),
            ("async-std", cfg!(feature = "async-std")),
            ("smol", cfg!(feature = "smol")),
        ];
        let backends = backends.map(|(name, on)| (name, on, Usual.transports(Some(name)).err()));
        let runtimes = runtimes
            .map(|(name, on)| (name, on, name.parse::<RuntimeKind>().unwrap().start().err()));
        for (name, is_on, error) in backends.into_iter().chain(runtimes) {
            assert_eq!(error.is_none(), is_on, "{name}");
            assert!(
                error.is_none_or(|error| error.message().contains(&format!("feature `{name}`")))
            );
        }
    }
}

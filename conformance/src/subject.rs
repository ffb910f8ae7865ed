//! What the suite is run on.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::link::Transport;
use gradwire_core::{Address, Endpoint, Error, ErrorKind, Result, RpcAgent, Runtime};

type Factory<T> = Arc<dyn Fn() -> T + Send + Sync>;
type RuntimeFactory = Factory<Result<Arc<dyn Runtime>>>;

/// A backend on a runtime: the first two parts of a case's name.
#[derive(Clone)]
pub struct Subject {
    backend: String,
    pub(crate) carrier: Carrier,
    runtime: Option<(String, RuntimeFactory)>,
    pub(crate) place: Place,
    /// Set if no kernel speaks for a process that has died.
    pub(crate) death_timeout: Option<Duration>,
}

#[derive(Clone)]
pub(crate) enum Carrier {
    Transport(Factory<Arc<dyn Transport>>),
    Agent(Factory<Box<dyn RpcAgent>>),
}

/// The form of the address at which a subject's workers meet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Any free TCP port of the loopback interface.
    #[default]
    Port,
    /// A path in a scratch directory.
    Path,
    /// A name that nothing else on this machine has.
    Name,
    /// Any free UDP port of the loopback interface.
    UdpPort,
}

impl Subject {
    /// A backend called `name`, each of whose workers gets a transport from `make`.
    pub fn transport<T: Transport>(
        name: &str,
        make: impl Fn() -> T + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, Carrier::Transport(Arc::new(move || Arc::new(make()))))
    }

    /// A backend called `name`, each of whose workers gets an agent from `make`.
    ///
    /// Cases that need a transport are reported as skipped. `name` is also the scheme of the
    /// meeting address, if that is a path or a name.
    pub fn agent<A: RpcAgent>(name: &str, make: impl Fn() -> A + Send + Sync + 'static) -> Self {
        Self::new(name, Carrier::Agent(Arc::new(move || Box::new(make()))))
    }

    fn new(name: &str, carrier: Carrier) -> Self {
        Self {
            backend: name.to_owned(),
            carrier,
            runtime: None,
            place: Place::default(),
            death_timeout: None,
        }
    }

    /// Runs the workers on a runtime called `name`. Each process calls `make` once.
    #[must_use]
    pub fn on<R: Runtime>(
        mut self,
        name: &str,
        make: impl Fn() -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        self.runtime = Some((name.to_owned(), Arc::new(move || Ok(Arc::new(make()?)))));
        self
    }

    /// Says what kind of address the backend listens at. The default is a TCP port.
    #[must_use]
    pub fn meeting_at(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    /// Says that no kernel speaks for a listener or a process that is gone, as over UDP, so that the
    /// backend finds out by a `timeout` of its own.
    ///
    /// A dead process's connections then get that much longer to end (T7), and connecting to nobody may
    /// fail in any way or not end at all, and an endpoint need not be free before its connections have been
    /// dropped too (T8). Workers find such deaths by their silence limit, which the suite shortens.
    #[must_use]
    pub fn noticing_deaths_within(mut self, timeout: Duration) -> Self {
        self.death_timeout = Some(timeout);
        self
    }

    /// `backend::runtime`.
    pub(crate) fn name(&self) -> String {
        let runtime = self.runtime.as_ref().map_or("none", |(name, _)| name);
        format!("{}::{runtime}", self.backend)
    }

    pub(crate) fn has_ports(&self) -> bool {
        matches!(self.place, Place::Port | Place::UdpPort)
    }

    pub(crate) fn start_runtime(&self) -> Result<Arc<dyn Runtime>> {
        let missing = || Error::new(ErrorKind::Invalid, "give it a runtime with `Subject::on`");
        self.runtime.as_ref().ok_or_else(missing)?.1()
    }

    pub(crate) fn has_transport(&self) -> bool {
        matches!(self.carrier, Carrier::Transport(_))
    }

    /// A place to listen that differs for each `label` and each scratch directory.
    pub(crate) fn endpoint(&self, dir: &Path, label: &str) -> Endpoint {
        match self.place {
            Place::Port | Place::UdpPort => Endpoint::Ip((Ipv4Addr::LOCALHOST, 0).into()),
            Place::Path => Endpoint::Local(dir.join(format!("{label}.sock")).display().to_string()),
            Place::Name => Endpoint::Local(format!(
                "{}-{label}",
                dir.file_name().unwrap_or_default().display()
            )),
        }
    }

    pub(crate) fn address(&self, endpoint: &Endpoint) -> Address {
        match (&self.carrier, endpoint) {
            (Carrier::Transport(make), _) => Address::new(make().scheme(), endpoint),
            (Carrier::Agent(_), Endpoint::Ip(ip)) => {
                ip.to_string().parse().expect("a socket's address is an address")
            }
            (Carrier::Agent(_), _) => Address::new(&self.backend, endpoint),
        }
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subject")
            .field("name", &self.name())
            .field("place", &self.place)
            .finish_non_exhaustive()
    }
}

//! A case: a body, the rows that it proves, and what it needs.

use futures_util::future::LocalBoxFuture;
use gradwire_core::Failure;
use tracing::Level;

use super::{Rig, Seat};

/// What a case, or a step of one, ends with. `?` takes any error, or text.
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

type Body<A> = Box<dyn for<'a> Fn(&'a Rig, A) -> LocalBoxFuture<'a, Outcome>>;

pub(crate) struct Case {
    /// `family::case`, once it is in a [`family`].
    pub(crate) name: String,
    pub(crate) rows: &'static [&'static str],
    pub(crate) body: Body<()>,
    pub(crate) process_body: Option<Body<Seat>>,
    pub(crate) once: bool,
    pub(crate) needs_transport: bool,
    pub(crate) needs_ports: bool,
    pub(crate) faults: bool,
    pub(crate) tap: bool,
    pub(crate) full_only: bool,
    pub(crate) measures_memory: bool,
    pub(crate) log_level: Level,
    pub(crate) traced: bool,
}

/// The case whose name and body are those of a function.
macro_rules! case {
    ($body:ident $(, $row:literal)*) => {
        $crate::harness::Case::new(stringify!($body), &[$($row),*], $body)
    };
}
pub(crate) use case;

/// Puts `cases` into the family called `name`.
pub(crate) fn family(name: &str, cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    cases.into_iter().map(|case| Case { name: format!("{name}::{}", case.name), ..case }).collect()
}

impl Case {
    pub(crate) fn new(
        name: impl Into<String>,
        rows: &'static [&'static str],
        body: impl AsyncFn(&Rig) -> Outcome + Clone + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            rows,
            body: boxed(async move |rig: &Rig, ()| body(rig).await),
            process_body: None,
            once: false,
            needs_transport: false,
            needs_ports: false,
            faults: false,
            tap: false,
            full_only: false,
            measures_memory: false,
            log_level: Level::DEBUG,
            traced: false,
        }
    }

    /// It touches neither transport nor runtime, so one subject is enough.
    pub(crate) fn once(self) -> Self {
        Self { once: true, ..self }
    }

    /// It is skipped for a subject that is an agent.
    pub(crate) fn needs_transport(self) -> Self {
        Self { needs_transport: true, ..self }
    }

    /// It is skipped unless the subject is a transport with hosts and ports.
    pub(crate) fn needs_ports(self) -> Self {
        Self { needs_ports: true, ..self.needs_transport() }
    }

    /// Its workers' transports obey [`Rig::faults`].
    pub(crate) fn with_faults(self) -> Self {
        Self { faults: true, ..self.needs_transport() }
    }

    /// Its workers' agents report to [`Rig::tap`].
    pub(crate) fn with_tap(self) -> Self {
        Self { tap: true, ..self }
    }

    /// It runs only under `--full`.
    pub(crate) fn full_only(self) -> Self {
        Self { full_only: true, ..self }
    }

    /// Its processes get one arena of glibc's. Otherwise each thread's would keep what it has freed, and
    /// the peak would grow with the number of threads that a backend receives on.
    pub(crate) fn measures_memory(self) -> Self {
        Self { measures_memory: true, ..self }
    }

    /// [`Rig::logs`] holds everything, down to the finest level.
    pub(crate) fn with_all_logs(self) -> Self {
        Self { log_level: Level::TRACE, ..self }
    }

    /// [`Rig::recorder`] keeps its spans and events.
    pub(crate) fn traced(self) -> Self {
        Self { traced: true, ..self }
    }

    /// Each [`Rig::process`] runs `body`, and then serves until the case ends.
    pub(crate) fn with_process(
        self,
        body: impl AsyncFn(&Rig, Seat) -> Outcome + Clone + 'static,
    ) -> Self {
        Self { process_body: Some(boxed(body)), ..self }
    }
}

fn boxed<A: 'static>(body: impl AsyncFn(&Rig, A) -> Outcome + Clone + 'static) -> Body<A> {
    Box::new(move |rig, argument| {
        let body = body.clone();
        Box::pin(async move { body(rig, argument).await })
    })
}

//! Runs the conformance suite on every backend and runtime that is compiled in.

use std::process::ExitCode;

use gradwire_conformance::Subject;

fn main() -> ExitCode {
    let (backends, variants, runtimes) = (backends(), variants(), runtimes());
    let pairs = backends.iter().flat_map(|backend| runtimes.iter().map(|on| on(backend.clone())));
    let once_each = variants.into_iter().filter_map(|variant| Some(runtimes.first()?(variant)));
    gradwire_conformance::run(pairs.chain(once_each))
}

fn backends() -> Vec<Subject> {
    vec![
        #[cfg(feature = "tcp")]
        Subject::transport("tcp", gradwire::tcp::Tcp::new),
        #[cfg(feature = "shm")]
        Subject::transport("shm", gradwire::shm::Shm::new)
            .meeting_at(gradwire_conformance::Place::Name),
        #[cfg(feature = "zmq")]
        Subject::transport("zmq", gradwire::zmq::Zmq::new),
        #[cfg(feature = "nng")]
        Subject::transport("nng", gradwire::nng::Nng::new),
    ]
}

/// These differ from a backend above only below the runtime, so one runtime is enough.
fn variants() -> Vec<Subject> {
    vec![
        #[cfg(feature = "tls")]
        Subject::transport("tls", || {
            let certificates =
                concat!(env!("CARGO_MANIFEST_DIR"), "/../../backend-tcp/tests/certs/group");
            gradwire::tcp::Tls::from_dir(certificates).expect("the test certificates can be read")
        }),
        #[cfg(feature = "zmq")]
        Subject::transport("zmq-ipc", gradwire::zmq::Zmq::new)
            .meeting_at(gradwire_conformance::Place::Path),
        #[cfg(feature = "nng")]
        Subject::transport("nng-ipc", gradwire::nng::Nng::new)
            .meeting_at(gradwire_conformance::Place::Path),
    ]
}

fn runtimes() -> Vec<fn(Subject) -> Subject> {
    vec![
        #[cfg(feature = "tokio")]
        |backend| backend.on("tokio", gradwire::runtime::Tokio::start),
        #[cfg(feature = "async-std")]
        |backend| backend.on("async-std", || Ok(gradwire::runtime::AsyncStd::new())),
        #[cfg(feature = "smol")]
        |backend| backend.on("smol", || Ok(gradwire::runtime::Smol::new())),
    ]
}

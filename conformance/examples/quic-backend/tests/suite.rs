//! Runs the whole conformance suite over QUIC.

use std::process::ExitCode;

use gradwire::runtime::Tokio;
use gradwire_conformance::{Place, Subject};
use gradwire_io::TokioTransport;
use quic_backend::{IDLE_TIMEOUT, Quic};

fn main() -> ExitCode {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../backend-tcp/tests/certs/group");
    let read = |name| std::fs::read(format!("{folder}/{name}")).expect("the file is there");
    let quic = Quic::new(&read("ca.crt"), &read("tls.crt"), &read("tls.key"));
    let quic = quic.expect("the test certificates are good");
    let subject = Subject::transport("quic", move || TokioTransport::new(quic.clone()))
        .meeting_at(Place::UdpPort)
        .noticing_deaths_within(IDLE_TIMEOUT);
    gradwire_conformance::run([subject.on("tokio", Tokio::start)])
}

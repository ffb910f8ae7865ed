//! Runs the whole conformance suite on tokio's streams, under workers that do not run on tokio.

use std::process::ExitCode;

use gradwire::runtime::Smol;
use gradwire_conformance::Subject;
use gradwire_io::TokioTransport;
use tokio_backend::Plain;

fn main() -> ExitCode {
    let subject = Subject::transport("plain", || TokioTransport::new(Plain));
    gradwire_conformance::run([subject.on("smol", || Ok(Smol::new()))])
}

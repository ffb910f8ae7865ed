//! Runs the whole conformance suite on the Unix backend.

use std::process::ExitCode;

use gradwire::runtime::Tokio;
use gradwire_conformance::{Place, Subject};
use unix_backend::Unix;

fn main() -> ExitCode {
    let subject = Subject::transport("unix", || Unix).meeting_at(Place::Path);
    gradwire_conformance::run([subject.on("tokio", Tokio::start)])
}

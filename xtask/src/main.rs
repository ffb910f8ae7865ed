//! The repository's own commands: `cargo xtask --help`.

mod conformance;
mod shell;
mod tally;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// A command's result. The error is printed, and the exit status says that it failed.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tests, measures and packages gradwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every test, the feature checks and the whole conformance matrix.
    Test,
    /// Runs the conformance suite on each backend and runtime.
    Conformance(conformance::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test => test::run(),
        Task::Conformance(options) => conformance::run(&options),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

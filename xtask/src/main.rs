//! The repository's own commands: `cargo xtask --help`.

mod shell;

use std::process::ExitCode;

use clap::Parser;

/// A command's result. The error is printed, and the exit status says that it failed.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tests, measures and packages gradwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every test.
    Test,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test => shell::run(shell::cargo().args(["test", "--workspace"])),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

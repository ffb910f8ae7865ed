//! The `gradwire` command: starts a group on this machine, and looks at one that is running.

mod guard;
mod output;
mod run;
mod status;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Starts and inspects groups of gradwire workers.
#[derive(Parser)]
#[command(name = "gradwire", version)]
enum Command {
    /// Starts copies of a program on this machine, as the ranks of one group.
    ///
    /// Each line of their output begins with its rank, and signals are passed on to them. If one
    /// fails the others are ended, and the exit status is that one's. They get a fresh key, unless
    /// GRADWIRE_KEY is set.
    Run(run::Options),
    /// Shows the members of a running group, their counts and their oldest calls.
    ///
    /// If the group has a key, that must be in GRADWIRE_KEY, or else in ~/.config/gradwire/key. It
    /// fails if a member does not answer.
    Status(status::Options),
    #[command(hide = true)]
    Guard,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Guard => guard::stand(),
    };
    outcome.unwrap_or_else(|error| {
        output::say(error);
        ExitCode::FAILURE
    })
}

fn seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give 0 to 86400 seconds".to_owned())
}

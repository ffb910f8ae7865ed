//! The `gradwire` command: starts a group on this machine, and looks at one that is running.
//!
//! It is in the library so that the Python package can carry it too.

mod addresses;
mod guard;
mod output;
mod policy;
mod run;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::iter;
use std::time::Duration;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;

/// Starts and inspects groups of gradwire workers.
#[derive(Parser)]
#[command(name = "gradwire", version)]
enum Command {
    /// Starts copies of a program on this machine, as the ranks of one group.
    ///
    /// Each line of their output begins with its rank, and signals are passed on to them. If one
    /// fails the others are ended, and the exit status is that one's, unless --restarts is given. They
    /// get a fresh key, unless GRADWIRE_KEY is set.
    Run(run::Options),
    /// Shows the members of a running group, their counts and their oldest calls.
    ///
    /// If the group has a key, that must be in GRADWIRE_KEY, or else in ~/.config/gradwire/key. It
    /// fails if a member does not answer.
    Status(status::Options),
    #[command(hide = true)]
    Guard,
}

/// Runs the command, and gives its exit status. The process should then end, since the signals that
/// `run` passes on stay caught.
///
/// `program` is the command line that starts this same command again, and `arguments` are what follows it.
pub fn main(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let outcome = match Command::try_parse_from(iter::once("gradwire".into()).chain(arguments)) {
        Ok(Command::Run(options)) => run::run(&program, &options),
        Ok(Command::Status(options)) => status::run(&options),
        Ok(Command::Guard) => guard::stand(),
        // A mistake, or else the help or the version.
        Err(message) => {
            let _ = message.print();
            Ok(u8::try_from(message.exit_code()).unwrap_or(FAILURE))
        }
    };
    // Nothing else does, in a process that Rust did not start.
    let _ = io::stdout().flush();
    outcome.unwrap_or_else(|error| {
        output::say(error);
        FAILURE
    })
}

fn seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give 0 to 86400 seconds".to_owned())
}

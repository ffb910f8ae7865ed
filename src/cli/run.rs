//! `gradwire run`.

use std::ffi::OsString;
use std::io::{self, PipeReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::Signal;

use super::addresses::Addresses;
use super::guard::{self, ENDING, Guard};
use super::output::{relay, say};
use super::policy::{Policy, Reaction};
use super::{FAILURE, Result, SUCCESS};
use crate::Address;

/// How many ranks get an address through which a restarted one can rejoin.
const MOST_ADDRESSES: u32 = 8;

#[derive(clap::Args)]
pub(super) struct Options {
    /// How many workers to start.
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    workers: u32,
    /// Where they meet. In a list with commas, the i-th is where rank i listens [default: free ports
    /// on loopback].
    #[arg(long, value_delimiter = ',')]
    address: Vec<Address>,
    /// Lets the others go on when a rank fails, and restarts it up to N times, until one has succeeded.
    ///
    /// The exit status is then 0 if a rank has succeeded, and none has failed after that. It is for
    /// programs whose group is elastic.
    #[arg(long, value_name = "N")]
    restarts: Option<u32>,
    /// How long workers that are asked to end may take, before they are killed.
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = super::seconds)]
    grace: Duration,
    /// The program and its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

enum Event {
    Exited(u32, io::Result<ExitStatus>),
    Signalled(Signal),
}

pub(super) fn run(program: &[OsString], options: &Options) -> Result<u8> {
    let listening = options.restarts.map_or(1, |_| options.workers.min(MOST_ADDRESSES));
    let addresses = Addresses::complete(&options.address, listening as usize)?;
    let address = &addresses.list;
    let variables = shared_variables(options.workers, address)?;
    let (events, heard) = mpsc::sync_channel(options.workers as usize);
    let (mut signals, forward) = (guard::catch_signals()?, events.clone());
    thread::spawn(move || {
        let mut signals = signals.forever().filter_map(Signal::from_named_raw);
        signals.try_for_each(|signal| forward.send(Event::Signalled(signal)))
    });
    let (finish, running) = io::pipe()?;
    thread::scope(|scope| {
        let guard = Guard::start(program)
            .map_err(|error| format!("cannot start {program:?} to guard the workers: {error}"))?;
        // However this ends, the workers are killed first, and their last lines are then passed on.
        let (_running, heard, guard) = (running, heard, guard);
        say(format_args!("starting {} workers, which meet at {address}", options.workers));
        let launch = |rank: u32, restarts: u32| -> Result {
            let mut command = Command::new(&options.command[0]);
            command.args(&options.command[1..]).envs(variables.clone());
            match restarts {
                0 => command.env_remove("GRADWIRE_RESTARTS"),
                _ => command.env("GRADWIRE_RESTARTS", restarts.to_string()),
            };
            guard.enlist(command.env("GRADWIRE_RANK", rank.to_string()));
            start(scope, rank, command, events.clone(), &finish).map_err(|error| {
                format!("cannot start {:?} as rank {rank}: {error}", options.command[0]).into()
            })
        };
        (0..options.workers).try_for_each(|rank| launch(rank, 0))?;
        supervise(options, &guard, &heard, launch)
    })
}

fn shared_variables(workers: u32, address: &str) -> Result<Vec<(&'static str, String)>> {
    let mut key = [0; 32];
    getrandom::fill(&mut key)?;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let unless_set = [
        ("GRADWIRE_KEY", key.map(|byte| format!("{byte:02x}")).concat()),
        // Or else each worker's candle takes every core.
        ("RAYON_NUM_THREADS", (cores / workers as usize).max(1).to_string()),
    ];
    let is_unset =
        |(name, _): &(&str, String)| env::var_os(name).is_none_or(|value| value.is_empty());
    let place = [("GRADWIRE_SIZE", workers.to_string()), ("GRADWIRE_ADDRESS", address.to_owned())];
    Ok(unless_set.into_iter().filter(is_unset).chain(place).collect())
}

fn start<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    rank: u32,
    mut command: Command,
    events: SyncSender<Event>,
    finish: &'scope PipeReader,
) -> io::Result<()> {
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (out, err) = child.stdout.take().zip(child.stderr.take()).expect("they are piped");
    let thread = thread::Builder::new;
    thread().spawn_scoped(scope, move || relay(rank, out, io::stdout(), finish))?;
    thread().spawn_scoped(scope, move || relay(rank, err, io::stderr(), finish))?;
    // Not in the scope, which must not wait for a worker that has left the process group.
    thread().spawn(move || events.send(Event::Exited(rank, child.wait()))).map(drop)
}

/// Waits for every worker, and gives the command's exit status.
fn supervise(
    options: &Options,
    guard: &Guard,
    events: &Receiver<Event>,
    launch: impl Fn(u32, u32) -> Result,
) -> Result<u8> {
    let mut policy = Policy::new(options.workers, options.restarts);
    let (mut running, mut deadline) = (options.workers, None::<Instant>);
    while running > 0 {
        let patience =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match events.recv_timeout(patience) {
            Ok(Event::Exited(rank, status)) => {
                running -= 1;
                let status = status?;
                let report =
                    |sequel: &str| say(format_args!("rank {rank} failed ({status}){sequel}"));
                match policy.exited(rank, code_of(status)) {
                    Reaction::EndOthers => {
                        if deadline.is_none() {
                            guard.signal(Signal::TERM);
                            deadline = Some(Instant::now() + options.grace);
                        }
                        report("");
                    }
                    Reaction::Restart(restarts) => {
                        report(&format!(": restart {restarts}"));
                        match launch(rank, restarts) {
                            Ok(()) => running += 1,
                            Err(error) => {
                                say(error);
                                policy.lost(code_of(status));
                            }
                        }
                    }
                    Reaction::GoOn if status.success() || deadline.is_some() => {}
                    Reaction::GoOn => report(", and is not restarted"),
                }
            }
            Ok(Event::Signalled(signal)) if !ENDING.contains(&signal) => guard.signal(signal),
            Ok(Event::Signalled(signal)) if deadline.is_none() => {
                policy.end();
                guard.signal(signal);
                deadline = Some(Instant::now() + options.grace);
            }
            // The grace has run out, or the user has asked twice.
            Ok(Event::Signalled(_)) | Err(_) => {
                guard.signal(Signal::KILL);
                say(format_args!("killed the workers that had not ended: {running}"));
                let killed = code_of(ExitStatus::from_raw(Signal::KILL.as_raw()));
                return Ok(policy.failure().unwrap_or(killed));
            }
        }
    }
    Ok(policy.failure().unwrap_or(SUCCESS))
}

/// As a shell reports it.
fn code_of(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILURE)
}

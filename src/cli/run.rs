//! `gradwire run`.

use std::ffi::OsString;
use std::io::{self, PipeReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use super::guard::{self, ENDING, Guard};
use super::output::{relay, say};
use super::{FAILURE, Result, SUCCESS};
use crate::Address;

#[derive(clap::Args)]
pub(super) struct Options {
    /// How many workers to start.
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    workers: u32,
    /// Where they meet [default: a free port on loopback].
    #[arg(long)]
    address: Option<Address>,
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
    let (address, _reservation) = match &options.address {
        Some(address) => (address.to_string(), None),
        None => reserve_port().map(|(address, socket)| (address.to_string(), socket))?,
    };
    let variables = shared_variables(options.workers, &address)?;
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
        for rank in 0..options.workers {
            let mut command = Command::new(&options.command[0]);
            command.args(&options.command[1..]).envs(variables.clone());
            guard.enlist(command.env("GRADWIRE_RANK", rank.to_string()));
            start(scope, rank, command, events.clone(), &finish).map_err(|error| {
                format!("cannot start {:?} as rank {rank}: {error}", options.command[0])
            })?;
        }
        supervise(options, &guard, &heard)
    })
}

/// On Linux, a bound socket that does not listen keeps its port for a listener that asks for it.
fn reserve_port() -> io::Result<(SocketAddr, Option<Socket>)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().expect("it is an IP socket");
    Ok((address, cfg!(target_os = "linux").then_some(socket)))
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

/// Waits for every worker, and gives the exit status of the first that failed.
fn supervise(options: &Options, guard: &Guard, events: &Receiver<Event>) -> Result<u8> {
    let (mut running, mut failure, mut deadline) = (options.workers, None, None::<Instant>);
    while running > 0 {
        let patience =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match events.recv_timeout(patience) {
            Ok(Event::Exited(rank, status)) => {
                running -= 1;
                let status = status?;
                if !status.success() && failure.is_none() {
                    failure = Some(code_of(status));
                    if deadline.is_none() {
                        guard.signal(Signal::TERM);
                        deadline = Some(Instant::now() + options.grace);
                    }
                    say(format_args!("rank {rank} failed ({status})"));
                }
            }
            Ok(Event::Signalled(signal)) if !ENDING.contains(&signal) => guard.signal(signal),
            Ok(Event::Signalled(signal)) if deadline.is_none() => {
                guard.signal(signal);
                deadline = Some(Instant::now() + options.grace);
            }
            // The grace has run out, or the user has asked twice.
            Ok(Event::Signalled(_)) | Err(_) => {
                guard.signal(Signal::KILL);
                say(format_args!("killed the workers that had not ended: {running}"));
                return Ok(failure.unwrap_or(code_of(ExitStatus::from_raw(Signal::KILL.as_raw()))));
            }
        }
    }
    Ok(failure.unwrap_or(SUCCESS))
}

/// As a shell reports it.
fn code_of(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILURE)
}

//! Starts the replicas when no launcher has. It is none of them, so any can die.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use socket2::{Domain, Socket, Type};

use crate::Result;
use crate::flags::Flags;

/// How long the others get once one has finished. A frozen replica would never end.
const GRACE: Duration = Duration::from_secs(5);

/// Those that are still there are killed when it is dropped.
struct Replicas(Vec<(u32, Child)>);

impl Drop for Replicas {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// On Linux, a bound socket that does not listen keeps its port for a listener that asks for it.
fn reserve_port() -> Result<(String, Option<Socket>)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().ok_or("the socket has no port")?;
    Ok((address.to_string(), cfg!(target_os = "linux").then_some(socket)))
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let size = flags.replicas;
    let (addresses, _reserved): (Vec<_>, Vec<_>) =
        (0..size).map(|_| reserve_port()).collect::<Result<_>>()?;
    let addresses = addresses.join(",");
    println!(
        "to bring rank R back, set GRADWIRE_RANK=R GRADWIRE_SIZE={size} GRADWIRE_ADDRESS={addresses}"
    );
    let mut running = Replicas(Vec::new());
    for rank in 0..size {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env("GRADWIRE_ADDRESS", &addresses);
        command.env("GRADWIRE_RANK", rank.to_string()).env("GRADWIRE_SIZE", size.to_string());
        running.0.push((rank, command.stdin(Stdio::piped()).spawn()?));
    }
    if !flags.pause_after.is_empty() {
        share_input(&mut running);
    }

    let mut finished = None::<Instant>;
    while !running.0.is_empty() && finished.is_none_or(|at| at.elapsed() < GRACE) {
        thread::sleep(Duration::from_millis(10));
        running.0.retain_mut(|(rank, child)| match child.try_wait() {
            Ok(None) => true,
            Ok(Some(status)) if status.success() => {
                finished = Some(Instant::now());
                false
            }
            Ok(Some(status)) => {
                eprintln!("rank {rank} ended with {status}");
                false
            }
            Err(_) => false,
        });
    }
    finished.map(drop).ok_or_else(|| "no replica has finished".into())
}

/// Passes each line of input on to every replica.
fn share_input(replicas: &mut Replicas) {
    let mut inputs = Vec::from_iter(replicas.0.iter_mut().filter_map(|it| it.1.stdin.take()));
    thread::spawn(move || {
        for _ in io::stdin().lines().map_while(io::Result::ok) {
            inputs.retain_mut(|input| io::Write::write_all(input, b"\n").is_ok());
        }
    });
}

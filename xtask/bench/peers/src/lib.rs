//! tarpc, tonic, and the floors: a bare socket and a bare shared-memory ring.

mod floor;
mod grpc;
mod ring;
mod rpc;
mod tarpc;

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use harness::{Load, Peer};
use socket2::SockRef;

/// One launch of one case. `cargo xtask bench` runs this.
#[derive(Parser)]
struct Options {
    case: Load,
    system: System,
    /// How long to measure.
    #[arg(long, default_value_t = 300)]
    millis: u64,
    /// Use tokio's multi-threaded runtime, not its current-thread one.
    #[arg(long)]
    multi_thread: bool,
    /// Let the TCP floor sleep in the kernel, not spin.
    #[arg(long)]
    block: bool,
    /// The size of each socket's send buffer, if not the kernel's choice.
    #[arg(long)]
    send_buffer: Option<usize>,
    /// Be the callee, whose socket or shared file is its standard input.
    #[arg(long, hide = true)]
    peer: Option<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum System {
    Tarpc,
    Tonic,
    FloorTcp,
    FloorShm,
}

impl Options {
    fn length(&self) -> Duration {
        Duration::from_millis(self.millis)
    }
}

/// Runs the program.
pub fn run() -> Result<()> {
    harness::end_with_parent()?;
    let options = Options::parse();
    if options.peer.is_some() {
        return serve(&options, io::stdin().as_fd().try_clone_to_owned()?);
    }
    let (near, far) = match options.system {
        System::FloorShm => ring::file().and_then(|file| Ok((file.try_clone()?, file)))?,
        _ => connected_sockets(&options)?,
    };
    let callee = Peer::start(1, far)?;
    let peer = callee.process();
    let sample = match options.system {
        System::Tarpc => rpc::measure(&options, peer, near, tarpc::connect),
        System::Tonic => rpc::measure(&options, peer, near, grpc::connect),
        System::FloorTcp => floor::measure(&options, peer, floor::Socket::new(near, &options)?),
        System::FloorShm => floor::measure(&options, peer, ring::Rings::map(&near, 0)?),
    };
    sample?.print()
}

fn serve(options: &Options, input: OwnedFd) -> Result<()> {
    match options.system {
        System::Tarpc => rpc::serve(options, input, tarpc::serve),
        System::Tonic => rpc::serve(options, input, grpc::serve),
        System::FloorTcp => floor::serve(options, floor::Socket::new(input, options)?),
        System::FloorShm => floor::serve(options, ring::Rings::map(&input, 1)?),
    }
}

/// The two ends of a loopback connection, with the options that gradwire gives its own.
fn connected_sockets(options: &Options) -> Result<(OwnedFd, OwnedFd)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    for socket in [&near, &far].map(SockRef::from) {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_congestion(b"reno")?;
        if let Some(bytes) = options.send_buffer {
            socket.set_send_buffer_size(bytes)?;
        }
    }
    Ok((near.into(), far.into()))
}

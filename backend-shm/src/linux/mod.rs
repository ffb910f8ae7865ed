//! How two ends find each other and check whom they have found.

mod connection;
mod duplex;
mod file;
#[cfg(test)]
mod model;
mod ring;
mod sys;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use gradwire_core::link::{Connection, Listener, SocketConnection, SocketListener};
use gradwire_core::{Endpoint, Runtime};
use socket2::{Domain, SockAddr, Socket, Type};

use self::connection::ShmConnection;

/// The zero byte makes a name abstract: it is no file, and is free once its socket is closed.
const PREFIX: &str = "\0gradwire/";
const MAX_NAME_BYTES: usize = 108 - PREFIX.len();

pub(crate) fn this_user() -> libc::uid_t {
    rustix::process::geteuid().as_raw()
}

pub(crate) fn listen(
    runtime: &Arc<dyn Runtime>,
    at: &Endpoint,
    user: libc::uid_t,
) -> io::Result<Box<dyn Listener>> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&socket_address(at)?)?;
    let for_connections = runtime.clone();
    let listener = SocketListener::new(runtime, socket, at.clone(), move |accepted| {
        check_peer(&accepted, user)?;
        Ok(Box::new(ShmConnection::accepted(for_connections.clone(), accepted)))
    });
    Ok(Box::new(listener?))
}

pub(crate) async fn connect(
    runtime: &Arc<dyn Runtime>,
    to: &Endpoint,
    user: libc::uid_t,
) -> io::Result<Box<dyn Connection>> {
    let address = socket_address(to)?;
    let dial = || SocketConnection::connect(runtime, &address, |_| Ok(()));
    let socket = when_there_is_room(&**runtime, dial).await?;
    check_peer(&socket, user)?;
    let file = file::create()?;
    let rings = file::map(&file)?;
    when_there_is_room(&**runtime, || async { file::send(socket.socket(), &file) }).await?;
    Ok(Box::new(ShmConnection::dialled(runtime.clone(), socket, rings)))
}

/// Waits out a full backlog, and the kernel's limit on descriptors that are on their way between a
/// user's processes, which a large group that connects all at once can reach. No event ends either.
async fn when_there_is_room<T, F: Future<Output = io::Result<T>>>(
    runtime: &dyn Runtime,
    attempt: impl Fn() -> F,
) -> io::Result<T> {
    const PAUSE: Duration = Duration::from_millis(5);
    loop {
        match attempt().await {
            Err(full) if matches!(full.raw_os_error(), Some(libc::EAGAIN | libc::ETOOMANYREFS)) => {
            }
            done => return done,
        }
        runtime.sleep_until(runtime.now() + PAUSE).await;
    }
}

/// An abstract name has no permissions: anyone may connect to it, or take it first.
fn check_peer(socket: &SocketConnection, user: libc::uid_t) -> io::Result<()> {
    match sys::peer_user(socket.socket())? {
        peer if peer == user => Ok(()),
        peer => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("the peer runs as user {peer}, and memory is shared only with user {user}"),
        )),
    }
}

fn socket_address(endpoint: &Endpoint) -> io::Result<SockAddr> {
    let why = match endpoint {
        Endpoint::Local(name) if name.len() <= MAX_NAME_BYTES => {
            return SockAddr::unix(OsStr::from_bytes(format!("{PREFIX}{name}").as_bytes()));
        }
        Endpoint::Local(_) => format!("a name in `shm://` has at most {MAX_NAME_BYTES} bytes"),
        _ => "shared memory needs a name, as in `shm://job`, not a host and a port".to_owned(),
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, why))
}

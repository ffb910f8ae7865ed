//! NNG over IPC, with a listener of its own for each connection.
//!
//! An NNG 1.4 listener stops accepting for good if a client has hung up before NNG greets it,
//! which on a Unix socket is the usual way to fail. So the endpoint is a plain socket, the door.
//! Whoever knocks there is given the number of a room: an NNG listener that nobody else needs.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::unix::net::SocketAddr as UnixAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire_core::link::packets::PacketConnection;
use gradwire_core::link::{Connection, Listener, SocketConnection, SocketFile, SocketListener};
use gradwire_core::{BoxFuture, Endpoint, Runtime};
use socket2::SockAddr;

use crate::socket::Socket;

const KNOCK: [u8; 4] = *b"gwn1";

/// How many may be on their way in. One more turns away the oldest.
const MAX_VISITORS: usize = 256;

pub(crate) struct Door {
    file: SocketFile,
    listener: SocketListener,
    runtime: Arc<dyn Runtime>,
    visitors: VecDeque<BoxFuture<'static, io::Result<Box<dyn Connection>>>>,
}

impl Door {
    pub(crate) fn open(runtime: &Arc<dyn Runtime>, path: &str) -> io::Result<Self> {
        room_path(&std::path::absolute(path)?, [0; 4])?;
        let (file, socket) = SocketFile::bind(path)?;
        let endpoint = Endpoint::Local(path.to_owned());
        let listener = SocketListener::new(runtime, socket, endpoint, |new| Ok(Box::new(new)))?;
        Ok(Self { file, listener, runtime: runtime.clone(), visitors: VecDeque::new() })
    }
}

impl Listener for Door {
    fn endpoint(&self) -> Endpoint {
        self.listener.endpoint()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let mut index = 0;
        loop {
            if index == self.visitors.len() {
                let Poll::Ready(visitor) = self.listener.poll_accept(cx)? else {
                    return Poll::Pending;
                };
                if index == MAX_VISITORS {
                    self.visitors.pop_front();
                    index -= 1;
                }
                let door = self.file.path().to_owned();
                self.visitors.push_back(Box::pin(show_in(self.runtime.clone(), door, visitor)));
            }
            let Poll::Ready(outcome) = self.visitors[index].as_mut().poll(cx) else {
                index += 1;
                continue;
            };
            self.visitors.remove(index);
            match outcome {
                Ok(connection) => return Poll::Ready(Ok(connection)),
                Err(error) => tracing::debug!(%error, "turned a connection away"),
            }
        }
    }
}

async fn show_in(
    runtime: Arc<dyn Runtime>,
    door: PathBuf,
    mut visitor: Box<dyn Connection>,
) -> io::Result<Box<dyn Connection>> {
    if read_word(&mut *visitor).await? != KNOCK {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is no NNG worker"));
    }
    let mut number = [0; 4];
    runtime.fill_random(&mut number)?;
    let room = room_path(&door, number)?;
    let (socket, _) = Socket::listen(&*runtime, &url(&room))?;
    write_word(&mut *visitor, number).await?;
    let mut entered = pin!(PacketConnection::new(&*runtime, socket));
    let connection = poll_fn(|cx| match entered.as_mut().poll(cx) {
        Poll::Pending => visitor.poll_recv(cx, &mut [0]).map(|_| Err(hung_up())),
        entered => entered,
    })
    .await?;
    // NNG would remove it at the close, but not if the process is killed.
    let _ = std::fs::remove_file(room);
    Ok(Box::new(connection))
}

pub(crate) async fn connect(
    runtime: &Arc<dyn Runtime>,
    path: &str,
) -> io::Result<Box<dyn Connection>> {
    let path = std::path::absolute(path)?;
    UnixAddr::from_pathname(&path)?;
    let mut door = SocketConnection::connect(runtime, &SockAddr::unix(&path)?, |_| Ok(())).await?;
    write_word(&mut door, KNOCK).await?;
    let room = room_path(&path, read_word(&mut door).await?)?;
    // The door has answered, so a room that has gone does not show that nobody listens.
    let connection = crate::dial(&**runtime, url(&room))
        .await
        .map_err(|error| io::Error::new(io::ErrorKind::ConnectionReset, error))?;
    // The listener closes the door once it has seen us come in. Closing it first would mean giving up.
    poll_fn(|cx| door.poll_recv(cx, &mut [0])).await?;
    Ok(connection)
}

fn room_path(door: &Path, number: [u8; 4]) -> io::Result<PathBuf> {
    let path = door.with_added_extension(format!("{:08x}", u32::from_le_bytes(number)));
    UnixAddr::from_pathname(&path).map_err(|error| {
        io::Error::new(error.kind(), format!("NNG adds 9 bytes to a socket's path: {error}"))
    })?;
    Ok(path)
}

fn url(room: &Path) -> String {
    format!("ipc://{}", room.display())
}

async fn read_word(from: &mut dyn Connection) -> io::Result<[u8; 4]> {
    let (mut word, mut filled) = ([0; 4], 0);
    while filled < word.len() {
        match poll_fn(|cx| from.poll_recv(cx, &mut word[filled..])).await? {
            0 => return Err(hung_up()),
            count => filled += count,
        }
    }
    Ok(word)
}

async fn write_word(to: &mut dyn Connection, word: [u8; 4]) -> io::Result<()> {
    let mut rest = &word[..];
    while !rest.is_empty() {
        rest = &rest[poll_fn(|cx| to.poll_send(cx, &[IoSlice::new(rest)])).await?..];
    }
    Ok(())
}

fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the peer hung up")
}

//! A connection within one process.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, MutexGuard};

use super::Connection;

/// Two ends of a connection in memory, each of which may be `capacity` bytes ahead of the other.
///
/// A worker calls itself over one. It also makes a transport for tests in a few lines.
pub fn pipe(capacity: usize) -> [Box<dyn Connection>; 2] {
    let directions = Arc::new([Mutex::default(), Mutex::default()]);
    [0, 1].map(|side| {
        Box::new(End { directions: directions.clone(), side, capacity: capacity.max(1) }) as _
    })
}

struct End {
    directions: Arc<[Mutex<Direction>; 2]>,
    side: usize,
    capacity: usize,
}

#[derive(Default)]
struct Direction {
    bytes: VecDeque<u8>,
    closed: bool,
    /// The reader if there are no bytes, and else the writer.
    waiting: Option<Waker>,
}

fn wake(mut direction: MutexGuard<'_, Direction>) {
    let waiting = direction.waiting.take();
    drop(direction);
    waiting.into_iter().for_each(Waker::wake);
}

fn close(direction: &Mutex<Direction>) {
    let mut direction = direction.lock();
    direction.closed = true;
    wake(direction);
}

impl Connection for End {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut outgoing = self.directions[self.side].lock();
        let before = outgoing.bytes.len();
        if outgoing.closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if before == self.capacity {
            outgoing.waiting = Some(cx.waker().clone());
            return Poll::Pending;
        }
        for slice in bytes {
            let room = self.capacity - outgoing.bytes.len();
            outgoing.bytes.extend(&slice[..slice.len().min(room)]);
        }
        let sent = outgoing.bytes.len() - before;
        wake(outgoing);
        Poll::Ready(Ok(sent))
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut incoming = self.directions[1 - self.side].lock();
        if incoming.bytes.is_empty() && !incoming.closed {
            incoming.waiting = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let received = incoming.bytes.read(into);
        wake(incoming);
        Poll::Ready(received)
    }

    fn poll_close(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        close(&self.directions[self.side]);
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.directions.iter().for_each(close);
    }
}

//! Passes the workers' output on, a whole line at a time.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

/// A longer line is broken.
const MAX_LINE_BYTES: u64 = 64 << 10;

/// Prints a line of the command's own. Unlike `eprintln!` it does not panic if nobody is reading.
pub(super) fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("gradwire: {message}\n").as_bytes());
}

/// Copies lines until `from` ends, or has nothing waiting once `finish` has closed.
///
/// If `to` fails, `from` is closed, so that the worker finds out as it would in a shell's pipeline.
pub(super) fn relay(rank: u32, from: impl Read + AsFd, mut to: impl Write, finish: &PipeReader) {
    let mut from = BufReader::new(Until { from, finish });
    loop {
        let mut line = format!("[{rank}] ").into_bytes();
        if !matches!((&mut from).take(MAX_LINE_BYTES).read_until(b'\n', &mut line), Ok(1..)) {
            return;
        }
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        if to.write_all(&line).is_err() {
            return;
        }
    }
}

/// A daemon that a worker has started may hold its pipe open for ever.
struct Until<'a, R> {
    from: R,
    finish: &'a PipeReader,
}

impl<R: Read + AsFd> Read for Until<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut both =
            [PollFd::new(self.finish, PollFlags::IN), PollFd::new(&self.from, PollFlags::IN)];
        poll(&mut both, None)?;
        if both[1].revents().is_empty() { Ok(0) } else { self.from.read(into) }
    }
}

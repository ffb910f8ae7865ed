//! The floors: bytes there and back, with no framing, no runtime and no allocation.

use std::hint::spin_loop;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use harness::{Load, Process, Sample, Stopwatch, WINDOW, pattern};

use crate::Options;

/// What stands for a call that carries nothing.
const SMALLEST_MESSAGE: usize = 64;

pub(crate) fn measure(
    options: &Options,
    peer: Process,
    mut link: impl Read + Write,
) -> Result<Sample> {
    let mut stopwatch = Stopwatch::new(options.length(), peer)?;
    let (sample, sent, received);
    if options.case == Load::Inflight {
        sent = pattern(WINDOW * SMALLEST_MESSAGE);
        link.write_all(&sent)?;
        let mut window = vec![0; sent.len()];
        while stopwatch.lap()? {
            let mut returned = 0;
            while returned < window.len() {
                returned += bounce(&mut link, &mut window[returned..])?;
            }
        }
        (sample, received) = (stopwatch.rate(WINDOW)?, window);
    } else {
        sent = pattern(message_bytes(options));
        let mut reply = vec![0; sent.len()];
        while stopwatch.lap()? {
            link.write_all(&sent)?;
            link.read_exact(&mut reply)?;
        }
        (sample, received) = (options.case.sample(stopwatch)?, reply);
    }
    ensure!(received == sent, "the echo differs from what was sent");
    Ok(sample)
}

/// Serves until the caller hangs up or kills this process.
pub(crate) fn serve(options: &Options, mut link: impl Read + Write) -> Result<()> {
    let mut window = vec![0; WINDOW * SMALLEST_MESSAGE];
    let mut message = vec![0; message_bytes(options)];
    let mut turn = || match options.case {
        Load::Inflight => bounce(&mut link, &mut window).map(drop),
        _ => link.read_exact(&mut message).and_then(|()| link.write_all(&message)),
    };
    while turn().is_ok() {}
    Ok(())
}

fn message_bytes(options: &Options) -> usize {
    options.case.bytes().max(SMALLEST_MESSAGE)
}

/// Sends on whatever has arrived, in one write.
fn bounce(link: &mut (impl Read + Write), buffer: &mut [u8]) -> io::Result<usize> {
    match link.read(buffer)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        length => link.write_all(&buffer[..length]).map(|()| length),
    }
}

/// A TCP socket that spins when it is not ready, unless it was told to block.
pub(crate) struct Socket(TcpStream);

impl Socket {
    pub(crate) fn new(socket: OwnedFd, options: &Options) -> Result<Self> {
        let socket = TcpStream::from(socket);
        socket.set_nonblocking(!options.block)?;
        Ok(Self(socket))
    }
}

fn spin(mut attempt: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => spin_loop(),
            done => return done,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        spin(|| self.0.read(into))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        spin(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

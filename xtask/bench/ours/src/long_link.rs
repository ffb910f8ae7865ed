//! Large messages over a link with a long round trip, which a proxy on loopback makes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use gradwire::join_all;
use harness::Sample;

use crate::functions::{ELEMENTS, SAME_TENSOR};
use crate::group::{PEER, Pair};

const ONE_WAY: Duration = Duration::from_millis(20);
/// No whole number of them fills a window.
pub const MESSAGE_ELEMENTS: usize = (9 << 20) / size_of::<f32>();
const MESSAGES: usize = 32;
const PIECE_BYTES: usize = 256 << 10;
/// The proxy holds at most so many pieces in each direction.
const PIECES: usize = 1024;

/// Gives the address of a proxy for `target`. It serves until the process ends.
pub fn proxy(target: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        listener.incoming().try_for_each(|near| {
            let (near, far) = (near?, TcpStream::connect(target)?);
            delay(near.try_clone()?, far.try_clone()?).and(delay(far, near))
        })
    });
    Ok(address)
}

fn delay(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, pieces) = mpsc::sync_channel::<(Instant, Vec<u8>)>(PIECES);
    thread::spawn(move || {
        let mut buffer = vec![0; PIECE_BYTES];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + ONE_WAY, buffer[..count].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, piece) in pieces {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&piece)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}

pub async fn requests(pair: &Pair) -> Result<Sample> {
    let tensor = Tensor::ones(MESSAGE_ELEMENTS, DType::F32, &Device::Cpu)?;
    rate(async || Ok(pair.worker.call(PEER, ELEMENTS, tensor.clone()).await?)).await
}

pub async fn replies(pair: &Pair) -> Result<Sample> {
    rate(async || Ok(pair.worker.call(PEER, SAME_TENSOR, ()).await?.elem_count())).await
}

/// One burst with no warm-up, so the time that a window takes to grow counts.
async fn rate(call: impl AsyncFn() -> gradwire::Result<usize>) -> Result<Sample> {
    let started = Instant::now();
    let counts = join_all((0..MESSAGES).map(|_| call())).await?;
    let bytes = MESSAGES * MESSAGE_ELEMENTS * size_of::<f32>();
    ensure!(counts == [MESSAGE_ELEMENTS; MESSAGES], "a tensor has changed its size");
    Ok(Sample::of(bytes as f64 / 1e9 / started.elapsed().as_secs_f64()))
}

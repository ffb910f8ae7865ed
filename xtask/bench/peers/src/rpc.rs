//! The cases, for any RPC library on tokio.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use harness::{Load, Meter, Process, Sample, Stopwatch, WINDOW, pattern};
use tokio::net::TcpStream;
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::Options;

pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// Each reply becomes the next request, so the benchmark itself never copies a payload.
pub(crate) trait Client: Clone + Send + 'static {
    type Payload: From<Vec<u8>> + AsRef<[u8]> + Send;

    fn echo(
        &mut self,
        payload: Self::Payload,
    ) -> impl Future<Output = Result<Self::Payload>> + Send;
}

pub(crate) fn measure<C: Client, F: Future<Output = Result<C>> + Send + 'static>(
    options: &Options,
    peer: Process,
    socket: OwnedFd,
    connect: fn(TcpStream) -> F,
) -> Result<Sample> {
    let (load, length) = (options.case, options.length());
    in_task(options, async move {
        let client = connect(stream(socket)?).await?;
        match load {
            Load::Inflight => many_at_once(client, length, peer).await,
            _ => one_by_one(client, load, length, peer).await,
        }
    })
}

pub(crate) fn serve<F: Future<Output = Result<()>> + Send + 'static>(
    options: &Options,
    socket: OwnedFd,
    serve: fn(TcpStream) -> F,
) -> Result<()> {
    in_task(options, async move { serve(stream(socket)?).await })
}

/// The thread that calls `block_on` is no worker thread, so calls from there would cost a hop.
fn in_task<T: Send + 'static>(
    options: &Options,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let mut builder = if options.multi_thread {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder.enable_all().build()?;
    runtime.block_on(runtime.spawn(work))?
}

fn stream(socket: OwnedFd) -> Result<TcpStream> {
    let socket = std::net::TcpStream::from(socket);
    socket.set_nonblocking(true)?;
    Ok(TcpStream::from_std(socket)?)
}

async fn one_by_one<C: Client>(
    mut client: C,
    load: Load,
    length: Duration,
    peer: Process,
) -> Result<Sample> {
    let sent = pattern(load.bytes());
    let mut payload = C::Payload::from(sent.clone());
    let mut stopwatch = Stopwatch::new(length, peer)?;
    while stopwatch.lap()? {
        payload = client.echo(payload).await?;
    }
    let sample = load.sample(stopwatch)?;
    ensure!(payload.as_ref() == sent, "the echo differs from what was sent");
    Ok(sample)
}

async fn many_at_once(client: impl Client, length: Duration, peer: Process) -> Result<Sample> {
    let calls = Arc::new(AtomicUsize::new(0));
    let mut callers = JoinSet::<Result<()>>::new();
    for (mut client, calls) in std::iter::repeat_n((client, calls.clone()), WINDOW) {
        callers.spawn(async move {
            loop {
                ensure!(client.echo(Vec::new().into()).await?.as_ref().is_empty(), "a wrong reply");
                calls.fetch_add(1, Relaxed);
            }
        });
    }
    tokio::time::sleep(Meter::warm_up(length)).await;
    let (meter, before) = (Meter::start(peer)?, calls.load(Relaxed));
    tokio::time::sleep(length).await;
    let sample = meter.rate(calls.load(Relaxed) - before)?;
    if let Some(ended) = callers.try_join_next() {
        bail!("a caller has failed: {ended:?}");
    }
    Ok(sample)
}

//! The suite can tell why the obvious ways to use a tokio stream are wrong.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use gradwire::link::{Connection, Listener, Transport};
use gradwire::runtime::Tokio;
use gradwire::{Endpoint, Runtime, async_trait};
use gradwire_conformance::{Subject, verdicts};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

#[derive(Clone, Copy, Debug)]
enum Mistake {
    /// It expects to be called in a tokio task.
    NoReactor,
    /// Its sockets are on the reactor of the worker's own runtime.
    BorrowedReactor,
    /// It aborts the process that connects.
    Aborts,
}

/// Each mistake, a case that must notice, and what it must say.
const MISTAKES: [(Mistake, &str, &[&str]); 3] = [
    (Mistake::NoReactor, "transport::nothing_is_lost", &["T9 is broken", "needs tokio's context"]),
    (
        Mistake::BorrowedReactor,
        "transport::polling_works_while_the_runtime_is_busy",
        &["T9 is broken", "depends on that runtime's tasks or on its reactor"],
    ),
    // The case waits for that process to connect.
    (
        Mistake::Aborts,
        "transport::a_death_ends_connections",
        &["a process of the case has died: b", "SIGABRT"],
    ),
];

fn main() {
    let name = |mistake: Mistake, case: &str| format!("{mistake:?}::tokio::{case}");
    let bystander = name(Mistake::BorrowedReactor, "transport::nothing_is_lost");
    let subjects = MISTAKES.map(|(mistake, ..)| {
        Subject::transport(&format!("{mistake:?}"), move || mistake).on("tokio", Tokio::start)
    });
    let verdicts = verdicts(subjects, |other| {
        other == bystander
            || MISTAKES.iter().any(|(mistake, case, _)| name(*mistake, case) == other)
    });
    let failure = |name: &str| &verdicts.iter().find(|it| it.name == name).unwrap().failure;
    assert_eq!(*failure(&bystander), None);
    for (mistake, case, words) in MISTAKES {
        let failure = failure(&name(mistake, case)).as_deref().unwrap_or("it passed");
        assert!(words.iter().all(|word| failure.contains(word)), "{mistake:?}: {failure}");
    }
}

impl Mistake {
    async fn run<T: Send + 'static>(
        self,
        runtime: &Arc<dyn Runtime>,
        step: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        if matches!(self, Self::NoReactor) {
            return step.await;
        }
        let (sender, outcome) = oneshot::channel();
        runtime.spawn(Box::pin(async { _ = sender.send(step.await) }));
        outcome.await.map_err(io::Error::other)?
    }
}

#[async_trait]
impl Transport for Mistake {
    fn scheme(&self) -> &str {
        "mistaken"
    }

    async fn listen(
        &self,
        runtime: &Arc<dyn Runtime>,
        at: &Endpoint,
    ) -> io::Result<Box<dyn Listener>> {
        let at = at.socket_addr()?;
        let bind =
            async move { Ok((TcpListener::bind(at).await?, tokio::runtime::Handle::current())) };
        let (listener, handle) = self.run(runtime, bind).await?;
        Ok(Box::new(Accepting(listener, handle)))
    }

    async fn connect(
        &self,
        runtime: &Arc<dyn Runtime>,
        to: &Endpoint,
    ) -> io::Result<Box<dyn Connection>> {
        if matches!(self, Self::Aborts) {
            std::process::abort();
        }
        Ok(Box::new(Stream(self.run(runtime, TcpStream::connect(to.socket_addr()?)).await?)))
    }
}

struct Accepting(TcpListener, tokio::runtime::Handle);

impl Listener for Accepting {
    fn endpoint(&self) -> Endpoint {
        Endpoint::Ip(self.0.local_addr().unwrap())
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Connection>>> {
        let _entered = self.1.enter();
        self.0.poll_accept(cx).map_ok(|(stream, _)| Box::new(Stream(stream)) as _)
    }
}

struct Stream(TcpStream);

impl Connection for Stream {
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, bytes)
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut into = ReadBuf::new(into);
        Pin::new(&mut self.0).poll_read(cx, &mut into).map_ok(|()| into.filled().len())
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

//! A listener, and blocking steps that each have a time limit.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, join, select};
use gradwire::link::{Connection, Listener, Transport};
use gradwire::runtime::Tokio;
use gradwire::{Endpoint, Runtime, block_on};
use gradwire_nng::Nng;

pub(crate) const LIMIT: Duration = Duration::from_secs(60);

pub(crate) type End = Box<dyn Connection>;

pub(crate) struct Site {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) transport: Nng,
}

impl Site {
    pub(crate) fn new() -> Self {
        Self { runtime: Arc::new(Tokio::start().unwrap()), transport: Nng::new() }
    }

    pub(crate) fn run<T>(&self, step: impl Future<Output = T>) -> T {
        match block_on(select(self.runtime.sleep_until(self.runtime.now() + LIMIT), pin!(step))) {
            Either::Left(_) => panic!("a step took longer than {LIMIT:?}"),
            Either::Right((output, _)) => output,
        }
    }

    pub(crate) fn listen(&self, at: &Endpoint) -> io::Result<Box<dyn Listener>> {
        self.run(self.transport.listen(&self.runtime, at))
    }

    /// A listener on loopback, and its address as the library writes it.
    pub(crate) fn listen_at_a_port(&self) -> (Box<dyn Listener>, String) {
        let listener = self.listen(&Endpoint::Ip(([127, 0, 0, 1], 0).into())).unwrap();
        let Endpoint::Ip(address) = listener.endpoint() else { panic!("it has no port") };
        (listener, format!("tcp://{address}"))
    }

    pub(crate) fn connect(&self, to: &Endpoint) -> io::Result<End> {
        self.run(self.transport.connect(&self.runtime, to))
    }

    pub(crate) fn accept(&self, listener: &mut dyn Listener) -> End {
        self.run(poll_fn(|cx| listener.poll_accept(cx))).unwrap()
    }

    /// The end that dialled and the end that was accepted, after a byte has passed between them.
    pub(crate) fn pair(&self, listener: &mut dyn Listener) -> [End; 2] {
        let to = listener.endpoint();
        let accept = poll_fn(|cx| listener.poll_accept(cx));
        let ends = self.run(join(self.transport.connect(&self.runtime, &to), accept));
        let (mut dialled, mut accepted) = (ends.0.unwrap(), ends.1.unwrap());
        self.send(&mut dialled, b"!").unwrap();
        assert_eq!(self.receive(&mut accepted).unwrap(), b"!");
        [dialled, accepted]
    }

    pub(crate) fn send(&self, end: &mut End, bytes: &[u8]) -> io::Result<usize> {
        self.run(poll_fn(|cx| end.poll_send(cx, &[IoSlice::new(bytes)])))
    }

    pub(crate) fn receive(&self, end: &mut End) -> io::Result<Vec<u8>> {
        let mut bytes = [0; 64];
        let count = self.run(poll_fn(|cx| end.poll_recv(cx, &mut bytes)))?;
        Ok(bytes[..count].to_vec())
    }
}

//! Each end of the handshake against the recorded bytes of the other, in `handshake-v2.hex`.

use std::io::{self, IoSlice};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::{Connection, Handshake, Introduction, Verdict};
use crate::kernel::agent::AgentConfig;
use crate::kernel::error::{Error, ErrorKind, Result};
use crate::kernel::identity::{Contact, Incarnation, WorkerInfo};
use crate::kernel::key::Key;
use crate::kernel::runtime::{BoxFuture, Readiness, Runtime};
use crate::kernel::settings::Limits;
use crate::link::protocol::tests::recording;

const KEYS: [Option<&str>; 2] = [None, Some("secret")];
const LISTENER: Incarnation = Incarnation(0x2222_2222_2222_2222);

/// The steps called `names`, one after another, of a handshake with or without `key`.
fn steps(key: Option<&str>, names: &[&str]) -> Vec<u8> {
    let prefix = if key.is_some() { "key" } else { "no key" };
    names.iter().flat_map(|name| recorded(&format!("{prefix}: {name}"))).collect()
}

fn recorded(name: &str) -> Vec<u8> {
    recording(include_str!("handshake-v2.hex"), name)
}

/// A runtime whose every nonce is one byte, repeated. The handshake needs nothing else of it.
struct FixedNonce(u8);

impl Runtime for FixedNonce {
    fn spawn(&self, _: BoxFuture<'static, ()>) {
        unreachable!()
    }

    fn spawn_blocking(&self, _: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        unreachable!()
    }

    fn sleep_until(&self, _: Instant) -> BoxFuture<'static, ()> {
        unreachable!()
    }

    fn watch(&self, _: Arc<dyn AsFd + Send + Sync>) -> io::Result<Box<dyn Readiness>> {
        unreachable!()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(self.0);
        Ok(())
    }
}

/// Plays `incoming` back, and keeps what is sent. Both go a few bytes at a time.
struct Playback {
    incoming: io::Cursor<Vec<u8>>,
    sent: Vec<u8>,
}

impl Connection for Playback {
    fn poll_send(&mut self, _: &mut Context<'_>, bytes: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let piece = &bytes[0][..bytes[0].len().min(7)];
        Poll::Ready(io::Write::write(&mut self.sent, piece))
    }

    fn poll_recv(&mut self, _: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let length = into.len().min(7);
        Poll::Ready(io::Read::read(&mut self.incoming, &mut into[..length]))
    }
}

struct Side {
    config: AgentConfig,
    port: u16,
    is_dialler: bool,
}

impl Side {
    fn dialler(key: Option<&str>) -> Self {
        let worker = WorkerInfo::new("a", 0, Incarnation(0x1111_1111_1111_1111)).unwrap();
        Self { config: config(worker, 0xdd, key), port: 7000, is_dialler: true }
    }

    fn listener(key: Option<&str>) -> Self {
        let worker = WorkerInfo::new("b", 1, LISTENER).unwrap();
        Self { config: config(worker, 0x77, key), port: 7001, is_dialler: false }
    }

    fn introduction(&self, wanted: Option<Incarnation>) -> Introduction {
        let address = format!("tcp://127.0.0.1:{}", self.port).parse().unwrap();
        let contact = Contact::new(self.config.worker.clone(), vec![address]);
        Introduction::new(&self.config, contact, wanted)
    }

    /// Greets a peer that sends `incoming`, and goes on with `rest`. Also gives what was sent.
    fn run<T>(
        &self,
        incoming: Vec<u8>,
        rest: impl AsyncFnOnce(&mut Handshake<'_>) -> Result<T>,
    ) -> (Result<T>, Vec<u8>) {
        let mut connection = Playback { incoming: io::Cursor::new(incoming), sent: Vec::new() };
        let steps = async {
            rest(&mut Handshake::greet(&mut connection, &self.config, self.is_dialler).await?).await
        };
        (steps.now_or_never().expect("a playback never waits"), connection.sent)
    }
}

fn config(worker: WorkerInfo, nonce: u8, key: Option<&str>) -> AgentConfig {
    AgentConfig {
        worker,
        group: "job".to_owned(),
        runtime: Arc::new(FixedNonce(nonce)),
        listen: Vec::new(),
        interface: Ipv4Addr::LOCALHOST.into(),
        advertise: None,
        advertise_port: None,
        dial_only: false,
        key: key.map(Key::new),
        allow_strangers: false,
        limits: Limits { credit_bytes: 16 << 20, ..Limits::default() },
        silence_limit: Duration::new(10, 5),
        polling: Duration::ZERO,
    }
}

/// A new field fails to compile here, and so is not left out of the recordings.
fn fields(introduction: &Introduction) -> String {
    let Introduction {
        contact,
        group,
        credit_bytes,
        silence_limit,
        wanted,
        features,
        round_trip: _,
    } = introduction;
    format!("{contact:?} {group} {credit_bytes} {silence_limit:?} {wanted:?} {features:?}")
}

/// The name of a verdict's recording, and its contents. A new verdict fails to compile here.
fn describe(verdict: &Verdict) -> (&'static str, String) {
    match verdict {
        Verdict::Welcome(introduction) => ("welcome", fields(introduction)),
        Verdict::SomeoneElse => ("someone else", String::new()),
        Verdict::Leaving(None) => ("leaving", String::new()),
        Verdict::Leaving(Some(error)) => ("leaving after an error", format!("{error:?}")),
        Verdict::Refused(error) => ("refused", format!("{error:?}")),
    }
}

/// Each introduction with each verdict, with and without a key.
fn exchanges() -> Vec<(Option<&'static str>, &'static str, Introduction, Verdict)> {
    let wishes = [("introduction", Some(LISTENER)), ("introduction that wants nobody", None)];
    let mut exchanges = Vec::new();
    for key in KEYS {
        for (name, wanted) in wishes {
            let verdicts = [
                Verdict::Welcome(Side::listener(key).introduction(None)),
                Verdict::SomeoneElse,
                Verdict::Leaving(None),
                Verdict::Leaving(Some(Error::new(ErrorKind::Io, "full"))),
                Verdict::Refused(Error::new(ErrorKind::Refused, "no")),
            ];
            let introduction = || Side::dialler(key).introduction(wanted);
            exchanges.extend(verdicts.map(|verdict| (key, name, introduction(), verdict)));
        }
    }
    exchanges
}

#[test]
fn the_dialler_writes_and_reads_the_recorded_bytes() {
    for (key, name, introduction, verdict) in exchanges() {
        let incoming = steps(key, &["listener's greeting", describe(&verdict).0]);
        let (heard, sent) = Side::dialler(key).run(incoming, async |handshake| {
            handshake.tell(&introduction).await?;
            handshake.hear::<Verdict>().await
        });
        assert_eq!(sent, steps(key, &["dialler's greeting", name]), "{name}, key {key:?}");
        assert_eq!(describe(&heard.unwrap()), describe(&verdict));
    }
}

#[test]
fn the_listener_writes_and_reads_the_recorded_bytes() {
    for (key, name, introduction, verdict) in exchanges() {
        let incoming = steps(key, &["dialler's greeting", name]);
        let (heard, sent) = Side::listener(key).run(incoming, async |handshake| {
            let heard = handshake.hear::<Introduction>().await?;
            handshake.tell(&verdict).await.map(|()| heard)
        });
        let answer = describe(&verdict).0;
        assert_eq!(fields(&heard.unwrap()), fields(&introduction));
        assert_eq!(sent, steps(key, &["listener's greeting", answer]), "{answer}, key {key:?}");
    }
}

#[test]
fn features_and_fields_of_a_later_release_are_accepted() {
    let ours = Side::dialler(None).introduction(None);
    let mut later =
        ciborium::Value::serialized(&Introduction { features: vec!["new".into()], ..ours })
            .unwrap();
    later.as_map_mut().unwrap().push(("novelty".into(), 1.into()));
    let greeting = steps(None, &["listener's greeting"]);
    let (_, sent) =
        Side::dialler(None).run(greeting, async |handshake| handshake.tell(&later).await);
    let (heard, _) =
        Side::listener(None).run(sent, async |handshake| handshake.hear::<Introduction>().await);
    assert_eq!(heard.unwrap().features, ["new"]);
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, reason: &str) {
    let error = outcome.err().expect("it is refused");
    assert!(error.kind() == ErrorKind::Refused && error.message().contains(reason), "{error:?}");
}

#[test]
fn a_wrong_proof_is_answered_with_an_empty_frame() {
    let key = Some("another");
    let incoming = steps(key, &["dialler's greeting", "introduction"]);
    let (heard, sent) =
        Side::listener(key).run(incoming, async |handshake| handshake.hear::<Introduction>().await);
    assert_refused(heard, "wrong key");
    assert_eq!(sent, [steps(key, &["listener's greeting"]), recorded("wrong proof")].concat());

    let (heard, _) =
        Side::dialler(key).run(sent, async |handshake| handshake.hear::<Verdict>().await);
    assert_refused(heard, "wrong key");
}

#[test]
fn both_ends_greet_before_they_refuse_another_version_or_use_of_a_key() {
    const VERSION_OFFSET: usize = 16 + b"gradwire".len();
    let greetings = ["dialler's greeting", "listener's greeting"];
    for (key, other_key) in [(KEYS[0], KEYS[1]), (KEYS[1], KEYS[0])] {
        for (place, side) in [Side::dialler(key), Side::listener(key)].into_iter().enumerate() {
            let (ours, theirs) = (greetings[place], greetings[1 - place]);
            let mut later = steps(key, &[theirs]);
            later[VERSION_OFFSET] = 9;
            for (incoming, reason) in
                [(later, "version 9"), (steps(other_key, &[theirs]), "no key")]
            {
                let (outcome, sent) = side.run(incoming, async |_| Ok(()));
                assert_refused(outcome, reason);
                assert_eq!(sent, steps(key, &[ours]));
            }
        }
    }
}

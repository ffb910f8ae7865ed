//! Connections from those who are not members: garbage, silence and wrong keys.

use std::future::poll_fn;
use std::io::{IoSlice, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;

use futures_util::future::{join, join_all as all_outcomes};
use gradwire_core::link::{Connection, FrameHeader};
use gradwire_core::{Address, Builder, Endpoint, ErrorKind, Group, Key, Limits};

use super::probe::*;
use crate::Place;
use crate::harness::{
    Case, Fault, Frames, Outcome, Rig, Seat, case, eventually, fails_with, family,
};

pub(super) fn cases() -> Vec<Case> {
    let cases = [
        case!(garbage_is_turned_away, "FAULT-13").with_process(probed_process),
        case!(garbage_on_a_members_link, "FAULT-13").with_faults(),
        case!(unfinished_handshakes_keep_nobody_out, "FAULT-13", "FAULT-16"),
        case!(strangers_are_refused, "FAULT-16").with_process(keyed_host),
        case!(host_must_prove_the_key_too, "FAULT-16"),
        case!(another_version_is_refused, "FAULT-16").with_faults(),
        case!(recorded_handshake_proves_nothing, "FAULT-16").with_faults(),
        case!(key_is_neither_logged_nor_sent, "FAULT-16").with_faults().with_all_logs(),
        case!(beyond_loopback_needs_a_key, "FAULT-16").needs_ports(),
    ];
    family("guards", cases.map(Case::needs_transport))
}

const SECRET: &str = "a secret of the whole group";

fn keyed(builder: Builder) -> Builder {
    builder.key(Key::new(SECRET))
}

/// A connection over the subject's transport, with no worker behind it.
struct Caller(Box<dyn Connection>);

impl Caller {
    async fn connect(rig: &Rig, to: &Address) -> Outcome<Self> {
        let (runtime, transport) = (rig.runtime(), rig.transport()?);
        Ok(Self(transport.connect(&runtime, &to.resolve(&*runtime).await?).await?))
    }

    /// Sends as much as the other end will take before it hangs up.
    async fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let Ok(sent) = poll_fn(|cx| self.0.poll_send(cx, &[IoSlice::new(bytes)])).await else {
                return;
            };
            bytes = &bytes[sent..];
        }
        let _ = poll_fn(|cx| self.0.poll_flush(cx)).await;
    }

    /// Waits until the other end hangs up.
    async fn turned_away(mut self) {
        while let Ok(1..) = poll_fn(|cx| self.0.poll_recv(cx, &mut [0; 1024])).await {}
    }
}

/// Sends each recording on a connection of its own, and waits for that to be closed.
pub(super) async fn replay(rig: &Rig, recordings: Vec<Vec<u8>>, to: &Address) -> Outcome {
    assert!(!recordings.is_empty());
    for recording in recordings {
        let mut caller = Caller::connect(rig, to).await?;
        caller.send(&recording).await;
        caller.turned_away().await;
    }
    Ok(())
}

fn noise(size: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

async fn garbage_is_turned_away(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats();
    let _a = rig.process(&a)?;
    let b = rig.join(&b, |builder| builder).await?;
    let port = a.meeting.address()?;
    let plausible = [
        b"GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(8),
        vec![0; 200],
        vec![0xff; 200],
        noise(1 << 16, 0),
    ];
    for garbage in (0..rig.size(8, 500)).map(|seed| noise(100, seed)).chain(plausible) {
        let mut caller = Caller::connect(rig, &port).await?;
        caller.send(&garbage).await;
        caller.turned_away().await;
        // Below the transport too, where a library may have a protocol of its own. It may hang up early.
        let _ = match port.resolve(&*rig.runtime()).await? {
            Endpoint::Ip(address) if rig.place() == Place::UdpPort => {
                let socket = UdpSocket::bind((address.ip(), 0))?;
                socket.send_to(&garbage[..garbage.len().min(1200)], address).map(drop)
            }
            Endpoint::Ip(address) => TcpStream::connect(address)?.write_all(&garbage[..100]),
            Endpoint::Local(path) if path.starts_with('/') => {
                UnixStream::connect(path)?.write_all(&garbage[..100])
            }
            _ => Ok(()),
        };
        assert_eq!(b.call("a", ECHO, 1).await?, 1);
    }
    let visitor = rig.builder("visitor").join(visit(&a)).await?;
    assert_eq!(visitor.call("a", ECHO, 2).await?, 2);
    Ok(visitor.shutdown().await?)
}

fn visit(seat: &Seat) -> Group {
    Group::visit(seat.meeting.clone()).named(seat.group_name())
}

async fn garbage_on_a_members_link(rig: &Rig) -> Outcome {
    let (_, [a, _b]) = probed(rig).await?;
    let _noise = rig.faults().on_request("a", "echo", Fault::Rewrite(|frame| frame.fill(0xee)), 1);
    fails_with(a.call("b", ECHO, 1).await, ErrorKind::Connection, &[]);
    assert_eq!(a.call("b", ECHO, 2).await?, 2);
    Ok(())
}

async fn unfinished_handshakes_keep_nobody_out(rig: &Rig) -> Outcome {
    let ([a, b], mut limits) = (rig.seats().map(Seat::open), Limits::default());
    limits.handshakes = rig.size(8, limits.handshakes);
    let configure =
        |builder| keyed(Probe::default().serve(builder)).limits(limits).silence_limit(SILENCE);
    let _host = rig.join(&a, configure).await?;
    let mut idlers = Vec::new();
    for bytes in 0..3 * limits.handshakes {
        let mut caller = Caller::connect(rig, &a.meeting.address()?).await?;
        caller.send(&[0][..bytes % 2]).await;
        idlers.push(caller);
    }
    assert_eq!(rig.join(&b, configure).await?.call("a", ECHO, 1).await?, 1);
    all_outcomes(idlers.into_iter().map(Caller::turned_away)).await;
    Ok(())
}

/// Hosts a group with a key, and checks that its log has each reason that it is sent.
async fn keyed_host(rig: &Rig, seat: Seat) -> Outcome {
    let _host = rig.join(&seat, |builder| keyed(Probe::default().serve(builder))).await?;
    while let Some(reason) = rig.parent().receive::<Option<String>>().await? {
        eventually(&format!("the host has logged {reason:?}"), || rig.logs().contains(&reason))
            .await?;
    }
    Ok(())
}

async fn strangers_are_refused(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats().map(Seat::open);
    let host = rig.process(&a)?;
    let member = rig.join(&b, keyed).await?;
    let strangers = [
        (rig.builder("c").key(Key::new("a guess")), c.group(), "wrong key"),
        (rig.builder("c"), c.group(), "no key"),
        (keyed(rig.builder("c")), c.group().named("another job"), "another job"),
    ];
    for (builder, group, reason) in strangers {
        fails_with(rig.start(builder, group).await, ErrorKind::Refused, &[reason]);
        host.send(&Some(reason))?;
    }
    host.send(&None::<String>)?;
    assert_eq!((member.call("a", ECHO, 1).await?, member.roster().len()), (1, 2));
    Ok(())
}

async fn host_must_prove_the_key_too(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats().map(Seat::open);
    let impostor = rig.join(&a, |builder| builder).await?;
    fails_with(rig.join(&b, keyed).await, ErrorKind::Refused, &["key"]);
    assert_eq!(impostor.roster().len(), 1);
    Ok(())
}

async fn another_version_is_refused(rig: &Rig) -> Outcome {
    let [a, b] = rig.seats().map(Seat::open);
    let host = rig.join(&a, |builder| builder).await?;
    // Each end's greeting, which has the version after the word `gradwire`, gives the next version.
    let next = Fault::Rewrite(|greeting| greeting[FrameHeader::BYTES + "gradwire".len()] += 1);
    let _greetings = ["a", "b"].map(|sender| rig.faults().on(sender, Frames::All, next, 1));
    fails_with(rig.join(&b, |builder| builder).await, ErrorKind::Refused, &["version"]);
    eventually("the host has said why", || rig.logs().contains("version")).await?;
    assert_eq!(host.roster().len(), 1);
    rig.join(&b, |builder| builder).await.map(drop)
}

async fn recorded_handshake_proves_nothing(rig: &Rig) -> Outcome {
    let ([a, b], probe) = (rig.seats(), Probe::default());
    let sent = rig.faults().on("b", Frames::All, Fault::Record, usize::MAX);
    let start =
        |seat: &Seat| rig.start(keyed(probe.serve(rig.builder(&seat.name()))), seat.group());
    let (host, member) = join(start(&a), start(&b)).await;
    let (host, member) = (host?, member?);
    member.call("a", MAKE, 1).await?;
    replay(rig, sent.recordings(), &a.meeting.address()?).await?;
    sync_all(&[&host, &member]).await?;
    assert_eq!(probe.made.get(), 1);
    Ok(())
}

async fn key_is_neither_logged_nor_sent(rig: &Rig) -> Outcome {
    let [a, b, c] = rig.seats().map(Seat::open);
    let sent =
        ["a", "b", "c"].map(|name| rig.faults().on(name, Frames::All, Fault::Record, usize::MAX));
    let (host, member) = (rig.join(&a, keyed).await?, rig.join(&b, keyed).await?);
    let nearly = |builder: Builder| builder.key(Key::new(format!("{SECRET}, almost")));
    let refusal = fails_with(rig.join(&c, nearly).await, ErrorKind::Refused, &[]);
    let printed = format!(
        "{refusal:?} {:?} {:?} {:?}",
        keyed(rig.builder("d")),
        Key::new(SECRET),
        host.snapshot()
    );
    member.shutdown().await?;

    let start = &SECRET.as_bytes()[..8];
    let hex: String = start.iter().map(|byte| format!("{byte:02x}")).collect();
    let forms = [SECRET[..8].to_owned(), hex, format!("{start:?}").replace(']', "")];
    let frames = sent.map(|sent| String::from_utf8_lossy(&sent.recordings().concat()).into_owned());
    for text in frames.iter().chain([&rig.logs(), &printed]) {
        assert!(
            !text.is_empty() && forms.iter().all(|form| !text.contains(form)),
            "the key is in {text:?}"
        );
    }
    Ok(())
}

async fn beyond_loopback_needs_a_key(rig: &Rig) -> Outcome {
    let [seat] = rig.seats();
    let everywhere = seat.group_at(seat.meeting.host_at.clone().on_host("0.0.0.0"));
    let ways_out = ["GRADWIRE_KEY", "allow_strangers"];
    fails_with(rig.start(rig.builder("a"), everywhere).await, ErrorKind::Invalid, &ways_out);
    Ok(())
}

//! Whom TLS lets in, and what it says to the others. The conformance suite checks the transport rules.

#![cfg(feature = "tls")]

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use gradwire::runtime::Tokio;
use gradwire_core::link::{Connection, Listener, Transport};
use gradwire_core::{Endpoint, Runtime, block_on};
use gradwire_tcp::{Tcp, Tls};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const GREETING: &[u8; 16] = b"a secret message";
const LIMIT: Duration = Duration::from_secs(60);

fn certs(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/certs").join(path)
}

fn member() -> Tls {
    Tls::from_dir(certs("group")).unwrap()
}

/// Trusts the group's authority, but has a certificate from another.
fn stranger() -> Tls {
    let (certificate, key) = (certs("stranger/tls.crt"), certs("stranger/tls.key"));
    Tls::from_files(certs("group/ca.crt"), certificate, key).unwrap()
}

struct Rig(Arc<dyn Runtime>);

impl Rig {
    fn new() -> Self {
        Self(Arc::new(Tokio::start().unwrap()))
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let (mut future, mut limit) = (pin!(future), self.0.sleep_until(self.0.now() + LIMIT));
        block_on(poll_fn(|cx| {
            assert!(limit.as_mut().poll(cx).is_pending(), "the test's time is up");
            future.as_mut().poll(cx)
        }))
    }

    fn listen(&self, transport: &impl Transport) -> Box<dyn Listener> {
        self.wait(transport.listen(&self.0, &Endpoint::Ip(([127, 0, 0, 1], 0).into()))).unwrap()
    }

    fn accept(&self, mut listener: Box<dyn Listener>) -> Box<dyn Connection> {
        self.wait(poll_fn(|cx| listener.poll_accept(cx))).unwrap()
    }

    /// Sends the greeting, and gives the first bytes that come back.
    fn greet(&self, connection: &mut dyn Connection) -> io::Result<Vec<u8>> {
        self.wait(poll_fn(|cx| connection.poll_send(cx, &[IoSlice::new(GREETING)])))?;
        self.wait(poll_fn(|cx| connection.poll_flush(cx)))?;
        let mut reply = [0; 1024];
        let length = self.wait(poll_fn(|cx| connection.poll_recv(cx, &mut reply)))?;
        Ok(reply[..length].to_vec())
    }

    /// What the dialler hears, and what the listener does.
    fn meet(&self, dialler: impl Transport, listener: impl Transport) -> [io::Result<Vec<u8>>; 2] {
        let listener = self.listen(&listener);
        let mut dialled = self.wait(dialler.connect(&self.0, &listener.endpoint())).unwrap();
        let mut accepted = self.accept(listener);
        thread::scope(|scope| {
            let far = scope.spawn(|| self.greet(&mut *accepted));
            [self.greet(&mut *dialled), far.join().unwrap()]
        })
    }
}

#[track_caller]
fn assert_fails(heard: io::Result<Vec<u8>>, kind: ErrorKind, says: &str) {
    let error = heard.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(says), "{error:?}");
}

#[test]
fn members_hear_each_other_by_address_or_by_name() {
    for dialler in [member(), member().peer_name("gradwire.test").unwrap()] {
        for heard in Rig::new().meet(dialler, member()) {
            assert_eq!(heard.unwrap(), GREETING);
        }
    }
}

#[test]
fn a_dialler_from_another_authority_is_refused() {
    let [dialler, listener] = Rig::new().meet(stranger(), member());
    assert_fails(listener, ErrorKind::PermissionDenied, "not signed by an authority that we trust");
    assert_fails(dialler, ErrorKind::PermissionDenied, "refused our TLS certificate");
}

#[test]
fn a_listener_from_another_authority_is_refused() {
    let [dialler, listener] = Rig::new().meet(member(), stranger());
    assert_fails(dialler, ErrorKind::PermissionDenied, "not signed by an authority that we trust");
    assert_fails(listener, ErrorKind::PermissionDenied, "refused our TLS certificate");
}

#[test]
fn a_listener_with_another_name_is_refused() {
    let [dialler, _] = Rig::new().meet(member().peer_name("other.test").unwrap(), member());
    assert_fails(dialler, ErrorKind::PermissionDenied, "other.test");
}

#[test]
fn a_dialler_without_a_certificate_is_refused_and_told_nothing() {
    let rig = Rig::new();
    let listener = rig.listen(&member());
    let Endpoint::Ip(address) = listener.endpoint() else { panic!("TLS listens at a port") };
    let anonymous = thread::spawn(move || {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(certs("group/ca.crt")).unwrap()).unwrap();
        #[allow(deprecated)]
        let config = rustls::ClientConfig::builder();
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let session = rustls::ClientConnection::new(config.into(), address.ip().into()).unwrap();
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(LIMIT)).unwrap();
        rustls::StreamOwned::new(session, socket).read(&mut [0; 16])
    });
    let mut accepted = rig.accept(listener);
    assert_fails(rig.greet(&mut *accepted), ErrorKind::PermissionDenied, "no TLS certificate");
    let error = anonymous.join().unwrap().unwrap_err();
    assert!(error.to_string().contains("CertificateRequired"), "{error}");
}

#[test]
fn plain_tcp_is_refused_and_told_nothing() {
    let [dialler, listener] = Rig::new().meet(Tcp::new(), member());
    assert_fails(listener, ErrorKind::InvalidData, "not TLS");
    assert!(!dialler.unwrap().windows(GREETING.len()).any(|bytes| bytes == GREETING));
}

#[test]
fn unusable_credentials_are_named() {
    let [authority, certificate, key] = ["group/ca.crt", "group/tls.crt", "group/tls.key"];
    for (files, says) in [
        ([key, certificate, key], "the authority's certificate"),
        ([authority, key, key], "the worker's certificate"),
        ([authority, certificate, certificate], "not an unencrypted key"),
        ([authority, certificate, "stranger/tls.key"], "does not belong"),
        ([authority, certificate, "missing.key"], "missing.key"),
    ] {
        let [authority, certificate, key] = files.map(certs);
        let error = Tls::from_files(authority, certificate, key).unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
    assert!(member().peer_name("no name").unwrap_err().to_string().contains("\"no name\""));
}
